"""What `explain` counts, estimates and gives as reasons."""

import csv
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from torch import nn

from autoselect import AutoselectWarning, Op, autoselect, configure, explain, export_report, ops
from autoselect.core import errors
from autoselect.runtime import call_counts
from tests.cli.test_report import HOSTILE, in_browser
from tests.model.layers import WIDTH, Mlp, Stack, calls, watched


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def test_regions_have_names_paths_calls_and_the_races_saving():
    model, x = autoselect(Stack(3)), torch.randn(8, WIDTH)
    _, seen = watched(lambda: [model(x), model(x)])
    by_name = {region.subject: region for region in seen.regions}
    swiglu = by_name["SwiGLU"]
    assert swiglu.modules == ("layers.0.mlp", "layers.1.mlp", "layers.2.mlp")
    assert (swiglu.calls, swiglu.incumbent) == (6, "torch") and swiglu.winner.startswith("silu=")
    assert re.search(r"layers\.py:\d+$", swiglu.location)
    assert calls(seen) == {"SwiGLU": 6, "RMSNorm": 2, "add + RMSNorm": 4}
    # The scripted clock gives torch 8 ms a call, and a kernel 4.
    assert (swiglu.time_us, swiglu.saved_us, seen.saved_us) == pytest.approx((24e3, 24e3, 48e3))
    assert 0 < seen.preparing_us <= seen.run_us
    assert "layers.*.mlp (3)" in str(seen) and "Estimated saving: 48 ms" in str(seen)


def test_warm_op_is_counted_on_any_thread_and_only_inside_the_block(monkeypatch):
    x = torch.randn(1000)
    for _ in range(4):
        ops.tanh(x)
    with explain() as outer, ThreadPoolExecutor(2) as pool:
        list(pool.map(ops.tanh, [x] * 5))
        _, inner = watched(ops.tanh, x[:750])
    assert (calls(outer), calls(inner), inner.preparing_us > 0) == ({"tanh": 6}, {"tanh": 1}, True)
    assert inner.saved_us == pytest.approx(3e3)
    model = autoselect(Mlp())
    monkeypatch.setattr(call_counts, "record", lambda *_: pytest.fail("counted outside a block"))
    ops.tanh(x), model(torch.randn(8, WIDTH))


def breaks(x):
    y = x.tanh() * 2
    print(end="")
    return y.sigmoid() + 1


@pytest.mark.parametrize(
    ("function", "what", "reason"),
    [
        (breaks, "graph break", "print"),
        (lambda x: x.double().tanh() * 2, "tanh", "unsupported dtype: no kernel takes float64"),
        (lambda x: x[:, ::2].tanh() * 2, "tanh", "unsupported layout"),
        (lambda x: x.softmax(0), "softmax", "a dimension but the last"),
        (lambda x: x.exp().long(), "exp", "decides an integer"),
    ],
)
def test_what_is_not_accelerated_has_its_line_and_reason(function, what, reason):
    selected, x = autoselect(function), torch.randn(9, 40)
    for _ in range(2):  # The second time nothing is traced.
        [skipped] = watched(selected, x)[1].skipped
        assert (skipped.what, skipped.calls) == (what, 1) and reason in skipped.reason
        assert skipped.location.startswith(f"{__file__}:")


def test_op_in_a_subgraph_and_a_compilers_error_are_told():
    def failing(module, inputs):
        raise ImportError("its library is absent")

    x = torch.randn(8, WIDTH)
    branches = autoselect(lambda x: torch.cond(x.sum() > 0, lambda x: x.tanh(), lambda x: -x, [x]))
    [skipped] = watched(branches, x)[1].skipped
    assert skipped.what == "tanh" and "torch.cond" in skipped.reason
    selected = autoselect(lambda x: x + 1, compiler=failing)
    with pytest.warns(AutoselectWarning, match="its library is absent") as caught:
        for _ in range(2):
            result, seen = watched(selected, x)
            assert torch.equal(result, x + 1) and "its library is absent" in seen.skipped[0].reason
    assert [each.category for each in caught].count(AutoselectWarning) == 1
    errors._warned.clear()


