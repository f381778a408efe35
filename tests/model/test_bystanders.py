"""Whatever else the process does behaves as it would without us."""

import gc
import os
import signal
import threading
import warnings
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from autoselect import AutoselectWarning, autoselect, configure, decisions, ops
from autoselect.model import dynamo_internals, partition
from autoselect.selection import race
from tests.model.layers import WIDTH, Layer, watched
from tests.processes import python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def gated(x):
    return F.relu(x * 2) * x


@contextmanager
def held_up_in(owner, name, work):
    """Another thread does `work`, and stays inside `owner.name` for the length of the block."""
    arrived, go_on, real = threading.Event(), threading.Event(), getattr(owner, name)
    thread = threading.Thread(target=work)

    def waiting(*args, **kwargs):
        if threading.current_thread() is thread:
            arrived.set()
            go_on.wait()
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, waiting)
        thread.start()
        try:
            assert arrived.wait(120)
            yield
        finally:
            go_on.set()
            thread.join()


def while_we_trace():
    return held_up_in(partition.Partition, "chains", lambda: autoselect(torch.neg)(torch.ones(3)))


def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(dynamo_internals.new_compartment() < 0, reason="torch has one cache for all")
def test_our_traces_use_up_neither_the_limit_nor_the_static_sizes_of_torch_compile():
    def function(x, tag):
        torch._dynamo.graph_break()
        return x + len(tag)

    selected, inputs = autoselect(function), []
    for length in range(2, 12):
        selected(torch.ones(length), "a" * length)
    compiled = torch.compile(function, backend=lambda graph, given: inputs.extend(given) or graph)
    compiled(torch.ones(20), "b")
    assert [type(each) for each in inputs] == [torch.Tensor]


def test_torch_compile_still_tries_its_latest_trace_first_after_we_compile_for_training():
    autoselect(gated, compiler="aot_eager")(torch.randn(9, requires_grad=True))
    ran = []

    def backend(graph, inputs):
        return lambda *given: ran.append(len(given)) or graph(*given)

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for size in (4, 5, 4):
        compiled(torch.ones(size))
    assert ran == [1, 2, 2], "the dynamic trace also takes the size"


def test_checkpoint_recomputes_with_its_kernel_while_another_thread_compiles():
    selected, x = autoselect(gated), torch.randn(99, requires_grad=True)
    result = checkpoint(selected, x, use_reentrant=False)
    backends = type("Backends", (), {"plain": lambda graph, inputs: graph})
    compiled = torch.compile(torch.neg, backend=lambda *given: backends.plain(*given))
    with held_up_in(backends, "plain", lambda: compiled(torch.ones(3))):
        found, seen = watched(torch.autograd.grad, result.sum(), x)
    assert seen.regions
    assert_close(found, torch.autograd.grad(gated(x).sum(), x))


def test_our_tracing_neither_tells_other_threads_that_they_compile_nor_rewinds_their_numbers():
    with while_we_trace():
        assert not torch.compiler.is_compiling()
        first = torch.rand(8)
    assert not torch.equal(first, torch.rand(8))


def test_tuning_leaves_the_collector_on_and_a_child_forked_meanwhile_tunes():
    def tunes():
        ops.abs(torch.ones(9))
        return gc.isenabled() and decisions()[-1].winner != "torch"

    ops.abs(torch.ones(9)), ops.relu(torch.ones(9))
    with held_up_in(race, "wall_clock", lambda: ops.relu(torch.ones(9999))):
        assert gc.isenabled() and holds_in_a_child(tunes)


def test_child_forked_while_a_thread_traces_keeps_its_kernels_and_waits_for_nothing():
    selected, x = autoselect(gated), torch.randn(99)
    selected(x)

    def goes_on():
        with pytest.warns(AutoselectWarning, match="forked while another thread"):
            assert_close([selected(x[None]), autoselect(gated)(x)], [gated(x[None]), gated(x)])
        return watched(selected, x)[1].regions

    with while_we_trace():
        assert holds_in_a_child(goes_on)


def test_child_forked_while_the_first_tuning_imports_triton_runs_torch(tmp_path):
    code = """
        import signal, threading
        arrived, go_on = threading.Event(), threading.Event()

        def pause(event, details):
            if event == "import" and details[0].startswith("triton.") and not arrived.is_set():
                arrived.set(), go_on.wait()

        scripted.install()
        sys.addaudithook(pause)
        x = torch.randn(99)
        threading.Thread(target=ops.relu, args=(x,)).start()
        assert arrived.wait(120)
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if torch.equal(ops.abs(x), x.abs()) else 1)
        go_on.set()
        print(os.waitpid(child, 0)[1])
    """
    done = python(tmp_path, code, env={})  # A new process, which has not imported Triton.
    assert done.stdout == "0\n" and "forked while another thread" in done.stderr


@pytest.mark.parametrize("capture", ["whole", "blocks"])
def test_decorated_model_is_collected(capture):
    model = autoselect(Layer(), capture=capture)
    assert watched(model, torch.randn(4, WIDTH))[1].regions
    alive = [weakref.ref(each) for each in (model, model.mlp, model.norm.weight)]
    del model
    gc.collect(), gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_anomaly_detection_blames_the_users_own_step_and_line():
    def function(x):
        return F.relu(x.sqrt() * 0)

    selected, x = autoselect(function), torch.zeros(99, requires_grad=True)
    assert watched(selected, x)[1].regions
    with (
        torch.autograd.set_detect_anomaly(True),
        pytest.warns(UserWarning, match=r"return F.relu\(x.sqrt\(\) \* 0\)"),
        pytest.raises(RuntimeError, match="SqrtBackward0"),
    ):
        selected(x).sum().backward()


@pytest.mark.usefixtures("own_gates")
def test_anomaly_detection_in_one_pass_of_a_checkpoint_sees_no_probe_and_loses_no_key():
    selected, x = autoselect(lambda x: x.exp() * x), torch.randn(99, requires_grad=True)
    with torch.autograd.set_detect_anomaly(True), warnings.catch_warnings(record=True) as caught:
        result = checkpoint(selected, x, use_reentrant=False)
        assert torch.is_anomaly_enabled()
    assert watched(result.sum().backward)[1].regions
    assert not [each for each in caught if "Error detected" in str(each.message)]
    assert_close(x.grad, x.exp() * (x + 1))


@pytest.mark.parametrize("entry", ["whole", "blocks", "function"])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_encoder_gives_eagers_zeros_for_padding(entry):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = encoder(x, src_key_padding_mask=padding)
    if entry == "function":
        selected = autoselect(lambda *args, **kwargs: encoder(*args, **kwargs) * 1)
    else:
        selected = autoselect(encoder, capture=entry)
    for _ in range(2):
        selected(x)
        assert_close(selected(x, src_key_padding_mask=padding), expected)
    assert not expected[1, 3:].any()


@pytest.mark.parametrize(("compiler", "later"), [(None, 0.125), ("aot_eager", 0.25)])
def test_resumed_run_finds_a_float_arguments_key_whichever_value_came_first(compiler, later):
    """A compiler makes a graph for each value, so there it must be one that was warmed."""

    def function(x, *, scale):
        return F.relu(x * scale)

    x, selected = torch.randn(2**14), autoselect(function, compiler=compiler)
    selected(x, scale=0.5), selected(x, scale=0.25)
    torch.compiler.reset()
    with configure(mode="frozen"):
        result, seen = watched(autoselect(function, compiler=compiler), x, scale=later)
    assert seen.regions and torch.equal(result, function(x, scale=later))
