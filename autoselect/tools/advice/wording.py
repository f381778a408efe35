"""Advice as text, and as JSON."""

import dataclasses
import json
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

from autoselect.kernel.chain_writing import ORDINARY
from autoselect.kernel.promises import CONDITIONS
from autoselect.precision.demands import Unstated
from autoselect.tools.advice.examination import NO_COMPILER
from autoselect.tools.advice.files import shown
from autoselect.tools.advice.findings import (
    KINDS,
    Advice,
    Alternative,
    Finding,
    KernelReport,
    SiteReport,
)
from autoselect.tools.advice.patches import Patches
from autoselect.tools.report.wording import printable

NOTE = (
    "Nothing was timed: figures are counts in the compiled program, or gains that others "
    "published, and verdicts come from emulation on the CPU."
)
_LONGEST_FORMULA = 72
_WIDTH = 100


def what_dtype_states(guesses: Iterable[Unstated]) -> list[str]:
    """A sentence, if `--dtype` is among their flags. It names no argument by itself."""
    names = sorted({guess.name for guess in guesses if guess.flag.startswith("--dtype")})
    listed = ", ".join(f"`{name}`" for name in names)
    return [f"`--dtype` states that these hold floats, not integers or fp8: {listed}"] * bool(names)


def message(finding: Finding) -> str:
    sentences = [finding.message]
    if finding.condition:
        sentences.append(
            f"That holds only if {CONDITIONS[finding.condition]}: "
            f"if so, end the line with `# autoselect: {finding.condition}`"
        )
    if names := sorted(scalar.name for scalar in finding.unstated):
        listed, verb = " and ".join(f"`{name}`" for name in names), "are" if names[1:] else "is"
        flags = " ".join(sorted(scalar.flag for scalar in finding.unstated))
        sentences.append(f"That holds only if {listed} {verb} {ORDINARY}: if so, add `{flags}`")
    if guesses := {guess for guess in finding.guesses if guess.name not in names}:
        flags = " ".join(sorted({guess.flag for guess in guesses}, reverse=True))
        sentences.append(f"Its patch rests on guessed types: if they are right, add `{flags}`")
        sentences += what_dtype_states(finding.guesses)
    return ". ".join(sentences)


def _finding(finding: Finding, patches: Patches) -> Iterator[str]:
    yield f"{shown(finding.file)}:{finding.line}: {finding.kind}: {message(finding)}"
    before, after = patches.before_and_after(finding)
    for sign, text in (("-", before), ("+", after)) if after else ((" ", before),):
        yield from (f"  {sign} {line}" for line in text.split("\n"))


def _alternative(other: Alternative) -> str:
    notes = [other.formula] if len(other.formula) <= _LONGEST_FORMULA else []
    notes += [f"published gain {other.published_gain}"] if other.published_gain else []
    if not other.is_safe:
        profile = other.admitted_by
        notes += [
            str(other.reason),
            f"needs the {profile} profile" if profile else "no profile admits it",
        ]
    notes += [other.instructions] if other.instructions else []
    verdict = "safe  " if other.is_safe else "unsafe"
    return f"  {verdict}  {other.variant}{': ' if notes else ''}{'; '.join(notes)}"


def _site(site: SiteReport) -> Iterator[str]:
    dtype = site.dtype + (", assumed" if site.dtype_is_assumed else "")
    yield f"{shown(site.file)}:{site.line}: {site.op} ({dtype}): {site.text}"
    if site.feeds:
        yield f"  only an exact form may replace it: it feeds {site.feeds}"
    if site.instructions:
        yield f"  as written: {site.instructions}"
    yield from map(_alternative, site.alternatives)


def _kernel(kernel: KernelReport) -> Iterator[str]:
    state = "compiled" if kernel.compiled else f"did not compile: {kernel.reason}"
    yield f"{shown(kernel.file)}:{kernel.line}: {kernel.name} {state}"
    for count in kernel.counts:
        case = "".join(f", with {name}={value}" for name, value in count.case.items())
        where = "instructions in the main loop" if count.is_main_loop else "instructions"
        yield f"  {where}{case}: {count.before:,} as written, {count.after:,} after these changes"
    if guesses := ", ".join(f"{name}={value}" for name, value in kernel.assumed.items()):
        yield from textwrap.wrap(
            f"guessed: {guesses}", _WIDTH, initial_indent="  ", subsequent_indent="    "
        )


def summary(advice: Advice, has_compiler: bool) -> str:
    counts = Counter(finding.kind for finding in advice.findings)
    found = ", ".join(f"{counts[kind]} {kind}" for kind in KINDS if counts[kind]) or "none"
    compiled = sum(kernel.compiled for kernel in advice.kernels)
    state = f"{compiled} compiled" if has_compiler else f"none compiled, since {NO_COMPILER}"
    return f"Kernels: {len(advice.kernels)}, {state}. Findings: {found}."


def as_text(advice: Advice, patches: Patches, has_compiler: bool, lists_all: bool) -> str:
    named = {finding.kernel for finding in advice.findings if finding.kind != "unsafe"}
    kernels = [k for k in advice.kernels if lists_all or not k.compiled or k.name in named]
    sections = [
        [line for finding in advice.findings for line in _finding(finding, patches)],
        [line for site in advice.sites for line in _site(site)],
        [line for kernel in kernels if has_compiler for line in _kernel(kernel)],
        [summary(advice, has_compiler), NOTE],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines) + "\n"


def _record(finding: Finding, patches: Patches) -> dict[str, object]:
    before, after = patches.before_and_after(finding)
    return {
        **{"kind": finding.kind, "file": shown(finding.file), "line": finding.line},
        **{"message": message(finding), "patch": patches.of(finding), "kernel": finding.kernel},
        **{"before": before, "after": after, "condition": finding.condition},
        **{"needs": finding.needs, "origin": finding.origin},
    }


def as_json(advice: Advice, patches: Patches, lists_all: bool) -> str:
    def fields(record: KernelReport | SiteReport) -> dict[str, object]:
        return {**dataclasses.asdict(record), "file": shown(record.file)}

    document = {
        "format": 1,
        "kernels": list(map(fields, advice.kernels)),
        "findings": [_record(finding, patches) for finding in advice.findings],
        **({"sites": list(map(fields, advice.sites))} if lists_all else {}),
        "errors": advice.errors,
        "note": NOTE,
    }
    return json.dumps(document, indent=1) + "\n"
