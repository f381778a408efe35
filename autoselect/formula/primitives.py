"""The closed set of operations that formulas are made of.

Unless its record says otherwise, a primitive `f` is `tl.f` in Triton and `torch.f` in torch. In C
it is `v_f` of the CPU backend's maths.h, or an entry in its `expressions.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autoselect.core.dtypes import FLOATS

# Called with the result's gradient, the result and the arguments, each a `Term`. It gives a
# gradient for each argument, or None for one that has none. A reduction is given the gradient of
# its one value for the row.
Derivative = Callable[..., Sequence[Any]]

REALS = tuple(FLOATS)
NUMBERS = (*REALS, "int32")
BITS = ("int32", "bool")
ANY = (*NUMBERS, "bool")

_LN2 = math.log(2)


@dataclass(frozen=True)
class Primitive:
    arity: int
    #: The dtypes that it computes in.
    takes: tuple[str, ...]
    #: None where only variants use it, since a gradient never comes from a variant.
    derivative: Derivative | None = None
    #: Its sign, if it is an operator. Python and C agree on all of them.
    operator: str | None = None
    commutes: bool = False
    compares: bool = False
    #: Whether it gives one of its arguments, at most with another sign, and so never rounds.
    passes_on: bool = False
    #: Whether a relative error in an argument stays the same size in the result.
    scales: bool = False
    #: For a reduction along the row, the value that changes nothing.
    identity: float | None = None
    #: For a step of model code that no backend has: the same in other primitives, as a `Term`.
    expansion: Callable[..., Any] | None = None
    #: A template that `text.py` fills in, with the arguments by position or as `args`.
    in_triton: str | None = None
    #: A function of the arguments' values.
    in_torch: Callable[..., Any] | None = None
    #: For a hardware form, the instruction. Only NVIDIA's GPUs have it, and only in float32.
    ptx: str | None = None


def _hardware(ptx: str, in_torch: Callable[..., Any]) -> Primitive:
    return Primitive(1, ("float32",), in_triton="{node.op}({0})", in_torch=in_torch, ptx=ptx)


def _function(derivative: Derivative | None = None, **more: Any) -> Primitive:
    return Primitive(1, REALS, derivative, **more)


def _comparison(operator: str) -> Primitive:
    return Primitive(2, NUMBERS, None, operator, commutes=operator in ("==", "!="), compares=True)


def _skipping_nan(wins: Callable[[Any, Any], Any]) -> Primitive:
    def in_torch(a: Any, b: Any) -> Any:  # Not torch.fmax, which lets a signalling NaN through.
        return torch.where(wins(a, b) | b.isnan(), a, b)

    return Primitive(2, NUMBERS, commutes=True, passes_on=True, in_torch=in_torch)


def _keeping_nan(name: str, derivative: Derivative) -> Primitive:
    in_triton = "{tl}." + name + "({args}, propagate_nan={tl}.PropagateNan.ALL)"
    forms = {"in_triton": in_triton, "in_torch": getattr(torch, name)}
    return Primitive(2, NUMBERS, derivative, commutes=True, passes_on=True, **forms)


def _reduction(
    identity: float, derivative: Derivative | None, in_torch: Callable[..., Any]
) -> Primitive:
    """A kernel's source writes it out itself, with its mask. The template is for reports."""
    return _function(derivative, identity=identity, in_triton="{node.op}({0})", in_torch=in_torch)


def _abs(g: Any, y: Any, x: Any) -> list[Any]:
    # A product, not a choice, so that a gradient of NaN stays NaN where the sign is 0.
    return [g * (x > 0).where(1, (x < 0).where(-1, 0))]


def _where(g: Any, y: Any, condition: Any, a: Any, b: Any) -> list[Any]:
    return [None, condition.where(g, 0), condition.where(0, g)]


def _amax(x: Any) -> Any:
    nans = x.compare("ne", x).where(x, 0).apply("sum")
    return nans.compare("ne", nans).where(nans, x.apply("max"))


def _amax_derivative(g: Any, y: Any, x: Any) -> list[Any]:
    is_top = x.compare("eq", y).where(1, 0)
    return [g / is_top.apply("sum") * is_top]


def _first_max_derivative(g: Any, y: Any, x: Any) -> list[Any]:
    is_top, back = x.compare("eq", y) | x.compare("ne", x), -x.column()
    return [back.compare("eq", is_top.where(back, -math.inf).apply("max")).where(g, 0)]


def _at(index: Any, x: Any) -> Any:
    return x.column().compare("eq", index).where(x, 0)


def flat(g: Any, y: Any, x: Any) -> list[Any]:
    """The derivative of a staircase. It is 0 whatever `g` is, and no constant, as Triton needs."""
    return [(g < g).where(g, 0)]


def whole_quotient(a: Any, b: Any) -> Any:
    """Towards 0, and right where a / b itself would round to a whole number."""
    return ((a - a.step("fmod", a, b)) / b + 0.5).apply("floor")


