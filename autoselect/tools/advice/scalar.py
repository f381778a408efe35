"""The findings on the compiler's own loops over elements, with the forms that remove them."""

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from autoselect.backends.targets.work import LOAD, SPREAD, STORE, ScalarLoop
from autoselect.kernel import windows
from autoselect.kernel.functions import SIMPLE_STATEMENTS
from autoselect.kernel.integer_forms import WINDOW, IntegerForm
from autoselect.kernel.magnitudes import Source
from autoselect.kernel.term_reading import Access
from autoselect.kernel.terms import Term
from autoselect.tools.advice import causes
from autoselect.tools.advice.changes import Changes, Picks, addressed, are_few
from autoselect.tools.advice.findings import Finding
from autoselect.tools.advice.launches import Launch, programs_run

# A shorter loop is listed only with `--all`.
_LEAST_ELEMENTS = 8
_MOVES = (LOAD, STORE, SPREAD)
_REMEDIES = {
    LOAD: "Its addresses are not a regular range: load such a range, and pick from that",
    STORE: "Its addresses are not a regular range: order the values, and store such a range",
}
_BY_DATA = "Loaded values decide its addresses, so no regular range serves it"
_APART = "The values lie apart in the buffer"
_ROWS_AND_COLUMNS = """rows = first + tl.arange(0, ROWS)[:, None]
columns = tl.arange(0, COLUMNS)[None, :]
x = tl.load(source + rows * stride + columns, mask=(rows < count) & (columns < width))"""
_CLOSE = "Where its indices lie close together, one contiguous load and a `tl.gather` serve them"
_WINDOW = """first = tl.min(indices, 0)
window = tl.load(table + first + tl.arange(0, WIDTH), mask=...)
values = tl.gather(window, indices - first, 0)"""


class ScalarLine(NamedTuple):
    file: str
    number: int
    #: In the trial where it has most steps.
    loops: list[ScalarLoop]
    #: Its steps in all programs of all launches.
    work: int

    def is_in(self, file: str, first: ast.expr | ast.stmt, last: ast.expr | ast.stmt) -> bool:
        return self.file == file and first.lineno <= self.number <= (last.end_lineno or 0)


def _steps(loops: Sequence[ScalarLoop]) -> int:
    return sum(loop.steps for loop in loops)


def lines(changes: Changes) -> list[ScalarLine]:
    """Ask before any change is made."""
    own = (changes.kernel.document.path, changes.kernel.definition.lineno)
    worst: dict[tuple[str, int], list[ScalarLoop]] = {}
    work: dict[tuple[str, int], int] = defaultdict(int)
    for trial in changes.trials:
        by_line = defaultdict(list)
        for loop in trial.work.loops:
            by_line[(loop.file, loop.line) if loop.file else own].append(loop)
        for place, loops in by_line.items():
            worst[place] = max(worst.get(place, []), loops, key=_steps)
            work[place] += _steps(loops) * programs_run(trial.arguments.launches)
    return [ScalarLine(*place, worst[place], work[place]) for place in sorted(worst)]


def _is_kept(changes: Changes, line: ScalarLine) -> bool:
    return any(
        function.document.is_kept(node)
        for function in changes.functions
        for node in ast.walk(function.definition)
        if isinstance(node, SIMPLE_STATEMENTS) and line.is_in(function.document.path, node, node)
    )


def _finding(changes: Changes, covered: Sequence[ScalarLine]) -> Finding:
    loops = [loop for line in covered for loop in line.loops]
    *others, last = dict.fromkeys(loop.operation for loop in loops)
    operations = " and ".join(filter(None, [", ".join(others), last]))
    elements = max(loop.elements for loop in loops)
    is_slight = are_few(_steps(loops), min(trial.work.vector for trial in changes.trials))
    return Finding(
        "scalar",
        covered[0].file,
        covered[0].number,
        f"{operations}, one element at a time over {elements:,}{changes.if_sizes_are_guessed}",
        size=_steps(loops),
        work=sum(line.work for line in covered),
        is_minor=elements < _LEAST_ELEMENTS or is_slight or _is_kept(changes, covered[0]),
        fails_check=True,
    )


