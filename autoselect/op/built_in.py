"""The built-in ops' entry points, kept as short as they can be where torch has won.

On a small tensor torch nearly always wins, and then our whole cost is recognising the call.
Sending a call to torch is never wrong, so that test reads only what is cheapest.
"""

from typing import Any

from torch import Tensor, get_num_threads
from torch.compiler import is_dynamo_compiling

from autoselect.op.callable import Op, registry
from autoselect.op.definition import Definition


class BuiltInOp(Op):
    def __init__(self, definition: Definition) -> None:
        definition.built_in = True
        self._adopt(definition)
        self._left_to_torch = self._dispatcher.left_to_torch
        registry[definition.name] = self


class UnaryOp(BuiltInOp):
    def __call__(self, input: Any, *more: Any, **keywords: Any) -> Tensor:
        if more or keywords or is_dynamo_compiling():
            return self._incumbent(input, *more, **keywords)
        if (
            type(input) is Tensor
            and (input.dtype, input.get_device(), get_num_threads(), input.numel())
            in self._left_to_torch
        ):
            return self._incumbent(input)
        return (self._dispatcher.plan((input,)) or self._incumbent)(input)


class BinaryOp(BuiltInOp):
    def __call__(self, input: Any, other: Any, **keywords: Any) -> Tensor:
        if keywords or is_dynamo_compiling():
            return self._incumbent(input, other, **keywords)
        if (
            type(input) is Tensor is type(other)
            and (input.dtype, input.get_device(), get_num_threads(), input.numel(), other.numel())
            in self._left_to_torch
        ):
            return self._incumbent(input, other)
        return (self._dispatcher.plan((input, other)) or self._incumbent)(input, other)


class RowOp(BinaryOp):
    """The second operand has one value for each row of the first."""

    def __call__(self, input: Any, other: Any, **keywords: Any) -> Tensor:
        per_row = other if isinstance(other, (int, float)) else other.unsqueeze(-1)
        return BinaryOp.__call__(self, input, per_row, **keywords)
