"""Bounds every address that a launch can form, before any trial runs.

Masks are counted on only for an empty tensor, so the bounds may pass the ends of a tensor. The
sandbox pads its copies by that much. A kernel whose addresses cannot be bounded is not tried.
"""

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from autoselect.core.dtypes import dtype_name
from autoselect.core.errors import UnsupportedError
from autoselect.formula.scope import UNKNOWN, JitSource, LiveScope, TritonName, attribute, meaning
from autoselect.kernel import live, ranges
from autoselect.kernel.abstract import Call, flattened
from autoselect.kernel.functions import Function
from autoselect.kernel.range_loops import Pointer, RangeLoops
from autoselect.kernel.range_steps import OPERATORS, TILE_SIZE, as_range, result_of
from autoselect.kernel.ranges import FLAG, ONE, ZERO, Range, single
from autoselect.kernel.sandbox import storage_of, whole_storage

# Their result holds only values of their first argument.
_MOVES = (
    *("trans", "permute", "reshape", "view", "ravel", "broadcast_to", "expand_dims", "flip"),
    *("squeeze", "unsqueeze", "sort", "gather", "extract_slice", "get_element", "multiple_of"),
    *("max_contiguous", "max_constancy", "constexpr", "int", "split", "item"),
)

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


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


def _wrapped(value: Range, operands: list[Any]) -> Range:
    parts = [part for part in flattened((value, *operands)) if type(part) is Range]
    if not any(part.is_unsigned for part in parts):
        return value
    return replace(value if all(part.low >= 0 for part in parts) else Range(), is_unsigned=True)


class _Reach(RangeLoops):
    def __init__(
        self,
        kernel: Function,
        grid: Sequence[int],
        tensors: Mapping[str, torch.Tensor],
        contents: Callable[[str], Range],
    ) -> None:
        super().__init__(kernel)
        self._grid, self._contents = [*map(int, grid), 1, 1], contents
        self._tensors = tensors
        #: Of the expression that is being evaluated.
        self._operands: list[Any] = []
        #: The offsets of each access, by argument.
        self.accesses: dict[str, list[Range]] = {}
        self.written: set[str] = set()

    def either(self, first: Any, second: Any) -> Any:
        if first is None or second is None:  # Triton compiles only one of the two.
            kept = second if first is None else first
            return kept if kept is None or isinstance(kept, Pointer) else Range()
        if isinstance(first, Pointer) and isinstance(second, Pointer):
            strides = tuple(a | b for a, b in zip(first.strides, second.strides, strict=True))
            return Pointer(first.bases | second.bases, first.offset | second.offset, strides)
        if isinstance(first, Range) and isinstance(second, Range):
            return first | second
        return first if first is second else Range()

    def truth(self, test: ast.expr) -> bool | None:
        flag = self._flag(self.evaluate(test))
        return bool(flag.low) if flag.is_single else None

    @staticmethod
    def _flag(value: Any) -> Range:
        return ZERO if value is None else ONE - as_range(value).equals(ZERO)

    def evaluate(self, expression: ast.expr) -> Any:
        """Beside an unsigned integer, a negative one wraps."""
        outer, self._operands = self._operands, []
        value = super().evaluate(expression)
        operands, self._operands = self._operands, outer
        if type(value) is Range:
            value = _wrapped(value, operands)
            if isinstance(expression, ast.Compare) and value.is_unsigned:
                value = FLAG
        outer.append(value)
        return value

    def describe(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value=value):
                return _described(value)
            case ast.Name(id=name):
                return _described(self.function.scope.lookup(name))
            case ast.Attribute(value=inner, attr=name):
                owner = self.evaluate(inner)
                if isinstance(owner, Range | Pointer):
                    return self._attribute(owner, name)
                is_a_type = isinstance(owner, TritonName) and name == "element_ty"
                return owner if is_a_type else _described(attribute(owner, name))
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
                value = (
                    self.enter(helper, call.args, call.keywords) if helper else self._called(call)
                )
                if helper or call.name in ("load", "to", "cast"):
                    self._operands = []  # Its type is not that of its operands.
                return value
        for part in ast.iter_child_nodes(expression):
            if isinstance(part, ast.expr):
                self.evaluate(part)
        return UNKNOWN

    def _attribute(self, owner: Range | Pointer, name: str) -> Any:
        """A pointer's type stands for that of its elements, since no cast gives a pointer."""
        if isinstance(owner, Pointer) and name in ("dtype", "type"):
            dtypes = {dtype_name(self._tensors[base].dtype) for base in owner.bases}
            return TritonName(dtypes.pop()) if len(dtypes) == 1 else UNKNOWN
        if isinstance(owner, Range) and name in ("shape", "numel"):
            self._operands = []
            return TILE_SIZE
        return owner if name in ("T", "value") else UNKNOWN

    def _operated(self, op: type, left: Any, right: Any) -> Any:
        if op is ast.Add and isinstance(right, Pointer):
            left, right = right, left
        if isinstance(left, Pointer) and op in (ast.Add, ast.Sub):
            return replace(left, offset=OPERATORS[op](left.offset, as_range(right)))
        if op in (ast.Is, ast.IsNot):
            is_known = all(x is None or isinstance(x, Pointer) for x in (left, right))
            return single((left is right) == (op is ast.Is)) if is_known else FLAG
        if op in (ast.Eq, ast.NotEq) and isinstance(left, str) and isinstance(right, str):
            return single((left == right) == (op is ast.Eq))
        if left is None and op in (ast.Add, ast.Sub):
            return None
        return OPERATORS[op](as_range(left), as_range(right)) if op in OPERATORS else Range()

    def _is_masked_out(self, call: Call, address: Any) -> bool:
        if call.name not in ("load", "store") or not isinstance(address, Pointer):
            return False
        mask = as_range(call.given(1 if call.name == "load" else 2, "mask"))
        return mask.size == 0 and not address.strides

    def _access(self, address: Any, writes: bool, is_masked_out: bool) -> Range:
        """What may be read there."""
        if address is None:  # Triton does not compile this branch.
            return ZERO
        if not isinstance(address, Pointer):
            raise UnsupportedError("it makes pointers from integers, or in a way that is not known")
        for name in address.bases:
            if not is_masked_out or storage_of(self._tensors[name])[1]:
                self.accesses.setdefault(name, []).append(address.offset)
        self.written |= address.bases if writes else set()
        return functools.reduce(operator.or_, map(self._contents, address.bases))

    def _block(self, call: Call, base: Pointer) -> Pointer:
        strides = tuple(map(as_range, flattened(call.given(2, "strides"))))
        is_pointer = call.name == "make_block_ptr"
        sizes = flattened(call.given(4, "block_shape") if is_pointer else call.given(1, "shape"))
        offset = _sum_of_products(tuple(ZERO | (as_range(size) - ONE) for size in sizes), strides)
        offset += _sum_of_products(call.given(3, "offsets"), strides) if is_pointer else ZERO
        return Pointer(base.bases, base.offset + offset, strides)

    def _called(self, call: Call) -> Any:
        name = call.name
        first = call.args[0] if call.args else next(iter(call.keywords.values()), UNKNOWN)
        if name in ("load", "store") or name.startswith("atomic_"):
            address = call.given(0, "pointer", first)
            held = self._access(address, name != "load", self._is_masked_out(call, address))
            other = call.given(2, "other")
            return held if other is None or name != "load" else held | as_range(other)
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            base = call.given(0, "base")
            return self._block(call, base) if isinstance(base, Pointer) else base
        if name == "advance" and isinstance(first, Pointer):
            moved = _sum_of_products(call.given(1, "offsets"), first.strides)
            return replace(first, offset=first.offset + moved)
        if name == "where":
            return self.any_of([call.given(1, "x"), call.given(2, "y")])
        if name in _MOVES:
            return first
        if any(isinstance(value, Pointer) for value in call.values):
            raise UnsupportedError(f"it gives a pointer to {name or 'an unknown function'}")
        text = call.given(0, "asm")
        if "asm" in name and (not isinstance(text, str) or "[" in text):
            raise UnsupportedError("its inline assembly may address memory")
        return result_of(call, self._grid)


