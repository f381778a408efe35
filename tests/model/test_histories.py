"""Generated histories of a decorated module beside an undecorated twin.

After each step both give the same values and gradients, and the decorated one has run a kernel.
`HISTORIES=0:500 pytest tests/model/test_histories.py` runs 500 of them, seeded by the first number.
"""

import copy
import io
import os
import pickle
import signal
import traceback
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from autoselect import autoselect, verify
from autoselect.core.torch_internals import has_hooks
from autoselect.runtime import region_calls
from tests.model.layers import graphs_of, replica_of, watched
from tests.tensor_kinds import outcome

FIRST, LAST = map(int, os.environ.get("HISTORIES", "0:6").split(":"))
STEPS = 5
WIDTH = 16
# Of the largest value. A change that did not take effect is far outside either.
SLACK = {torch.float32: 1e-5, torch.bfloat16: 3e-2}


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.temperature = nn.Parameter(torch.rand(WIDTH) + 0.5), 1.0

    def forward(self, x):
        return F.silu(x / self.temperature) * self.weight


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.mix = Gate(), nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)
        self.gain = 1.0

    def forward(self, x):
        if x.dim() > 3:
            raise ValueError("too many dimensions")
        y = self.gate(x @ self.mix) @ self.mix
        return y * self.gain + 1 if self.training else y * self.gain


class Breaking(Net):
    def forward(self, x):
        y = x * 0.5
        torch._dynamo.graph_break()
        return Net.forward(self, y)


@autoselect
class DecoratedNet(Net):
    pass


def doubled(module, args, result):
    return result * 2


def shifted(module, args):
    return args[0] + 1


def negated_if_a_gate(module, args, result):
    return -result if isinstance(module, Gate) else None


STYLES = {
    "instance": (Net, lambda: autoselect(Net())),
    "class": (Net, DecoratedNet),
    "blocks": (Net, lambda: autoselect(Net(), capture="blocks")),
    "dynamic": (Net, lambda: autoselect(Net(), dynamic=True)),
    "graph break": (Breaking, lambda: autoselect(Breaking())),
}
ODD_REQUESTS = {
    "narrow": lambda x: x[..., :5],
    "double": torch.Tensor.double,
    "integers": torch.Tensor.long,
    "refused": lambda x: x[None, None, None],
    "not a tensor": lambda x: None,
    "empty": lambda x: x[:0],
    "sparse": lambda x: x.reshape(-1, WIDTH).to_sparse(),
    "nested": lambda x: torch.nested.nested_tensor([x.reshape(-1, WIDTH)] * 2),
    "negated": torch._neg_view,
}
CHANGES = {
    "temperature": lambda net: setattr(net.gate, "temperature", net.gate.temperature / 2),
    "gain": lambda net: setattr(net, "gain", net.gain + 1),
    "new weight": lambda net: setattr(net.gate, "weight", nn.Parameter(net.gate.weight * -1.5)),
    "new data": lambda net: setattr(net.mix, "data", net.mix.data.T),
    "frozen": lambda net: net.gate.weight.requires_grad_(not net.gate.weight.requires_grad),
    "train or eval": lambda net: net.train(not net.training),
}
HOOKS = {
    "after the model": lambda net: net.register_forward_hook(doubled),
    "after a part": lambda net: net.gate.register_forward_hook(doubled),
    "before a part": lambda net: net.gate.register_forward_pre_hook(shifted),
}


def saved_and_loaded(net):
    torch.save(net, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "shallow": copy.copy,
    "deep": copy.deepcopy,
    "pickled": lambda net: pickle.loads(pickle.dumps(net)),
    "saved": saved_and_loaded,
}


def one_of(table):
    return st.sampled_from(list(table))


