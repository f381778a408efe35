"""The built-in ops' entry points, with torch's signatures. Dynamo traces them to torch's op."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from autoselect.catalogue.definition import Definition
from autoselect.native.extension import intercepted
from autoselect.op.callable import Op


class BuiltInOp(Op):
    def __init__(self, definition: Definition) -> None:
        definition.built_in = True
        self._adopt(definition)
        self.__module__ = "autoselect.ops"

    def __reduce__(self) -> str:
        return self.name


@intercepted
class UnaryOp(BuiltInOp):
    def __call__(self, input: Any, *more: Any, **keywords: Any) -> Tensor:
        if more or keywords or is_dynamo_compiling():
            return self._incumbent(input, *more, **keywords)
        return (self._dispatcher.plan((input,)) or self._incumbent)(input)


@intercepted
class BinaryOp(BuiltInOp):
    def __call__(self, input: Any, other: Any, **keywords: Any) -> Tensor:
        if keywords or is_dynamo_compiling():
            return self._incumbent(input, other, **keywords)
        return (self._dispatcher.plan((input, other)) or self._incumbent)(input, other)


class ByRowOp(BinaryOp):
    """The second operand has one value for each row of the first."""

    def __call__(self, input: Any, other: Any, **keywords: Any) -> Tensor:
        per_row = other if isinstance(other, (int, float)) else other.unsqueeze(-1)
        return BinaryOp.__call__(self, input, per_row, **keywords)
