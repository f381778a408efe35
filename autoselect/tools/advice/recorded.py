"""Matches a record's launches to the kernels under advice."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from autoselect.formula.scope import UNKNOWN
from autoselect.kernel.functions import Function
from autoselect.tools.advice import stated
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.files import shown
from autoselect.tools.advice.launches import Launch, Programs
from autoselect.tools.advice.usage import Usage
from autoselect.tools.advice.workers import Task
from autoselect.tools.recording.record import RecordedKernel, RecordedLaunch

#: A kernel's file and name.
Key = tuple[str, str]

_MAX_LISTED = 10


def _key(function: Function) -> Key:
    return function.document.path, function.definition.name


def _closeness(recorded: str, path: str) -> tuple[int, bool]:
    """How many last parts they share, and whether the record names that very file from here."""
    pairs = zip(PurePosixPath(recorded).parts[::-1], Path(path).parts[::-1], strict=False)
    agree = [ours == theirs for ours, theirs in pairs]
    return [*agree, False].index(False), os.path.normpath(Path.cwd() / recorded) == path


def _paired(recorded: set[str], paths: set[str]) -> tuple[dict[str, str], set[str]]:
    """Of kernels with one name, the closest first. Also the records for which there is a tie."""
    by_closeness = defaultdict(list)
    for file in recorded:
        for path in paths:
            if (closeness := _closeness(file, path))[0]:
                by_closeness[closeness].append((file, path))
    paired: dict[str, str] = {}
    tied: set[str] = set()
    for closeness in sorted(by_closeness, reverse=True):
        settled, taken = {*paired, *tied}, set(paired.values())
        pairs = [(f, p) for f, p in by_closeness[closeness] if f not in settled and p not in taken]
        of_file, of_path = Counter(f for f, _ in pairs), Counter(p for _, p in pairs)
        paired |= {file: path for file, path in pairs if of_file[file] == of_path[path] == 1}
        tied |= {file for file, _ in pairs if file not in paired}
    return paired, tied


def _value(value: Any, is_constexpr: bool) -> object:
    """UNKNOWN for what is left to a guess, such as a tensor descriptor or a jit function."""
    match value:
        case {"tensor": dtype}:
            return stated.type_named(dtype, is_pointer=True) or UNKNOWN
        case {"float": text}:
            return float(text)
        case {"dtype": dtype} if is_constexpr:
            return stated.type_named(dtype) or UNKNOWN
        case list() if is_constexpr and all(isinstance(item, int | float) for item in value):
            return tuple(value)
    return UNKNOWN if isinstance(value, dict | list) else value


def _misfit(launch: RecordedLaunch, usage: Usage) -> str | None:
    if missing := [name for name in usage.parameters if name not in launch.arguments]:
        return f"`{missing[0]}` was not recorded"
    for name, value in launch.arguments.items():
        if name not in usage.parameters:
            return f"it has no parameter `{name[:60]}`"
        if name in usage.constexprs and isinstance(value, dict) and "tensor" in value:
            return f"`{name}` was a tensor, and is a constexpr"
    return None


def _launch(launch: RecordedLaunch, usage: Usage) -> Launch:
    values = {name: _value(v, name in usage.constexprs) for name, v in launch.arguments.items()}
    known = {name: value for name, value in values.items() if value is not UNKNOWN}
    grid = tuple(launch.grid) if launch.grid else (Programs.UNKNOWN,)
    return Launch(launch.options | known, grid, launch.calls + launch.similar_calls)


def _listed(what: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        more = f", and {len(items) - _MAX_LISTED:,} more" if items[_MAX_LISTED:] else ""
        yield f"{what}: {', '.join(items[:_MAX_LISTED])}{more}"


class Matching:
    def __init__(self, kernels: Sequence[RecordedKernel], functions: Sequence[Function]) -> None:
        self.launches: dict[Key, list[Launch]] = {}
        # A file may define one name twice, as in the branches of an `if`.
        self._defined: dict[str, dict[str, list[Function]]] = defaultdict(lambda: defaultdict(list))
        for function in functions:
            self._defined[function.definition.name][function.document.path].append(function)
        self._launched: dict[Function, None] = {}
        self._notes: dict[str, list[str]] = defaultdict(list)
        by_name = defaultdict(list)
        for kernel in kernels:
            by_name[kernel.name].append(kernel)
        for name, own in by_name.items():
            paired, tied = _paired({kernel.file for kernel in own}, set(self._defined[name]))
            for kernel in own:
                label = f"{name[:80]} ({kernel.file[-120:]})"
                if kernel.file in paired:
                    self._add(kernel, paired[kernel.file], label)
                elif kernel.file in tied:
                    self._notes["left out, since their paths tie with others"].append(label)
                else:
                    self._notes["recorded, but not found in these paths"].append(label)

    def _add(self, kernel: RecordedKernel, path: str, label: str) -> None:
        if not Path(path).as_posix().endswith(f"/{kernel.file}"):
            self._notes["matched by a part of the path"].append(f"{label} to {shown(path)}")
        usages = {function: Usage(function) for function in self._defined[kernel.name][path]}
        causes: list[str | None] = []
        for launch in kernel.launches:
            misfits = {function: _misfit(launch, usage) for function, usage in usages.items()}
            if fitting := [function for function, cause in misfits.items() if not cause]:
                self._launched |= dict.fromkeys(fitting)
                found = _launch(launch, usages[fitting[0]])
                self.launches.setdefault(_key(fitting[0]), []).append(found)
            else:
                causes += misfits.values()
        if causes:
            self._notes["left out, since the kernel has changed"].append(f"{label}: {causes[0]}")

    def remarks(self) -> list[str]:
        return [line for what, items in self._notes.items() for line in _listed(what, items)]

    def with_launched(self, tasks: Sequence[Task]) -> list[Task]:
        """What a program launched is a kernel, even if its source makes it look like a helper."""
        by_place = {(task.file, task.line): task for task in tasks}
        for function in self._launched:
            place = function.document.path, function.definition.lineno
            new = Task(*place, function.definition.name, True, Unread.NONE)
            by_place[place] = by_place.get(place, new)._replace(is_kernel=True)
        return list(by_place.values())
