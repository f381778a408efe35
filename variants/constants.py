"""Constants for the variants. Triton compiles a global only if it is a constexpr."""

import triton.language as tl

LN2 = tl.constexpr(0.6931471805599453)
LOG2E = tl.constexpr(1.4426950408889634)
LOG10E = tl.constexpr(0.4342944819032518)
SQRT_HALF = tl.constexpr(0.7071067811865476)
SQRT_2_OVER_PI = tl.constexpr(0.7978845608028654)
SMALLEST_NORMAL = tl.constexpr(2.0**-126)
TWO_TO_MINUS_32 = tl.constexpr(2.0**-32)
