"""The `faster` findings: by compiling where that could be done, or else by published gains."""

from collections.abc import Iterator

from autoselect.core.dtypes import short_name
from autoselect.formula import tree
from autoselect.kernel.sites import Site
from autoselect.tools.advice import invented, replacements
from autoselect.tools.advice.changes import Changes, addressed
from autoselect.tools.advice.findings import Address, Finding
from autoselect.tools.advice.replacements import Dtypes


def float_sites(changes: Changes) -> Iterator[tuple[Site, Dtypes]]:
    """Not those where the compiler found integers."""
    for site in changes.sites:
        seen = sorted(changes.signatures(site), key=str)
        if not seen:
            yield site, replacements.dtypes_of(site, changes.request.dtype)
        elif all(signature.is_float for signature in seen):
            yield site, tuple(seen[0].probed)


def _by_compiling(changes: Changes, site: Site, dtypes: Dtypes) -> Finding | None:
    request = changes.request
    variants = [
        v for v in replacements.others(site) if replacements.may_gain(site, dtypes, v, request)
    ]
    gains = []
    for found in replacements.safe(site, changes.uses[site], variants, request):
        if (effect := changes.effect({site: found.pick})) and effect.is_a_gain:
            gains.append((found, effect))
        else:
            changes.vetoes.add((Address.of(site), found.pick.variant))
    if not gains:
        return None
    found, effect = max(gains, key=lambda pair: (not pair[0].condition, pair[1].share))
    is_on_tiles = any(any(signature.shapes) for signature in changes.signatures(site))
    is_minor = (effect.is_minor or not is_on_tiles) and not site.promises
    if not found.condition and (changes.request.lists_all or not is_minor):
        changes.accept({site: found.pick}, effect)
    return Finding(
        kind="faster",
        file=site.document.path,
        line=site.syntax.lineno,
        message=f"{site.name} in another form: {effect}",
        size=effect.share,
        picks=addressed({site: found.pick}),
        condition=found.condition,
        is_exact=found.is_exact,
        is_proven=True,
        is_minor=is_minor,
        cause=f"{site.name} as {found.pick.variant}",
    )


def _by_published_gains(changes: Changes, site: Site, dtypes: Dtypes) -> Finding | None:
    request = changes.request
    rows = {v: replacements.published_row(site, dtypes[0], v) for v in replacements.others(site)}
    gains = {v: row.gain_percent for v, row in rows.items() if row and not row.is_one_program}
    if request.has_compiler:
        gains = {
            v: gain for v, gain in gains.items() if replacements.may_gain(site, dtypes, v, request)
        }
    safe = replacements.safe(site, changes.uses[site], list(gains), request)
    found = min(safe, key=lambda each: bool(each.condition), default=None)
    if found is None or changes.is_taken(site):
        return None
    gain = gains[found.pick.variant]
    dtype = short_name(dtypes[0]) + ("" if replacements.is_known(site) else ", assumed")
    return Finding(
        kind="faster",
        file=site.document.path,
        line=site.syntax.lineno,
        message=f"{site.name} in another form: others published +{gain}% for the A3 ({dtype})",
        size=int(gain.partition("-")[0]) / 100 - 2,  # After those that were compiled.
        picks=addressed({site: found.pick}),
        condition=found.condition,
        is_exact=found.is_exact,
        is_proven=not request.has_compiler,
    )


def findings(changes: Changes) -> Iterator[Finding]:
    """A chain goes before the sites within it. One that is just a site goes after that."""
    spans = {(site.document, site.span) for site in changes.sites if site.is_quotient}
    last = [
        c
        for c in changes.chains
        if (c.document, c.span) in spans and len(tree.walk(c.written)) == 3
    ]
    for chain in (chain for chain in changes.chains if chain not in last):
        yield from invented.findings(changes, chain)
    for site, dtypes in float_sites(changes):
        if changes.signatures(site):
            yield from filter(None, [_by_compiling(changes, site, dtypes)])
        elif changes.request.target == "a3":
            yield from filter(None, [_by_published_gains(changes, site, dtypes)])
    for chain in last:
        yield from invented.findings(changes, chain)
