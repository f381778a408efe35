"""The precision contract, checked with none of the gate's code."""

import numpy as np
import pytest
import torch

from autoselect import Tolerance, configure, decisions, ops
from autoselect.runtime.op_calls import op_subject_for
from tests.candidates import build
from tests.catalogue import CATALOGUE, DTYPES, outcome

RTOL = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
# The smallest subnormal.
ATOL = {torch.float32: 2**-149, torch.float16: 2**-24, torch.bfloat16: 2**-133}
# Where 1 + erf cancels, e^-x overflows, or x multiplies a subnormal e^x.
TORCHS_OWN_ERROR = {
    **dict.fromkeys(("gelu", "gelu_tanh"), 1e-6),
    **{"sigmoid": 6e-39, "silu": 6e-37, "mish": 2e-43},
}
DEVICES = [
    "cpu",
    *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "npu")),
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 1e-38, 1e-44, 3.4e38, -3.4e38, 6e4, np.inf, -np.inf, np.nan]


def every_value(dtype):
    """All 65,536, or for float32 every 4,093rd bit pattern and a fine grid."""
    if dtype != torch.float32:
        return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    patterns = torch.arange(-(2**31), 2**31, 4093).to(torch.int32).view(torch.float32)
    return torch.cat([patterns, torch.linspace(-130, 130, 200_001), torch.tensor(SPECIAL)])


def probes(name, dtype):
    x = every_value(dtype)
    special = torch.tensor(SPECIAL).to(dtype)
    shuffled = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
    if name == "normalise":
        totals = torch.cat([special, shuffled[:244]])
        return [torch.cat([special.expand(256, -1), shuffled[:65536].view(256, 256)], 1), totals]
    if name in ("div", "minimum", "maximum"):
        pairs = torch.cartesian_prod(special, special)
        return [torch.cat([x, pairs[:, 0]]), torch.cat([shuffled, pairs[:, 1]])]
    return [x]


def within(got, truth, dtype, atol):
    largest = torch.finfo(dtype).max
    close = np.isfinite(truth) & (np.abs(got - truth) <= atol + RTOL[dtype] * np.abs(truth))
    overflowed = np.isinf(got) & (np.sign(got) * truth * (1 + RTOL[dtype]) > largest)
    return close | overflowed | (got == truth) | (np.isnan(got) & np.isnan(truth))


def violations(name, operands, result):
    dtype, (own, true_value) = result.dtype, CATALOGUE[name]
    got, theirs = result.cpu().double().numpy(), own(*operands).double().numpy()
    truth = true_value(*(x.double().numpy() for x in operands))
    good = within(got, truth, dtype, TORCHS_OWN_ERROR.get(name, 0) + ATOL[dtype])
    good &= (got != 0) | (theirs == 0) | (np.abs(truth) < ATOL[dtype])
    if name != "normalise":
        good &= (got == truth) | (theirs != truth)
    return got[~good]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CATALOGUE)
@pytest.mark.parametrize("device", DEVICES)
def test_every_candidate_that_can_win_meets_the_contract(device, name, dtype, favour, tmp_path):
    operands, op = probes(name, dtype), getattr(ops, name)
    placed = [x.to(device) for x in operands]
    favour()
    with np.errstate(all="ignore"):
        assert len(violations(name, operands, op(*placed))) == 0
        [first] = decisions()
        assert first.winner != "torch", "every op has a variant that passes"
        subject = op_subject_for(
            op._definition.usual, [placed[0], placed[1][:, None]] if name == "normalise" else placed
        )
        for built in build(subject, [c.name for c in first.candidates[1:] if c.status == "slower"]):
            [result] = built.run(subject.operands, subject.layout, first.settings)
            assert len(violations(name, operands, result)) == 0, built.candidate.name


@pytest.mark.parametrize(
    ("name", "variant", "reason"),
    [
        ("sigmoid", "exp_ratio", "NaN at x=88.75, expected 1"),
        ("tanh", "exp_ratio", "NaN at x=88.75, expected 1"),
        ("relu", "where_positive", "0 at x=NaN, expected NaN"),
        ("relu", "max_zero", "0 at x=NaN, expected NaN"),
        ("relu", "half_sum", "inf at x=1.70"),
        ("sqrt", "times_rsqrt", "NaN at x=0, expected 0"),
        ("minimum", "builtin", "1 at x=NaN, y=1, expected NaN"),
    ],
)
def test_unsafe_published_form_is_rejected_even_when_fastest(name, variant, reason, favour):
    favour(variant)
    getattr(ops, name)(*[torch.ones(100)] * (2 if name == "minimum" else 1))
    [decision] = decisions()
    assert decision.winner != variant
    assert outcome(decision, variant).status == "rejected"
    assert outcome(decision, variant).reason.startswith(reason)


def test_loose_admits_swallowing_nan_but_not_making_it(favour):
    favour("max_zero", "exp_ratio")
    with configure(tolerance="loose"):
        ops.relu(torch.ones(100))
        ops.sigmoid(torch.ones(100))
    relu, sigmoid = decisions()
    assert (relu.winner, relu.tolerance) == ("max_zero", "loose")
    assert outcome(sigmoid, "exp_ratio").status == "rejected"


def test_strict_keeps_the_sign_of_zero_and_every_last_place(favour):
    favour("polynomial")
    with configure(tolerance="strict"):
        assert ops.tanh(torch.tensor([-0.0])).signbit()
        ops.exp(torch.ones(100))
    assert outcome(decisions()[1], "polynomial").status == "rejected"


def test_custom_tolerance_admits_a_short_polynomial_and_is_never_below_one_ulp(favour):
    favour("short_polynomial")
    with configure(tolerance=Tolerance(1e-3, 1e-30)):
        ops.exp2(torch.ones(100))
    with configure(tolerance=Tolerance(0, 0)):
        ops.sqrt(torch.ones(100))
    assert [decision.winner for decision in decisions()] == ["short_polynomial", "builtin"]


def test_sigmoid_of_minus_twenty_is_not_zero(kernels_win):
    assert ops.sigmoid(torch.tensor([-20.0])).item() == pytest.approx(2.0611536e-9, rel=1e-5)
