"""A call that has come twice is recognised in native code. Nothing else may be taken for it."""

import gc
import sys
import tracemalloc
import weakref
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from autoselect import Op, autoselect, configure, decisions, ops
from autoselect.runtime import shortcuts
from tests.op.test_like_torch import Subclass, assert_same, views
from tests.processes import forked, forked_cli, script

# Here a variant that only `loose` admits gives 0 and torch does not, which shows which of them ran.
TINY = 1e-8


def warmed(op, *operands):
    for _ in range(3):
        result = op(*operands)
    return result


def python_calls(function, *operands):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function(*operands)
    finally:
        sys.setprofile(None)
    return names


@pytest.fixture
def x(favour):
    favour("one_minus_ratio")
    tiny = torch.full((6, 6), TINY)
    with configure(tolerance="loose"):
        assert not warmed(ops.tanh, tiny).any() and python_calls(ops.tanh, tiny) == []
        yield tiny


@pytest.mark.parametrize("winner", ["torch", "propagating", "lookup_table"])
def test_warm_call_runs_no_python_whoever_won(winner, favour):
    favour(winner)
    x = torch.randn(50).bfloat16()
    assert torch.equal(warmed(ops.relu, x), x.relu())
    assert decisions()[0].winner == winner
    assert python_calls(ops.relu, x.clone()) == []


@given(st.data(), st.permutations([2, 3, 4]))
def test_calls_of_one_element_count_do_not_share_a_shortcut(kernels_win, data, shape):
    x = data.draw(views(shape)).to(data.draw(st.sampled_from([torch.float32, torch.float16])))
    y = data.draw(views([data.draw(st.sampled_from([n, 1])) for n in shape]))
    y = x if data.draw(st.booleans()) else y.to(x.dtype)
    if len(ops.div._shortcuts.get(24, ())) == shortcuts.MAX_SHORTCUTS_IN_BUCKET:
        ops.div._shortcuts.clear()
    assert_same(warmed(ops.div, x, y), x / y)


def test_look_alikes_go_to_torch(x):
    expected = x.tanh()
    assert torch.equal(ops.tanh(torch._neg_view(x)), -expected)
    assert torch.equal(ops.tanh(x.to_sparse()).to_dense(), expected)
    assert torch.equal(ops.tanh(x, out=torch.empty(6, 6)), expected)
    assert type(ops.tanh(x.as_subclass(Subclass))) is Subclass
    assert ops.tanh(x.to("meta")).is_meta
    assert ops.tanh(x.view(torch.int32)).min() == 1
    for wrong in ((), (x, x), (None,), ([x],)):
        with pytest.raises(TypeError):
            ops.tanh(*wrong)


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_names_are_kept(x):
    assert warmed(ops.tanh, x.refine_names("a", "b")).names == ("a", "b")


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_modes_transforms_and_tracers_get_torchs_op(x):
    """Each closes over the plain tensor, so only the thread's state can give it away."""
    seen = []

    def body(v):
        seen.append(ops.tanh(x))
        return v * 2

    for context in (Passing(), forward_ad.dual_level(), configure(mode="off")):
        with context:
            body(x)
    warmed(ops.tanh, x)
    torch.vmap(body)(torch.ones(2))
    torch.jit.trace(body, torch.ones(2), check_trace=False)
    assert [bool(result.all()) for result in seen] == [True] * 5
    for pre_dispatch in (False, True):
        assert "tanh" in make_fx(lambda v: ops.tanh(v), pre_dispatch=pre_dispatch)(x).code
    assert torch.compile(lambda v: ops.tanh(v), backend="eager", fullgraph=True)(x).all()


def test_frame_that_dynamo_gives_up_on_still_has_its_ops_captured(x):
    """Otherwise they would miss the decorator's tolerance, and Dynamo would trace our launches."""

    @autoselect(tolerance="strict")
    def breaks_in_a_loop(v):
        for _ in range(2):
            torch._dynamo.graph_break()
            result = ops.tanh(v)
        return result

    assert warmed(breaks_in_a_loop, x).all()
    assert not warmed(ops.tanh, x).any() and python_calls(ops.tanh, x) == []


