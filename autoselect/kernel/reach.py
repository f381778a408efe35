"""Bounds every address that a launch can form, before any trial runs.

Masks are not counted on, so the bounds may pass the ends of a tensor. The sandbox pads its copies
by that much. A kernel whose addresses cannot be bounded is not tried.
"""

import ast
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from autoselect.errors import UnsupportedError
from autoselect.formula.scope import UNKNOWN, JitSource, LiveScope, attribute, meaning
from autoselect.kernel import live, ranges
from autoselect.kernel.abstract import AbstractRun, Call, flattened
from autoselect.kernel.functions import Function, assigned
from autoselect.kernel.range_steps import OPERATORS, as_range, result_of
from autoselect.kernel.ranges import FLAG, ONE, ZERO, Range, single
from autoselect.kernel.sandbox import storage_of, whole_storage

# Their result holds only values of their first argument.
_MOVES = (
    *("trans", "permute", "reshape", "view", "ravel", "broadcast_to", "expand_dims", "flip"),
    *("squeeze", "unsqueeze", "sort", "gather", "extract_slice", "get_element", "multiple_of"),
    *("max_contiguous", "max_constancy", "constexpr", "int", "split", "item"),
)
_ROUNDS_BEFORE_WIDENING = 3


@dataclass(frozen=True)
class _Pointer:
    """`offset` is in elements, from any of the arguments in `bases`."""

    bases: frozenset[str]
    offset: Range = ZERO
    #: Of a block pointer.
    strides: tuple[Range, ...] = ()


def _offset(value: Any) -> Range | None:
    return value.offset if isinstance(value, _Pointer) else value if type(value) is Range else None


def _with_offset(value: Any, offset: Range) -> Any:
    return replace(value, offset=offset) if isinstance(value, _Pointer) else offset


def _described(value: object) -> Any:
    """Numbers become ranges. Strings, dtypes, functions and None stand for themselves."""
    value = meaning(value)
    if isinstance(value, tuple):
        return tuple(map(_described, value))
    if isinstance(value, int | np.integer):
        return single(int(value))
    return Range() if isinstance(value, float | np.floating) else value


def _sum_of_products(first: Any, second: Any) -> Range:
    pairs = zip(flattened(first), flattened(second), strict=True)
    return sum((as_range(a) * as_range(b) for a, b in pairs), ZERO)


