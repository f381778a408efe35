"""The other forms that each site and chain of one launch may take, as the gate finds them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autoselect.core.digest import digest
from autoselect.core.errors import summary
from autoselect.core.tolerance import Tolerance
from autoselect.formula import text
from autoselect.kernel import chain_forms, replacement
from autoselect.kernel.chain_forms import ChainForms
from autoselect.kernel.chains import Chain
from autoselect.kernel.devices import Accelerator, Interpreter
from autoselect.kernel.functions import Function
from autoselect.kernel.signatures import Signature
from autoselect.kernel.sites import Site, Spot
from autoselect.precision.demands import Demand
from autoselect.precision.sites import SiteRule
from autoselect.precision.verdict import Verdict
from autoselect.selection import storage
from autoselect.selection.candidates import Candidates
from autoselect.selection.recipe import Form, Pick
from autoselect.selection.store.decision import Outcome
from autoselect.selection.subject import AnySubject


@dataclass(frozen=True)
class Alternatives:
    _subject: AnySubject
    _functions: Sequence[Function]
    _target: Accelerator | Interpreter
    _tolerance: str | Tolerance
    _demands: Mapping[Spot, Demand]
    #: The arguments that are ordinary scalars.
    _ordinary: set[str]
    #: Whether a product may be contracted into an addition.
    _fuses: bool

    def _site_verdict(
        self, site: Site, rule: SiteRule, signature: Signature, pick: Pick
    ) -> Verdict:
        formula = site.formula(pick, signature.probed)
        name = digest(
            [
                self._subject.key.device,
                self._subject.key.toolchain,
                self._subject.key.tolerance,
                self._fuses,
            ],
            [site.op.source_digest, repr(self._demands[site].rules), *sorted(site.promises)],
            [text.one_line(each, "abcdefgh") for each in (site.written, formula)],
            [pick.dtypes, pick.variant, pick.in_half],
        )
        return storage.verdict(name, lambda: rule.judge(formula))

    def _forms_of(self, chain: Chain, signature: Signature) -> ChainForms:
        is_in_kernel = replacement.function_of(chain, self._functions) is self._functions[0]
        compute = functools.partial(self._target.compute, fuses=self._fuses)
        return ChainForms(
            chain,
            signature,
            self._demands[chain],
            self._ordinary if is_in_kernel else None,
            self._tolerance,
            self._target.device.instructions,
            compute if isinstance(self._target, Accelerator) else None,
        )

    def _chain_verdict(self, forms: ChainForms, form: Form) -> Verdict:
        rule = forms.rule(form)
        name = digest(
            [
                self._subject.key.device,
                self._subject.key.toolchain,
                self._subject.key.tolerance,
                self._fuses,
            ],
            [forms.chain.identity, repr(rule.operands), repr(rule.demand), repr(form)],
        )
        return storage.verdict(name, lambda: forms.judge(form))

    def of_chain(
        self, label: str, chain: Chain, signature: Signature
    ) -> tuple[list[Pick], list[Outcome]]:
        forms, admitted, refused = self._forms_of(chain, signature), [], []

        def judge(form: Form) -> Verdict:
            verdict = Candidates(self._subject).attempt(
                label, lambda: self._chain_verdict(forms, form)
            )
            return Verdict(None, summary(verdict)) if isinstance(verdict, Exception) else verdict

        same = (s.op for s in self._demands if isinstance(s, Site) and s.span == chain.span)
        offered = {op.formula_in_float32(name) for op in same for name in op.variants}
        for each, verdict in forms.invent(judge):
            if each.form and chain_forms.formula(chain, each.form) in offered:
                continue
            pick = replace(each, site=label, dtypes=signature.dtypes)
            if verdict.passed:
                admitted.append(pick)
            elif pick.form:
                shown = text.one_line(chain_forms.formula(chain, pick.form), "xyzuvw")
                reason = f"line {chain.syntax.lineno}: {verdict.reason}"
                about: Any = {
                    "example": verdict.example,
                    "origin": pick.form.origin,
                    "formula": shown,
                }
                refused.append(Outcome(pick.name, "rejected", reason=reason, **about))
        return admitted, refused

    def admits(self, site: Site | Chain, signature: Signature, pick: Pick) -> bool:
        if isinstance(site, Chain):
            forms = self._forms_of(site, signature)
            return chain_forms.takes(signature) and bool(pick.form and forms.may_use(pick.form))
        if pick.form:
            return False
        if pick.variant not in site.op.variants or not signature.is_float:
            return False
        return not self._demands[site].discontinuity or site.is_exact(pick, signature.probed)

    def of_site(
        self, label: str, site: Site, signature: Signature
    ) -> tuple[list[Pick], list[Outcome]]:
        rule = SiteRule(
            site.op,
            site.written,
            signature.probed,
            signature.result,
            self._tolerance,
            self._demands[site],
            site.promises,
            functools.partial(self._target.compute, fuses=self._fuses),
        )
        candidates, admitted = Candidates(self._subject), []
        for each in site.op.picks(signature.probed, self._target.device.computes_in_half):
            pick = replace(each, site=label, dtypes=signature.dtypes)
            if pick.variant != site.variant and self.admits(site, signature, pick):
                candidates.record(pick.name, "untimed")
                judge = functools.partial(self._site_verdict, site, rule, signature, pick)
                if candidates.check(pick.name, judge):
                    admitted.append(pick)
        refused = [outcome for outcome in candidates.outcomes.values() if outcome.reason]
        return admitted, [
            replace(o, reason=f"line {site.syntax.lineno}: {o.reason}") for o in refused
        ]

    def judge_stored(self, chain: Chain, pick: Pick) -> Verdict:
        assert pick.form
        forms = self._forms_of(chain, Signature.of(pick, len(chain.operands)))
        return self._chain_verdict(forms, pick.form)
