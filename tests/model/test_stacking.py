"""Our kernels inside another compiler's graph."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from autoselect import AutoselectWarning, autoselect, configure, decisions, verify
from autoselect.selection.race import TimedCandidate
from tests.model.layers import WIDTH, Mlp, Stack, calls, traces, watched
from tests.processes import last_line, python

ROWS = 512


def between_products(x, weight, scale=0.5):
    return (torch.tanh(x @ weight) * scale) @ weight


def operands(rows=ROWS, device="cpu"):
    return torch.randn(rows, WIDTH, device=device), torch.randn(WIDTH, WIDTH, device=device) / 8


def stacked(target, compiler="aot_eager", **options):
    return autoselect(target, compiler=compiler, **options)


def reasons(seen):
    return " | ".join(skipped.reason for skipped in seen.skipped)


def test_callable_backend_gets_one_graph_with_the_region_as_one_op():
    graphs = []

    def recording(module, inputs):
        graphs.append([str(n.target) for n in module.graph.nodes if n.op == "call_function"])
        return module.forward

    given = operands()
    result, seen = watched(stacked(between_products, recording), *given)
    assert_close(result, between_products(*given))
    [whole] = [targets for targets in graphs if any("matmul" in name for name in targets)]
    assert "autoselect.region.default" in whole and not any("tanh" in name for name in whole)
    assert [(r.subject, r.calls, r.incumbent) for r in seen.regions] == [("tanh", 1, "recording")]
    assert seen.skipped == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_inductor_trains_with_dynamic_shapes_in_one_trace(device):
    eager = Mlp().to(device)
    model = torch.compile(
        copy.deepcopy(eager),
        backend="autoselect",
        options={"compiler": "inductor"},
        dynamic=True,
        fullgraph=True,
    )
    before = traces()
    for rows in (ROWS, 300, 3):
        x = torch.randn(rows, WIDTH, device=device)
        result, seen = watched(model, x)
        assert calls(seen) == {"SwiGLU": 1}
        assert_close(result, eager(x))
        ours, theirs = (
            torch.autograd.grad(y.square().sum(), list(m.parameters()))
            for y, m in ((result, model), (eager(x), eager))
        )
        assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert traces() - before == 1


def test_checkpoint_recomputes_in_its_own_trace_after_another_size_has_made_a_wider_one():
    eager, batches = Stack(1), [torch.randn(rows, WIDTH) for rows in (100, ROWS)]

    def gradients(model):
        losses = [checkpoint(model, x, use_reentrant=False).square().mean() for x in batches]
        return torch.autograd.grad(sum(losses), list(model.parameters()))

    found, seen = watched(gradients, stacked(copy.deepcopy(eager), capture="blocks"))
    assert_close(found, gradients(eager))
    assert calls(seen)["SwiGLU"]


def test_number_that_changes_between_calls_is_never_baked_in():
    function, given = stacked(between_products, dynamic=True), operands()
    for scale in (0.5, -3.0, 7.25):
        result, seen = watched(function, *given, scale)
        assert_close(result, between_products(*given, scale))
        assert calls(seen) == {"tanh": 1}


def test_region_where_the_compiler_is_faster_is_left_to_it(favour):
    favour("aot_eager")
    given = operands()
    result, seen = watched(stacked(between_products), *given)
    assert_close(result, between_products(*given))
    assert seen.regions == [] and "left to aot_eager: aot_eager is faster" in reasons(seen)
    assert {(d.incumbent, d.keeps_incumbent) for d in decisions()} == {
        ("torch", False),
        ("aot_eager", True),
    }


@pytest.mark.parametrize(
    ("function", "rows", "reason"),
    [
        (between_products, 8, "too small"),
        (lambda x, w: (x @ w).cumsum(0).tanh().flip(0) @ w, ROWS, "fused with its neighbours"),
        (lambda x, w: (x @ w).t().tanh() @ x, ROWS, "not row-major"),
        (lambda x, w: (x @ w).tanh_() @ w + x.relu_(), ROWS, "in place"),
    ],
)
def test_region_that_would_not_pay_is_left_with_the_reason(function, rows, reason):
    given = operands(rows)
    result, seen = watched(stacked(function), *copy.deepcopy(given))
    assert_close(result, function(*given), rtol=1e-4, atol=1e-4)
    assert reason in reasons(seen)


def test_verify_and_mode_off_leave_the_compiled_graph_its_kernels():
    model, x = stacked(Stack()), torch.randn(ROWS, WIDTH)
    with configure(mode="off"), torch.no_grad():
        assert watched(model, x)[1].regions == []
    assert verify(model, x).ok
    with torch.no_grad():
        assert calls(watched(model, x)[1])["SwiGLU"] == 2


def test_cross_entropy_has_eagers_gradient_with_ignored_targets():
    def loss(x, weight, target):
        return F.cross_entropy(x @ weight, target, ignore_index=3)

    x, weight = (tensor.requires_grad_() for tensor in operands())
    target = torch.arange(ROWS) % 7
    result, seen = watched(stacked(loss), x, weight, target)
    expected = loss(x, weight, target)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y, (x, weight)) for y in (result, expected)))
    assert [*calls(seen), *(skipped.what for skipped in seen.skipped)] == ["log_softmax"]


@pytest.mark.slow
def test_inductors_cache_serves_no_stale_and_no_foreign_region(tmp_path):
    """Two regions in graphs that are otherwise equal, then each other's place in a new process."""
    code = """
        from autoselect import explain
        from torch._dynamo.utils import counters
        from tests import shortcuts
        scripted.install(), shortcuts.in_a_child()
        x, w = torch.randn(512, 64), torch.randn(64, 64) / 8

        def check(op, scale):
            torch.compiler.reset()
            function = lambda x: (op(x @ w) * scale) @ w
            with explain() as seen:
                result = autoselect(function, compiler="inductor")(x)
            torch.testing.assert_close(result, function(x))
            return [region.subject for region in seen.regions]

        ran = [check(getattr(torch, name), 2) for name in sys.argv[1:]]
        hits = counters["inductor"]["fxgraph_cache_hit"]
        print(json.dumps([ran, hits > 0]))
    """
    first = python(tmp_path, code, "tanh")
    assert json.loads(last_line(first))[0] == [["tanh"]]
    second = python(tmp_path, code, "sigmoid", "tanh")
    assert json.loads(last_line(second)) == [[["sigmoid"], ["tanh"]], True]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"compiler": "inductr"}, ValueError, "did you mean 'inductor'"),
        ({"compiler": "autoselect"}, ValueError, "not ours"),
        ({"compiler": 3}, TypeError, "Dynamo backend"),
        ({"dynamic": "yes"}, TypeError, "True, False or None"),
        ({"capture": "block"}, ValueError, "did you mean 'blocks'"),
        ({"capture": "blocks"}, TypeError, "needs an nn.Module"),
    ],
)
def test_bad_option_is_named_at_once(options, error, message):
    with pytest.raises(error, match=message):
        autoselect(between_products, **options)