def _contents(tensor: torch.Tensor) -> Range:
    """With 0, which is what padding holds."""
    if tensor.dtype not in (torch.int8, torch.uint8, *_SIGNED, *_SIGNED.values()):
        return FLAG if tensor.dtype == torch.bool else Range()
    is_unsigned = not tensor.dtype.is_signed
    # torch has no minimum of the wider unsigned types.
    values = whole_storage(tensor.detach(), _SIGNED.get(tensor.dtype, tensor.dtype))
    found = Range(int(values.min()), int(values.max())) | ZERO if values.numel() else ZERO
    return _wrapped(replace(found, is_unsigned=is_unsigned), [])


def find_reach(kernel: Function, given: Mapping[str, Any], grid: Any) -> dict[str, list[Range]]:
    """For each tensor, the offsets of each access. Raises UnsupportedError if that is not known."""
    assert isinstance(kernel.scope, LiveScope)
    parameters = inspect.signature(kernel.scope.jit.fn).parameters
    bound = {name: given.get(name, each.default) for name, each in parameters.items()}
    tensors = {name: x for name, x in bound.items() if isinstance(x, torch.Tensor)}
    arguments = {
        name: Pointer(frozenset([name])) if name in tensors else _described(value)
        for name, value in bound.items()
    }
    sizes, written = grid(bound) if callable(grid) else grid, set[object]()
    held = functools.cache(lambda name: _contents(tensors[name]))

    def contents(name: str) -> Range:
        """What the kernel itself writes may be anything when it is read."""
        if storage_of(tensors[name]) in written:
            return Range(is_unsigned=dtype_name(tensors[name].dtype).startswith("uint"))
        return held(name)

    while True:
        run = _Reach(kernel, sizes, tensors, contents)
        run.enter(kernel, [], arguments)
        if (found := {storage_of(tensors[name]) for name in run.written}) <= written:
            return run.accesses
        written |= found
