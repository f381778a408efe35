"""The ranges of a loop's variables, over all of its passes."""

import ast
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autoselect.core.errors import UnsupportedError
from autoselect.kernel.abstract import AbstractRun
from autoselect.kernel.functions import assigned
from autoselect.kernel.range_steps import as_range
from autoselect.kernel.ranges import ONE, ZERO, Range

_ROUNDS_BEFORE_WIDENING = 3


@dataclass(frozen=True)
class Pointer:
    """`offset` is in elements, from any of the arguments in `bases`."""

    bases: frozenset[str]
    offset: Range = ZERO
    #: Of a block pointer.
    strides: tuple[Range, ...] = ()


def _offset(value: Any) -> Range | None:
    return value.offset if isinstance(value, Pointer) else value if type(value) is Range else None


def _with_offset(value: Any, offset: Range) -> Any:
    return replace(value, offset=offset) if isinstance(value, Pointer) else offset


def _orderings(test: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The pairs of a lesser and a greater side that hold wherever the test does."""
    match test:
        case ast.Compare(lesser, [ast.Lt() | ast.LtE()], [greater]):
            yield lesser, greater
        case ast.Compare(greater, [ast.Gt() | ast.GtE()], [lesser]):
            yield lesser, greater
        case ast.BoolOp(ast.And(), parts):
            yield from (pair for part in parts for pair in _orderings(part))
        case ast.BinOp(left, ast.BitAnd(), right):
            yield from (*_orderings(left), *_orderings(right))


class RangeLoops(AbstractRun):
    def loop(self, statement: ast.For | ast.While) -> None:
        """A variable that only has something added to it moves by that at most in each pass."""
        counter, most = self._counter(statement)
        entry, changed = self.variables, assigned(statement.body) & self.variables.keys()
        state, marks = dict(entry), {name: object() for name in changed}
        for rounds in range(_ROUNDS_BEFORE_WIDENING + 4 * len(changed) + 1):
            self.variables = dict(state)
            for name in changed:
                if offset := _offset(state[name]):
                    marked = replace(offset, drift={marks[name]: ZERO})
                    self.variables[name] = _with_offset(state[name], marked)
            if isinstance(statement, ast.For):
                self.assign(statement.target, counter)
            limits = self._assume(statement.test) if isinstance(statement, ast.While) else []
            self.run(statement.body)
            moving = (limit for limit in limits if limit[0] in changed)
            passes = min([most, *(self._passes(entry[n], marks[n], n, end) for n, end in moving)])
            after, reached = dict(state), dict(state)
            for name in changed:
                start, end = _offset(entry[name]), _offset(self.variables[name])
                value = self.variables[name]
                if start and end and (drift := end.drift.get(marks[name])) and passes < math.inf:
                    value = _with_offset(value, start + Range(0, passes) * drift)
                after[name] = self.any_of([state[name], value])
                # Unlike `after`, it is free of the widening, which the test may have undone.
                reached[name] = self.any_of([entry[name], value])
                if rounds >= _ROUNDS_BEFORE_WIDENING:
                    after[name] = self._widened(state[name], after[name])
            if after == state:
                self.variables = self._unmarked(self.variables) | reached
                if isinstance(statement, ast.For):
                    ends = dict.fromkeys(assigned([statement.target]), counter)
                    self.variables = self.merged(self.variables, ends)
                return
            state = after
        raise UnsupportedError("a loop's variables could not be bounded")

    @staticmethod
    def _unmarked(variables: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: _with_offset(value, replace(offset, drift={}))
            if (offset := _offset(value))
            else value
            for name, value in variables.items()
        }

    def _widened(self, before: Any, after: Any) -> Any:
        if type(before) is tuple and type(after) is tuple:
            return tuple(map(self._widened, before, after))
        old, new = _offset(before), _offset(after)
        if old is None or new is None or old == new:
            return after
        low = new.low if new.low == old.low else -math.inf
        high = new.high if new.high == old.high else math.inf
        return _with_offset(after, replace(new, low=low, high=high, drift={}))

    def _counter(self, statement: ast.For | ast.While) -> tuple[Range, float]:
        """The values of a loop's counter, and the most passes that it makes."""
        if not isinstance(statement, ast.For):
            return Range(), math.inf
        call = self.read_call(statement.iter) if isinstance(statement.iter, ast.Call) else None
        if call is None or call.name not in ("range", "static_range", "parallel") or not call.args:
            raise UnsupportedError("it loops over something other than a range")
        bounds = [as_range(bound) for bound in call.args[:3]]
        if call.keywords.keys() & {"arg2", "step"}:
            bounds = [
                bounds[0],
                as_range(call.given(1, "arg2")),
                as_range(call.given(2, "step", ONE)),
            ]
        start, stop, step = (ZERO, *bounds, ONE) if len(bounds) == 1 else (*bounds, ONE)[:3]
        if step.low > 0:
            counter = Range(start.low, max(stop.high - 1, start.low))
        elif step.high < 0:
            counter = Range(min(stop.low + 1, start.high), start.high)
        else:
            return start | stop, math.inf
        counter = replace(counter, is_unsigned=any(bound.is_unsigned for bound in bounds))
        span, least = counter.high - counter.low, min(abs(step.low), abs(step.high))
        return counter, span // least + 1 if span < math.inf else math.inf

    def _assume(self, test: ast.expr) -> list[tuple[str, Range]]:
        """Inside `while i < n`, i is at most n. Gives each such variable with its limit."""
        self.evaluate(test)
        limits = []
        for sides in _orderings(test):
            lesser, greater = (as_range(self.evaluate(side)) for side in sides)
            if (lesser.is_unsigned or greater.is_unsigned) and min(lesser.low, greater.low) < 0:
                continue
            for side, limit in zip(
                sides, (Range(high=greater.high), Range(lesser.low)), strict=True
            ):
                if isinstance(side, ast.Name) and isinstance(self.variables.get(side.id), Range):
                    self.variables[side.id] = self.variables[side.id].within(limit)
                    limits.append((side.id, limit))
        return limits

    def _passes(self, start: Any, mark: object, name: str, limit: Range) -> float:
        """The most that a `while` makes, if each takes this variable towards its limit."""
        step, start = as_range(self.variables[name]).drift.get(mark, Range()), as_range(start)
        if step.high < 0:
            step, start, limit = -step, -start, -limit
        span = limit.high - start.low
        return max(span, 0) // step.low + 1 if step.low > 0 and span < math.inf else math.inf