def test_lost_race_rejection_miss_and_mode_off_are_told_apart(favour):
    cube = Op("cube", lambda x: x * x * x)

    @cube.variant
    @triton.jit
    def square(x):
        return x * x

    def reason(op, **settings):
        with configure(**settings):
            [skipped] = watched(op, torch.randn(1000))[1].skipped
        return skipped.reason

    favour("torch")
    assert reason(ops.tanh).startswith("torch is faster: torch took 1000 us")
    assert reason(cube).startswith("the gate rejected every candidate that ran, as square")
    assert reason(ops.exp, mode="frozen") == "a frozen miss: it was never tuned"
    assert "tuned for the tolerance default" in reason(ops.tanh, mode="frozen", tolerance="strict")
    assert reason(ops.tanh, mode="off") == "the mode is off"


def test_block_that_raises_or_runs_nothing_of_ours_is_still_explained():
    with pytest.raises(ZeroDivisionError), explain() as seen:
        ops.tanh(torch.ones(9))
        print(1 / 0)
    assert calls(seen) == {"tanh": 1} and not call_counts.active
    assert "Nothing here went through autoselect" in str(watched(torch.ones, 3)[1])


def test_every_format_labels_estimates_and_keeps_a_modules_name_as_text(tmp_path):
    name = HOSTILE.replace(".", "")
    model = autoselect(nn.ModuleDict({name: Mlp()}))
    _, seen = watched(model[name], torch.randn(8, WIDTH))
    files = {suffix: tmp_path / f"why.{suffix}" for suffix in ("html", "md", "txt", "csv", "json")}
    for file in files.values():
        export_report(file, seen)
        assert "estimate" in file.read_text()
    assert json.loads(files["json"].read_text())["regions"][0]["modules"] == [name]
    with files["csv"].open(newline="") as file:
        [row] = csv.DictReader(file)
    assert row["modules"].startswith("'=cmd") and row["calls"] == "1"
    assert "\x1b" not in files["txt"].read_text()
    shown = in_browser(files["html"].read_text(), tmp_path)
    assert "<img" not in shown and shown.count('title="SwiGLU: ') == 4


def test_op_that_another_ops_tuning_has_called_is_still_counted():
    outer, x = Op("outer", lambda x: ops.abs(x) * ops.abs(x)), torch.randn(99)
    with explain() as seen:
        outer(x)
        for _ in range(5):
            ops.abs(x)
    assert calls(seen)["abs"] >= 5


class Adapter(torch.nn.Module):
    """As PEFT's wrappers do, it answers for the model inside it."""

    def __init__(self, model):
        super().__init__()
        self.base_model = model

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.base_model, name)

    def forward(self, x):
        return self.base_model(x)


def test_paths_and_lines_are_never_ours_or_dynamos():
    x = torch.randn(8, WIDTH)
    with torch.no_grad():
        [wrapped] = watched(autoselect(Adapter(Adapter(Mlp()))), x)[1].regions
        [plain] = watched(autoselect(torch.nn.Sequential(torch.nn.GELU())), x)[1].regions
    assert wrapped.modules == ("base_model.base_model",)
    assert "autoselect/model" not in str(plain.location)


def test_norm_over_a_dynamic_last_size_is_a_region():
    def norm(x, weight):
        return torch.nn.functional.layer_norm(x, x.shape[-1:], weight) * 2

    seen = watched(autoselect(norm, dynamic=True), torch.randn(8, 40), torch.randn(40))[1]
    assert calls(seen) == {"LayerNorm": 1} and not seen.skipped


@pytest.mark.parametrize("trains", [False, True])
def test_profile_names_the_region(trains):
    torch.set_grad_enabled(trains)  # The fixture puts it back.
    model, x = autoselect(Mlp()), torch.randn(8, WIDTH)
    model(x)
    with torch.profiler.profile() as profile:
        result = model(x)
        if trains:
            result.sum().backward()
    names = {event.name for event in profile.events()}
    assert "autoselect::SwiGLU" in names and ("autoselect::SwiGLUBackward" in names) == trains
