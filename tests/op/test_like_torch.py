"""With kernels forced to win, every kind of call still gives what torch gives."""

import gc
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.testing import assert_close

from autoselect import AutoselectWarning, configure, decisions, ops
from autoselect.backends import host
from autoselect.backends.cpu.backend import CpuBackend
from autoselect.runtime import dispatcher
from tests.catalogue import CATALOGUE, DTYPES, operands_for

pytestmark = pytest.mark.usefixtures("kernels_win")


@st.composite
def views(draw, shape):
    """A tensor of this shape, permuted, sliced, stepped or expanded."""
    order = draw(st.permutations(range(len(shape))))
    kinds = [draw(st.sampled_from(["whole"] * 5 + ["slice", "step", "expand"])) for _ in shape]
    stored = [
        {"whole": n, "slice": n + 3, "step": 2 * n, "expand": 1}[k]
        for n, k in zip(shape, kinds, strict=True)
    ]
    base = torch.rand([stored[d] for d in order], generator=torch.Generator().manual_seed(1)) + 0.5
    base = base.permute([order.index(d) for d in range(len(shape))])
    cuts = {"slice": slice(1, -2), "step": slice(None, None, 2)}
    return base[tuple(cuts.get(kind, slice(None)) for kind in kinds)].expand(shape)


SHAPES = st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 5, 17, 40]), max_size=4)


def assert_same(result, expected):
    assert_close(result, expected)
    if expected.numel():
        meaningful = [d for d, size in enumerate(expected.shape) if size > 1]
        assert [result.stride(d) for d in meaningful] == [expected.stride(d) for d in meaningful]


@given(st.data(), SHAPES)
def test_any_view_gives_torchs_values_and_layout(data, shape):
    x = data.draw(views(shape))
    assert_same(ops.sigmoid(x), torch.sigmoid(x))


@given(st.data(), SHAPES)
def test_any_broadcast_gives_torchs_values_and_layout(data, shape):
    other = [data.draw(st.sampled_from([n, n, 1])) for n in shape][
        data.draw(st.integers(0, len(shape))) :
    ]
    x, y = data.draw(st.permutations([data.draw(views(shape)), data.draw(views(other))]))
    assert_same(ops.div(x, y), x / y)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_channels_last_and_row_slices_are_accelerated(dtype):
    image = torch.randn(2, 8, 9, 9).to(dtype, memory_format=torch.channels_last)
    half = torch.randn(33, 200).to(dtype).chunk(2, -1)[1]
    for x in (image, half):
        assert_same(ops.silu(x), torch.nn.functional.silu(x))
    assert [decision.winner != "torch" for decision in decisions()] == [True, True]


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(-3, 3),
        lambda: torch.randn(5, dtype=torch.float64),
        lambda: torch.randn(5, dtype=torch.complex64),
        lambda: torch.randn(3, 3).to_sparse(),
        lambda: torch.empty(5, device="meta"),
        lambda: torch.randn(5).as_subclass(Subclass),
        lambda: torch.randn(5, dtype=torch.complex64).conj().imag,
        lambda: torch.empty(3, 0),
    ],
)
def test_what_is_not_accelerated_goes_to_torch_untuned(make):
    x = make()
    result, expected = ops.tanh(x), torch.tanh(x)
    assert type(result) is type(expected)
    assert_close(result, expected)
    assert decisions() == []


def test_negated_view_is_not_read_raw_by_a_warm_plan():
    x = torch.randn(50)
    ops.tanh(x)
    assert_close(ops.tanh(torch._neg_view(x)), torch.tanh(-x))


def test_scalars_promotion_keywords_and_errors_are_torchs():
    x = torch.rand(7) + 1
    assert_close(ops.div(x, 2), x / 2)
    assert_close(ops.div(x, x[0]), x / x[0])
    assert_close(ops.div(x, 0.3, rounding_mode="floor"), torch.div(x, 0.3, rounding_mode="floor"))
    assert_close(ops.minimum(x.half(), x.bfloat16()), torch.minimum(x.half(), x.bfloat16()))
    assert_close(ops.exp(torch.tensor(1.0)), torch.tensor(np.e, dtype=torch.float32))
    with pytest.raises(RuntimeError, match="must match the size"):
        ops.div(x, x[:3])


@pytest.mark.slow
def test_tail_is_right_past_two_to_the_31_elements(monkeypatch):
    if host.free_bytes() < 2**34:
        pytest.skip("needs 16 GiB of free memory")
    monkeypatch.setattr(CpuBackend, "timed_elements", 2**16)
    x = torch.empty(2**31 + 77, dtype=torch.bfloat16)  # Untouched pages cost nothing.
    x[-100:] = torch.linspace(-3, 3, 100)
    assert_close(ops.tanh(x)[-100:], torch.tanh(x[-100:]))
    assert decisions()[0].winner != "torch"
    assert decisions()[0].shape == (2**16,)


