"""The kernels in several files and folders."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from autoselect.core.errors import InputError
from autoselect.core.files import read_limited
from autoselect.kernel import promises
from autoselect.kernel.functions import Function, reachable
from autoselect.tools.advice import callers, launch_calls, stated
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.files import MAX_BYTES, Files, FileScope, python_files, shown
from autoselect.tools.advice.launches import LaunchCall
from autoselect.tools.advice.workers import Task


def _returns_a_value(function: Function) -> bool:
    returns = (node for node in ast.walk(function.definition) if isinstance(node, ast.Return))
    return any(node.value and ast.unparse(node.value) != "None" for node in returns)


def _may_hold_kernels(path: Path) -> bool:
    """In a folder, the others are not even parsed."""
    content = read_limited(path, 16 * MAX_BYTES) if path.is_file() else b""
    return b"jit" in content and (b"triton" in content or b"tl." in content)


class Survey:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.files = Files()
        #: The files that were asked for, each with the folder that it was found in.
        self.folders: dict[str, Path] = {}
        self.errors: list[str] = []
        self.functions: list[Function] = []
        self._without_kernels: list[Path] = []
        for given in paths:
            for path in python_files(given):
                try:
                    self._add(path, given)
                except InputError as error:
                    self.errors.append(str(error))
                except RecursionError:
                    self.errors.append(f"{path}: its expressions or imports nest too deeply")

    def _add(self, path: Path, given: Path) -> None:
        if path != given and not _may_hold_kernels(path):
            self._without_kernels.append(path)
            return
        scope = self.files.open(path)
        if scope.document.path not in self.folders:
            self.functions += self.files.functions(path)
            self.folders[scope.document.path] = (
                scope.path.parent if path == given else given.resolve()
            )

    def _scopes(self) -> Iterator[FileScope]:
        """With the files that hold no kernel, but the name of one."""
        yield from (self.files.open(Path(path)) for path in self.folders)
        names = {function.definition.name.encode() for function in self.functions}
        for path in filter(Path.is_file, self._without_kernels if names else ()):
            with suppress(InputError, RecursionError):
                if names.intersection(
                    re.findall(rb"[\w\x80-\xff]+", read_limited(path, MAX_BYTES))
                ):
                    yield self.files.open(path)

    def tasks(self) -> list[Task]:
        """The longest first, so that the cores finish together."""
        scopes, read = list(self._scopes()), set[ast.Call]()
        elsewhere: dict[Function, list[LaunchCall]] = defaultdict(list)
        for scope in scopes:
            with suppress(RecursionError):  # Its other launches then count as unread.
                for kernel, call in callers.launches_elsewhere(self.functions, scope):
                    found = launch_calls.read_call(kernel, call, scope)
                    elsewhere[kernel].append(found)
                    read.add(call)
        called = {helper for function in self.functions for helper in function.calls.values()}
        kernels = [
            function
            for function in self.functions
            if any(stated.launch_calls(function))
            or function in elsewhere
            or not (function in called or _returns_a_value(function))
        ]
        reached = {function for kernel in kernels for function in reachable(kernel)}
        unread = callers.unread(self.functions, scopes, read)
        alone = [
            f for f in self.functions if f not in reached or (f in unread and f not in kernels)
        ]
        ordered = sorted(
            [*kernels, *alone], key=lambda f: f.definition.lineno - (f.definition.end_lineno or 0)
        )
        return [
            Task(
                f.document.path,
                f.definition.lineno,
                f.definition.name,
                f in kernels,
                unread.get(f, Unread.NONE),
                tuple(elsewhere.get(f, ())),
            )
            for f in ordered
        ]

    def misspelt_promises(self) -> Iterator[str]:
        known = ("keep", *promises.CONDITIONS)
        for path in self.folders:
            for line, comment in self.files.open(Path(path)).document.comments.items():
                for word in sorted(promises.words_in(comment).difference(known)):
                    yield f"{shown(path)}, line {line}: `{word}` is none of {', '.join(known)}"