def _may_hold(form: IntegerForm, launch: Launch) -> bool:
    """What the launch does not show is taken to be small."""

    def size(source: Source) -> float:
        known: dict[object, object] = dict([*launch.stated.items(), *enumerate(launch.grid)])
        value = known.get(source.at_launch)
        return abs(value) + 1 if isinstance(value, int) else 2

    return all(limit.holds(size) for limit in form.limits)


def _rewritten(changes: Changes, forms: Sequence[IntegerForm], finding: Finding) -> Finding | None:
    """The last form is the finding's own."""
    form, launches = forms[-1], [x for trial in changes.trials for x in trial.arguments.launches]
    if launches and not any(all(_may_hold(each, x) for each in forms) for x in launches):
        return None
    picks: Picks = {each.passage(): each.substitution() for each in forms}
    effect = changes.effect(picks)
    if not (effect and effect.is_a_gain and effect.saves_scalar_steps):
        return None
    if not form.promise:
        changes.accept(picks, effect)
    where = " where its check passes" if form.limits or form.label == WINDOW else ""
    return replace(
        finding,
        message=f"{finding.message}. Rewritten{where}: {effect}",
        picks=addressed(picks),
        condition=form.promise,
        is_proven=True,
        is_exact=True,
        is_minor=finding.is_minor or effect.saves_few_steps,
        sketch=None,
    )


def _accesses(changes: Changes, line: ScalarLine) -> list[Access]:
    """Those on a line where the compiler loops over a load or a store."""
    is_moved = any(loop.operation in _REMEDIES for loop in line.loops)
    return [
        access
        for visit in changes.visits
        for access in visit.accesses
        if is_moved and line.is_in(visit.function.document.path, access.call, access.call)
    ]


def _of_a_window(finding: Finding) -> Finding:
    message = f"{finding.message}. {_CLOSE}"
    return replace(finding, kind="structure", message=message, sketch=_WINDOW)


def _with_a_remedy(changes: Changes, line: ScalarLine) -> Finding:
    finding, operations = _finding(changes, [line]), [loop.operation for loop in line.loops]
    accesses = _accesses(changes, line)
    if any(map(causes.follows_data, accesses)):
        return replace(finding, message=f"{finding.message}. {_BY_DATA}", is_minor=True)
    if LOAD in operations and any(map(windows.would_serve, accesses)):
        return _of_a_window(finding)
    remedies = dict.fromkeys(_REMEDIES[each] for each in operations if each in _REMEDIES)
    # int64 can be narrowed by hand, and `%` be multiplied out. A scan or a shift has no other form.
    has_other_form = any(re.search("int64|remainder", each) for each in operations)
    # Only a long row is worth reordering, and a guess does not show that it is one.
    is_worth_it = has_other_form or (remedies and not changes.if_sizes_are_guessed)
    message = ". ".join([finding.message, *remedies])
    return replace(finding, message=message, is_minor=finding.is_minor or not is_worth_it)


def _on_lines(numbers: Iterable[int]) -> str:
    listed = list(map(str, sorted(set(numbers))))
    return f"on line{'s' * bool(listed[1:])} {', '.join(listed)}"


def _why_apart(changes: Changes) -> str | None:
    found = (causes.strided(changes.visits, trial.arguments.constants) for trial in changes.trials)
    if strided := [access.call.lineno for each in found for _, access in each]:
        remedy = "move whole rows, and pick or interleave within the tile"
        return f"a strided load or store {_on_lines(strided)}: {remedy}"
    if splits := [call.lineno for _, call in causes.splits(changes.visits)]:
        return f"`tl.split` {_on_lines(splits)}: pick each half with `tl.gather`"
    return None


