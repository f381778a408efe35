"""GPT-2's gelu: 0.5 x (1 + tanh u), with u = sqrt(2 / pi) (x + 0.044715 x^3)."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG2E, SQRT_2_OVER_PI
from autoselect.variants.polynomials import power_of_two


@triton.jit
def scaled_cubic(x, scale: tl.constexpr):
    """scale * u, with the constants folded."""
    return x * (x * x * (scale * SQRT_2_OVER_PI * 0.044715) + scale * SQRT_2_OVER_PI)


@built_in.gelu_tanh.variant
@triton.jit
def library(x):
    return 0.5 * x * (1 + libdevice.tanh(scaled_cubic(x, 1.0)))


@built_in.gelu_tanh.variant
@triton.jit
def polynomial(x):
    return x / (1 + power_of_two(scaled_cubic(x, -2 * LOG2E), 5))


@built_in.gelu_tanh.variant
@triton.jit
def short_polynomial(x):
    """Degree 3, which is enough for a 16-bit result."""
    return x / (1 + power_of_two(scaled_cubic(x, -2 * LOG2E), 3))
