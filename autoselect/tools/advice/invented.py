"""The `faster` findings that put an invented form in a chain's place."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from autoselect.backends.cuda import runs_in_half_on_nvidia
from autoselect.core.dtypes import FLOATS, NUMBER
from autoselect.core.errors import UnsupportedError
from autoselect.formula import primitives
from autoselect.formula.program import Program
from autoselect.kernel import chain_forms
from autoselect.kernel.chain_forms import ChainForms
from autoselect.kernel.chains import Chain
from autoselect.kernel.replacement import function_of
from autoselect.kernel.rewrites import NOT_FLOAT64, Substitution
from autoselect.kernel.signatures import Signature
from autoselect.kernel.values import INTEGER
from autoselect.precision.demands import Unstated
from autoselect.precision.sites import MODERATE, retyped
from autoselect.selection.recipe import Form, Pick
from autoselect.tools.advice.changes import Changes, Effect, Picks, addressed
from autoselect.tools.advice.findings import Address, Finding

# A form that needs a promise or a stated value is told only if it costs this much less.
_WORTH_ASKING = 0.4


def _cheapest(forms: ChainForms) -> Pick | None:
    judged = forms.invent(functools.cache(forms.judge))
    return next((pick for pick, verdict in judged if verdict.passed), None)


def _pinned(forms: ChainForms, form: Form, changes: Changes) -> tuple[str | None, ...]:
    """What the form needs of each operand's dtype, where the source allows others."""
    chain, seen = forms.chain, forms.signature.operands
    is_open = [
        dtype in FLOATS
        and leaf.kind not in (*FLOATS, NUMBER, INTEGER)
        and bool(shape or not leaf.is_parameter)
        for leaf, dtype, shape in zip(chain.leaves, seen, forms.signature.shapes, strict=True)
    ]
    for dtype in FLOATS:
        dtypes = tuple(dtype if opened else own for own, opened in zip(seen, is_open, strict=True))
        written = retyped(chain.written, [each if each in FLOATS else dtype for each in dtypes])
        is_on_gpu = changes.request.target == "sm_90"
        if dtypes == seen or (is_on_gpu and not runs_in_half_on_nvidia(Program(written, ()))):
            continue
        other = replace(forms, signature=Signature(dtypes, written.dtype))
        try:
            holds = chain_forms.takes(other.signature) and other.judge(form).passed
        except UnsupportedError:
            holds = False
        if not holds:
            return tuple(own if opened else None for own, opened in zip(seen, is_open, strict=True))
    steps = {step.op for step in form.steps}
    is_an_identity = form.origin == "derived" and steps.isdisjoint(primitives.HARDWARE)
    return () if is_an_identity else tuple(NOT_FLOAT64 if opened else None for opened in is_open)


def _told(
    changes: Changes, forms: ChainForms, chain: Chain, pick: Pick
) -> tuple[Finding, Effect] | None:
    assert pick.form
    outputs, pinned = tuple(sorted(changes.uses[chain].outputs)), _pinned(forms, pick.form, changes)
    picks: Picks = {chain: Substitution(pick.variant, (), None, False, pick.form, outputs, pinned)}
    effect = changes.effect(picks)
    if not effect or not effect.is_a_gain:
        changes.vetoes.add((Address.of(chain), pick.variant))
        return None
    names = {chain.leaves[position].text for position in pick.form.ordinary}
    finding = Finding(
        kind="faster",
        file=chain.document.path,
        line=chain.syntax.lineno,
        message=f"a {pick.form.origin} form: {effect}",
        size=effect.share,
        picks=addressed(picks),
        condition=min(forms.chain.promises - chain.promises, default=None),
        is_proven=True,
        is_minor=effect.is_minor and not chain.promises,
        unstated=frozenset(
            Unstated(n, f"--arg {n}=VALUE") for n in names - changes.ordinary.keys()
        ),
    )
    return finding, effect


def _assuming_more(forms: ChainForms, changes: Changes) -> Iterator[ChainForms]:
    """With what the user could state, and then with what the line could promise."""
    chain = forms.chain
    scalars = {leaf.text for leaf in chain.leaves if leaf.is_parameter}
    if forms.ordinary is not None and (unstated := scalars - changes.ordinary.keys()):
        yield replace(forms, ordinary={*forms.ordinary, *unstated})
    if len(chain.leaves) > 1 and not chain.followed and MODERATE not in chain.promises:
        yield replace(forms, chain=replace(chain, promises=chain.promises | {MODERATE}))


def findings(changes: Changes, chain: Chain) -> Iterator[Finding]:
    """The cheapest form that can be patched in, and one that would be cheaper on a condition."""
    request, use, seen = changes.request, changes.uses[chain], changes.signatures(chain)
    if len(seen) != 1 or not chain_forms.takes(*seen) or not use.suits_other_forms:
        if seen:
            changes.vetoes.add((Address.of(chain), None))
        return
    if changes.is_taken(chain):
        return
    is_in_kernel = function_of(chain, changes.functions) is changes.kernel
    ordinary = {name for name, is_so in changes.ordinary.items() if is_so} if is_in_kernel else None
    forms = ChainForms(
        chain, seen.pop(), use.rules, ordinary, request.tolerance, request.instructions
    )
    pick = _cheapest(forms)
    to_beat = forms.cost(pick.form if pick else None) - _WORTH_ASKING
    for hopeful in _assuming_more(forms, changes):
        if (better := _cheapest(hopeful)) and hopeful.cost(better.form) < to_beat:
            if told := _told(changes, hopeful, chain, better):
                yield told[0]
            break
    if pick and (told := _told(changes, forms, chain, pick)):
        finding, effect = told
        if request.lists_all or not finding.is_minor:
            changes.accept({chain: finding.picks[Address.of(chain)]}, effect)
        yield finding
