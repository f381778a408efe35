"""Whole numerical functions: more maths, reductions at the end, and plain arithmetic."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from autoselect import Op, autoselect, decisions, explain
from autoselect.region.readers import composites
from tests import numerical
from tests.model.test_wider_regions import launches, noise  # noqa: F401
from tests.numerical import STEPS, function_of, with_ties
from tests.torch_versions import IS_TORCH_2_7

QUICK = ("comparisons", "roundings", "decomposed", "idle", "extrema", "rows", "with logits")


def explained(function, *given):
    with explain() as seen:
        result = function(*given)
    return result, seen


def check(function, *given, regions=1, **slack):
    """That kernels ran, and gave eager's result and gradients."""
    result, seen = explained(autoselect(function), *given)
    assert (len(seen.regions), seen.skipped) == (regions, []), str(seen)
    expected = function(*given)
    slack = slack or {"rtol": 1e-4, "atol": 1e-4}
    assert_close(result, expected, check_stride=True, **slack)
    if wanted := [x for x in given if x.requires_grad]:
        grad = noise(*expected.shape, dtype=expected.dtype)
        ours, theirs = (torch.autograd.grad(y, wanted, grad) for y in (result, expected))
        assert_close(ours, theirs, **slack)
    return result, seen


def allocated(call):
    """The size of each allocation, in bytes."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    return [e.self_cpu_memory_usage for e in profile.events() if e.self_cpu_memory_usage > 0]


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in STEPS],
)
def test_steps_are_one_region_with_eagers_values_and_gradients_at_ties(name):
    if name == "circular" and IS_TORCH_2_7:
        pytest.skip("its atan2 has a gradient of NaN at the origin, where ours is 0")
    function, given = function_of(STEPS[name]), [with_ties(70, 77, seed=k) for k in (0, 1)]
    check(function, given[0].requires_grad_(), given[1].requires_grad_(name != "weighted"))


@pytest.mark.parametrize("name", ["quantised", "remainders", "squared error"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_rounded_where_eager_rounds(name, dtype):
    given = [with_ties(70, 77, seed=k, dtype=dtype) for k in (0, 1)]
    exactly = {"rtol": torch.finfo(dtype).eps * (name == "squared error"), "atol": 0}
    check(function_of(STEPS[name]), *given, **exactly)


def test_every_line_of_the_tables_is_tried():
    text = " ".join(STEPS.values())
    lines = [*composites.FUNCTIONS, *composites.LOSSES]
    spelled = (name.replace("arc", "a").replace("log_sigmoid", "logsigmoid") for name in lines)
    assert [name for name in spelled if f"{name}(" not in text] == []


def test_what_is_rounded_has_eagers_very_bits():
    def buckets(x, y):
        return ((x * 0.1 + y) / 0.3).floor() + (x * y - 0.7 > x).float() * (x / y % 0.1)

    x, y = torch.cartesian_prod(torch.arange(300.0), torch.arange(1, 100) / 10).T.contiguous()
    check(buckets, x, y, rtol=0, atol=0)


def test_inexact_step_before_a_rounding_stays_with_torch_and_is_named():
    def decade(x):
        return (x.log() / math.log(10)).floor() * 2 + 1

    x = 10.0 ** torch.arange(9.0).repeat(9)
    result, seen = explained(autoselect(decade), x)
    assert torch.equal(result, decade(x))
    [region], [skipped] = seen.regions, seen.skipped
    assert "log" not in region.formula and "floor" in region.formula
    assert skipped.what == "log" and "`floor` on line" in skipped.reason


def test_detached_value_passes_no_gradient():
    def weighted(x, w):
        return (w * 2).detach().exp() * x.tanh() + x

    x, w = noise(99).requires_grad_(), noise(100)[1:].requires_grad_()
    result, seen = explained(autoselect(weighted), x, w)
    result.sum().backward()
    assert seen.regions and w.grad is None
    assert_close(x.grad, (w.detach() * 2).exp() / x.detach().cosh() ** 2 + 1)


def test_write_through_an_alias_reaches_its_source():
    def function(x):
        t = x * 2
        t.unsqueeze(0).mul_(3)
        return t.exp() + t.detach().add_(1)

    result, seen = explained(autoselect(function), noise(99))
    assert seen.regions
    assert_close(result, function(noise(99)))


@pytest.mark.parametrize(
    ("function", "regions"),
    [
        (lambda x, v: (x * 2).sum(-1).exp() + v, 1),
        (lambda x, v: ((x * 2).sum(-1) + v)[:, None] * x.tanh() + v, 1),
        (lambda x, v: (x + v)[:, None].tanh() * v[:, None, None], 1),
        # Here the sums are broadcast down the columns, and are no row's own.
        (lambda x, v: x.exp() / (x * x).sum(-1) + v, 2),
    ],
)
def test_dropped_and_added_dimensions_keep_their_meaning_on_a_square(function, regions):
    check(function, (noise(9, 9) / 9).requires_grad_(), noise(9).requires_grad_(), regions=regions)


def test_reduced_result_has_eagers_shape_and_order():
    x = noise(3, 5, 1, 40).permute(1, 2, 0, 3)
    check(lambda x: (x * x).sum(-1).sqrt(), x)
    check(lambda x: (x * x).amax(3, keepdim=True) + 1, x)
    check(lambda x: (x * x).mean([0, 1, 2, 3], True), x.transpose(0, 3))


@pytest.mark.parametrize("rows", [5, 300])
def test_gradients_of_broadcast_operands_are_summed(rows):
    given = [noise(rows, 1), noise(70), noise(71)[1:], noise()]
    check(numerical.likelihood, *(x.requires_grad_() for x in given))


def test_expanded_operand_gets_a_gradient_for_each_element():
    check(
        lambda x, w: (x * w).tanh().sum(), noise(99, 40), noise(40).expand(99, 40).requires_grad_()
    )


def test_totals_and_gradients_do_not_depend_on_the_number_of_threads(favour):
    def loss(x, w, s):
        return (x * w + s).square().mean()

    given = [noise(4099, 77), noise(77).requires_grad_(), noise().requires_grad_()]
    selected, found, threads = autoselect(loss), [], torch.get_num_threads()
    try:
        for count in (1, 2, 3, 7):
            torch.set_num_threads(count)
            result, seen = explained(selected, *given)
            assert len(seen.regions) == 1
            found.append([result, *torch.autograd.grad(result, given[1:])])
    finally:
        torch.set_num_threads(threads)
    assert_close(found[1:], found[:-1], rtol=0, atol=0)
    assert_close(found[0][0], loss(*(x.double() for x in given)).float(), rtol=1e-6, atol=0)


def test_mean_of_halves_neither_overflows_nor_loses_its_gradient():
    x = torch.full((2**18,), 200.0, dtype=torch.float16, requires_grad=True)
    result, _ = check(lambda x: F.mse_loss(x, x.detach() * 0.5), x, rtol=2e-3, atol=0)
    assert result == 10_000


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda x, y: F.mse_loss(x.tanh(), y), lambda: [noise(256, 512), noise(257, 512)[1:]]),
        (numerical.likelihood, lambda: [noise(2048, 1), noise(64), noise(65)[1:], noise()]),
        (numerical.chosen_token, lambda: [noise(256, 512), torch.arange(256)]),
    ],
)
def test_no_whole_intermediate_is_written(function, make):
    selected, given = autoselect(function), make()
    assert_close(selected(*given), function(*given))
    assert max(allocated(lambda: selected(*given))) < 2**17


def test_training_writes_only_the_gradient_of_a_value_that_nobody_else_sees():
    def loss(x, weight, tokens):
        return numerical.chosen_token(x @ weight, tokens)

    given = [noise(256, 8), noise(8, 512).requires_grad_(), torch.arange(256)]
    selected = autoselect(loss)
    check(loss, *given)
    selected(*given).sum().backward()
    sizes = allocated(lambda: selected(*given).sum().backward())
    assert sum(size >= 256 * 512 * 4 for size in sizes) == 2  # The logits, and their gradient.


def test_logits_that_the_caller_sees_may_be_overwritten_before_backward():
    def loss(x, weight, tokens):
        logits = x @ weight
        return numerical.chosen_token(logits, tokens).sum(), logits[1:]

    given = [noise(64, 8), noise(8, 99).requires_grad_(), torch.arange(64)]
    (result, logits), seen = explained(autoselect(loss), *given)
    logits.detach().zero_()
    assert seen.regions
    assert_close(*(torch.autograd.grad(y, given[1]) for y in (result, loss(*given)[0])))


@pytest.mark.parametrize("index", [-1, 99, 2**32 + 1])
def test_index_outside_the_row_raises_as_in_eager(index):
    selected, logits, tokens = autoselect(numerical.chosen_token), noise(9, 99), torch.arange(9)
    assert explained(selected, logits, tokens)[1].regions
    tokens[4] = index
    with pytest.raises(RuntimeError, match=f"index {index} is out of bounds"):
        selected(logits, tokens)


def test_gathered_value_ignores_a_masked_neighbour():
    logits, tokens = noise(9, 99), torch.arange(9) * 12
    logits[:, 1::2] = -math.inf
    check(numerical.chosen_token, logits.requires_grad_(), tokens)


@torch.no_grad()
def adam(p, grad, mean, square, rate):
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    p.addcdiv_(mean, square.sqrt().add_(1e-8), value=-rate)


def adams_state():
    return [torch.nn.Parameter(noise(999)), noise(1000)[1:], noise(1001)[2:], noise(999).abs()]


def test_optimisers_update_is_one_kernel_that_writes_three_tensors(launches):  # noqa: F811
    ours, theirs, selected = adams_state(), adams_state(), autoselect(adam)
    for rate in (0.1, 0.05, 0.025):
        selected(*ours, rate), adam(*theirs, rate)
    launches.clear()
    selected(*ours, 0.01), adam(*theirs, 0.01)
    assert launches == [3]
    assert_close(ours, theirs)
    assert [x._version > 0 for x in ours] == [True, False, True, True]


def test_update_of_tensors_that_share_memory_is_eagers():
    selected = autoselect(adam)
    assert explained(selected, *adams_state(), 0.1)[1].regions
    ours, theirs = ([noise(1000).abs(), noise(999)] for _ in range(2))
    for function, (shared, grad) in ((selected, ours), (adam, theirs)):
        function(torch.nn.Parameter(noise(999)), grad, shared[1:], shared[:-1], 0.1)
    assert torch.equal(ours[0], theirs[0])


def test_plain_arithmetic_is_a_region_with_eagers_very_bits():
    _, seen = check(
        lambda old, new: 0.9 * old + 0.1 * new, noise(99), noise(100)[1:], rtol=0, atol=0
    )
    assert (seen.regions[0].subject, seen.regions[0].winner) == ("arithmetic", "as_written")


def test_moving_average_that_is_copied_back_is_one_kernel(launches):  # noqa: F811
    def update(average, new):
        average.copy_(0.9 * average + 0.1 * new)

    ours, theirs, new, selected = noise(99), noise(99), noise(100)[1:], autoselect(update)
    selected(ours, new), launches.clear(), selected(ours, new)
    update(theirs, new), update(theirs, new)
    assert launches == [1] and torch.equal(ours, theirs)


def test_users_op_may_reduce_its_rows():
    unit = Op("unit", lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6))
    length = Op("length", lambda x: x.norm(dim=-1))
    x = noise(3, 9, 70)
    for op, expected in ((unit, F.normalize(x, dim=-1)), (length, (x * x).sum(-1).sqrt())):
        assert_close(op(x), expected)
        assert [d.winner != "torch" for d in decisions() if d.subject == op.name] == [True]
    check(lambda x, y: length(unit(x) - y) * 2, x.requires_grad_(), noise(70))


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x / x.sum(-1, True) * x.shape[-1],
        lambda x: x / x.sum(1, True),
        lambda x: x / x.sum(),
    ],
)
@pytest.mark.filterwarnings("ignore:.*share always runs torch")
def test_users_op_that_depends_on_the_shape_runs_as_written(reference):
    op, x = Op("share", reference), noise(4, 5, 70).abs()
    result, seen = explained(op, x)
    assert torch.equal(result, reference(x)) and seen.skipped and not seen.regions


@pytest.mark.parametrize(
    ("reference", "usual", "other"),
    [
        (lambda x: x / x.norm(dim=1 if x.dim() == 4 else -1, keepdim=True), (9, 70), (2, 3, 4, 70)),
        (lambda x: x / x.norm(dim=-1, keepdim=True) * max(1, x.shape[-1] // 64), (9, 70), (9, 128)),
        (lambda x: x.exp() * (2 if x.dim() == 4 else 1), (9, 70), (2, 3, 4, 70)),
    ],
)
def test_reference_that_reads_the_shape_gets_a_kernel_only_where_it_is_the_same(
    reference, usual, other
):
    op = Op("by_shape", reference)
    for shape in (usual, other):
        result, seen = explained(op, x := noise(*shape))
        assert_close(result, reference(x))
        assert bool(seen.regions) == (shape == usual)
        assert_close(autoselect(lambda x: op(x.tanh()) * 2)(x), reference(x.tanh()) * 2)


def test_users_op_that_clips_by_norm_is_seen_to_reduce():
    def clip(x):
        return x * (5 / x.norm(dim=-1, keepdim=True)).clamp(max=1)

    result, seen = explained(Op("clip", clip), x := noise(9, 70))
    assert_close(result, clip(x))
    assert seen.regions


def test_logit_of_a_saturated_half_is_infinite_as_in_eager():
    x = torch.ones(9, 70, dtype=torch.bfloat16)
    assert torch.equal(autoselect(lambda x: x.logit(1e-6) * 2)(x), x.logit(1e-6))


@pytest.mark.parametrize(
    "step", [lambda x, y: F.selu(x - y), lambda x, y: F.huber_loss(x + 1, y, reduction="none")]
)
def test_second_derivative_at_a_kink_is_eagers(step):
    def second(result):
        [first] = torch.autograd.grad(result.sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)

    x, y = torch.zeros(70, 9, requires_grad=True), torch.zeros(70, 9)
    result, seen = explained(autoselect(lambda x, y: step(x, y).sigmoid()), x, y)
    assert_close(second(result), second(step(x, y).sigmoid()))
    assert seen.regions


def test_weight_larger_than_the_input_is_left_to_torch():
    loss, given = F.binary_cross_entropy_with_logits, (noise(70, 1), noise(70, 1), noise(70))
    with pytest.raises(RuntimeError):
        loss(*given)
    with pytest.raises(RuntimeError):
        autoselect(lambda *given: loss(*given))(*given)


def test_normal_distribution_keeps_its_tail():
    check(lambda x: torch.special.ndtr(x), noise(9, 99).requires_grad_())


def test_gradient_that_cancels_along_a_row_need_be_no_better_than_eagers():
    check(lambda x: (x + 1).std(-1).sigmoid(), noise(70, 9).requires_grad_())


def test_explain_names_the_step_that_ended_a_region_with_its_line():
    def function(x):
        gate = torch.sigmoid(x * 2)
        return gate.cumsum(-1)

    _, seen = explained(autoselect(function), noise(9, 99))
    [region] = seen.regions
    line = function.__code__.co_firstlineno + 2
    assert (region.ended_by.step, region.ended_by.location) == ("cumsum", f"{__file__}:{line}")
    assert "Keep the maths on one side of it" in region.ended_by.advice
    assert "cumsum" in str(seen)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x.exp().sum(0), "only the last dimension"),
        (lambda x: x.exp().T * 2, "moves or converts"),
        (lambda x: x.exp() @ x.T, "matrix products"),
        (lambda x: x.exp().sum().log(), "last step"),
    ],
)
def test_explain_says_what_could_be_done_about_it(function, advice):
    regions = explained(autoselect(function), noise(9, 99))[1].regions
    assert [advice in r.ended_by.advice for r in regions if r.ended_by] == [True]


def test_function_with_no_region_says_why():
    _, seen = explained(autoselect(lambda x: (x * 2).cumsum(-1)), noise(9, 99))
    [skipped] = seen.skipped
    assert skipped.what == "no region"
    assert "`mul`: one step of plain arithmetic" in skipped.reason
    assert "`cumsum`: no kernel computes it" in skipped.reason