def test_gradient_mode_autocast_and_threads_are_told_apart(kernels_win):
    weight = torch.nn.Parameter(torch.rand(6, 6))
    with torch.no_grad():
        assert not warmed(ops.exp, weight).requires_grad
    assert warmed(ops.exp, weight).requires_grad
    with torch.inference_mode():
        assert warmed(ops.exp, weight).is_inference()
    assert not ops.exp(weight.detach()).is_inference()

    widening = Op(
        "widening", lambda v: v.float().abs() if torch.is_autocast_enabled("cpu") else v.abs()
    )
    widening.variant(ops.abs._definition.variants["builtin"].jit)
    half = weight.detach().bfloat16()
    assert warmed(widening, half).dtype == torch.bfloat16 and decisions()[-1].winner == "builtin"
    with torch.autocast("cpu"):
        assert widening(half).dtype == torch.float32

    before, threads = len(decisions()), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        widening(half)
    finally:
        torch.set_num_threads(threads)
    assert len(decisions()) == before + 1


def test_output_is_an_ordinary_tensor(x):
    result = ops.tanh(x)
    assert type(result) is torch.Tensor and result._base is None and result._version == 0
    assert result.resize_(1000).share_memory_().requires_grad_().is_leaf


def test_freed_storage_is_an_error_and_not_a_crash(x):
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        ops.tanh(x)


@contextmanager
def on_numel(action):
    class Acting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "numel":
                action()
            return function(*args, **(kwargs or {}))

    with Acting():
        yield


def test_an_interrupt_gets_through_and_a_table_may_be_emptied_meanwhile(x):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), on_numel(interrupt):
        ops.tanh(x)
    with on_numel(ops.tanh._shortcuts.clear):
        assert not ops.tanh(x).any()


def test_calls_leak_nothing(x):
    def hits_and_misses():
        for _ in range(2000):
            ops.tanh(x), ops.tanh(input=x), ops.tanh(x.double()), ops.tanh(x, out=x.clone())

    hits_and_misses()
    held = [x, ops.tanh, ops.tanh._shortcuts, *ops.tanh._shortcuts[36][0]]
    counts = list(map(sys.getrefcount, held))
    constants = {constant: sys.getrefcount(constant) for constant in (None, True, False)}
    tracemalloc.start()
    hits_and_misses()
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert list(map(sys.getrefcount, held)) == counts and grown < 16_000
    # Losing these crashes Python, and some of torch's private functions do lose them.
    assert all(abs(sys.getrefcount(c) - count) < 500 for c, count in constants.items())
    output = weakref.ref(ops.tanh(x))
    assert output() is None


def test_a_users_op_is_collected_with_its_shortcuts(kernels_win):
    def make():
        op = Op("passing", torch.abs)
        op.variant(ops.abs._definition.variants["builtin"].jit)
        warmed(op, torch.randn(9))
        assert python_calls(op, torch.randn(9)) == []
        return weakref.ref(op)

    first = make()
    make()  # It takes the first one's place in the registry.
    gc.collect()
    assert first() is None


@pytest.mark.slow
def test_without_pythons_headers_everything_works_and_doctor_says_why_it_is_slower(tmp_path):
    (tmp_path / "no_headers.h").write_text(
        '#if __has_include(<Python.h>)\n#error "Python.h: No such file"\n#endif\n'
    )
    env = {"CC": f"cc -include {tmp_path / 'no_headers.h'}"}
    code = """
        scripted.install("lookup_table")
        for x in [torch.randn(9, 9).t(), torch.randn(9, 9).half()] * 3:
            torch.testing.assert_close(ops.tanh(x), x.tanh())
            torch.testing.assert_close(ops.div(x[:1], x), x[:1] / x)
        print({(d.toolchain["launch"], d.winner == "torch") for d in decisions()})
    """
    done = forked([script(tmp_path, code)], env=env)
    assert (done.stdout.strip(), done.stderr) == ("{('python', False)}", "")
    stdout = forked_cli("doctor", env=env).stdout
    assert "Python.h: No such file" in stdout and "python3-dev" in stdout


def test_background_build_leaves_no_half_read_sysconfig_for_triton_to_find(tmp_path):
    code = """
        import sysconfig, threading
        from autoselect.backends.native import extension
        readers, read = set(), sysconfig._init_posix
        sysconfig._init_posix = lambda v: readers.add(threading.current_thread().name) or read(v)
        print(extension.load(), readers - {"MainThread"})
    """
    assert forked([script(tmp_path, code)]).stdout == "None set()\n"
