"""softmax, log_softmax and the norms, checked with none of the gate's code."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from autoselect import configure, decisions, ops, warm
from autoselect.runtime.op_calls import op_subject_for
from tests.candidates import build
from tests.catalogue import DTYPES, ROW_OPS, outcome, row_operands
from tests.op.test_precision import ATOL, DEVICES, RTOL

pytestmark = pytest.mark.usefixtures("kernels_win")


def hard_rows(columns, dtype):
    noise = torch.randn(16, columns, generator=torch.Generator().manual_seed(3))
    rows = noise * torch.tensor([1, 9, 1e-3, 300, *[1] * 12])[:, None]
    rows[4] += 2e4
    rows[5] -= 700
    rows[6, columns // 3] = 2418
    rows[7] = 0.7
    rows[8, 1:] = -math.inf
    rows[9, :-1] = -math.inf
    rows[10, ::2] = torch.finfo(dtype).min if dtype == torch.float16 else -1e9
    rows[11] = -math.inf
    rows[12, -1] = math.nan
    rows[13, 0] = math.inf
    rows[14] = torch.linspace(-50, 50, columns)
    return rows.to(dtype)


def assert_meets_the_contract(name, result, operands):
    with np.errstate(all="ignore"):
        truth = torch.from_numpy(ROW_OPS[name][1](*(x.double().numpy() for x in operands)))
    dtype, got = result.dtype, result.cpu().double()
    slack = {"log_softmax": 1e-6, "layer_norm": 1e-5 * truth.square().mean(-1, True).sqrt()}
    allowed = RTOL[dtype] * truth.abs() + ATOL[dtype] + slack.get(name, 0)
    is_same = (got == truth.to(dtype)) | (got.isnan() & truth.isnan())
    assert (is_same | ((got - truth).abs() <= allowed)).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ROW_OPS)
@pytest.mark.parametrize("device", DEVICES)
def test_every_candidate_that_can_win_is_right_on_hard_rows(device, name, dtype):
    operands = [hard_rows(333, dtype), *row_operands(name, (16, 333), dtype)[1:]]
    placed = [x.to(device) for x in operands]
    assert_meets_the_contract(name, ROW_OPS[name][0](ops, *placed), operands)
    [decision] = decisions()
    assert decision.winner != "torch"
    others = [c.name for c in decision.candidates[1:] if c.status == "slower"]
    constants = {"layer_norm": (None, None, None, 1e-5), "rms_norm": (None, None, 1e-6)}
    subject = op_subject_for(
        getattr(ops, name)._definition.with_constants(constants.get(name, (None,))), placed
    )
    for built in build(subject, others):
        [result] = built.run(placed, subject.layout, decision.settings)
        assert_meets_the_contract(name, result, operands)


@pytest.mark.parametrize(
    ("name", "variant", "kind"),
    [
        ("softmax", "unshifted", "a row with a large mean"),
        ("log_softmax", "one_subtraction", "a row with a large mean"),
        ("layer_norm", "one_pass", "a row with a large mean"),
        ("layer_norm", "two_pass", "a row with a large mean"),
    ],
)
def test_unsafe_form_is_rejected_with_its_kind_of_row_even_when_fastest(
    name, variant, kind, favour
):
    favour(variant)
    ROW_OPS[name][0](ops, *row_operands(name, (9, 200)))
    assert outcome(decisions()[0], variant).status == "rejected"
    assert outcome(decisions()[0], variant).reason.endswith(f", in {kind}")


def test_users_variant_that_fails_only_on_masked_rows_is_rejected(favour, monkeypatch):
    definition = ops.softmax._definition
    monkeypatch.setattr(definition, "registered", {})
    monkeypatch.setattr(definition, "_digest", None)

    @ops.softmax.variant
    @triton.jit
    def clamped(x):
        peak = tl.max(x, axis=1, keep_dims=True)
        e = tl.exp(tl.where((peak == -math.inf) & (x == peak), 0.0, x - peak))
        return e / tl.sum(e, axis=1, keep_dims=True)

    favour("clamped")
    x = torch.full((2, 9), -math.inf)
    assert ops.softmax(x, -1).isnan().all()
    assert outcome(decisions()[0], "clamped").reason.endswith("in a row that is all masked")


@pytest.mark.slow
@pytest.mark.parametrize("name", ROW_OPS)
@pytest.mark.parametrize("device", DEVICES)
def test_rows_as_long_as_a_vocabulary_are_right(device, name):
    operands = [hard_rows(200_000, torch.float32)[[1, 4, 7, 9, 14]]]
    operands += row_operands(name, operands[0].shape)[1:]
    result = ROW_OPS[name][0](ops, *(x.to(device) for x in operands))
    assert decisions()[0].winner != "torch"
    assert_meets_the_contract(name, result, operands)


@settings(max_examples=25)
@given(
    st.sampled_from(sorted(ROW_OPS)),
    st.lists(st.integers(1, 4), max_size=3).flatmap(
        lambda outer: st.tuples(st.just(outer), st.permutations(range(len(outer) + 1)))
    ),
    st.sampled_from([1, 2, 70]),
    st.booleans(),
)
def test_any_order_of_dimensions_gives_torchs_values_and_strides(name, outer, columns, is_padded):
    sizes, order = outer
    x, *weights = row_operands(name, (*sizes, columns))
    stored = F.pad(x, (0, 3 * is_padded)).permute(order).contiguous()
    x = stored.permute(np.argsort(order).tolist())[..., :columns]
    ours, theirs = (ROW_OPS[name][0](library, x, *weights) for library in (ops, F))
    assert_close(ours, theirs, check_stride=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ROW_OPS)
def test_first_and_second_derivatives_match_torch(name):
    def derivatives(library):
        operands = [x.requires_grad_() for x in row_operands(name, (3, 5, 40))]
        result = ROW_OPS[name][0](library, *operands)
        loss = (result * torch.linspace(-1, 2, 40)).square().sum()
        plain = torch.autograd.grad(loss, operands, retain_graph=True)
        first = torch.autograd.grad(loss, operands, create_graph=True)
        return result, plain, torch.autograd.grad(sum((g**2).sum() for g in first), operands)

    result, *ours = derivatives(ops)
    assert "autoselect::" in result.grad_fn.name()
    assert_close(ours, list(derivatives(F)[1:]), rtol=2e-4, atol=1e-3)


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x, w: lib.softmax(x, dim=0),
        lambda lib, x, w: lib.softmax(x.half(), 1, dtype=torch.float32),
        lambda lib, x, w: lib.log_softmax(input=x, dim=-1, dtype=torch.bfloat16),
        lambda lib, x, w: lib.layer_norm(x, [40]),
        lambda lib, x, w: lib.layer_norm(x, (40,), bias=w, eps=0.5),
        lambda lib, x, w: lib.layer_norm(x, (40,), w, eps=0.5),
        lambda lib, x, w: lib.layer_norm(x, (6, 40)),
        lambda lib, x, w: lib.layer_norm(x[0], (40,), w, w),
        lambda lib, x, w: lib.layer_norm(x, (40,), w[0].expand(40)),
        lambda lib, x, w: lib.rms_norm(x * 1e-3, (40,)),
        lambda lib, x, w: lib.rms_norm(x.bfloat16() * 1e-3, (40,), w.bfloat16()),
        lambda lib, x, w: lib.softmax(x[:0], -1),
        lambda lib, x, w: lib.softmax(x[0, 0], -1),
    ],
)
def test_each_way_of_calling_gives_torchs_result_when_cold_and_when_warm(call):
    x, weight, _ = row_operands("layer_norm", (6, 40))
    for _ in range(3):
        assert_close(call(ops, x, weight), call(F, x, weight))


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x: lib.softmax(x, 2),
        lambda lib, x: lib.softmax(x.long(), -1),
        lambda lib, x: lib.layer_norm(x, (39,)),
        lambda lib, x: lib.layer_norm(x, (40,), x[0, :1]),
        lambda lib, x: lib.layer_norm(x, (40,), x),
        lambda lib, x: lib.layer_norm(x, 40),
        lambda lib, x: lib.rms_norm(x, (40,), 2.0),
    ],
)
def test_wrong_call_raises_what_torch_raises(call):
    x = torch.randn(6, 40)
    with pytest.raises((RuntimeError, IndexError, TypeError)) as theirs:
        call(F, x)
    with pytest.raises(theirs.type) as ours:
        call(ops, x)
    assert str(ours.value) == str(theirs.value)


def test_warming_a_row_op_serves_its_plain_call_when_frozen():
    [warmed] = warm("log_softmax", "bf16", ["32x1000"], progress=False)
    with configure(mode="frozen"):
        ops.log_softmax(torch.randn(30, 900).bfloat16(), dim=1)
    assert decisions() == [warmed] and warmed.winner != "torch"
