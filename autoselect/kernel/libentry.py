"""Selection under the `libentry` of triton-ascend and of FlagGems, with their private names.

A LibEntry keeps the first compiled kernel that it is given and launches it directly from then on,
whatever the size or the mode. So a selected kernel goes through copies of its LibEntry, one for
each size. Launches stay as direct, and the library's cache only ever holds the original.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from triton.runtime import KernelInterface

from autoselect.core import settings
from autoselect.core.calls import MAX_PLANS
from autoselect.core.errors import warn_once
from autoselect.core.torch_internals import is_dynamo_watching
from autoselect.kernel import packages
from autoselect.kernel.launch_guard import LaunchGuard
from autoselect.kernel.selected import (
    AsWritten,
    SelectedKernel,
    run_unwatched,
    size_trait,
    steps_aside,
    this_thread,
)
from autoselect.precision.chains import is_ordinary
from autoselect.runtime import call_counts
from autoselect.runtime.dispatcher import plan_holders
from autoselect.runtime.plan import Plan

_UNKNOWN_CACHE = "its libentry keeps compiled kernels in a way that autoselect does not know"


def has_known_cache(wrapper: Any) -> bool:
    """One dict for each device."""
    return isinstance(vars(wrapper).get("kernel_cache"), tuple)


def with_empty_cache(entry: Any) -> Any:
    private = copy.copy(entry)
    private.kernel_cache = tuple({} for _ in entry.kernel_cache)
    private._cpu_cache = {}  # FlagGems' cache for its CPU backends.
    return private


class _BeyondLimits(Exception):
    pass


class _Copies:
    """Of one LibEntry. Its own key tells dtypes and constexprs apart, so ours adds the rest."""

    def __init__(self, entry: Any, librarys_run: Callable[..., Any], selected: SelectedKernel):
        self._entry, self._librarys_run, self.selected = entry, librarys_run, selected
        #: Each copy, with the plan of every compiled kernel in its cache.
        self._copies: dict[tuple[object, ...], tuple[Any, dict[Any, Plan]]] = {}
        plan_holders.add(self)

    def forget_plans(self) -> None:
        self._copies.clear()

    def _checked(self, guards: list[LaunchGuard], grid: Any, arguments: dict[str, Any]) -> Any:
        """Only a grid function sees a cached launch's constexprs, just before that launch."""
        is_cached = this_thread.as_written is not self.selected.fn
        sizes = grid(arguments) if callable(grid) else grid
        if is_cached and not all(guard.check((), arguments, sizes)[0] for guard in guards):
            raise _BeyondLimits
        return sizes

    def run(self, /, *args: Any, **keywords: Any) -> Any:
        exact = settings.current().shape_key == "exact"
        given = (*args, *keywords.values())
        sizes = [size_trait(x, exact) for x in given if isinstance(x, torch.Tensor)]
        floats = [is_ordinary(x) for x in given if isinstance(x, float)]
        key = (torch.are_deterministic_algorithms_enabled(), *sizes, *floats)
        private, plans = self._copies.get(key) or (with_empty_cache(self._entry), {})
        this_thread.served = None
        guards = [plan.run for plan in plans.values() if isinstance(plan.run, LaunchGuard)]
        checked = {"grid": functools.partial(self._checked, guards, keywords["grid"])}
        try:
            options = keywords | checked if guards else keywords
            compiled, constexprs = self._librarys_run(private, *args, **options)
        except _BeyondLimits:
            if call_counts.active:
                call_counts.record(self.selected.place, self.selected.beyond_limits)
            with AsWritten(self.selected.fn):
                return self._librarys_run(self._entry, *args, **keywords)
        if this_thread.served:  # The copy had no kernel for this launch, and asked the selection.
            plans[compiled] = this_thread.served
            if this_thread.served.is_final and (
                key in self._copies or len(self._copies) < MAX_PLANS
            ):
                self._copies[key] = private, plans
            else:
                self._copies.pop(key, None)
        elif call_counts.active and compiled in plans:
            call_counts.record(self.selected.place, plans[compiled])
        return compiled, constexprs


def _selection_under(entry: Any) -> SelectedKernel | None:
    link = entry.fn
    while not isinstance(link, SelectedKernel):
        if not isinstance(link.fn, KernelInterface):  # Only a jit function holds a plain function.
            return packages.selection_of(link)
        link = link.fn
    return link


def _intercept(kind: Any) -> None:
    if kind.__name__ != "LibEntry" or "run" not in vars(kind):
        return
    librarys_run = kind.run

    @functools.wraps(librarys_run)
    def run(entry: Any, /, *args: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling() or is_dynamo_watching():
            return run_unwatched(run, entry, *args, **keywords)
        selected = _selection_under(entry)
        if selected is None:
            return librarys_run(entry, *args, **keywords)
        if not (keywords.get("warmup") or steps_aside(selected.fn)):
            if has_known_cache(entry):
                copies = vars(entry).get("_autoselect")
                if copies is None or copies.selected is not selected:
                    copies = entry._autoselect = _Copies(entry, librarys_run, selected)
                return copies.run(*args, **keywords)
            name = selected.__name__
            warn_once(f"libentry {name}", f"{name} runs unchanged: {_UNKNOWN_CACHE}")
            call_counts.skip(selected.place, _UNKNOWN_CACHE)
        with AsWritten(selected.fn):
            return librarys_run(entry, *args, **keywords)

    kind.run = run


@functools.cache
def intercept_launches() -> None:
    """In every LibEntry class, even one imported later.

    It has to be the class: a LibEntry that is put around a selected kernel does not tell us.
    """

    def on_subclass(kind: Any, /, **options: Any) -> None:
        super(KernelInterface, kind).__init_subclass__(**options)
        _intercept(kind)

    KernelInterface.__init_subclass__ = classmethod(on_subclass)
    for kind in KernelInterface.__subclasses__():
        _intercept(kind)
