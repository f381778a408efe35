"""The `unsafe` findings, each with its mend if there is one."""

import ast
import functools
from collections.abc import Iterator

from autoselect.advice import replacements
from autoselect.advice.changes import Changes, Picks, addressed
from autoselect.advice.files import reread
from autoselect.advice.findings import Finding
from autoselect.advice.hazards import Hazard, count_doubts, find_hazards
from autoselect.backends.npu import ascend_library_function
from autoselect.dtypes import short_name
from autoselect.kernel import replacement
from autoselect.kernel.functions import reachable


def _dtype_of_load(changes: Changes, load: ast.expr | None) -> str:
    address = load.args[0] if isinstance(load, ast.Call) and load.args else None
    if address is not None and address in ast.walk(changes.kernel.definition):
        for name in sorted(changes.compiler.usage.bases(address) & changes.types.keys()):
            return changes.types[name].dtype
    return changes.request.dtype


def _doubts_with(hazard: Hazard, picks: Picks) -> int:
    rewrites = replacement.rewrite([hazard.function], picks, ascend_library_function)
    files, source = reread(hazard.function, rewrites)
    functions = reachable(files.function(source))
    return sum(count_doubts(function, hazard.dtype) for function in functions)


def _mend(changes: Changes, hazard: Hazard) -> Picks:
    before = _doubts_with(hazard, {})
    for site in (site for site in changes.sites if site.syntax is hazard.syntax):
        for found in replacements.safe(site, replacements.others(site), changes.request.tolerance):
            picks: Picks = {site: found.pick}
            if found.condition or _doubts_with(hazard, picks) >= before:
                continue
            effect = changes.effect(picks)
            if effect and effect.changes_every_program:
                changes.accept(picks, effect)
                return picks
    return {}


def findings(changes: Changes) -> Iterator[Finding]:
    for function in changes.functions:
        for hazard in find_hazards(function, functools.partial(_dtype_of_load, changes)):
            picks = _mend(changes, hazard)
            is_assumed = hazard.follows_a_load and hazard.dtype == changes.request.dtype
            dtype = short_name(hazard.dtype) + (", assumed" if is_assumed else "")
            yield Finding(
                kind="unsafe",
                file=function.document.path,
                line=hazard.syntax.lineno,
                message=f"it gives {hazard.example} ({dtype})",
                picks=addressed(picks),
                is_proven=bool(picks),
            )
