"""Whether a call differs from eager's by more than the precision contract explains.

Eager is run again and again, with the result of every inexact step moved at random by as much as
the contract allows that step. A value must lie near the range that this gives, or be nearer to the
float64 result than eager is. Each element is judged alone, so a large one cannot hide a small one.
"""

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from autoselect import configure
from tests.differential.observation import observe

# The range is widened by this factor, since few draws reach its ends.
_WIDENING = 4
_DRAWS = (0, 6, 60)
_RELATIVE = {torch.float32: 1e-5, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}
_ABSOLUTE = {torch.float32: 2.0**-149, torch.float16: 2.0**-24, torch.bfloat16: 2.0**-133}
# The absolute errors that torch has itself.
_OWN_SLACK = {"gelu": 1e-6, "_log_softmax": 1e-6, "sigmoid": 6e-39, "silu": 6e-37, "mish": 2e-43}
_SUMS = {"sum", "mean"}
_SLOPES = {f"{name}_backward" for name in ("tanh", "sigmoid", "silu", "gelu", "mish")}
_SLOPES |= {f"{name}_backward" for name in ("softplus", "elu", "leaky_relu", "hardswish")}
# These cancel inside, so they are taken apart into steps that are each moved.
_TAKEN_APART = {
    "_softmax_backward_data",
    "_log_softmax_backward_data",
    "native_layer_norm_backward",
}
_TAKEN_APART |= {"lerp", "addcmul", "addcdiv", "logsumexp", "binary_cross_entropy_with_logits"}
_TAKEN_APART |= {f"{n}_loss{b}" for n in ("mse", "huber", "smooth_l1") for b in ("", "_backward")}
_NORMS = {"linalg_vector_norm", "norm"}
_INEXACT = {
    *("exp", "exp2", "sigmoid", "tanh", "sqrt", "rsqrt", "log", "log2", "erf", "silu", "gelu"),
    *("log1p", "expm1", "sin", "cos", "softplus", "mish", "elu", "hardswish", "var"),
    *("_softmax", "_log_softmax", "std", "log10", "erfc", "hypot", "logaddexp", "xlogy", "logit"),
    *("tan", "atan", "atan2", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "celu"),
    *("hardsigmoid", "log_sigmoid_forward", "deg2rad"),
    *("div", "reciprocal", "pow", *_SUMS, *_NORMS),
}
# Forward, these must round as eager does. Gradients are computed in another order, and wider.
_ROUNDED_ALIKE = {"add", "sub", "rsub", "mul", "_to_copy"}


def _has_values(x):
    return isinstance(x, torch.Tensor) and x.dtype in _RELATIVE and not x._is_zerotensor()


