"""The `scalar` findings, each with its integer form if that removes the loop."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from autoselect.backends.targets.work import LOAD, SPREAD, STORE, ScalarLoop
from autoselect.kernel import integers
from autoselect.kernel.functions import SIMPLE_STATEMENTS
from autoselect.kernel.integers import IntegerSite
from autoselect.kernel.promises import FITS_24_BITS, FITS_INT32
from autoselect.kernel.replacement import substitution_for
from autoselect.kernel.rewrites import Substitution
from autoselect.kernel.sites import Spot
from autoselect.selection.recipe import Pick
from autoselect.tools.advice.changes import Changes, Picks, addressed
from autoselect.tools.advice.findings import Address, Finding

# A shorter loop is listed only with `--all`.
_LEAST_ELEMENTS = 8
_REMEDIES = {
    SPREAD: "Its values lie apart in the buffer, as after or before a strided load or store",
    LOAD: "Its addresses are not a regular range: load such a range, and pick from that",
    STORE: "Its addresses are not a regular range: order the values, and store such a range",
}


class ScalarLine(NamedTuple):
    file: str
    number: int
    loops: list[ScalarLoop]
    sites: list[IntegerSite]


def _steps(loops: list[ScalarLoop]) -> int:
    return sum(loop.steps for loop in loops)


def lines(changes: Changes) -> list[ScalarLine]:
    """Each with its loops in the trial where it has most steps. Ask before any change is made."""
    own = (changes.kernel.document.path, changes.kernel.definition.lineno)
    worst: dict[tuple[str, int], list[ScalarLoop]] = {}
    for trial in changes.trials:
        by_line = defaultdict(list)
        for loop in trial.work.loops:
            by_line[(loop.file, loop.line) if loop.file else own].append(loop)
        for place, loops in by_line.items():
            worst[place] = max(worst.get(place, []), loops, key=_steps)

    def on(file: str, line: int) -> list[IntegerSite]:
        in_file = (site for site in changes.integer_sites if site.document.path == file)
        return [s for s in in_file if s.syntax.lineno <= line <= (s.syntax.end_lineno or 0)]

    return [ScalarLine(*place, worst[place], on(*place)) for place in sorted(worst)]


def _picks(changes: Changes, line: ScalarLine) -> tuple[Picks, str | None]:
    """Those that need no further promise if there are any. Otherwise all, with that promise."""
    picks: dict[Spot, Substitution] = {}
    needed: dict[Spot, str | None] = {}
    for site in line.sites:
        found = changes.signatures(site)
        if len(found) != 1 or site.document.has_comment_inside(site.syntax):
            continue
        [signature] = found
        is_new = not any(map(site.excludes, picks))
        if is_new and site.has_another_form(signature.operands, signature.result):
            picks[site] = substitution_for(
                Pick(integers.VARIANT), signature.operands, signature.result
            )
            needed[site] = site.unpromised(signature.operands)
    if admitted := {site: pick for site, pick in picks.items() if not needed[site]}:
        return admitted, None
    return picks, FITS_24_BITS if FITS_24_BITS in needed.values() else FITS_INT32


def _is_kept(changes: Changes, line: ScalarLine) -> bool:
    return any(
        function.document.is_kept(node)
        for function in changes.functions
        if function.document.path == line.file
        for node in ast.walk(function.definition)
        if isinstance(node, SIMPLE_STATEMENTS)
        and node.lineno <= line.number <= (node.end_lineno or 0)
    )


def findings(changes: Changes, scalar_lines: list[ScalarLine]) -> Iterator[Finding]:
    # Another kernel's integer form must not reach a shared line, which may hold floats here.
    unwanted = set(map(Address.of, changes.integer_sites))
    for line in scalar_lines:
        operations = list(dict.fromkeys(loop.operation for loop in line.loops))
        elements = max(loop.elements for loop in line.loops)
        fault = f"{' and '.join(operations)}, one element at a time over {elements:,}"
        size, is_minor = _steps(line.loops), elements < _LEAST_ELEMENTS or _is_kept(changes, line)
        finding = Finding(
            "scalar", line.file, line.number, fault, size, is_minor=is_minor, fails_check=True
        )
        picks, condition = _picks(changes, line)
        effect = changes.effect(picks) if picks else None
        if effect and effect.is_a_gain and effect.saves_scalar_steps:
            unwanted -= addressed(picks).keys()
            if not condition:
                changes.accept(picks, effect)
            yield replace(
                finding,
                message=f"{fault}. Rewritten: {effect}",
                picks=addressed(picks),
                condition=condition,
                is_proven=True,
                is_exact=True,
            )
        else:
            remedies = [_REMEDIES[operation] for operation in operations if operation in _REMEDIES]
            yield replace(finding, message=". ".join([fault, *remedies]))
    changes.vetoes |= {(address, None) for address in unwanted}