def test_inductor_is_reached_through_the_wrapper_that_torch_npu_patches(monkeypatch):
    """As in torch_npu's `utils/_dynamo.py`, the patch takes a graph and its inputs, and no more."""
    settings = []

    def patched(wrapper, graph, inputs):
        settings.append(wrapper.config)
        return graph.forward

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", patched)
    options, given = {"compiler": "inductor", "max-fusion-size": 32}, operands()
    selected = torch.compile(between_products, backend="autoselect", options=options)
    assert_close(selected(*given), between_products(*given))
    assert settings and all(each == {"max_fusion_size": 32} for each in settings)


def test_disturbed_race_takes_no_region_from_the_compiler(monkeypatch):
    monkeypatch.setattr(TimedCandidate, "is_disturbed", True)
    seen = watched(stacked(between_products), *operands())[1]
    assert not seen.regions and "left to aot_eager: its race met a busy machine" in reasons(seen)


def test_compiler_that_converts_every_op_keeps_the_region_and_says_why():
    """As `parse_node` does in torchair's fx2ge_converter.py."""

    def npu(module, inputs):
        for target in (node.target for node in module.graph.nodes):
            if getattr(target, "namespace", "aten") != "aten":
                raise RuntimeError(f"Ascend op converter is not implemented of: {target}")
        return module.forward

    given = operands()
    with pytest.warns(AutoselectWarning, match="npu keeps every region.*npugraph_ex"):
        result, seen = watched(stacked(between_products, npu), *given)
    assert torch.equal(result, between_products(*given))
    assert "left to npu: it turns every op into one of CANN's" in reasons(seen)


@pytest.mark.slow
def test_inductors_cache_serves_no_stale_float():
    def function(x, number):
        return x * number + x**number

    selected, x = stacked(function, "inductor"), torch.arange(1.0, 5)
    for number in (2.0, 3.0, 0.5, 4.0):
        assert_close(selected(x, number), function(x, number))