class _Moved(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self._generator, self._is_backward = torch.Generator().manual_seed(seed), False

    def start_backward(self):
        self._is_backward = True

    def _may_move(self, name, dtype, keywords):
        if name in _INEXACT or "alpha" in keywords:
            return True
        if self._is_backward:
            return name in _ROUNDED_ALIKE or name in _SLOPES
        return (
            name in ("mul", "leaky_relu") and dtype != torch.float32
        )  # A last product keeps more bits.

    def _draw(self, choices, like=None):
        drawn = torch.randint(
            choices, () if like is None else like.shape, generator=self._generator
        )
        return drawn if like is None else drawn.to(like.device)

    def _move(self, result, distance, kept=1):
        moved = (result.double() + (self._draw(3, result) - 1) * distance) * kept
        return result.copy_(torch.where(distance.isfinite() & (distance > 0), moved, result))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, keywords = function.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if name in _TAKEN_APART:
            with self:
                return decomposition_table[function](*args, **keywords)
        if name == "native_layer_norm":
            result, *statistics = function(*args, **keywords)
            size = result.double().abs() + result.double().square().mean(-1, keepdim=True).sqrt()
            slack = _RELATIVE[torch.float32] * size + _RELATIVE.get(result.dtype, 0) * result.abs()
            return self._move(result, slack), *statistics
        first = args[0].abs().double() if args and _has_values(args[0]) else None
        result = function(*args, **keywords)
        if not _has_values(result) or not self._may_move(name, result.dtype, keywords):
            return result
        size, is_exactly_zero = result.abs().double(), result == 0
        if first is not None and name in _SUMS | _NORMS:  # Its terms may cancel.
            size = function(first, *args[1:], **keywords)
        elif first is not None and name != "var":
            is_exactly_zero &= first == 0
            size += first if name in _SLOPES or "alpha" in keywords else 0
        slack = max(_ABSOLUTE[result.dtype], _OWN_SLACK.get(name, 0))
        distance = _RELATIVE[result.dtype] * size + slack * ~is_exactly_zero
        if name in _OWN_SLACK:  # Such an op may give 0 for a result within its slack.
            return self._move(result, distance, (size > slack) | self._draw(4, result).bool())
        return self._move(result, distance)


class _Wide(TorchDispatchMode):
    """A cast changes nothing, so that everything stays in float64."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default and kwargs.get("dtype") in _RELATIVE:
            kwargs = {**kwargs, "dtype": torch.float64}
        return function(*args, **(kwargs or {}))


def _unexplained(ours, eager, exact, moved, is_second_derivative):
    rounding = 2 * _RELATIVE.get(ours.dtype, 1e-15)
    floor, largest = _ABSOLUTE.get(ours.dtype, 0), torch.finfo(ours.dtype).max
    dtype, ours, eager = ours.dtype, ours.double(), eager.double()
    draws = torch.stack([eager, *(x.double() for x in moved)])

    def same(a, b):
        return (a == b) | (a.isnan() & b.isnan())

    # Where a rounding decides between a number and inf or NaN, nothing can be expected.
    is_unstable = (~same(draws, eager) & ~(draws.isfinite() & eager.isfinite())).any(0)
    allowed = _WIDENING * (draws - eager).abs().amax(0) + rounding * eager.abs() + floor
    if is_second_derivative and dtype != torch.float32 and eager.isfinite().any():
        # It reaches an operand by two paths, which are narrowed to 16 bits before they are added.
        allowed += rounding * eager[eager.isfinite()].square().mean().sqrt()
    explained = (
        same(ours, eager) | is_unstable | ((ours - eager).abs() <= allowed) & eager.isfinite()
    )
    if exact is not None:
        eagers_error = (eager - exact).abs().nan_to_num(largest, largest)
        explained |= (ours - exact).abs() <= eagers_error + rounding * exact.abs().clamp(
            max=largest
        )
        explained |= same(ours, exact.to(dtype))
    return ~explained


def differences(ours, function, arguments, order):
    """Between the observation `ours` and the undecorated `function`, in words."""
    with configure(mode="off"):
        eager = observe(function, arguments, order)
        if names := [
            n for n in eager.facts | ours.facts if ours.facts.get(n) != eager.facts.get(n)
        ]:
            return [f"{n}: {ours.facts.get(n)}, and eager has {eager.facts.get(n)}" for n in names]
        exact, moved = {}, []
        for draws in _DRAWS:
            for seed in range(len(moved), draws):
                with _Moved(seed) as mode:
                    moved.append(observe(function, arguments, order, False, mode.start_backward))
            found = []
            for name, value in ours.values.items():
                others = [o.values[name] for o in moved if name in o.values]
                is_second = name.startswith("second")
                wrong = _unexplained(value, eager.values[name], exact.get(name), others, is_second)
                if name.startswith(("gradient", "second")):  # It may be inf where eager's is NaN.
                    wrong &= value.isfinite() | eager.values[name].isfinite()
                if wrong.any():
                    at = tuple(wrong.nonzero()[0].tolist())
                    got, wanted = value[at].item(), eager.values[name][at].item()
                    found.append(
                        f"{name}: {int(wrong.sum())} of {wrong.numel()} differ, such as "
                        f"{got} at {at}, where eager has {wanted}"
                    )
            if not found:
                break
            if not exact:
                with _Wide():
                    exact = observe(function, arguments, order, widen=True).values
        return found
