"""Numbers among an op's arguments, ops with no variant, and domains."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.testing import assert_close

from autoselect import Op, Tolerance, autoselect, configure, decisions, ops, warm
from autoselect.runtime import op as op_callable
from autoselect.selection import storage
from autoselect.selection.store.decision import Miss
from autoselect.tools.warming import jobs, runner
from autoselect.tools.warming.applicability import ThisMachine
from tests.catalogue import outcome
from tests.op.test_users_ops import by_division, op_with

pytestmark = pytest.mark.usefixtures("kernels_win")
X = torch.linspace(-30, 30, 999)


@triton.jit
def sloped(x, slope):
    return tl.where(x > 0, x, x * slope)


@triton.jit
def taylor(x):
    return ((x * (1 / 24) + 1 / 6) * x + 0.5) * x * x + x + 1


def leaky(x, slope=0.1):
    return F.leaky_relu(x, slope)


def test_each_set_of_parameters_is_a_key_of_its_own_however_it_is_written():
    for _ in range(3):
        assert_close(ops.softplus(X), F.softplus(X))
        assert_close(ops.softplus(X, 2, 3), F.softplus(X, 2, 3))
        assert_close(ops.softplus(X, threshold=3.0, beta=2.0), F.softplus(X, 2, 3))
        assert_close(ops.softplus(X, 1, 20), F.softplus(X))
    assert [(d.subject, d.size) for d in decisions() if d.winner != "torch"] == [
        ("softplus", "up to 1024"),
        ("softplus", "up to 1024, beta=2.0, threshold=3.0"),
    ]


def test_lookup_tables_of_two_sets_of_parameters_are_not_mixed_up(favour):
    favour("lookup_table")
    for beta in (1.0, 3.0):
        assert_close(ops.softplus(X.half(), beta), F.softplus(X.half(), beta))
    assert [decision.winner for decision in decisions()] == ["lookup_table"] * 2


def test_users_op_takes_numbers_by_position_by_name_and_by_default():
    op = op_with("leaky", leaky, sloped)
    for _ in range(3):
        assert_close(op(X), F.leaky_relu(X, 0.1))
        assert_close(op(X, 0.25), F.leaky_relu(X, 0.25))
        assert_close(op(X, slope=-2), F.leaky_relu(X, -2))
    assert [decision.winner for decision in decisions()] == ["sloped"] * 3
    assert decisions()[1].formula == "tl.where(x > 0, x, x * 0.25)"
    with pytest.raises(TypeError, match="unexpected keyword argument 'slop'"):
        op(X, slop=1)


def test_users_op_with_a_parameter_is_fused_in_model_code():
    op = op_with("leaky", leaky, sloped)
    assert_close(autoselect(lambda x: op(x, slope=0.25) * x)(X), F.leaky_relu(X, 0.25) * X)
    [decision] = decisions()
    assert (decision.subject, decision.winner) == ("leaky(x0, slope=0.25) * x0", "leaky=sloped")


def test_parameter_that_keeps_changing_stops_being_tuned(monkeypatch):
    monkeypatch.setattr(op_callable, "MAX_PARAMETER_SETS", 2)
    op = op_with("leaky", leaky, sloped)
    for step in range(1, 6):
        assert_close(op(X, step / 8), F.leaky_relu(X, step / 8))
    assert len(decisions()) == 2


def test_miss_is_warmed_with_its_parameters():
    with configure(mode="frozen"):
        ops.softplus(X, 2.0, math.inf)
    wanted, _ = jobs.from_misses(storage.with_cache(lambda cache: cache.all(Miss)), X.device)
    [decision] = runner.run(wanted, X.device, show_progress=False).decisions
    assert decision.size == "up to 1024, beta=2.0, threshold=inf"


def test_op_with_no_variant_searches_those_of_the_ops_in_its_reference():
    op = Op("gated", lambda x, y, scale=2.0: torch.relu(x * scale) / (1 + torch.exp(y)))
    x, y = X.clone().requires_grad_(), X.flip(0).requires_grad_()
    results = op(x, y), torch.relu(x * 2) / (1 + y.exp())
    assert "autoselect::" in results[0].grad_fn.name()
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.sum(), (x, y)) for result in results))
    [decision] = decisions()
    assert (decision.subject, decision.kind) == ("gated", "op")
    assert [pick.partition("=")[0] for pick in decision.winner.split(", ")] == [
        "relu",
        "exp",
        "div",
    ]


def test_traced_form_must_meet_the_ops_own_contract_and_not_only_its_parts(favour):
    favour("exp=polynomial")
    op = Op("compound", lambda x: torch.exp(x / 1024) ** 1024)
    assert_close(op(X), torch.exp(X / 1024) ** 1024, rtol=2e-5, atol=0)
    assert outcome(decisions()[0], "exp=polynomial").status == "rejected"


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (torch.lgamma, "uses lgamma"),
        (lambda x: x.cumsum(-1), "uses cumsum"),
        (lambda x: x.exp().floor(), "uses floor"),
        (lambda x, held=torch.ones(()): x * held, "a tensor that is not an argument"),  # noqa: B008
        (lambda x: x.exp() if x.max() > 0 else x, "cannot be traced"),
    ],
)
def test_reference_that_cannot_be_traced_runs_as_it_is_and_the_report_says_why(reference, reason):
    op, x = Op("untraceable", reference), torch.randn(2**15)
    assert torch.equal(op(x), reference(x))
    assert reason in outcome(decisions()[0], "as_written").reason
    assert torch.equal(autoselect(lambda x: op(x))(X.double()), reference(X.double()))


@pytest.mark.parametrize("reference", [F.softsign, torch.nn.Softsign()], ids=["function", "module"])
@pytest.mark.parametrize("variants", [(), (by_division,)], ids=["traced", "with a variant"])
def test_torchs_call_in_model_code_is_the_op_that_has_it_for_reference(reference, variants):
    op_with("own softsign", reference, *variants)
    module, x = torch.nn.Softsign(), X.clone().requires_grad_()
    assert_close(autoselect(lambda v: module(v))(X), F.softsign(X))
    results = autoselect(lambda v: F.softsign(v * 2) * v)(x), F.softsign(x * 2) * x
    assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))
    assert [d.subject for d in decisions() if d.winner != "torch"] == [
        "own softsign",
        "own softsign(x0 * 2.0) * x0, with the gradient of x0",
    ]


def test_region_trains_through_a_users_derivative_where_the_reference_cannot_be_traced():
    @triton.jit
    def complement(x):
        return 1 - tl.erf(x)

    def slope(x):
        return -2 / math.sqrt(math.pi) * torch.exp(-x * x)

    op = op_with("erfc", torch.erfc, complement, derivative=slope, atol=1e-6)
    x = X.clone().requires_grad_()
    results = autoselect(lambda v: op(v) + 3)(x), torch.erfc(x) + 3
    assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))
    assert "autoselect::" in results[0].grad_fn.name()


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, grad: grad.clamp(-5, 5))


def hooked(x):
    y = x * 1
    if y.requires_grad:
        y.register_hook(lambda grad: grad.clamp(-5, 5))
    return y


@pytest.mark.parametrize("clipped", [Clipped.apply, hooked], ids=["function", "hook"])
def test_backward_pass_of_a_references_own_is_kept(clipped):
    op, x = Op("clipped", lambda v: torch.sigmoid(clipped(v))), torch.zeros(99, requires_grad=True)
    for function in (op, autoselect(lambda v: op(v) * 2)):
        [gradient] = torch.autograd.grad(function(x), x, torch.full_like(x, 1024))
        assert gradient.tolist() == [5.0] * 99


def test_parameter_may_be_used_as_a_python_number_and_keeps_the_sign_of_zero():
    op = Op("scaled", lambda x, d: torch.sigmoid(x) / (math.sqrt(d) if d > 0 else d))
    for d, divisor in [(64.0, 8.0), (0.0, 0.0), (-0.0, -0.0)]:
        assert_close(op(X, d), torch.sigmoid(X) / divisor)
    assert len(decisions()) == 3 and decisions()[0].winner != "torch"


def test_region_with_a_users_op_is_not_taken_for_one_of_another_build():
    op = op_with("leaky", leaky, sloped)
    autoselect(lambda x: op(x) + 1)(X)
    assert ThisMachine().mismatch(decisions()[0]) is None


def test_variant_is_judged_only_inside_the_domain():
    x = torch.tensor([-0.1, 0.03, math.nan])
    for domain in [(-0.1, 0.1), (-0.1, 0.5), None]:
        assert_close(
            op_with("near 0", torch.exp, taylor, domain=domain)(x), x.exp(), equal_nan=True
        )
    assert [d.outcome("taylor").status == "rejected" for d in decisions()] == [False, True, True]


def test_narrow_domain_is_probed_densely_and_nan_still_counts():
    @triton.jit
    def holed(x):
        return tl.where((x > 5000.5) & (x < 5000.502), 0.0, x)

    @triton.jit
    def swallowing(x):
        return tl.maximum(x, 5000.0)

    op = op_with("same", torch.clone, holed, swallowing, domain=(5000, 5001))
    with configure(tolerance=Tolerance(1e-6)):
        op(torch.full((9,), 5000.0))
    assert [c.status for c in decisions()[0].candidates[1:3]] == ["rejected"] * 2


def test_op_with_a_domain_is_not_put_where_the_user_did_not_ask_for_it():
    op_with("bounded erfc", torch.erfc, taylor, domain=(0, 1e-9))
    assert_close(autoselect(lambda x: torch.erfc(x))(X), X.erfc())
    assert [decision.subject for decision in decisions()] == ["erfc(x0)"]


@pytest.mark.parametrize("domain", [(1, 1), (2, 1), (0,), "0,1", (0, math.nan), (None, 1)])
def test_domain_that_is_not_a_range_is_refused(domain):
    with pytest.raises(ValueError, match="the domain of f must be"):
        Op("f", torch.exp, domain=domain)


def test_users_op_keeps_a_name_that_a_later_built_in_has():
    as_released = b"cautoselect.op.callable\nop_named\n(Vsoftplus\ntR."
    with pytest.raises(ValueError, match="needs your own op 'softplus'"):
        pickle.loads(as_released)
    own = op_with("softplus", F.softsign, by_division)
    assert pickle.loads(as_released) is own
    assert pickle.loads(pickle.dumps([own, ops.softplus])) == [own, ops.softplus]
    assert warm("softplus", "fp32", [64], progress=False)[0].winner == "by_division"
    assert_close(autoselect(lambda x: F.softplus(x))(X), F.softplus(X))


def test_users_op_takes_the_name_of_any_built_in_but_not_its_place_in_a_pickle():
    op_with("tanh", F.softsign, by_division)
    [decision] = warm("tanh", "fp32", [64], progress=False)
    assert decision.outcome("by_division")
    assert pickle.loads(b"cautoselect.op.callable\nop_named\n(Vtanh\ntR.") is ops.tanh
    assert pickle.loads(pickle.dumps(ops.tanh)) is ops.tanh
