"""The functions that not every device has, in primitives that all have, with their derivatives.

Each is within a few last places over all of float32, with or without fused multiply-adds.
scripts/derive_polynomials.py gives the coefficients.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from autoselect.catalogue import built_in
from autoselect.formula import primitives, tree
from autoselect.formula.terms import Term, composite
from autoselect.formula.tree import Node

_ATAN = (
    *(-0.333331527, 0.199937728, -0.142110553, 0.106660047),
    *(-0.0755221449, 0.0432118634, -0.0163679297, 0.00292069265),
)
_ASIN = (0.166667525, 0.0749529765, 0.0454703755, 0.0241795165, 0.0421663056)
_ERFC = (
    *(1.0, -1.25675572, 0.486378494, 0.213158308, -0.108921952),
    *(-0.0566834457, -0.0825762392, 0.110684447, -0.0104098961, -0.0128095544),
)
_SINH = (1 / 6, 1 / 120, 1 / 5040, 1 / 362880)
# From here on, 1 + x is x.
_HUGE = 2.0**24


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """The constant term comes first."""
    *lower, second, highest = coefficients
    return functools.reduce(lambda sum_, c: sum_ * x + c, reversed(lower), x * highest + second)


def _odd(x: Term, coefficients: Sequence[float]) -> Term:
    """x + c0 x^3 + c1 x^5 and so on."""
    return x + x * (x * x) * _polynomial(x * x, coefficients)


def _bits(x: Term) -> Node:
    return tree.node("bitcast", "int32", [x.node])


def _signed(bits: Node | int, x: Term) -> Term:
    """With the sign of `x`, even if that is a zero."""
    joined = tree.apply("or", tree.apply("and", _bits(x), -(2**31)), bits)
    return Term(tree.node("bitcast", "float32", [joined]), "float32")


def _with_sign_of(size: Term, x: Term) -> Term:
    return _signed(_bits(size), x)


def _larger(a: Term, b: Term | float) -> Term:
    return a.step("maximum_nan", a, b)


def _smaller(a: Term, b: Term | float) -> Term:
    return a.step("minimum_nan", a, b)


def _log1p(x: Term) -> Term:
    """It puts back what 1 + x rounds away."""
    return (1 + x).apply("log") + (abs(x) < 1).where(x - ((1 + x) - 1), 0)


@composite(lambda g, y, x: [None], torch.Tensor.detach)
def detach(x: Term) -> Term:
    return x


@composite(primitives.flat, torch.sign)
def sign(x: Term) -> Term:
    return (x > 0).where(1, (x < 0).where(-1, 0))


def _remainder_derivative(g: Term, y: Term, a: Term, b: Term) -> list[Term]:
    is_one_less = y.compare("ne", a.step("fmod", a, b))
    return [g, -g * (primitives.whole_quotient(a, b) - is_one_less)]


@composite(_remainder_derivative, torch.remainder)
def remainder(a: Term, b: Term) -> Term:
    """It has the sign of b, where fmod has that of a."""
    left = a.step("fmod", a, b)
    return (((left < 0) & (b > 0)) | ((left > 0) & (b < 0))).where(left + b, left)


@composite(lambda g, y, x: [g * (1 + y * y)], torch.tan)
def tan(x: Term) -> Term:
    return x.site(built_in.sin) / x.site(built_in.cos)


@composite(lambda g, y, x: [g / (x * x + 1)], torch.atan)
def atan(x: Term) -> Term:
    is_steep = abs(x) > 1
    angle = _odd(is_steep.where(1 / abs(x), abs(x)), _ATAN)
    return _with_sign_of(is_steep.where(math.pi / 2 - angle, angle), x)


@functools.cache
def _atan2_is_flat_at_the_origin() -> bool:
    """Older releases of torch give it the gradient NaN."""
    with torch.inference_mode(False), torch.enable_grad():
        origin = torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)
        backward: Any = torch.atan2(origin, origin).grad_fn
        return bool(backward(torch.ones_like(origin))[0] == 0)


def _atan2_derivative(g: Term, y: Term, up: Term, across: Term) -> list[Term]:
    length = hypot(up, across)
    shares = [across / length / length, -up / length / length]
    if _atan2_is_flat_at_the_origin():
        shares = [length.compare("eq", 0).where(0, share) for share in shares]
    return [g * share for share in shares]


@composite(_atan2_derivative, torch.atan2)
def atan2(up: Term, across: Term) -> Term:
    low, high = _smaller(abs(up), abs(across)), _larger(abs(up), abs(across))
    of_equals = (low > 0).where(1, 0)  # Two zeros or two infinities have no quotient.
    angle = _odd(low.compare("eq", high).where(of_equals, low / high), _ATAN)
    angle = (abs(up) > abs(across)).where(math.pi / 2 - angle, angle)
    points_left = _signed(0x3F800000, across) < 0
    return _with_sign_of(points_left.where(math.pi - angle, angle), up)


def _asin_of_half_or_whole(x: Term) -> tuple[Term, Term]:
    """Whether |x| > 1/2. If so half of acos|x|, and otherwise asin|x|."""
    is_far = abs(x) > 0.5
    return is_far, _odd(is_far.where(((1 - abs(x)) * 0.5).apply("sqrt_rn"), abs(x)), _ASIN)


@composite(lambda g, y, x: [g * ((1 - x) * (1 + x)).apply("rsqrt")], torch.asin)
def asin(x: Term) -> Term:
    is_far, angle = _asin_of_half_or_whole(x)
    return _with_sign_of(is_far.where(math.pi / 2 - 2 * angle, angle), x)


@composite(lambda g, y, x: [-g * ((1 - x) * (1 + x)).apply("rsqrt")], torch.acos)
def acos(x: Term) -> Term:
    is_far, angle = _asin_of_half_or_whole(x)
    far = (x < 0).where(math.pi - 2 * angle, 2 * angle)
    return is_far.where(far, math.pi / 2 - _with_sign_of(angle, x))


def _half_of_exponentials(size: Term, weight: float) -> Term:
    """(e^size + weight e^-size) / 2, which stays finite a little longer than e^size does."""
    is_large = size > 64
    e = is_large.where(size - 1, size).apply("exp")
    return is_large.where(e * (math.e / 2), 0.5 * e + 0.5 * weight / e)


@composite(lambda g, y, x: [g * cosh(x)], torch.sinh)
def sinh(x: Term) -> Term:
    size = abs(x)
    return _with_sign_of((size < 1).where(_odd(size, _SINH), _half_of_exponentials(size, -1)), x)


@composite(lambda g, y, x: [g * sinh(x)], torch.cosh)
def cosh(x: Term) -> Term:
    return _larger(_half_of_exponentials(abs(x), 1), 1)  # `acosh` of one place less is NaN.


def _log_of_twice_or(size: Term, less_one: Term) -> Term:
    """log(1 + less_one), or log(2 size) where `size` is so large that its square could overflow."""
    is_huge = size > _HUGE
    return _log1p(is_huge.where(size, less_one)) + is_huge.where(math.log(2), 0)


@composite(lambda g, y, x: [g * (x * x + 1).apply("rsqrt")], torch.asinh)
def asinh(x: Term) -> Term:
    less_one = abs(x) + x * x / (1 + (x * x + 1).apply("sqrt_rn"))
    return _with_sign_of(_log_of_twice_or(abs(x), less_one), x)


@composite(lambda g, y, x: [g * ((x - 1) * (x + 1)).apply("rsqrt")], torch.acosh)
def acosh(x: Term) -> Term:
    less_one = (x - 1) + ((x - 1) * (x + 1)).apply("sqrt_rn")
    return (x < 1).where(math.nan, _log_of_twice_or(x, less_one))


@composite(lambda g, y, x: [g / ((1 - x) * (1 + x))], torch.atanh)
def atanh(x: Term) -> Term:
    return _with_sign_of(0.5 * _log1p(2 * abs(x) / (1 - abs(x))), x)


@composite(lambda g, y, x: [g * (-(x * x)).apply("exp") * (-2 / math.sqrt(math.pi))], torch.erfc)
def erfc(x: Term) -> Term:
    size = _smaller(abs(x), 10.1)
    shrink = 2 / (2 + size)
    factor = shrink * _polynomial(0.5 * size * shrink, _ERFC)
    # The rounding of a square would show in its exponential, so most of it is taken exactly.
    short = (size * 256).apply("floor") * (1 / 256)
    rest = _polynomial((short - size) * (short + size), (1, 1, 1 / 2, 1 / 6, 1 / 24))
    tail = factor * rest * (-(short * short)).apply("exp")
    return (x < 0).where(2 - tail, tail)


@composite(lambda g, y, a, b: [g * (a / y), g * (b / y)], torch.hypot)
def hypot(a: Term, b: Term) -> Term:
    """Scaled by a power of two, so that the squares neither overflow nor vanish."""
    size = _larger(abs(a), abs(b))
    scale = (size > 2.0**50).where(2.0**-80, (size < 2.0**-50).where(2.0**100, 1))
    length = ((a * scale) * (a * scale) + (b * scale) * (b * scale)).apply("sqrt_rn") / scale
    is_infinite = abs(a).compare("eq", math.inf) | abs(b).compare("eq", math.inf)
    return is_infinite.where(math.inf, length)


@composite(
    lambda g, y, a, b: [g / (1 + (b - a).apply("exp")), g / (1 + (a - b).apply("exp"))],
    torch.logaddexp,
)
def logaddexp(a: Term, b: Term) -> Term:
    gap = a.compare("eq", b).where(0, abs(a - b))  # Equal infinities have none.
    return _larger(a, b) + _log1p((-gap).apply("exp"))
