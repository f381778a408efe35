"""Python's numbers in a trace. One that varies becomes a symbol, which must still act as it did."""

import math
import operator
import pkgutil
import re
from contextlib import nullcontext
from typing import Any

from autoselect.core import torch_internals
from autoselect.model.break_internals import break_graph
from autoselect.model.patch_internals import VARIABLES, Change, Method, add_guard, replaced

# How Dynamo names an argument of the traced frame, an item of one, or a NumPy scalar's number.
_ARGUMENT = re.compile(r"L\['\w+'\](\[[^\]]+\])*(\.item\(\))?")
_FORMATTED = "Formatting a number"


def _is_a_symbol(variable: Any) -> bool:
    return isinstance(variable, pkgutil.resolve_name(f"{VARIABLES}.tensor:SymNodeVariable"))


def _float_arguments_as_symbols(wrap: Method) -> Method:
    """Dynamo would write the first value into the graph, and from there it would reach a key."""
    config = torch_internals.dynamo().config
    history = pkgutil.resolve_name("torch._dynamo.pgo")

    def has_varied(*_: Any, **__: Any) -> Any:
        return history.FrameStateSizeEntry(scalar=history.auto_dynamic)

    def wrap_float(builder: Any, value: float) -> Any:
        if not (config.automatic_dynamic_shapes and _ARGUMENT.fullmatch(builder.name)):
            return wrap(builder, value)
        with replaced(f"{VARIABLES}.builder", "process_automatic_dynamic", lambda _: has_varied):
            return wrap(builder, value)

    return wrap_float


def _floats_in_the_outermost_graph(wrap: Method) -> Method:
    """A float that is first read inside a checkpoint would exist only there, but be used after."""

    def wrap_float(builder: Any, value: float) -> Any:
        tracers = builder.tx.output.tracers
        tracers.append(tracers[0])
        try:
            return wrap(builder, value)
        finally:
            tracers.pop()

    return wrap_float


def _special_value(number: object) -> str | None:
    is_special = isinstance(number, float) and (number == 0 or not math.isfinite(number))
    return repr(number) if is_special else None


def _special_floats_apart(wrap: Method) -> Method:
    """A symbol is taken to be finite, and to divide. A constant's guard takes -0.0 for 0.0."""
    config = torch_internals.dynamo().config
    guards = pkgutil.resolve_name("torch._dynamo.guards")

    def wrap_float(builder: Any, value: float) -> Any:
        traced = _special_value(value)

        def add(guard_builder: Any, guard: Any) -> None:
            add_guard(
                guard_builder.get_guard_manager(guard).add_lambda_guard,
                lambda number: _special_value(number) == traced,
                f"{guard.name} is {traced or 'finite and not zero'}",
            )

        # No symbol can stand for a negative zero.
        with config.patch(specialize_float=True) if traced == "-0.0" else nullcontext():
            variable = wrap(builder, value)
        if value == 0 or _is_a_symbol(variable):
            guards.install_guard(builder.source.make_guard(add))
        return variable

    return wrap_float


def _keeping_types(extreme: Method) -> Method:
    """With a symbol, `max(1, 0.5)` would be a float."""

    def choose(builtin: Any, tracer: Any, first: Any, second: Any) -> Any:
        pair = [second, first]
        if any(map(_is_a_symbol, pair)) and {x and x.python_type() for x in pair} == {int, float}:
            order = type(builtin)(operator.gt if builtin.fn is max else operator.lt)
            beats = order.call_function(tracer, pair, {})
            is_second = beats.evaluate_expr() if _is_a_symbol(beats) else beats.as_python_constant()
            return second if is_second else first
        return extreme(builtin, tracer, first, second)

    return choose


def _in_f_strings(format_value: Method) -> Method:
    """Dynamo would format a symbol's text, or give the number itself if that is an input."""

    def format_in_python(tracer: Any, spec: Any, flags: int) -> None:
        value = tracer.stack[-1]
        if _is_a_symbol(value) and (value.source or spec.as_python_constant()):
            break_graph(_FORMATTED)
        format_value(tracer, spec, flags)

    return format_in_python


def _in_format(call: Method) -> Method:
    """Dynamo takes `format(x, spec)` for `str(x).format(spec)`."""

    def builtin(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if variable.fn is format and len(args) > 1:
            break_graph(_FORMATTED)
        return call(variable, tracer, args, kwargs)

    return builtin


def _as_keys(are_equal: Method) -> Method:
    """Torch 2.7 takes 2 and 2.0 for different keys."""
    numbers = {bool, int, float}
    return lambda a, b: a == b if {type(a), type(b)} <= numbers else are_equal(a, b)


CHANGES: list[Change] = [
    *(
        (f"{VARIABLES}.builder:VariableBuilder", "wrap_symfloat", change)
        for change in (
            _float_arguments_as_symbols,
            _floats_in_the_outermost_graph,
            _special_floats_apart,
        )
    ),
    (f"{VARIABLES}:BuiltinVariable", "_call_min_max_binary", _keeping_types),
    (f"{VARIABLES}:BuiltinVariable", "call_function", _in_format),
    (f"{VARIABLES}.dicts:ConstDictVariable._HashableTracker", "_eq_impl", _as_keys),
    ("torch._dynamo.symbolic_convert:InstructionTranslatorBase", "_format_value", _in_f_strings),
]
