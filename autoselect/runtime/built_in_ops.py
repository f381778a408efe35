"""The built-in ops' entry points, with torch's signatures. Dynamo traces them to torch's op."""

from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from autoselect.backends.native.extension import intercepted
from autoselect.catalogue.definition import Definition
from autoselect.core.calls import Function, is_intercepted
from autoselect.runtime.op import Op


class BuiltInOp(Op):
    def __init__(self, definition: Definition) -> None:
        self._adopt(definition)


@intercepted
class UnaryOp(BuiltInOp):
    def __call__(self, input: Any, *more: Any, **keywords: Any) -> Tensor:
        if more or keywords or is_dynamo_compiling():
            self._note_skip()
            return self._incumbent(input, *more, **keywords)
        return self._find(self._dispatcher, (input,))(input)


@intercepted
class BinaryOp(BuiltInOp):
    def __call__(self, input: Any, other: Any, **keywords: Any) -> Tensor:
        if keywords or is_dynamo_compiling():
            self._note_skip()
            return self._incumbent(input, other, **keywords)
        return self._find(self._dispatcher, (input, other))(input, other)


class OpWithParameters(BuiltInOp):
    """Called like `function`, whose arguments the record's `signature` turns into the op's."""

    def __init__(self, definition: Definition, function: Function) -> None:
        names, defaults = definition.parameters.names, definition.parameters.defaults
        usual = definition.with_constants(tuple(map(defaults.get, names))) if defaults else None
        self._adopt(definition, usual)
        self._incumbent, self._signature = function, definition.signature

    def __call__(self, *given: Any, **keywords: Any) -> Tensor:
        plan = None
        if not is_dynamo_compiling() and not is_intercepted():
            # torch says better what is wrong, as with a nested tensor, which has no shape.
            with suppress(TypeError, AttributeError, RuntimeError):
                plan, operands = self._plan(self._signature(*given, **keywords) or ())
        return self._incumbent(*given, **keywords) if plan is None else plan(*operands)


@intercepted
class OpWithDefaults(OpWithParameters):
    """One that may be called with its operand alone, which the native warm path then serves."""


class ByRowOp(BinaryOp):
    """The second operand has one value for each row of the first."""

    def __call__(self, input: Any, other: Any, **keywords: Any) -> Tensor:
        per_row = other if isinstance(other, (int, float)) else other.unsqueeze(-1)
        return BinaryOp.__call__(self, input, per_row, **keywords)