@pytest.mark.parametrize("name", CATALOGUE)
def test_first_and_second_derivatives_match_torch(name):
    def derivatives(function):
        operands = [x.requires_grad_() for x in operands_for(name, (9, 40))]
        result = function(*operands)
        # The operand's own square leaves a staircase something to differentiate again.
        loss = (result**2).sum() + (operands[0] ** 2).sum()
        first = torch.autograd.grad(loss, operands, create_graph=True)
        return result, first, torch.autograd.grad(sum((g**2).sum() for g in first), operands)

    result, *ours = derivatives(getattr(ops, name))
    assert "autoselect::" in result.grad_fn.name()
    assert_close(ours, list(derivatives(CATALOGUE[name][0])[1:]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "relu", "abs", "silu", "minimum", "maximum"])
def test_gradient_at_saturation_kinks_and_ties_matches_torch(name):
    x = torch.tensor([-100.0, -50, 0, 50, 100], requires_grad=True)
    operands = [x, torch.zeros(5)] if "imum" in name else [x]
    ours, theirs = (f(*operands).sum() for f in (getattr(ops, name), CATALOGUE[name][0]))
    assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))


@pytest.mark.usefixtures("own_gates")
def test_parameter_inference_mode_autocast_and_default_device():
    weight = torch.nn.Parameter(torch.randn(300))
    with torch.inference_mode():
        assert not ops.tanh(weight).requires_grad
    assert ops.tanh(weight).requires_grad
    with torch.autocast("cpu"):
        assert_close(ops.exp(weight), torch.exp(weight))
    with torch.device("meta"):
        assert_close(ops.silu(weight), torch.nn.functional.silu(weight))
    assert {decision.winner != "torch" for decision in decisions()} == {True}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_transforms_and_tracers_see_torchs_op():
    x = torch.randn(4, 30)
    ops.tanh(x), ops.tanh(x[0])
    assert_close(torch.vmap(ops.tanh)(x), x.tanh())
    assert_close(torch.func.grad(lambda v: ops.tanh(v).sum())(x), 1 - x.tanh() ** 2)
    with forward_ad.dual_level():
        dual = ops.tanh(forward_ad.make_dual(x, torch.ones_like(x)))
        assert_close(forward_ad.unpack_dual(dual).tangent, 1 - x.tanh() ** 2)
    for traced in (
        torch.jit.trace(lambda v: ops.tanh(v), x),
        torch.fx.symbolic_trace(lambda v: ops.tanh(v)),
    ):
        assert_close(traced(x + 1), (x + 1).tanh())


@pytest.mark.usefixtures("own_gates")
def test_tuning_leaves_inputs_and_generators_alone_and_keeps_no_tensor():
    x = torch.randn(5000)
    before = (x.clone(), torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy())
    ops.gelu(x)
    assert torch.equal(x, before[0]) and torch.equal(torch.get_rng_state(), before[1])
    assert random.getstate() == before[2] and (np.random.get_state()[1] == before[3]).all()
    alive = weakref.ref(x)
    gc.disable()
    del x
    gc.enable()
    assert alive() is None


def test_without_memory_torch_runs_and_tuning_comes_later(monkeypatch):
    x = torch.randn(5000)
    monkeypatch.setattr(dispatcher, "RETRY_AFTER_S", 0)
    with monkeypatch.context() as scarce:
        scarce.setattr(host, "free_bytes", lambda: 2**20)
        with pytest.warns(AutoselectWarning, match="not enough free memory"):
            assert torch.equal(ops.exp2(x), x.exp2())
    assert decisions() == []
    ops.exp2(x)
    assert len(decisions()) == 1


def test_eight_threads_on_one_cold_key_tune_once(monkeypatch):
    from autoselect.selection import resolution

    selections, real = [], resolution.select
    monkeypatch.setattr(resolution, "select", lambda *args: selections.append(1) or real(*args))
    x, results = torch.randn(3000), []
    threads = [threading.Thread(target=lambda: results.append(ops.tanh(x))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(selections) == 1
    assert_close(results, [x.tanh()] * 8)


def test_a_thousand_lengths_take_ten_tunings_and_exact_takes_one_each():
    for length in range(2, 1002):
        ops.abs(torch.ones(length))
    assert len(decisions()) == 10
    with configure(shape_key="exact"):
        ops.abs(torch.ones(600)), ops.abs(torch.ones(601))
    assert [decision.size for decision in decisions()[10:]] == ["600", "601"]


def test_off_mode_is_torch():
    x = torch.randn(100)
    with configure(mode="off"):
        assert torch.equal(ops.tanh(x), x.tanh())
    assert decisions() == []