def _of_quotient(g: Any, y: Any, a: Any, b: Any) -> list[Any]:
    is_number = b.node.op == "const" and 2.0**-60 < abs(b.node.value) < 2.0**60
    return [g * (1 / b.node.value) if is_number else g / b, -g * (y / b)]


def _centred(x: Any) -> Any:
    """The first mean is scaled so as not to overflow. Its rounding may be all of a row's spread."""
    rough = x - (x * 2.0**-24).apply("mean") * 2.0**24
    return rough - rough.apply("mean")


def _variance(x: Any, correction: Any) -> Any:
    """A sum of squares overflows before their mean does, so a smaller one is kept beside it."""
    centred, degrees = _centred(x), x.step("sum", 1) - correction
    smaller = centred * 2.0**-16
    squares, smaller_squares = ((value * value).apply("sum") for value in (centred, smaller))
    return (squares < math.inf).where(squares / degrees, smaller_squares / degrees * 2.0**32)


def _variance_derivative(g: Any, y: Any, x: Any, correction: Any) -> list[Any]:
    return [g * 2 / (x.step("sum", 1) - correction) * _centred(x), None]


def _deviation(x: Any, correction: Any) -> Any:
    """Scaled by a power of two, since a variance overflows and vanishes long before its root."""
    top = abs(x).apply("max")
    scale = (top > 2.0**50).where(2.0**-70, (top < 2.0**-30).where(2.0**80, 1))
    return _variance(x * scale, correction).apply("sqrt_rn") / scale


def _deviation_derivative(g: Any, y: Any, x: Any, correction: Any) -> list[Any]:
    share = y.compare("eq", 0).where(0, _centred(x) / y)
    return [g / (x.step("sum", 1) - correction) * share, None]


def _power_derivative(g: Any, y: Any, x: Any, exponent: Any) -> list[Any]:
    slope = exponent * x.step("pow", x, exponent - 1)
    growth = y * x.apply("log")
    return [
        exponent.compare("eq", 0).where(0, g * slope),
        g * x.compare("eq", 0).where((exponent >= 0).where(0, growth), growth),
    ]


PRIMITIVES = {
    "add": Primitive(2, NUMBERS, lambda g, y, a, b: [g, g], "+", commutes=True),
    "sub": Primitive(2, NUMBERS, lambda g, y, a, b: [g, -g], "-"),
    "mul": Primitive(2, NUMBERS, lambda g, y, a, b: [g * b, g * a], "*", True, scales=True),
    "div": Primitive(2, REALS, _of_quotient, "/", scales=True),
    "neg": Primitive(1, NUMBERS, lambda g, y, x: [-g], "-", passes_on=True, scales=True),
    "abs": Primitive(1, NUMBERS, _abs, passes_on=True),
    "fdiv": Primitive(2, REALS, in_torch=torch.div),
    "div_rn": Primitive(2, REALS, _of_quotient, in_torch=torch.div),
    # The vendor's own, since 2^(y log2 x) in float32 makes 10^2 99.99999.
    "pow": Primitive(2, REALS, _power_derivative, in_triton="{library}.pow({args})"),
    "fmod": Primitive(
        2,
        REALS,
        lambda g, y, a, b: [g, -g * whole_quotient(a, b)],
        in_triton="{library}.fmod({args})",
    ),
    "fma": Primitive(3, REALS, in_torch=lambda a, b, c: (a.double() * b + c).to(a.dtype)),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "where": Primitive(3, ANY, _where, passes_on=True),
    # Triton's default gives the other argument of a NaN. The `_nan` forms give NaN, and have the
    # derivative of torch's clamp.
    "maximum": _skipping_nan(torch.gt),
    "minimum": _skipping_nan(torch.lt),
    "maximum_nan": _keeping_nan(
        "maximum", lambda g, y, x, low: [(x >= low).where(g, 0), (x < low).where(g, 0)]
    ),
    "minimum_nan": _keeping_nan(
        "minimum", lambda g, y, x, top: [(x <= top).where(g, 0), (x > top).where(g, 0)]
    ),
    "and": Primitive(2, BITS, None, "&", commutes=True, in_torch=torch.bitwise_and),
    "or": Primitive(2, BITS, None, "|", commutes=True, in_torch=torch.bitwise_or),
    "xor": Primitive(2, BITS, None, "^", in_torch=torch.bitwise_xor),
    "not": Primitive(1, BITS, None, "~", in_torch=torch.bitwise_not),
    "shl": Primitive(2, ("int32",), None, "<<", in_torch=torch.bitwise_left_shift),
    "shr": Primitive(2, ("int32",), None, ">>", in_torch=torch.bitwise_right_shift),
    "exp": _function(lambda g, y, x: [g * y]),
    "exp2": _function(lambda g, y, x: [g * y * _LN2]),
    "log": _function(lambda g, y, x: [g / x]),
    "log2": _function(lambda g, y, x: [g / (x * _LN2)]),
    "sqrt": _function(lambda g, y, x: [g / (2 * y)]),
    "sqrt_rn": _function(in_torch=torch.sqrt),
    "rsqrt": _function(lambda g, y, x: [-0.5 * g * (y * y * y)]),
    "sigmoid": _function(lambda g, y, x: [g * (1 - y) * y]),
    "erf": _function(lambda g, y, x: [g * (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))]),
    "sin": _function(),
    "cos": _function(),
    # PTX's approximate ex2 and rsqrt need no record: Triton compiles `exp2` and `rsqrt` to them.
    "rcp_approx": _hardware("rcp.approx.ftz.f32", torch.reciprocal),
    "lg2_approx": _hardware("lg2.approx.f32", torch.log2),
    "tanh_approx": _hardware("tanh.approx.f32", torch.tanh),
    "floor": _function(),
    "ceil": _function(),
    # The node's `value` names one of LIBRARY.
    "library": _function(in_triton="{library}.{node.value}({0})"),
    "cast": Primitive(1, ANY, lambda g, y, x: [g], in_triton="{0}.to({tl}.{dtype})"),
    "bitcast": Primitive(1, ("float32", "int32"), in_triton="{0}.to({tl}.{dtype}, bitcast=True)"),
    # Its argument, rounded: no multiply-add may reach across it.
    "fence": _function(in_triton="{0}", in_torch=lambda x: x),
    "sum": _reduction(0.0, lambda g, y, x: [g], lambda x: x.sum(-1, True)),
    "mean": _reduction(0.0, lambda g, y, x: [g / x.step("sum", 1)], lambda x: x.mean(-1, True)),
    # As Triton's, it may skip a NaN. `amax` is torch's, which does not.
    "max": _reduction(-math.inf, None, lambda x: x.where(x == x, -math.inf).amax(-1, True)),
    "amax": Primitive(1, REALS, _amax_derivative, identity=-math.inf, expansion=_amax),
    # `x.max(-1).values`, whose gradient goes to the first of several equal values.
    "first_max": Primitive(1, REALS, _first_max_derivative, identity=-math.inf, expansion=_amax),
    # The value in the column that each row's index names.
    "gather": Primitive(
        2,
        REALS,
        lambda g, y, x, index: [_at(index, g), None],
        identity=0.0,
        expansion=lambda x, index: _at(index, x).apply("sum"),
    ),
    # The sum of exp(x - max(x)), found in the same pass as the maximum.
    "sum_exp": _reduction(-math.inf, None, lambda x: (x - x.amax(-1, True)).exp().sum(-1, True)),
    "var": Primitive(2, REALS, _variance_derivative, identity=0.0, expansion=_variance),
    "std": Primitive(2, REALS, _deviation_derivative, identity=0.0, expansion=_deviation),
}

