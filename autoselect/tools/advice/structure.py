"""The `structure` findings: a kernel moves too little at a time, or the same thing again."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autoselect.backends.npu import UNIFIED_BUFFER_KIB
from autoselect.backends.targets.work import Instruction
from autoselect.kernel.functions import assigned
from autoselect.kernel.term_reading import Access, Visit, is_unrolled
from autoselect.kernel.terms import CHOICES, Term, bases, parts
from autoselect.tools.advice.changes import Changes
from autoselect.tools.advice.findings import Finding
from autoselect.tools.advice.launches import CORES, Launch, Programs, programs_in, programs_run
from autoselect.tools.advice.trials import Trial

# Four vector instructions' worth. Starting one costs more than that takes.
_SMALL_BYTES = 1024
_MANY_PROGRAMS = 4 * CORES
_FEW_PASSES = 4
_ROWS = """rows = {first} + tl.arange(0, ROWS)[:, None]
x = tl.load(source + rows * stride + columns[None, :], mask=rows < count)"""
_TILE = """for start in range(0, count, BLOCK):
    i = start + tl.arange(0, BLOCK)
    x = tl.load(source + i, mask=i < count)"""


class _Move(NamedTuple):
    """A load or a store, in the function that it stands in."""

    visit: Visit
    access: Access

    def compiled(self, trial: Trial) -> list[Instruction]:
        call, file = self.access.call, self.visit.function.document.path
        lines = range(call.lineno, (call.end_lineno or 0) + 1)
        way = "load" if self.access.name == "load" else "store"
        return [
            i for i in trial.work.listed if (i.file, i.moves) == (file, way) and i.line in lines
        ]


def _real_loops(access: Access) -> list[ast.stmt]:
    return [loop for loop in access.loops if not is_unrolled(loop)]


def _only_advances(name: str, visit: Visit, loop: ast.For) -> bool:
    """By the same step in each pass."""
    changes = (statement for statement in loop.body if name in assigned([statement]))
    return all(
        isinstance(s, ast.AugAssign) and loop not in visit.of[s.value].loops for s in changes
    )


def _as_cause(loop: ast.For) -> str:
    """Two branches often hold the same loop."""
    return f"for {ast.unparse(loop.target)} in {ast.unparse(loop.iter)}"


def _is_part_of_a_flat_run(move: _Move) -> bool:
    """As with `offsets < n`, where the offsets go on from one program to the next."""
    masks = parts([move.access.mask]) if move.access.mask else set()
    sides = (parts([side], ("load",)) for t in masks if t.op == "compare" for side in t.args)
    is_flat = any({"program_id", "lanes"} <= {term.op for term in side} for side in sides)
    is_matrix = any(term.op == "shaped" for term in parts([move.access.address]))
    return not move.access.address.is_tile or (is_flat and not is_matrix)


def _bounds(visit: Visit, loop: ast.stmt) -> set[Term]:
    """What its number of passes is made from."""
    given = getattr(getattr(loop, "iter", None), "args", ())
    return parts(visit.of[each] for each in given if each in visit.of)


def _has_many_programs(launch: Launch) -> bool:
    known = tuple(axis for axis in launch.grid if isinstance(axis, int))
    return Programs.BY_SHAPE in launch.grid or programs_in(known) >= _MANY_PROGRAMS


class _Examiner:
    def __init__(self, changes: Changes, trials: Sequence[Trial], further: Sequence[Trial]) -> None:
        self._visits, self._trials, self._further = changes.visits, trials, further
        self._moves = [_Move(visit, access) for visit in self._visits for access in visit.accesses]
        self._launches = [launch for trial in trials for launch in trial.arguments.launches]
        self._if_guessed = changes.if_sizes_are_guessed
        written = (move.access for move in self._moves if move.access.name != "load")
        self._written = [bases(access.address) for access in written]

    def _finding(
        self,
        visit: Visit,
        node: ast.stmt | ast.expr,
        moves: Sequence[_Move],
        message: str,
        sketch: str,
        cause: str | None = None,
    ) -> Finding:
        """Its size is the number of those loads and stores."""
        counts = [sum(i.passes for move in moves for i in move.compiled(t)) for t in self._trials]
        weights = (programs_run(trial.arguments.launches) for trial in self._trials)
        document = visit.function.document
        header = ast.Pass(lineno=node.lineno, end_lineno=node.lineno, col_offset=0)
        return Finding(
            "structure",
            document.path,
            node.lineno,
            message,
            size=max(counts),
            work=sum(count * weight for count, weight in zip(counts, weights, strict=True)),
            is_minor=document.is_kept(node if isinstance(node, ast.expr) else header),
            sketch=sketch,
            cause=cause,
        )

    def _compiled(self, moves: Sequence[_Move], trials: Sequence[Trial]) -> list[Instruction]:
        return [each for trial in trials for move in moves for each in move.compiled(trial)]

    def _small_tiles(self, moves: Sequence[_Move]) -> str | None:
        """The evidence, if every tile is small in every configuration, and none by a guess."""
        tiles = [move for move in moves if move.access.address.is_tile]
        terms = parts(move.access.address for move in tiles)
        sizes = {term.value for term in parts(t for t in terms if t.op == "lanes")}
        trials = [*self._trials, *self._further]
        if any(sizes & trial.arguments.guessed for trial in trials):
            return None
        if not all(move.access.address.is_regular for move in tiles):
            return None
        if any(i.name.startswith(("mma", "nd2nz")) for t in trials for i in t.work.listed):
            return None
        largest = max(self._compiled(tiles, trials), key=lambda each: each.bytes, default=None)
        if not largest or largest.elements == 1 or largest.bytes > _SMALL_BYTES:
            return None
        size = f"{largest.elements:,} elements ({largest.bytes:,} bytes)"
        return f"its largest load or store is {size}, and the buffer holds {UNIFIED_BUFFER_KIB} KiB"

    def small_programs(self) -> Iterator[Finding]:
        if any(_real_loops(move.access) for move in self._moves):
            return
        if not any(map(_has_many_programs, self._launches)):
            return
        is_stated = any(Programs.BY_SHAPE not in launch.grid for launch in self._launches)
        if all(map(_is_part_of_a_flat_run, self._moves)) and not is_stated:
            return  # A tile of a vector, such as one value for each token, is no row.
        if evidence := self._small_tiles(self._moves):
            visit = self._visits[0]
            message = (
                f"each of many programs takes a small row: {evidence}. Give each program several "
                f"rows, and launch at most one for each of the {CORES} cores"
            )
            sketch = _ROWS.format(first="tl.program_id(0) * ROWS")
            yield self._finding(visit, visit.function.definition, self._moves, message, sketch)

    def _passes_are_independent(self, visit: Visit, loop: ast.For, moves: Sequence[_Move]) -> bool:
        """Whether no pass reads what an earlier one computed or stored, or stores over that."""
        nodes = [n for s in loop.body for n in ast.walk(s) if isinstance(n, ast.Name)]
        for name in assigned(loop.body) & visit.before[loop].keys():
            carried = visit.before[loop.body[0]][name]
            is_read = any(visit.of.get(node) is carried for node in nodes)
            if is_read and not (carried.is_pointer and _only_advances(name, visit, loop)):
                return False
        loaded = [bases(move.access.address) for move in moves if move.access.name == "load"]
        return all(
            store.name == "store"
            and loop in store.address.loops
            and not any(term.op == "load" and loop in term.loops for term in parts([store.address]))
            and not any(own & bases(store.address) for own in loaded)
            for store in (move.access for move in moves if move.access.name != "load")
        )

    def _loops(self) -> Iterator[tuple[Visit, ast.For, list[_Move]]]:
        """The innermost ones that could take several passes at once."""
        inside = defaultdict(list)
        for move in self._moves:
            for loop in _real_loops(move.access):
                inside[loop].append(move)
        for loop, moves in inside.items():
            visit = next(visit for visit in self._visits if loop in visit.before)
            is_innermost = all(_real_loops(move.access)[-1] is loop for move in moves)
            if (
                isinstance(loop, ast.For)
                and is_innermost
                and self._passes_are_independent(visit, loop, moves)
            ):
                yield visit, loop, moves

    def small_passes(self) -> Iterator[Finding]:
        for visit, loop, moves in self._loops():
            compiled = [each for each in self._compiled(moves, self._trials) if each.depth]
            if max((each.passes for each in compiled), default=0) <= _FEW_PASSES:
                continue
            if any(
                t.op == "carried" and t.value not in moves[0].access.loops
                for t in _bounds(visit, loop)
            ):
                continue  # An earlier loop has counted its passes, one at a time too.
            if all(each.elements == 1 for each in compiled):
                count = max(len(self._compiled(moves, [trial])) for trial in self._trials)
                message = (
                    f"this loop moves one element at a time, in {count} scalar loads and stores "
                    "for each pass. No pass needs an earlier one, so take a tile of them at once"
                )
                yield self._finding(visit, loop, moves, message, _TILE, _as_cause(loop))
            elif evidence := self._small_tiles(moves):
                message = (
                    f"each pass of this loop takes a small row: {evidence}. No pass needs an "
                    "earlier one, so take several rows at once, or longer ones"
                )
                sketch = _ROWS.format(first="first")
                yield self._finding(visit, loop, moves, message, sketch, _as_cause(loop))

    def _is_conditional(self, move: _Move, loop: ast.stmt) -> bool:
        """On more than constants, which may be what keeps its address valid."""
        branches = (n for n in ast.walk(loop) if isinstance(n, ast.If | ast.IfExp))
        tests = [move.visit.of[b.test] for b in branches if move.access.call in ast.walk(b)]
        return any(loop in test.loops for test in tests) or loop not in move.visit.before

    def _has_one_pass(self, visit: Visit, loop: ast.stmt) -> bool:
        """As with `n // min(n, C)` passes, where C is the most programs that a grid may have."""
        divisors = (term.args[1] for term in _bounds(visit, loop) if term.op == "div")
        caps = (arg for term in divisors if term.op in CHOICES for arg in term.args)
        values = (
            t.arguments.constants.get(str(cap.value), cap.literal)
            for cap in caps
            for t in self._trials
        )
        return any(isinstance(value, int) and value >= _MANY_PROGRAMS for value in values)

    def repeated_loads(self) -> Iterator[Finding]:
        for move in self._moves:
            access, loops = move.access, _real_loops(move.access)
            if access.name != "load" or not access.address.is_tile or not loops:
                continue
            if isinstance(loops[-1], ast.While) or "volatile" in ast.unparse(access.call):
                continue  # It may be waiting for another program's store.
            if self._has_one_pass(move.visit, loops[-1]):
                continue
            sources, inner = bases(access.address), access.loops[access.loops.index(loops[-1]) :]
            if move.visit.of[access.call].loops.intersection(inner):
                continue
            may_change = not sources or any(not own or own & sources for own in self._written)
            compiled = [each for each in self._compiled([move], self._trials) if each.depth]
            if compiled and not may_change and not self._is_conditional(move, loops[-1]):
                message = (
                    f"every pass of the loop at line {loops[-1].lineno} loads the same "
                    f"{compiled[0].elements:,} elements{self._if_guessed}, and the compiler leaves "
                    "that load in the loop. Load them once, before it"
                )
                if any(map(_has_many_programs, self._launches)):
                    message += (
                        f", and launch at most {CORES} programs, so that each makes many passes"
                    )
                cause = f"the loop at line {loops[-1].lineno}"
                header = move.visit.function.document.lines[loops[-1].lineno - 1].strip()
                sketch = f"once = {ast.unparse(access.call)}\n{header}\n    ..."
                yield self._finding(move.visit, access.call, [move], message, sketch, cause)


def findings(
    changes: Changes, trials: Sequence[Trial], further: Sequence[Trial]
) -> Iterator[Finding]:
    """`further` are the trials of its other autotune configurations."""
    if trials and changes.visits:
        examiner = _Examiner(changes, trials, further)
        yield from examiner.small_programs()
        yield from examiner.small_passes()
        yield from examiner.repeated_loads()
