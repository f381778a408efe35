"""Spares the suite work that it has done already, or whose result no test reads.

Every hook into the package that exists only to save time is here.
"""

import ctypes
import os
import pickle
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from autoselect.backends.cpu.compiler import Compiler
from autoselect.core.digest import digest
from autoselect.core.files import write_atomically
from autoselect.kernel.alternatives import Alternatives
from autoselect.region.op_subject import OpSubject
from autoselect.region.subject import RegionSubject
from autoselect.selection import selector, storage
from autoselect.selection.store import database

# Replacing one of these cannot change what an op's gate does.
_APART_FROM_THE_GATE = {
    *("wall_clock", "device_clock", "own_clock", "_warned", "_users", "_used", "_in_memory"),
    *("_retry_at", "untimed", "RETRY_AFTER_S", "search_space", "_admitted", "_function"),
}


def share_kernels(patch, folder):
    """No kernel is compiled twice. Each still reaches the cache folder of the test that asks."""
    functions = Compiler.functions

    def through_the_shared_folder(compiler, bodies, cache_dir):
        functions(compiler, bodies, folder)
        return functions(compiler, bodies, cache_dir)

    patch.setattr(Compiler, "functions", through_the_shared_folder)


def _circumstances():
    """What a verdict must not depend on. A gate that did would show it only by being run."""
    return [
        *(torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *(torch.is_autocast_enabled("cpu"), torch.is_anomaly_enabled(), np.geterr()),
        *(torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        torch.are_deterministic_algorithms_enabled(),
        threading.current_thread() is threading.main_thread(),
    ]


class SharedVerdicts:
    """An op's or a site's gate runs once for each verdict. Each test's cache still stores it.

    A test that has patched anything which might reach the gate neither takes nor gives a verdict.
    """

    def __init__(self, patch, folder):
        self.folder, self.is_on = folder / "verdicts", False
        self.folder.mkdir(exist_ok=True)
        self._of_ops, self._stored, name_of = set(), storage.verdict, OpSubject.verdict_name

        def noted_name(*arguments):
            self._of_ops.add(name := name_of(*arguments))
            return name

        def site_verdict(*arguments):
            self._is_of_a_site = True
            try:
                return of_site(*arguments)
            finally:
                self._is_of_a_site = False

        self._is_of_a_site, of_site = False, Alternatives._site_verdict
        patch.setattr(Alternatives, "_site_verdict", site_verdict)
        patch.setattr(OpSubject, "verdict_name", noted_name)
        patch.setattr(storage, "verdict", self._verdict)
        for method in ("setattr", "delattr"):
            patch.setattr(pytest.MonkeyPatch, method, self._noticing(method))

    def _noticing(self, method):
        real = getattr(pytest.MonkeyPatch, method)

        def noticed(patch, target, *arguments, **options):
            self.is_on &= not isinstance(target, str) and arguments[0] in _APART_FROM_THE_GATE
            return real(patch, target, *arguments, **options)

        return noticed

    def _verdict(self, name, judge):
        def judge_once():
            path = self.folder / digest(name, repr(_circumstances()))
            if not path.exists():
                write_atomically(path, pickle.dumps(judge()), durable=False)
            return pickle.loads(path.read_bytes())

        is_shared = self.is_on and (self._is_of_a_site or name in self._of_ops)
        return self._stored(name, judge_once if is_shared else judge)


def build_only_the_winner(patch):
    """Of a region's candidates, the first to pass the gate in the order of a scripted clock.

    That one would win against all the others, so the test runs the same kernel.
    """
    all_admitted = selector._Selection._admitted

    def winner_alone(selection, space, incumbent):
        if not isinstance(selection.subject, RegionSubject):
            return all_admitted(selection, space, incumbent)

        def seconds(candidate):
            return selection.clock(SimpleNamespace(name=candidate.name, stopwatch=None), 1)

        ranked = sorted([*space.combinations(), *space.listed], key=seconds)
        return next(filter(None, (selection.candidates.admit([each]) for each in ranked)), [])

    patch.setattr(selector._Selection, "_admitted", winner_alone)


def never_time_guards(patch):
    """Dynamo flushes the processor's caches after each trace, for a figure in its log."""
    if guards := sys.modules.get("torch._dynamo.guards"):
        patch.setattr(guards, "profile_guard_manager", lambda *_: 0.0, raising=False)


def keep_freed_memory():
    """A gate's arrays would otherwise go back to the system, and be faulted in again."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**29), mallopt(mmap_threshold, 2**25)


def never_wait_for_the_disk(patch):
    """Each test makes a database. Flushing it matters only if the machine loses power."""
    connect = database.sqlite3.connect

    def unflushed(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    patch.setattr(database.sqlite3, "connect", unflushed)
    patch.setitem(database.diskcache.core.DEFAULT_SETTINGS, "sqlite_synchronous", 0)


def in_a_child():
    """For a process of a test that is not about compiling or racing."""
    patch = pytest.MonkeyPatch()
    share_kernels(patch, Path(os.environ["TESTS_SHARED_FOLDER"]))
    build_only_the_winner(patch)
