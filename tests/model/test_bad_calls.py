"""A bad or unusual call gives what eager gives, and the next good call is accelerated."""

import copy
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from autoselect import AutoselectWarning, autoselect
from autoselect.model import conversion
from tests.model.layers import calls, graphs_of, traces, watched
from tests.tensor_kinds import IGNORED_WARNINGS, KINDS, assert_same_outcome, outcome

pytestmark = pytest.mark.filterwarnings(IGNORED_WARNINGS)


@pytest.fixture(autouse=True)
def torch_logs_nothing():
    records = []

    def shown(handler, record):
        if record.levelno >= logging.WARNING:
            records.append(record.getMessage())

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(logging.StreamHandler, "emit", shown)
        yield
    assert records == []


class Checking(nn.Module):
    def forward(self, x):
        if x.dim() != 2:
            raise ValueError("it takes a matrix")
        return x


def head():
    return nn.Sequential(Checking(), nn.Linear(8, 8), nn.ReLU())


BAD = {
    "narrow": (torch.ones(4, 5),),
    "refused": (torch.ones(8),),
    "none": (None,),
    "too many": (torch.ones(4, 8), 2),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_call_raises_eagers_error_and_costs_neither_us_nor_torch_compile(name):
    eager, x = head(), torch.randn(4, 8)
    model = autoselect(copy.deepcopy(eager))
    for is_warm in (False, True):
        expected = outcome(eager, *BAD[name])
        assert outcome(model, *BAD[name]) == expected and isinstance(expected, tuple)
        before = traces()
        result, seen = watched(model, x)
        assert_close(result, eager(x))
        assert calls(seen) == {"relu": 1} and seen.skipped == []
        assert traces() - before == (0 if is_warm else 1)
    assert graphs_of(head(), x) == 1


@pytest.mark.slow
def test_each_kind_of_tensor_gives_eagers_outcome_wherever_it_enters():
    state = {}

    def after_a_break(x):
        y = torch.compiler.disable(lambda: state["tensor"])()
        return F.relu(y) * 2

    routes = [
        (lambda x: F.relu(x) * 2, lambda x: x),
        (lambda batch: F.relu(batch["x"]) * 2, lambda x: {"x": x}),
        (after_a_break, lambda x: state.update(tensor=x) or torch.ones(1)),
    ]
    x = torch.randn(6, 6)
    for function, given in routes:
        selected = autoselect(function)
        selected(given(x))
        for make in KINDS.values():
            assert_same_outcome(*(outcome(f, given(make(x))) for f in (selected, function)))
        assert watched(selected, given(x))[1].regions


def test_call_that_cannot_be_traced_does_not_end_tracing_for_other_calls(capsys):
    @autoselect
    def function(x, is_verbose):
        if x is None:
            return None
        for _ in range(2):
            x = F.relu(x) * 2
            if is_verbose:
                print("step")
        return x

    x = torch.randn(99)
    assert function(None, False) is None
    assert_close(function(x, True), x.relu() * 4)
    assert watched(function, x, False)[1].regions
    assert capsys.readouterr().out == "step\n" * 2


def test_failed_assert_on_data_is_an_assertion_error():
    scope = {"torch": torch}  # Compiled here, since pytest would rewrite the statement.
    source = "def root(x):\n assert (x > 0).all(), 'negative'\n return x.sqrt() * 2"
    exec(compile(source, "checked.py", "exec"), scope)
    selected = autoselect(scope["root"])
    with pytest.raises(AssertionError, match="negative"):
        selected(-torch.ones(99))
    assert watched(selected, torch.ones(99))[1].regions


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.requests = nn.Embedding(4, 8), 0

    def forward(self, ids):
        self.requests += 1
        try:
            return F.relu(self.table(ids))
        except IndexError:
            return torch.zeros(8)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_error_that_depends_on_the_data_reaches_the_codes_own_handler(compiler):
    model = autoselect(Lookup(), compiler=compiler)
    assert model(torch.tensor([1, 2])).shape == (2, 8)
    assert model(torch.tensor([1, 9])).shape == (8,)
    assert model.requests == 2


def test_graph_that_raises_leaves_its_blocks_and_writes_once():
    @autoselect
    def function(count, ids):
        count += 1
        with torch.enable_grad(), torch.autocast("cpu"):
            return torch.ones(4).index_select(0, ids)

    count = torch.zeros(())
    with pytest.raises(IndexError):
        function(count, torch.tensor([9]))
    assert count == 1 and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0, "or casts of old weights would stay cached"


EFFECTS = {
    "data": lambda count: count.data.add_(1),
    "foreach": lambda count: torch._foreach_add_([count], 1),
    "new data": lambda count: setattr(count, "data", count.data + 1),
    "statistics": lambda count: F.batch_norm(torch.ones(2, 2), count, torch.ones(2), training=True),
    "random": lambda count: F.dropout(count),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_graph_with_an_effect_has_it_once_and_still_reaches_its_handler(effect):
    def activation(x):
        return F.relu(x) * 2

    def plain(count, ids):
        EFFECTS[effect](count)
        return torch.ones(4).index_select(0, ids)

    def handling(count, ids):
        try:
            return plain(count, ids)
        except IndexError:
            return activation(torch.ones(99))

    for function in (plain, handling):
        states = []
        for each in (function, selected := autoselect(function)):
            torch.manual_seed(0)
            result = outcome(each, count := torch.zeros(2), torch.tensor([9]))
            states.append((str(result), count.tolist(), torch.rand(2).tolist()))
        assert states[0] == states[1]
    seen = watched(selected, count, torch.tensor([9]))[1]
    assert calls(seen) == {"relu": 1}


def test_finally_and_the_attention_switches_are_restored_after_a_graph_break():
    state = {}

    @autoselect
    def function(ids):
        state["busy"] = True
        torch._dynamo.graph_break()
        try:
            return lookup(ids)
        finally:
            state["busy"] = False

    def lookup(ids):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.ones(4).index_select(0, ids)

    with pytest.raises(IndexError):
        function(torch.tensor([9]))
    assert not state["busy"] and torch.backends.cuda.flash_sdp_enabled()


def test_bad_size_that_the_code_itself_catches_costs_no_other_size():
    @autoselect
    def function(x):
        try:
            return F.relu(x @ torch.ones(8, 8))
        except RuntimeError:
            return None

    assert function(torch.ones(4, 5)) is None
    assert watched(function, torch.ones(4, 8))[1].regions


def test_limit_of_traces_gives_one_warning_and_keeps_the_traces_made(monkeypatch):
    monkeypatch.setattr(conversion, "MAX_TRACES", 2)

    def function(x, tag):
        return F.relu(x) * 2 if tag else x

    selected, x = autoselect(function), torch.randn(99)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tag in "abcdefg":
            assert_close(selected(x, tag), x.relu() * 2)
    assert [each.category for each in caught] == [AutoselectWarning]
    assert "traced 2 times" in str(caught[0].message)
    assert watched(selected, x, "a")[1].regions
