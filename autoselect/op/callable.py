"""The object that users call and register variants on."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from autoselect.catalogue import registry, tracing
from autoselect.catalogue.definition import Definition, Function
from autoselect.errors import InputError
from autoselect.native.extension import intercepted
from autoselect.op.dispatcher import OpDispatcher
from autoselect.pointwise.subject import LOOKUP
from autoselect.selection.dispatch import forget_all_plans
from autoselect.triton_internals import is_jit

Jit = TypeVar("Jit")

_RESERVED = ("torch", "original", LOOKUP)


def op_named(name: str) -> "Op":
    """Pickles of earlier releases call this."""
    op: Op = registry.registered_ops()[name]
    return op


def _chain_rule(derivative: Callable[..., Any]) -> Callable[..., Sequence[Tensor]]:
    def backward(grad: Tensor, *operands: Tensor) -> list[Tensor]:
        partials = derivative(*operands)
        return [grad * p for p in (partials if isinstance(partials, tuple | list) else [partials])]

    return backward


@intercepted
class Op:
    """An elementwise function with equivalent Triton variants, of which the best one runs.

    `reference` is the function in torch. It is the incumbent, and in float64 it is the truth.
    `derivative` takes the same arguments and gives the derivative, or a tuple with one for each
    argument; without it, gradients are autograd's of the reference. `atol` is slack of the op's
    own, which the `strict` tolerance ignores.
    """

    def __init__(
        self,
        name: str,
        reference: Function,
        *,
        derivative: Callable[..., Any] | None = None,
        atol: float = 0.0,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InputError(f"an op's name must be printable text, not {name!r}")
        if not callable(reference):
            raise TypeError(f"the reference of {name} must be callable, not {reference!r}")
        if not 0 <= atol < math.inf:
            raise InputError(f"the atol of {name} must be finite and at least 0, not {atol!r}")
        backward = derivative and _chain_rule(derivative)
        self._adopt(Definition(name, reference, reference, atol=float(atol), backward=backward))
        self._token = tracing.token_for(self._definition)

    def _adopt(self, definition: Definition) -> None:
        self.name = definition.name
        self._definition = definition
        self._incumbent = definition.incumbent
        self._dispatcher = OpDispatcher(definition)
        self._shortcuts = self._dispatcher.plans.shortcuts
        registry.register(self)

    def variant(self, jit: Jit) -> Jit:
        """Register a `@triton.jit` function of values under its own name. Returns it unchanged."""
        if not is_jit(jit):
            raise TypeError(
                f"put @{self.name}.variant above @triton.jit: {jit!r} is not a jit function"
            )
        function = jit.fn  # type: ignore[attr-defined]
        definition, name = self._definition, function.__name__
        # The built-in module is what is registering, so it must not be imported again here.
        ours = function.__module__ == f"autoselect.variants.{self.name}"
        known = definition.registered if ours else definition.variants
        if name in _RESERVED or (
            name in known and known[name].fn.__module__ != function.__module__
        ):
            raise InputError(
                f"{self.name} already has a candidate named {name!r}; rename the variant"
            )
        count = function.__code__.co_argcount
        if known and not ours and count != definition.arity:
            raise InputError(
                f"{self.name} takes {definition.arity} arguments, but {name} takes {count}"
            )
        definition.register(jit)
        if not ours:
            forget_all_plans()
        return jit

    def __call__(self, *operands: Any, **keywords: Any) -> Tensor:
        if keywords:
            return self._incumbent(*operands, **keywords)
        if is_dynamo_compiling():
            if all(isinstance(operand, Tensor) for operand in operands):
                return tracing.call(self._token, list(operands))  # type: ignore[no-any-return]
            return self._incumbent(*operands)
        return (self._dispatcher.plan(operands) or self._incumbent)(*operands)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    def __deepcopy__(self, memo: object) -> "Op":
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name, as functions are pickled."""
        return registry.users_op, (self.name,)
