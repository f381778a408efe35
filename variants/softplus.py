"""log(1 + e^t) / beta for t = beta x, and x itself once t passes the threshold."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from autoselect.catalogue import built_in
from autoselect.variants.polynomials import exponential, lost_in_one_plus


@built_in.softplus.variant
@triton.jit
def library(x, beta, threshold):
    """As torch has it, and so inf between t = 88.7 and a threshold beyond that."""
    t = x * beta
    return tl.where(t > threshold, x, libdevice.log1p(tl.exp(t)) * (1.0 / beta))


@built_in.softplus.variant
@triton.jit
def corrected(x, beta, threshold):
    t = x * beta
    e = tl.exp(t)
    return tl.where(t > threshold, x, (tl.log(1 + e) + lost_in_one_plus(e)) * (1.0 / beta))


@built_in.softplus.variant
@triton.jit
def polynomial(x, beta, threshold):
    """max(t, 0) + log(1 + e^-|t|). That logarithm's argument is narrow, so a polynomial does it."""
    t = x * beta
    e = exponential(-tl.abs(t), 5)
    p = ((-0.0085392061 * e + 0.0440896232) * e - 0.107681701) * e + 0.177452406
    p = (((p * e - 0.244954625) * e + 0.332754797) * e - 0.499974054) * e + 0.999999806
    return tl.where(t > threshold, x, (p * e + tl.where(t > 0, t, 0)) * (1.0 / beta))