class History(stateful.RuleBasedStateMachine):
    completed = 0

    @initialize(style=one_of(STYLES), has_gradients=st.booleans(), bad=one_of([0, *ODD_REQUESTS]))
    def build(self, style, has_gradients, bad):
        torch.manual_seed(0)
        self.plain, self.selected = (make() for make in STYLES[style])
        self.selected.load_state_dict(self.plain.state_dict())
        self.style, self.has_gradients = style, has_gradients
        self.x = torch.randn(6, WIDTH)
        if bad:
            self.odd_request(bad)

    def teardown(self):
        torch.compiler.reset()
        History.completed += 1

    @property
    def both(self):
        return self.selected, self.plain

    def assert_same(self, ours, theirs):
        size = float(theirs.detach().abs().max()) if theirs.numel() else 0.0
        assert_close(ours, theirs, rtol=0, atol=SLACK[self.x.dtype] * size)

    def results(self, net, call=nn.Module.__call__):
        with torch.set_grad_enabled(self.has_gradients):
            x = self.x.clone().requires_grad_(self.has_gradients)
            result = call(net, x)
        leaves = [x, *(weight for weight in net.parameters() if weight.requires_grad)]
        gradients = torch.autograd.grad(result.sum(), leaves) if self.has_gradients else ()
        return result, *gradients

    def compare(self, call=nn.Module.__call__):
        for pair in zip(*(self.results(net, call) for net in self.both), strict=True):
            self.assert_same(*pair)

    def expects_a_kernel(self):
        """A block with hooks is left alone."""
        return self.style != "blocks" or not has_hooks(self.selected.gate)

    @invariant()
    def good_call_agrees_and_runs_a_kernel(self):
        for _ in range(3):  # The third takes the native path.
            self.compare()
        _, seen = watched(self.results, self.selected)
        assert seen.regions or not self.expects_a_kernel(), seen
        assert torch.is_grad_enabled()

    @rule(shape=st.sampled_from([(1,), (5,), (6,), (2, 3)]))
    def new_shape(self, shape):
        self.x = torch.randn(*shape, WIDTH).to(self.x.dtype)

    @rule()
    def other_dtype(self):
        [dtype] = SLACK.keys() - {self.x.dtype}
        self.x = self.x.to(dtype)
        for net in self.both:
            net.to(dtype)

    @rule()
    def gradients_on_or_off(self):
        self.has_gradients = not self.has_gradients

    @rule(name=one_of(ODD_REQUESTS))
    def odd_request(self, name):
        with torch.set_grad_enabled(self.has_gradients):
            ours, theirs = (outcome(net, ODD_REQUESTS[name](self.x)) for net in self.both)
        if isinstance(theirs, tuple):
            assert ours == theirs
        else:
            self.assert_same(ours, theirs)

    @rule(name=one_of(CHANGES))
    def change(self, name):
        for net in self.both:
            CHANGES[name](net)

    @rule(name=one_of(HOOKS), is_removed=st.booleans())
    def hook(self, name, is_removed):
        handles = [HOOKS[name](net) for net in self.both]
        if is_removed:
            self.compare()
            for handle in handles:
                handle.remove()

    @rule()
    def global_hook_for_a_while(self):
        with nn.modules.module.register_module_forward_hook(negated_if_a_gate):
            self.compare()

    @rule(name=one_of(COPIES))
    def go_on_with_a_changed_copy(self, name):
        originals = self.both
        self.selected, self.plain = map(COPIES[name], originals)
        self.change("gain")
        self.assert_same(*(self.results(net)[0] for net in originals))

    @rule()
    def replica_with_other_weights(self):
        self.compare(lambda net, x: replica_of(net, lambda weight: weight * 0.5)(x))

    @rule()
    def second_instance(self):
        plain, selected = (make().to(self.x.dtype) for make in STYLES[self.style])
        selected.load_state_dict(plain.state_dict())
        self.assert_same(*(self.results(net)[0] for net in (selected, plain)))

    @rule()
    def users_own_compile(self):
        assert graphs_of(Gate(), self.x.float()) == 1

    @rule()
    def under_a_checkpoint(self):
        self.compare(lambda net, x: checkpoint(net, x, use_reentrant=False))

    @rule()
    def under_anomaly_detection(self):
        with torch.autograd.set_detect_anomaly(True):
            self.compare()

    @rule()
    def verified(self):
        if self.expects_a_kernel() and not self.has_gradients and self.x.dtype == torch.float32:
            assert verify(self.selected, self.x).ok

    @rule()
    def on_another_thread(self):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.good_call_agrees_and_runs_a_kernel).result()

    @rule()
    def in_a_forked_child(self):
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(60)
                self.good_call_agrees_and_runs_a_kernel()
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(nested tensors|fork|Sparse)")
def test_generated_histories_agree_with_eager(monkeypatch):
    monkeypatch.setattr(History, "completed", 0)
    monkeypatch.setattr(region_calls, "_shared", {})  # Held on to, so that histories share plans.
    settings = hypothesis.settings(
        max_examples=LAST - FIRST,
        stateful_step_count=STEPS,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
    )
    stateful.run_state_machine_as_test(hypothesis.seed(FIRST)(History), settings=settings)
    assert History.completed >= LAST - FIRST
