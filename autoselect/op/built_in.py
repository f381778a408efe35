"""The built-in ops' entry points, with torch's signatures. Dynamo traces them to torch's op."""

from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from autoselect.catalogue.definition import Definition, Function
from autoselect.native.extension import intercepted
from autoselect.op.callable import Op
from autoselect.op.dispatcher import OpDispatcher
from autoselect.pointwise.recognition import is_intercepted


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
            self._note_skip()
            return self._incumbent(input, *more, **keywords)
        return (self._dispatcher.plan((input,)) or self._incumbent)(input)


@intercepted
class BinaryOp(BuiltInOp):
    def __call__(self, input: Any, other: Any, **keywords: Any) -> Tensor:
        if keywords or is_dynamo_compiling():
            self._note_skip()
            return self._incumbent(input, other, **keywords)
        return (self._dispatcher.plan((input, other)) or self._incumbent)(input, other)


class OpWithParameters(BuiltInOp):
    """Called like `function`, whose arguments the record's `signature` turns into the op's."""

    def __init__(self, definition: Definition, function: Function) -> None:
        super().__init__(definition)
        self._incumbent, self._signature = function, definition.signature
        names, defaults = self._parameters.names, self._parameters.defaults
        if defaults:
            usual = definition.with_constants(tuple(map(defaults.get, names)))
            self._dispatcher = OpDispatcher(usual)
            self._shortcuts = self._dispatcher.plans.shortcuts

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
