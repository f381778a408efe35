"""NumPy's values in a trace. Dynamo would make a scalar an array, and take an array for a constant.

So any look at one breaks the graph. A scalar, such as a scale or an epsilon, is spared that where
torch takes it for a Python number, and where NumPy itself can compute with it while tracing.
"""

import math
import operator
import pkgutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from autoselect.model.break_internals import break_graph
from autoselect.model.patch_internals import VARIABLES, Change, Method

TITLE = "A NumPy value"
_SCALARS = (np.float64, np.float32, np.int64, np.int32)
_OPERATORS = {
    getattr(operator, prefix + name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    for prefix in ("", "i")
} | {operator.neg}
_MATHS = (math.sqrt, math.exp, math.log, math.log2, math.pow, math.sin, math.cos, math.tanh)


def _dynamos(name: str) -> Any:
    return pkgutil.resolve_name(f"torch._dynamo.{name}")


def _refusing(wrap: Method) -> Method:
    def refuse(builder: Any, value: object) -> Any:
        if issubclass(type(value), np.ndarray | np.generic):
            break_graph(TITLE)
        return wrap(builder, value)

    return refuse


def _unread(variable: Any) -> object:
    """Dynamo's variables are lazy, and one that holds a NumPy value stays so."""
    is_lazy = type(variable).__name__ == "LazyVariableTracker" and not variable.is_realized()
    return variable.peek_value() if is_lazy else None


def _scalar_in(variable: Any) -> Any:
    return value if type(value := _unread(variable)) in _SCALARS else None


def _holds_a_scalar(variable: Any) -> bool:
    """Or is a tuple with one, such as a shape."""
    variable = variable.realize() if type(_unread(variable)) is tuple else variable.unwrap()
    items = variable.items if type(variable).__name__ == "TupleVariable" else [variable]
    return any(_scalar_in(each) is not None for each in items)


def _as_number(tracer: Any, variable: Any) -> Any:
    """A scalar's `item()`, with the guards of any other Python number."""
    if not _holds_a_scalar(variable):
        return variable
    if (scalar := _scalar_in(variable)) is None:
        items = [_as_number(tracer, each) for each in variable.items]
        return _dynamos("variables:TupleVariable")(items)
    build = _dynamos("variables:VariableTracker").build
    if not (source := variable.source):
        return build(tracer, scalar.item())
    # Asked twice for one float that varies, torch 2.10 would give a float64 tensor.
    built = vars(tracer.output).setdefault("autoselect_numbers", {})
    if source not in built:
        guards = _dynamos("guards")
        guards.install_guard(source.make_guard(guards.GuardBuilder.TYPE_MATCH))
        item = guards.CallFunctionNoArgsSource(guards.AttrSource(source, "item"))
        built[source] = build(tracer, scalar.item(), item)
    return built[source]


def _has_a_tensor(variables: Sequence[Any]) -> bool:
    tensor = _dynamos("variables:TensorVariable")
    return any(not _holds_a_scalar(each) and isinstance(each, tensor) for each in variables)


def _computed(tracer: Any, function: Method, variables: Sequence[Any]) -> Any:
    """By NumPy, now. None unless each operand is a constant, and nothing would be warned of."""
    with suppress(NotImplementedError, ArithmeticError, TypeError, ValueError):
        numbers = [_as_number(tracer, each).as_python_constant() for each in variables]
        if not all(type(number) in (int, float) for number in numbers):
            return None
        scalars = map(_scalar_in, variables)
        with np.errstate(all="raise"):
            result = function(
                *(x if s is None else s for x, s in zip(numbers, scalars, strict=True))
            )
        if type(result) in _SCALARS:
            unread = _dynamos("variables.lazy:LazyCache")(
                result, _dynamos("source:ConstantSource")("_")
            )
            return _dynamos("variables:LazyVariableTracker")(unread)
    return None


def _on_numbers(call: Method, variable: Any, tracer: Any, *rest: Any) -> Any:
    *name, args, kwargs = rest
    numbers = {key: _as_number(tracer, each) for key, each in kwargs.items()}
    return call(variable, tracer, *name, [_as_number(tracer, each) for each in args], numbers)


def _in_builtins(call: Method) -> Method:
    def builtin(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if any(_scalar_in(each) is not None for each in args):
            is_an_operator = variable.fn in _OPERATORS
            is_a_range = variable.fn is range and not any(
                isinstance(_scalar_in(each), np.floating) for each in args
            )
            if (
                variable.fn in (float, int)
                or is_a_range
                or (is_an_operator and _has_a_tensor(args))
            ):
                return _on_numbers(call, variable, tracer, args, kwargs)
            if is_an_operator and (result := _computed(tracer, variable.fn, args)) is not None:
                return result
        return call(variable, tracer, args, kwargs)

    return builtin


def _in_torchs_functions(call: Method) -> Method:
    def function(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        # Without a tensor, as in `torch.tensor`, the scalar's own dtype may count.
        if any(map(_holds_a_scalar, given)) and (variable.value in _MATHS or _has_a_tensor(given)):
            return _on_numbers(call, variable, tracer, args, kwargs)
        return call(variable, tracer, args, kwargs)

    return function


def _in_tensors_methods(call: Method) -> Method:
    def method(variable: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name != "__setattr__" and any(map(_holds_a_scalar, [*args, *kwargs.values()])):
            return _on_numbers(call, variable, tracer, name, args, kwargs)
        return call(variable, tracer, name, args, kwargs)

    return method


def _in_numpys_functions(call: Method) -> Method:
    def function(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        is_plain = isinstance(variable.value, np.ufunc) and not kwargs
        result = _computed(tracer, variable.value, args) if is_plain else None
        return call(variable, tracer, args, kwargs) if result is None else result

    return function


CHANGES: list[Change] = [
    (f"{VARIABLES}.builder:VariableBuilder", "_wrap", _refusing),
    (f"{VARIABLES}:BuiltinVariable", "call_function", _in_builtins),
    (f"{VARIABLES}:TorchInGraphFunctionVariable", "call_function", _in_torchs_functions),
    (f"{VARIABLES}:TensorVariable", "call_method", _in_tensors_methods),
    (f"{VARIABLES}.misc:NumpyVariable", "call_function", _in_numpys_functions),
]
