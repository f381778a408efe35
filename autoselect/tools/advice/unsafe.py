"""The `unsafe` findings, each with its mend if there is one."""

import ast
import functools
from collections.abc import Iterator

from autoselect.core.dtypes import dtype_name, short_name
from autoselect.formula import matching
from autoselect.formula.evaluation import evaluate
from autoselect.kernel.rewrites import Substitution
from autoselect.kernel.sites import Site
from autoselect.selection.recipe import Pick
from autoselect.tools.advice import replacements
from autoselect.tools.advice.changes import Changes, Picks, addressed
from autoselect.tools.advice.findings import Finding
from autoselect.tools.advice.hazards import Hazard, find_hazards
from autoselect.tools.advice.live_branches import Branches


def _dtype_of_load(changes: Changes, load: ast.expr | None) -> str:
    address = load.args[0] if isinstance(load, ast.Call) and load.args else None
    if address is not None and address in ast.walk(changes.kernel.definition):
        names = sorted(changes.compiler.usage.bases(address))
        dtypes = [types[name].dtype for name in names for types in changes.types if name in types]
        if dtypes:  # float16 overflows first.
            return "float16" if "float16" in dtypes else dtypes[0]
    return changes.request.dtype


def _stays_finite(hazard: Hazard, site: Site, pick: Substitution) -> bool:
    """The gate is not enough: an operand may have overflowed before the site."""
    operands = matching.match(site.written, hazard.formula)
    if operands is None:
        return False
    values = [hazard.values(operand) for operand in operands]
    dtypes = [dtype_name(each.dtype) for each in values]
    formula = site.formula(Pick(pick.variant, in_half=not any(pick.casts)), dtypes)
    return bool(evaluate(formula, values).isfinite().all())


def _mend(changes: Changes, hazard: Hazard) -> Picks:
    for site in (site for site in changes.sites if site.syntax is hazard.syntax):
        use = changes.uses[site]
        for found in replacements.safe(site, use, replacements.others(site), changes.request):
            picks: Picks = {site: found.pick}
            if found.condition or not _stays_finite(hazard, site, found.pick):
                continue
            effect = changes.effect(picks)
            if effect and effect.changes_every_program:
                changes.accept(picks, effect)
                return picks
    return {}


def findings(changes: Changes, branches: Branches) -> Iterator[Finding]:
    dtype_of = functools.partial(_dtype_of_load, changes)
    for hazard in find_hazards(changes.kernel, dtype_of, branches):
        picks = _mend(changes, hazard)
        is_unstated = hazard.follows_a_load and not changes.request.states_dtype
        is_assumed = is_unstated and hazard.dtype == changes.request.dtype
        dtype = short_name(hazard.dtype) + (", assumed" if is_assumed else "")
        yield Finding(
            kind="unsafe",
            file=hazard.function.document.path,
            line=hazard.syntax.lineno,
            message=f"it gives {hazard.example} ({dtype})",
            picks=addressed(picks),
            is_proven=bool(picks),
            fails_check=True,
        )
