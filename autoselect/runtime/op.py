"""The object that users call and register variants on."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from autoselect import saved
from autoselect.backends import DEVICE_TYPES
from autoselect.backends.native.extension import intercepted
from autoselect.catalogue import registry, tracing, vendor
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.implementation import Implementation
from autoselect.catalogue.parameters import Constants, is_number, key_for
from autoselect.core.callers import users_line
from autoselect.core.calls import Function, is_intercepted
from autoselect.core.errors import InputError, unknown
from autoselect.core.triton_internals import is_jit, is_launchable
from autoselect.runtime import call_counts
from autoselect.runtime.call_counts import Place
from autoselect.runtime.dispatcher import Dispatcher, forget_all_plans
from autoselect.runtime.op_calls import op_dispatcher
from autoselect.runtime.outside_values import LEAST_ELEMENTS, OutsideValues, may_read_elsewhere
from autoselect.runtime.shortcuts import Shortcuts
from autoselect.selection.recipe import LOOKUP

Jit = TypeVar("Jit")
Torch = TypeVar("Torch", bound=Callable[..., Any])
When = Callable[..., object]

_RESERVED = ("torch", "original", LOOKUP.name)
# A parameter that changes with every call must not start a race with every call.
MAX_PARAMETER_SETS = 16


def _checked_domain(name: str, domain: Any) -> tuple[float, float]:
    is_pair = isinstance(domain, tuple | list) and len(domain) == 2 and all(map(is_number, domain))
    if not is_pair or not domain[0] < domain[1]:
        raise InputError(
            f"the domain of {name} must be (low, high), with low < high, not {domain!r}"
        )
    return float(domain[0]), float(domain[1])


def _chain_rule(derivative: Callable[..., Any]) -> Callable[..., Sequence[Any]]:
    def backward(grad: Tensor, *operands: Any) -> list[Any]:
        partials = derivative(*operands)
        listed = partials if isinstance(partials, tuple | list) else [partials]
        return [None if partial is None else grad * partial for partial in listed]

    return backward


@intercepted
class Op:
    """An elementwise function with equivalent Triton variants, of which the best one runs.

    `reference` is the function in torch. It is the incumbent, and in float64 it is the truth. With
    no variant, it is traced into built-in ops, and their variants are searched. Arguments that are
    numbers are parameters, and are compiled in.

    `derivative` takes the same arguments and gives the derivative, or a tuple with one for each
    argument. `atol` is slack of the op's own, which the `strict` tolerance ignores. `domain` is
    `(low, high)`: a promise that every operand lies there or is NaN. Nothing else is checked.

    >>> import torch
    >>> swish = Op("swish", lambda x, beta=1.0: x * torch.sigmoid(beta * x))
    >>> swish(torch.tensor([-1.0, 2.0]), beta=1.702)
    tensor([-0.1542,  1.9357])
    """

    _outside: OutsideValues | None = None

    def __init__(
        self,
        name: str,
        reference: Function,
        *,
        derivative: Callable[..., Any] | None = None,
        atol: float = 0.0,
        domain: tuple[float, float] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InputError(f"an op's name must be printable text, not {name!r}")
        if not callable(reference):
            raise TypeError(f"the reference of {name} must be callable, not {reference!r}")
        if not 0 <= atol < math.inf:
            raise InputError(f"the atol of {name} must be finite and at least 0, not {atol!r}")
        backward = derivative and _chain_rule(derivative)
        checked = None if domain is None else _checked_domain(name, domain)
        self._adopt(
            Definition(
                name, reference, reference, atol=float(atol), domain=checked, backward=backward
            )
        )
        registry.register(self._definition, self)
        self._token = tracing.token_for(self._definition)
        if may_read_elsewhere(reference):  # The native warm path would not look.
            self._outside = OutsideValues(reference)
            self._shortcuts: Shortcuts = {}

    def _adopt(self, definition: Definition, plainest: Definition | None = None) -> None:
        """`plainest` is the op that a call with tensors alone means, if that is another."""
        self.name = definition.name
        self._definition = definition
        self._incumbent = definition.incumbent
        self._parameters = definition.parameters
        self._argument_count: int | None = None
        self._dispatchers: dict[object, Dispatcher] = {}
        self._plainest = plainest or definition
        self._dispatcher = op_dispatcher(self._plainest)
        self._shortcuts = self._dispatcher.shortcuts

    def _check_name(self, name: str, function: object, earlier: object, what: str) -> None:
        """A function may replace an `earlier` one of its own module, as in a notebook."""
        definition = self._definition
        taken = [*_RESERVED, *definition.variants, *definition.implementations]
        taken += [each.name for each in vendor.BY_NAME.values()]
        is_again = earlier and earlier.__module__ == function.__module__
        if name in taken and not is_again:
            raise InputError(
                f"{self.name} already has a candidate named {name!r}; rename the {what}"
            )

    @overload
    def implementation(
        self, function: Torch, /, *, device: str | None = None, when: When | None = None
    ) -> Torch: ...
    @overload
    def implementation(
        self, /, *, device: str | None = None, when: When | None = None
    ) -> Callable[[Torch], Torch]: ...
    def implementation(
        self, function: Any = None, /, *, device: str | None = None, when: When | None = None
    ) -> Any:
        """Put a torch function through the gate and the race. Returns it unchanged.

        It takes the op's own arguments. `device` is "npu", "cuda" or "cpu". `when` takes the same
        arguments, and says whether the function suits their shapes, strides and dtypes.

        >>> import torch
        >>> cube = Op("cube", lambda x: x**3)
        >>> @cube.implementation(device="cpu")
        ... def by_products(x):
        ...     return x * x * x
        >>> cube(torch.tensor([2.0, 3.0]))
        tensor([ 8., 27.])
        """
        if device not in (None, *DEVICE_TYPES):
            raise unknown("device", str(device), DEVICE_TYPES)
        if not (when is None or callable(when)):
            raise TypeError(f"when must be a function of {self.name}'s arguments, not {when!r}")
        if function is None:
            return functools.partial(self.implementation, device=device, when=when)
        if is_launchable(function) or not callable(function):
            raise TypeError(
                f"@{self.name}.implementation takes a torch function, not {function!r}; "
                "a jit function of values is a variant"
            )
        name = getattr(function, "__name__", "")
        if not name.isidentifier():
            raise InputError(f"an implementation of {self.name} needs a name; write it with def")
        known = self._definition.implementations
        self._check_name(name, function, name in known and known[name].function, "implementation")
        known[name] = Implementation(name, function, device, when)
        forget_all_plans()
        return function

    def variant(self, jit: Jit) -> Jit:
        """Register a `@triton.jit` function of values under its own name. Returns it unchanged."""
        if not is_jit(jit):
            raise TypeError(
                f"put @{self.name}.variant above @triton.jit: {jit!r} is not a jit function"
            )
        function = jit.fn  # type: ignore[attr-defined]
        definition, name = self._definition, function.__name__
        known = definition.variants
        self._check_name(name, function, name in known and known[name].jit.fn, "variant")
        count = function.__code__.co_argcount
        if known and count != definition.argument_count:
            raise InputError(
                f"{self.name} takes {definition.argument_count} arguments, but {name} takes {count}"
            )
        definition.variant(jit)
        self._argument_count = count
        forget_all_plans()
        return jit

    def _dispatcher_for(self, constants: Constants) -> Dispatcher | None:
        """None once there have been too many sets of parameters."""
        key = key_for(constants)
        if key not in self._dispatchers and len(self._dispatchers) < MAX_PARAMETER_SETS:
            op = self._definition.with_constants(constants)
            self._dispatchers[key] = self._dispatcher if op is self._plainest else op_dispatcher(op)
        return self._dispatchers.get(key)

    def _note_skip(self, reason: str = "no kernel takes these arguments") -> None:
        if not is_dynamo_compiling() and call_counts.active:
            call_counts.skip(Place(self.name, location=users_line()), reason)

    def _find(self, dispatcher: Dispatcher, operands: tuple[Any, ...]) -> Function:
        if not (call_counts.active and call_counts.is_listening()):
            return dispatcher.find(operands)
        plan = dispatcher.plan_for(operands)
        call_counts.record(Place(self.name, location=users_line()), plan, operands)
        return plan.run  # type: ignore[no-any-return]

    def _plan(self, arguments: Sequence[Any]) -> tuple[Function | None, tuple[Tensor, ...]]:
        """For the op's own arguments: the kernel that runs, if any, and the operands it takes."""
        operands = tuple(x for x in arguments if isinstance(x, Tensor))
        constants = tuple(x if is_number(x) else None for x in arguments)
        if constants.count(None) != len(operands) or not operands or constants[0] is not None:
            self._note_skip("no kernel takes these arguments, as for a dimension but the last")
            return None, operands
        dispatcher = self._dispatcher_for(constants)
        if dispatcher is None:
            self._note_skip(f"it has had more than {MAX_PARAMETER_SETS} sets of parameters")
            return None, operands
        if self._outside and (reason := self._reason_to_distrust(operands, constants)):
            self._note_skip(reason)
            return None, operands
        run = self._find(dispatcher, operands)
        return None if run is dispatcher.incumbent else run, operands

    def _reason_to_distrust(self, operands: Sequence[Tensor], constants: Constants) -> str | None:
        assert self._outside
        if is_intercepted() or max(map(Tensor.numel, operands)) < LEAST_ELEMENTS:
            return "its reference reads values from elsewhere, and checking them would cost more"
        if self._outside.have_changed(constants):
            return "a value that its reference reads from elsewhere has changed"
        return None

    def __call__(self, *given: Any, **keywords: Any) -> Tensor:
        arguments = self._parameters.completed(given, keywords, self._argument_count)
        if self._outside and is_dynamo_compiling():  # It guards what the reference reads.
            return self._incumbent(*given, **keywords)
        if arguments is not None and is_dynamo_compiling():
            operands = [x for x in arguments if isinstance(x, Tensor)]
            numbers = [x for x in arguments[len(operands) :] if is_number(x)]
            if operands and len(operands) + len(numbers) == len(arguments):
                return tracing.call(self._token, operands, numbers)  # type: ignore[no-any-return]
        elif arguments is not None:
            plan, tensors = self._plan(arguments)
            if plan is not None:
                return plan(*tensors)
        else:
            self._note_skip()
        return self._incumbent(*given, **keywords)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    def __deepcopy__(self, memo: object) -> "Op":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as functions are pickled."""
        return saved.load, ("built-in op" if self._definition.built_in else "user's op", self.name)