class _Reach(AbstractRun):
    def __init__(
        self, kernel: Function, grid: Sequence[int], contents: Callable[[str], Range]
    ) -> None:
        super().__init__(kernel)
        self._grid, self._contents = [*map(int, grid), 1, 1], contents
        #: The offsets of each access, by argument.
        self.accesses: dict[str, list[Range]] = {}
        self.written: set[str] = set()

    def either(self, first: Any, second: Any) -> Any:
        if first is None or second is None:  # Triton compiles only one of the two.
            kept = second if first is None else first
            return kept if kept is None or isinstance(kept, _Pointer) else Range()
        if isinstance(first, _Pointer) and isinstance(second, _Pointer):
            strides = tuple(a | b for a, b in zip(first.strides, second.strides, strict=True))
            return _Pointer(first.bases | second.bases, first.offset | second.offset, strides)
        if isinstance(first, Range) and isinstance(second, Range):
            return first | second
        return first if first is second else Range()

    def truth(self, test: ast.expr) -> bool | None:
        flag = self._flag(self.evaluate(test))
        return bool(flag.low) if flag.is_single else None

    @staticmethod
    def _flag(value: Any) -> Range:
        return ZERO if value is None else ONE - as_range(value).equals(ZERO)

    def loop(self, statement: ast.For | ast.While) -> None:
        """A variable that only has something added to it moves by that at most in each pass."""
        counter, passes = self._counter(statement)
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
            else:
                self._assume(statement.test)
            self.run(statement.body)
            after = dict(state)
            for name in changed:
                start, end = _offset(entry[name]), _offset(self.variables[name])
                value = self.variables[name]
                if start and end and (drift := end.drift.get(marks[name])) and passes < math.inf:
                    value = _with_offset(value, start + Range(0, passes) * drift)
                after[name] = self.any_of([state[name], value])
                if rounds >= _ROUNDS_BEFORE_WIDENING:
                    after[name] = self._widened(state[name], after[name])
            if after == state:
                self.variables = self._unmarked(self.variables) | state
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
        return _with_offset(after, Range(low, new.high if new.high == old.high else math.inf))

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
        span, least = counter.high - counter.low, min(abs(step.low), abs(step.high))
        return counter, span // least + 1 if span < math.inf else math.inf

    def _assume(self, test: ast.expr) -> None:
        """Inside `while i < n`, i is below n."""
        self.evaluate(test)
        match test:
            case ast.Compare(ast.Name(id=name), [ast.Lt() | ast.LtE()], [limit]):
                if isinstance(own := self.variables.get(name), Range):
                    high = max(min(own.high, as_range(self.evaluate(limit)).high), own.low)
                    self.variables[name] = replace(own, high=high)

    def describe(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value=value):
                return _described(value)
            case ast.Name(id=name):
                return _described(self.function.scope.lookup(name))
            case ast.Attribute(value=inner, attr=name):
                owner = self.evaluate(inner)
                if isinstance(owner, Range | _Pointer):
                    return owner if name in ("T", "value") else UNKNOWN
                return _described(attribute(owner, name))
            case ast.Subscript(value=inner, slice=index):
                owner, position = self.evaluate(inner), self.evaluate(index)
                if type(owner) is not tuple:
                    return owner
                if as_range(position).is_single and abs(position.low) < len(owner):
                    return owner[position.low]
                return self.any_of(owner) if isinstance(position, Range) else UNKNOWN
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operated(type(op), self.evaluate(left), self.evaluate(right))
            case ast.UnaryOp(op=op, operand=inner):
                value = self.evaluate(inner)
                if isinstance(op, ast.Not):
                    return ONE - self._flag(value)
                return -as_range(value) if isinstance(op, ast.USub) else Range()
            case ast.BoolOp(op=op, values=parts):
                values = [self.evaluate(part) for part in parts]
                if any(as_range(value) | FLAG != FLAG for value in values):
                    return Range()
                return functools.reduce(
                    ranges.larger if type(op) is ast.Or else ranges.smaller, values
                )
            case ast.Call(func=func):
                call = self.read_call(expression)
                helper = self.function.calls.get(expression)
                if not helper and not call.name and isinstance(f := self.evaluate(func), JitSource):
                    assert isinstance(f.scope, LiveScope)
                    helper = live.read_kernel(f.scope.jit)[0]
                return (
                    self.enter(helper, call.args, call.keywords) if helper else self._called(call)
                )
        for part in ast.iter_child_nodes(expression):
            if isinstance(part, ast.expr):
                self.evaluate(part)
        return UNKNOWN

    def _operated(self, op: type, left: Any, right: Any) -> Any:
        if op is ast.Add and isinstance(right, _Pointer):
            left, right = right, left
        if isinstance(left, _Pointer) and op in (ast.Add, ast.Sub):
            return replace(left, offset=OPERATORS[op](left.offset, as_range(right)))
        if op in (ast.Is, ast.IsNot):
            is_known = all(x is None or isinstance(x, _Pointer) for x in (left, right))
            return single((left is right) == (op is ast.Is)) if is_known else FLAG
        if op in (ast.Eq, ast.NotEq) and isinstance(left, str) and isinstance(right, str):
            return single((left == right) == (op is ast.Eq))
        if left is None and op in (ast.Add, ast.Sub):
            return None
        return OPERATORS[op](as_range(left), as_range(right)) if op in OPERATORS else Range()

    def _access(self, address: Any, writes: bool) -> Range:
        """What may be read there."""
        if address is None:  # Triton does not compile this branch.
            return ZERO
        if not isinstance(address, _Pointer):
            raise UnsupportedError("it makes pointers from integers, or in a way that is not known")
        for name in address.bases:
            self.accesses.setdefault(name, []).append(address.offset)
        self.written |= address.bases if writes else set()
        return functools.reduce(operator.or_, map(self._contents, address.bases))

    def _block(self, call: Call, base: _Pointer) -> _Pointer:
        strides = tuple(map(as_range, flattened(call.given(2, "strides"))))
        is_pointer = call.name == "make_block_ptr"
        sizes = flattened(call.given(4, "block_shape") if is_pointer else call.given(1, "shape"))
        offset = _sum_of_products(tuple(ZERO | (as_range(size) - ONE) for size in sizes), strides)
        offset += _sum_of_products(call.given(3, "offsets"), strides) if is_pointer else ZERO
        return _Pointer(base.bases, base.offset + offset, strides)

    def _called(self, call: Call) -> Any:
        name = call.name
        first = call.args[0] if call.args else next(iter(call.keywords.values()), UNKNOWN)
        if name in ("load", "store") or name.startswith("atomic_"):
            held = self._access(call.given(0, "pointer", first), writes=name != "load")
            other = call.given(2, "other")
            return held if other is None or name != "load" else held | as_range(other)
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            base = call.given(0, "base")
            return self._block(call, base) if isinstance(base, _Pointer) else base
        if name == "advance" and isinstance(first, _Pointer):
            moved = _sum_of_products(call.given(1, "offsets"), first.strides)
            return replace(first, offset=first.offset + moved)
        if name == "where":
            return self.any_of([call.given(1, "x"), call.given(2, "y")])
        if name in _MOVES:
            return first
        if any(isinstance(value, _Pointer) for value in call.values):
            raise UnsupportedError(f"it gives a pointer to {name or 'an unknown function'}")
        text = call.given(0, "asm")
        if "asm" in name and (not isinstance(text, str) or "[" in text):
            raise UnsupportedError("its inline assembly may address memory")
        return result_of(call, self._grid)


def _contents(tensor: torch.Tensor) -> Range:
    """With 0, which is what padding holds."""
    if tensor.dtype not in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64):
        return FLAG if tensor.dtype == torch.bool else Range()
    values = whole_storage(tensor.detach(), tensor.dtype)
    return Range(int(values.min()), int(values.max())) | ZERO if values.numel() else ZERO


def find_reach(kernel: Function, given: Mapping[str, Any], grid: Any) -> dict[str, list[Range]]:
    """For each tensor, the offsets of each access. Raises UnsupportedError if that is not known."""
    assert isinstance(kernel.scope, LiveScope)
    parameters = inspect.signature(kernel.scope.jit.fn).parameters
    bound = {name: given.get(name, each.default) for name, each in parameters.items()}
    tensors = {name: x for name, x in bound.items() if isinstance(x, torch.Tensor)}
    arguments = {
        name: _Pointer(frozenset([name])) if name in tensors else _described(value)
        for name, value in bound.items()
    }
    sizes, written = grid(bound) if callable(grid) else grid, set[object]()
    held = functools.cache(lambda name: _contents(tensors[name]))

    def contents(name: str) -> Range:
        """What the kernel itself writes may be anything when it is read."""
        return Range() if storage_of(tensors[name]) in written else held(name)

    while True:
        run = _Reach(kernel, sizes, contents)
        run.enter(kernel, [], arguments)
        if (found := {storage_of(tensors[name]) for name in run.written}) <= written:
            return run.accesses
        written |= found
