"""The identities, the search among them, and a form's way through JSON."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autoselect.backends.instructions import A3, CPU, NVIDIA
from autoselect.core.errors import UnsupportedError
from autoselect.formula import text, tree
from autoselect.formula.evaluation import evaluate
from autoselect.invention import derivation, forms
from autoselect.invention.cost import PASSES, Cost
from autoselect.invention.identities import IDENTITIES, exp, sigmoid, tanh, x, y, z
from autoselect.selection.recipe import Form, Pick, Step
from autoselect.selection.store.records import from_json, to_json

ELEMENT, ROW, SCALAR = frozenset("rc"), frozenset("r"), frozenset()
GENERATOR = torch.Generator().manual_seed(0)
POSITIVE = list(torch.rand(3, 64, dtype=torch.float64, generator=GENERATOR) + 0.5)
FORMULAS = st.recursive(
    st.sampled_from([x, y, z]),
    lambda inner: st.one_of(
        st.builds(tree.apply, st.sampled_from(["add", "mul", "div"]), inner, inner),
        st.builds(tree.apply, st.sampled_from(["mul", "div", "add"]), inner, st.floats(0.5, 3)),
        st.builds(lambda f, a: f(a), st.sampled_from([sigmoid, tanh, lambda a: exp(-a)]), inner),
    ),
    max_leaves=6,
)


def cheapest(formula, instructions, *varies, is_precise=lambda _: True):
    cost = Cost(instructions, varies)
    return text.one_line(min(derivation.derive([formula], cost, is_precise), key=cost), "xyz")


@pytest.mark.parametrize(("left", "right"), IDENTITIES, ids=lambda f: text.one_line(f, "xyz"))
def test_identity_holds_for_real_numbers(left, right):
    torch.testing.assert_close(*(evaluate(side, POSITIVE, exact=True) for side in (left, right)))


@given(FORMULAS, st.sampled_from([CPU, A3, NVIDIA]))
def test_every_derived_form_equals_its_start_and_survives_json(formula, instructions):
    expected = evaluate(formula, POSITIVE, exact=True)
    cost = Cost(instructions, (ELEMENT, ROW, SCALAR))
    for form in derivation.derive([formula], cost, lambda _: True)[-3:]:
        pick = forms.as_pick(form, "derived")
        assert from_json(Pick, to_json(pick)) == pick
        rebuilt = forms.formula_of(pick.form, [x, y, z])
        torch.testing.assert_close(evaluate(rebuilt, POSITIVE, exact=True), expected)


@pytest.mark.parametrize(
    ("formula", "instructions", "varies", "expected"),
    [
        (x * sigmoid(x), A3, [ELEMENT], "x / (tl.exp(x * -1.0) + 1.0)"),
        (exp(x * 0.5), CPU, [ELEMENT], "tl.exp2(x * 0.7213475204444817)"),
        (x * y * z, CPU, [ELEMENT, ROW, SCALAR], "x * (y * z)"),
        (x / y, A3, [ELEMENT, ROW], "x * (1.0 / y)"),
        (x / y, A3, [ELEMENT | {PASSES}, ELEMENT], "x * (0.5 / (y * 0.5))"),
        (x / y, A3, [ELEMENT, ELEMENT], "x / y"),
        (tanh(x), NVIDIA, [ELEMENT], "tanh_approx(x)"),
    ],
)
def test_cheapest_form_follows_the_target_and_what_each_factor_varies_with(
    formula, instructions, varies, expected
):
    assert cheapest(formula, instructions, *varies) == expected


def test_search_keeps_to_its_budget_and_builds_on_no_imprecise_form(monkeypatch):
    monkeypatch.setattr(derivation, "PATIENCE", 10**6)
    screened = []

    def has_no_hardware(form):
        screened.append(form)
        return "approx" not in text.one_line(form, "xyz")

    formula = x * tanh(x * y / z) * sigmoid(x * y)
    found = cheapest(formula, NVIDIA, ELEMENT, ROW, SCALAR, is_precise=has_no_hardware)
    assert len(screened) == derivation.BUDGET and "approx" not in found
    assert max(text.one_line(form, "xyz").count("approx") for form in screened) == 1


OPERAND = Step("input", number=0)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [Step("const", number=1)],
        [Step("input", number=1)],
        [Step("input", number=0.5)],
        [OPERAND, Step("exp", (1,))],
        [OPERAND, Step("exp", (0, 0))],
        [OPERAND, Step("exp", (0,), name="x")],
        [OPERAND, Step("call", (0,))],
        [OPERAND, Step("sum", (0,))],
        [OPERAND, Step("library", (0,), name="abort(); v_exp")],
        [OPERAND, Step("cast", (0,), name="char *")],
        [OPERAND, Step("shl", (0, 0))],
        [OPERAND, *[Step("exp", (0,))] * forms.MAX_STEPS],
    ],
)
def test_steps_that_are_no_formula_are_refused(steps):
    with pytest.raises(UnsupportedError):
        forms.formula_of(Form("derived", tuple(steps)), [x])