def _of_one_layout(changes: Changes, covered: Sequence[ScalarLine]) -> Finding:
    """One step spreads out all that it is made from. Where none is found, we have no advice."""
    finding, why = _finding(changes, covered), _why_apart(changes)
    where = f", here and {_on_lines(line.number for line in covered[1:])}" if covered[1:] else ""
    message = f"{finding.message}{where}. {_APART}" + (f", because of {why}" if why else "")
    return replace(finding, message=message, is_minor=finding.is_minor or not why)


def _of_flat_indices(changes: Changes, scalar_lines: Sequence[ScalarLine]) -> Iterator[Finding]:
    """Each of these loads has a finding of its own, and one change would end them all."""
    by_index = defaultdict(list)
    for line in (line for line in scalar_lines if not _is_kept(changes, line)):
        pairs = itertools.product(_accesses(changes, line), changes.trials)
        indices = (causes.flat_index(changes.visits, a, t.arguments.constants) for a, t in pairs)
        if index := next(filter(None, indices), None):
            by_index[index].append(line)
    for covered in by_index.values():
        finding = _finding(changes, covered)
        message = (
            f"a flat index, whose `//` and `%` give the addresses "
            f"{_on_lines(line.number for line in covered)}, so that they go one element at a time. "
            "Index by row and column"
        )
        # It comes before the others that have this cause.
        size, work = _steps([x for line in scalar_lines for x in line.loops]) + 1, finding.work
        yield replace(finding, message=message, size=size, work=work, sketch=_ROWS_AND_COLUMNS)


def _with_causes(changes: Changes, found: Sequence[Finding]) -> list[Finding]:
    """Lines that compute from the same ranges are mended together, by another index or type."""
    ranges = [causes.ranges_of(causes.terms_on(changes.visits, f.file, f.line)) for f in found]
    groups: list[set[Term]] = []
    for own in filter(None, ranges):
        touching = [group for group in groups if group & own]
        groups = [*(group for group in groups if not group & own), own.union(*touching)]
    names = [next((f"ranges {k}" for k, g in enumerate(groups) if g & own), None) for own in ranges]
    return [replace(finding, cause=name) for finding, name in zip(found, names, strict=True)]


def _split(line: ScalarLine) -> Iterator[ScalarLine]:
    """Its arithmetic apart from its loads and stores, since each has its own remedy."""
    for moves in (False, True):
        if loops := [loop for loop in line.loops if (loop.operation in _MOVES) == moves]:
            yield line._replace(loops=loops, work=line.work * _steps(loops) // _steps(line.loops))


def findings(changes: Changes, scalar_lines: list[ScalarLine]) -> Iterator[Finding]:
    left = [part for line in scalar_lines for part in _split(line)]
    unseen: list[IntegerForm] = []
    found = list(_of_flat_indices(changes, left))
    for form in changes.integer_forms:
        passage, is_a_load = form.passage(), form.label == WINDOW
        last = max((passage.syntax, *passage.statements), key=lambda node: node.end_lineno or 0)
        covered = [
            line
            for line in left
            if line.is_in(passage.document.path, passage.syntax, last)
            if (line.loops[0].operation in _MOVES) == is_a_load
        ]
        if not covered:
            unseen += [] if is_a_load or form.promise else [form]
            continue
        told = (
            _of_a_window(_finding(changes, covered[:1]))
            if is_a_load
            else _finding(changes, covered)
        )
        finding = _rewritten(changes, [form], told)
        # The compiler may have moved the arithmetic of the indices into the load's own loop.
        before = [
            other
            for other in unseen
            if other.function is form.function and other.edit.span[1] <= form.edit.span[0]
        ][-1:]
        if is_a_load and before and not finding:
            finding = _rewritten(changes, [*before, form], told)
        if finding:
            left = [line for line in left if line not in covered]
            found.append(finding)
    spread = [line for line in left if {loop.operation for loop in line.loops} == {SPREAD}]
    found += [_with_a_remedy(changes, line) for line in left if line not in spread]
    yield from _with_causes(changes, found)
    for _, group in itertools.groupby(spread, lambda line: (line.file, _is_kept(changes, line))):
        yield _of_one_layout(changes, list(group))
