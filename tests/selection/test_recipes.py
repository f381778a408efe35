"""A winner is rebuilt from its recipe. Its name is read only if it was stored without one."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from autoselect import Op, autoselect, configure, decisions, explain
from autoselect.catalogue.variant import Variant
from autoselect.formula import tree
from autoselect.runtime.dispatcher import forget_all_plans
from autoselect.selection import resolution
from autoselect.selection.recipe import Candidate, Pick
from autoselect.selection.store import bundle, names
from autoselect.selection.store.records import from_json, to_json
from tests.catalogue import outcome

X = torch.linspace(-5, 5, 100)
WORDS = st.from_regex(r"[a-z][a-z_0-9]{0,8}", fullmatch=True)
DTYPES = st.lists(st.sampled_from(["float32", "bfloat16", "number", "int64"]), max_size=3)
PICKS = st.builds(
    Pick, WORDS, st.booleans(), WORDS.map("{}#1".format), DTYPES.map(tuple), st.none()
)


@given(
    st.lists(PICKS, max_size=3) | st.tuples(st.builds(Pick, WORDS, st.booleans(), form=st.none()))
)
def test_any_recipe_survives_json_and_is_what_its_name_reads_as(picks):
    candidate = Candidate(tuple(picks))
    assert from_json(Candidate, to_json(candidate)) == candidate
    assert names.candidate_named(candidate.name) == candidate


@pytest.fixture
def runs_from_bundle(tmp_path, monkeypatch):
    """Whether a frozen process runs a kernel, given nothing but this decision."""

    def run(function, decision):
        (tmp_path / "b.json").write_text(bundle.to_text([decision]))
        monkeypatch.setattr(resolution, "_in_memory", {})
        forget_all_plans()
        frozen = configure(mode="frozen", cache_dir=tmp_path / "new", bundles=tmp_path / "b.json")
        with frozen, explain() as seen:
            function(X)
        return bool(seen.regions)

    return run


def test_winner_is_rebuilt_from_its_recipe_or_else_from_its_name(
    favour, runs_from_bundle, monkeypatch
):
    favour("rational")
    selected = autoselect(lambda x: torch.tanh(x) * 2)
    selected(X)
    [decision] = decisions()
    assert decision.recipe == Candidate((Pick("rational", site="tanh"),))
    assert runs_from_bundle(selected, replace(decision, recipe=None))
    monkeypatch.setattr(names, "_pick", lambda name: pytest.fail("a name was parsed"))
    assert runs_from_bundle(selected, decision)


def test_decision_whose_recipe_is_not_its_winners_is_a_miss(favour, runs_from_bundle):
    favour("rational")
    selected = autoselect(lambda x: torch.tanh(x) * 2)
    selected(X)
    [decision] = decisions()
    other = next(c.name for c in decision.candidates[1:] if c.status == "slower")
    assert not runs_from_bundle(selected, replace(decision, winner=other))


def test_variant_that_is_only_a_tree_is_gated_raced_and_stored(favour, runs_from_bundle):
    def by_clamping(x):
        x = tree.apply("minimum_nan", x, 3e38)
        return x / (1 + tree.apply("abs", x))

    op = Op("softsign", F.softsign, domain=(-1e9, 1e9))
    source = op._definition.source_digest
    op._definition.add(Variant.of_formula("clamped", by_clamping))
    op._definition.add(Variant.of_formula("unsigned", lambda x: x / (1 + x)))
    favour()
    assert_close(op(X), F.softsign(X))
    [decision] = decisions()
    assert (decision.winner, decision.source) == ("clamped", source)
    assert outcome(decision, "unsigned").status == "rejected"
    assert runs_from_bundle(op, decision)