#: The nodes that compute nothing of their own, with what `value` holds for each.
PLACEHOLDERS = {
    "input": "an operand's position",
    "const": "the number",
    "column": "nothing: it is an element's position in its row, as a float",
    "call": "a jit function that could not be read, and that only Triton can run",
    "results": "nothing: its arguments are a kernel's several results",
    "lookup": "nothing: the argument's result is in a table",
    # Only in regions. Lowering removes them.
    "site": "the op whose variant is chosen later",
    "composite": "the `Composite`, which is one step that is made of others",
    "total": "`sum` or `mean`, of all the elements. It becomes the region's extent",
    "scalar": "the step that this number meets, which may round it to 16 bits first",
    # Only in the reading of a user's kernel, which is never printed.
    "leaf": "a serial number for something that is not arithmetic",
    "index": "the subscript's text",
    "converted": "nothing: it hides a cast from the matcher",
}

#: One-argument functions of the vendor's maths library, which each backend finds elsewhere.
LIBRARY = (
    *("tanh", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "erf", "sin", "cos"),
    *("expm1", "log1p", "tan", "atan", "sinh", "cosh", "log10"),
)


def _those(have: Callable[[Primitive], object]) -> tuple[str, ...]:
    return tuple(name for name, primitive in PRIMITIVES.items() if have(primitive))


OPERATORS = _those(lambda p: p.operator)
COMMUTATIVE = _those(lambda p: p.commutes)
COMPARISONS = _those(lambda p: p.compares)
PASSING_ON = _those(lambda p: p.passes_on)
SCALING = _those(lambda p: p.scales)
EXTREMA = _those(lambda p: p.passes_on and p.arity == 2)
HARDWARE = _those(lambda p: p.ptx)
LOGIC = ("and", "or", "xor", "not")
DIVISIONS = ("div", "fdiv", "div_rn")
REDUCTIONS = _those(lambda p: p.identity is not None)
#: Those that Triton has as a function of the same name, and the ones of one float among them.
TRITONS_OWN = _those(lambda p: not (p.operator or p.in_triton or p.expansion))
FUNCTIONS = tuple(
    name for name in _those(lambda p: p.takes == REALS and p.arity == 1) if name in TRITONS_OWN
)
