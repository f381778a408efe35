"""The advice on each kernel, as one ordered list."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from autoselect.precision.demands import Unstated
from autoselect.tools.advice.findings import KINDS, Address, Advice, Finding, Use

_OTHER_TYPES = "It gets no patch, since another launch or caller may give it other types"


def _order(finding: Finding, by_work: bool) -> tuple[object, ...]:
    """Faults come first. Only recorded launches let costs of different kinds be compared."""
    place = (finding.file, finding.line, finding.message, finding.kernel)
    rank = KINDS.index(finding.kind)
    first = (min(rank, KINDS.index("scalar")), -finding.work if by_work else 0)
    return *first, rank, -finding.size, not finding.is_proven, *place


def _for_every_caller(finding: Finding, parts: Sequence[Advice]) -> Finding:
    """A passage's form is written for certain types, which all that reach it must have."""
    found = [
        (suited.get(address), pick)
        for address, pick in finding.picks.items()
        for part in parts
        for function, suited in part.passages.items()
        if function.file == address.file and function.span[0] <= address.span[0] < function.span[1]
    ]
    if all(each and each.text == pick.text for each, pick in found):
        return replace(finding, guesses=frozenset().union(*(e.guesses for e, _ in found if e)))
    message = f"{finding.message}. {_OTHER_TYPES}"
    return replace(finding, message=message, is_proven=False, condition=None, guesses=frozenset())


def _for_every_use(
    finding: Finding, own: Mapping[Address, Use], uses: Mapping[Address, list[Use]]
) -> Finding | None:
    """A helper's line serves other kernels too, which may ask more of it, or guess more."""
    guesses: set[Unstated] = set()
    for address, pick in finding.picks.items():
        assumes = pick.form and (pick.form.ordinary or pick.form.finest != "float32")
        if assumes and len(uses[address]) > 1:  # Its kernel is also another's helper.
            return None
        for use in uses[address]:
            meets_rules = finding.is_exact or own[address].rules.covers(use.rules)
            if not (use.suits_other_forms and meets_rules):
                return None if finding.kind == "faster" else replace(finding, is_proven=False)
            guesses |= use.guessed_operands
            guesses |= set() if finding.is_exact else use.guessed_destinations
    return replace(finding, guesses=frozenset(guesses))


def merged(parts: Sequence[Advice], lists_all: bool, by_work: bool) -> Advice:
    """A helper's line is told once, and is changed only if no kernel objects."""
    whole, uses = Advice(), defaultdict(list)
    for part in parts:
        for address, use in part.uses.items():
            uses[address].append(use)
    for part in parts:
        whole.kernels += part.kernels
        for finding in part.findings:
            if any(pick.text for pick in finding.picks.values()):
                whole.findings.append(_for_every_caller(finding, parts))
            elif shared := _for_every_use(finding, part.uses, uses):
                whole.findings.append(shared)
        whole.sites += part.sites
        whole.vetoes |= part.vetoes
        whole.errors += part.errors
    certain = (finding for finding in whole.findings if not (finding.condition or finding.unstated))
    wanted = {pair for finding in certain for pair in finding.picks.items()}
    spellings = Counter((at, pick.variant) for at, pick in wanted)
    whole.vetoes |= {pair for pair, count in spellings.items() if count > 1}
    kept: dict[object, Finding] = {}
    for finding in sorted(whole.findings, key=lambda finding: _order(finding, by_work)):
        objections = {(at, v) for at, pick in finding.picks.items() for v in (None, pick.variant)}
        is_vetoed = bool(objections & whole.vetoes)
        if (is_vetoed and finding.kind == "faster") or (finding.is_minor and not lists_all):
            continue
        what = {
            "faster": min(finding.picks, default=[0, 0])[1],
            "buffer": finding.message,
            **dict.fromkeys(("scalar", "structure"), re.match(r"[^,:]*", finding.message)[0]),  # type: ignore[index]
        }
        identity: tuple[object, ...] = (
            finding.kind,
            finding.file,
            finding.line,
            what.get(finding.kind),
        )
        identity += (finding.kind == "faster" and bool(finding.condition or finding.unstated),)
        kept.setdefault(
            identity,
            replace(finding, is_proven=False, guesses=frozenset()) if is_vetoed else finding,
        )
    sites = {(site.file, site.line, site.op, site.text): site for site in whole.sites}
    return Advice(
        kernels=sorted(whole.kernels, key=lambda kernel: (kernel.file, kernel.line)),
        findings=list(kept.values()),
        sites=[sites[place] for place in sorted(sites)],
        errors=sorted(whole.errors),
    )
