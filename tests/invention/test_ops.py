"""Invented forms for ops and regions: how they race, run, are reported, and are loaded again."""

import html
import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.testing import assert_close

from autoselect import AutoselectWarning, Op, autoselect, configure, decisions, explain, ops
from autoselect import export_report as export
from autoselect.backends.instructions import NVIDIA
from autoselect.catalogue.registry import BUILT_IN
from autoselect.formula import text, tree
from autoselect.invention import fitting, forms, inventing
from autoselect.region import invented
from autoselect.region.op_subject import OpSubject
from autoselect.runtime.dispatcher import forget_all_plans
from autoselect.runtime.op_calls import op_subject_for
from autoselect.selection import resolution
from autoselect.selection.recipe import Candidate
from autoselect.selection.store import bundle

X = torch.linspace(-30, 30, 4001)
INSIDE = torch.linspace(3, 40, 4001)


def winner():
    decision = decisions()[-1]
    return decision.outcome(decision.winner)


@pytest.fixture
def lgamma(favour):
    favour("fitted")
    return Op("lgamma", torch.lgamma, domain=(3, 40))


@pytest.fixture
def from_bundle(tmp_path, monkeypatch):
    """A frozen process with nothing but this decision, and no way to invent anything."""

    def settings(decision):
        (tmp_path / "b.json").write_text(bundle.to_text([decision]))
        monkeypatch.setattr(resolution, "_in_memory", {})
        for name in ("for_op", "for_region"):
            monkeypatch.setattr(invented, name, lambda *_: ())
        forget_all_plans()
        return configure(mode="frozen", cache_dir=tmp_path / "new", bundles=tmp_path / "b.json")

    return settings


def test_op_with_one_plain_variant_gets_a_shorter_form_that_reports_show(favour, tmp_path):
    quick_gelu = Op("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x))

    @quick_gelu.variant
    @triton.jit
    def plain(v):
        return v * tl.sigmoid(1.702 * v)

    favour("derived")
    assert_close(quick_gelu(X), X * torch.sigmoid(1.702 * X))
    formula = f"v / (tl.exp2(v * {-1.702 * math.log2(math.e)}) + 1.0)"
    assert (winner().origin, winner().formula) == ("derived", formula)
    assert [c.origin for c in decisions()[0].candidates[:2]] == [None, "written"]
    for suffix in ("json", "csv", "txt", "md", "html"):
        export(path := tmp_path / f"report.{suffix}")
        shown = html.unescape(path.read_text())
        assert winner().name in shown and "tl.exp2(v * -2.455" in shown


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_reference_that_cannot_be_traced_is_fitted_on_its_domain(lgamma, dtype):
    x = INSIDE.to(dtype)
    truth = torch.tensor([math.lgamma(value) for value in x.tolist()], dtype=torch.float64)
    with explain() as seen:
        assert_close(lgamma(x).double(), truth, rtol=max(1e-5, torch.finfo(dtype).eps), atol=0)
    assert seen.regions and winner().origin == "fitted"
    assert not torch.equal(lgamma(x), x.lgamma())


def test_degree_is_the_lowest_that_dtype_and_tolerance_allow(lgamma):
    with configure(tolerance="loose"):
        lgamma(INSIDE)
    lgamma(INSIDE), lgamma(INSIDE.bfloat16())
    loose, default, half = (len(each.recipe.picks[0].form.steps) for each in decisions())
    assert half < loose < default


@pytest.mark.parametrize("outside", [2.9999, 40.001, 1.0, -0.5, 0.0, 1e30, math.inf, math.nan])
def test_outside_its_domain_the_result_is_the_references(lgamma, outside):
    x = INSIDE.clone()
    for _ in range(3):  # Until the native warm path has it.
        assert not torch.equal(lgamma(x), x.lgamma())
    x[-7] = outside
    assert_close(lgamma(x), x.lgamma(), rtol=0, atol=0, equal_nan=True)


def test_fitted_op_runs_in_decorated_code_and_in_training(favour):
    favour("fitted")
    op = Op("lgamma", torch.lgamma, derivative=torch.digamma, domain=(3, 40))
    direct = op(INSIDE)
    assert torch.equal(autoselect(lambda x: op(x) - 1)(INSIDE), direct - 1)
    for x in (INSIDE.clone().requires_grad_(), (INSIDE - 2.5).requires_grad_()):
        y = op(x)
        assert "autoselect::" in y.grad_fn.name()
        assert_close((y, *torch.autograd.grad(y.sum(), x)), (x.lgamma(), x.digamma()))


@pytest.mark.parametrize(
    ("domain", "reason"),
    [(None, "give the op a domain"), ((-9.5, 9.5), f"no fit of degree {fitting.MAX_DEGREE}")],
)
def test_report_says_why_there_is_no_fit(domain, reason, kernels_win):
    assert torch.equal(Op("lgamma", torch.lgamma, domain=domain)(INSIDE), INSIDE.lgamma())
    assert reason in decisions()[0].outcome("fitted").reason


def test_stored_coefficients_are_numbers_and_rebuild_the_same_bits(lgamma, from_bundle):
    first = lgamma(INSIDE)
    [decision] = decisions()
    [stored] = json.loads(bundle.to_text([decision]))["decisions"]
    numbers = [step["number"] for step in stored["recipe"]["picks"][0]["form"]["steps"]]
    assert any(type(number) is float and number < 0 for number in numbers)
    with from_bundle(decision):
        assert torch.equal(lgamma(INSIDE), first) and not torch.equal(first, INSIDE.lgamma())


def test_stored_form_is_gated_again_on_loading(lgamma, from_bundle):
    lgamma(INSIDE)
    [decision] = decisions()
    [pick] = decision.recipe.picks
    steps = [replace(s, number=s.number * 1.001) if s.op == "const" else s for s in pick.form.steps]
    recipe = Candidate((replace(pick, form=replace(pick.form, steps=tuple(steps))),))
    [built] = op_subject_for(lgamma._definition, [INSIDE]).build([recipe])
    with (
        from_bundle(replace(decision, recipe=recipe, code=built.code)),
        pytest.warns(AutoselectWarning, match="the stored winner for lgamma is not used"),
    ):
        assert torch.equal(lgamma(INSIDE), INSIDE.lgamma())


def test_invented_form_that_passes_the_screen_still_faces_the_gate(favour, monkeypatch):
    [x] = tree.arguments(["float32"])
    unsafe = forms.as_pick(tree.apply("exp", x) / (1 + tree.apply("exp", x)) * 1.0, "derived")
    monkeypatch.setattr(OpSubject, "invented_picks", lambda *_: [unsafe])
    favour("derived")
    assert_close(ops.sigmoid(X * 4), torch.sigmoid(X * 4))
    found = decisions()[0].outcome(unsafe.name)
    assert (found.origin, found.reason) == ("derived", "NaN at x=88.75, expected 1")


def test_constants_are_folded_across_a_regions_steps(favour, from_bundle):
    def density(x):
        return torch.exp(-0.5 * x * x) * 0.3989

    favour("derived")
    selected = autoselect(density)
    selected(X)
    [decision] = decisions()
    [whole] = [c for c in decision.candidates if c.formula and "=" not in c.name]
    assert whole.formula == "tl.exp2(x0 * x0 * -0.7213475204444817) * 0.3989"
    favour(whole.name)
    with configure(shape_key="exact"):
        result = selected(X)
        assert winner().name == whole.name
        assert_close(result, density(X), rtol=2e-5, atol=1e-44)
        with from_bundle(decisions()[-1]), explain() as seen:
            assert torch.equal(selected(X), result)
    assert seen.regions


def test_product_that_a_region_sums_keeps_eagers_bits(favour):
    favour("derived")
    same = X * 0.1 * 3.0
    result = autoselect(lambda x, y: (x * 0.1 * 3.0 - y) * torch.exp(x))(X, same)
    assert not result.any() and winner().origin == "derived"


@pytest.mark.parametrize(
    ("name", "dtype", "formula"),
    [
        ("tanh", "bfloat16", "tanh_approx(x)"),
        ("tanh", "float32", None),  # It is good only to 2^-11.
        ("exp", "float32", None),  # ex2.approx.ftz would flush e^-90.
        ("log", "float32", None),  # lg2.approx has an absolute error near 1.
        ("sigmoid", "float32", "rcp_approx(tl.exp2(x * -1.4426950408889634) * 0.25 + 0.25) * 0.25"),
    ],
)
def test_hardware_form_is_offered_only_if_it_holds_at_the_manuals_bounds(name, dtype, formula):
    op = BUILT_IN[name]
    picks = invented.for_op(op, invented.written_formulas(op), dtype, "default", NVIDIA)
    found = [text.one_line(op.formula(p, tree.arguments(["float32"])), "x") for p in picks]
    assert len(found) <= inventing.MOST_FORMS and next(iter(found), None) == formula


def test_parameters_are_part_of_an_invented_form(favour):
    favour("derived")
    for alpha in (1.0, 0.25):
        assert_close(ops.elu(X, alpha), F.elu(X, alpha))
        assert winner().origin == "derived"


def test_damaged_formula_is_dropped_with_a_warning(lgamma, from_bundle):
    lgamma(INSIDE)
    [decision] = decisions()
    [pick] = decision.recipe.picks
    recipe = Candidate((replace(pick, form=replace(pick.form, steps=pick.form.steps[:-1])),))
    with (
        from_bundle(replace(decision, recipe=recipe)),
        pytest.warns(AutoselectWarning, match="does not rebuild"),
    ):
        assert torch.equal(lgamma(INSIDE), INSIDE.lgamma())
