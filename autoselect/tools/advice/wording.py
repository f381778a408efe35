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
_NONE_COMPILED = "none compiled, so findings that need the compiler are missing"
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
    if finding.sketch:
        yield "  A better shape, to adapt by hand:"
        yield from (f"    {line}".rstrip() for line in finding.sketch.strip("\n").split("\n"))


def _by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for number, finding in enumerate(findings):
        groups.setdefault((finding.kernel, finding.file, finding.cause or number), []).append(
            finding
        )
    return list(groups.values())


def _group(findings: list[Finding], patches: Patches) -> Iterator[str]:
    first, *related = findings
    yield from _finding(first, patches)
    if related:
        yield "  With the same cause:"
    for finding in related:
        sketch = None if finding.sketch == first.sketch else finding.sketch
        lines = _finding(dataclasses.replace(finding, sketch=sketch), patches)
        yield from (f"    {line}" for line in lines)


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


def _kernel(kernel: KernelReport, has_compiler: bool, with_counts: bool) -> Iterator[str]:
    state = "compiled" if kernel.compiled else f"did not compile: {kernel.reason}"
    state = state if has_compiler else "was not compiled"
    yield f"{shown(kernel.file)}:{kernel.line}: {kernel.name} {state}"
    if kernel.compiled and kernel.fault:
        yield f"  but a recorded launch did not: {kernel.fault}"
    for count in kernel.counts if with_counts else ():
        case = "".join(f", with {name}={value}" for name, value in count.case.items())
        where = "instructions in the main loop" if count.is_main_loop else "instructions"
        yield f"  {where}{case}: {count.before:,} as written, {count.after:,} after these changes"
    if guesses := ", ".join(f"{name}={value}" for name, value in kernel.assumed.items()):
        yield from textwrap.wrap(
            f"guessed: {guesses}", _WIDTH, initial_indent="  ", subsequent_indent="    "
        )


def summary(advice: Advice, has_compiler: bool) -> str:
    counts = Counter(first.kind for first, *_ in _by_cause(advice.findings))
    found = ", ".join(f"{counts[kind]} {kind}" for kind in KINDS if counts[kind]) or "none"
    compiled = sum(kernel.compiled for kernel in advice.kernels)
    if not advice.kernels:
        state = "so nothing was compiled: no Triton kernel was found"
    elif not has_compiler:
        state = f"none compiled, since {NO_COMPILER}"
    else:
        state = f"{compiled} compiled" if compiled else _NONE_COMPILED
    return f"Kernels: {len(advice.kernels)}, {state}. Findings: {found}."


def _kernels(advice: Advice, has_compiler: bool, lists_all: bool) -> Iterator[str]:
    """A guess can hide a finding, so a kernel with none shows its guesses too."""
    named = {finding.kernel for finding in advice.findings}
    for kernel in advice.kernels:
        is_named = lists_all or kernel.name in named
        if has_compiler:
            is_shown = is_named or kernel.assumed or kernel.fault or not kernel.compiled
        else:
            is_shown = is_named and bool(kernel.assumed)
        if is_shown:
            yield from _kernel(kernel, has_compiler, is_named)


def as_text(advice: Advice, patches: Patches, has_compiler: bool, lists_all: bool) -> str:
    sections = [
        [line for group in _by_cause(advice.findings) for line in _group(group, patches)],
        [line for site in advice.sites for line in _site(site)],
        list(_kernels(advice, has_compiler, lists_all)),
        [summary(advice, has_compiler), NOTE],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines) + "\n"


def _record(finding: Finding, patches: Patches) -> dict[str, object]:
    before, after = patches.before_and_after(finding)
    return {
        **{"kind": finding.kind, "file": shown(finding.file), "line": finding.line},
        **{"message": message(finding), "patch": patches.of(finding), "kernel": finding.kernel},
        **{"before": before, "after": after, "condition": finding.condition},
        **{"needs": finding.needs, "origin": finding.origin, "sketch": finding.sketch},
        "work": round(finding.work),
    }


def as_json(advice: Advice, patches: Patches, has_compiler: bool, lists_all: bool) -> str:
    def fields(record: KernelReport | SiteReport) -> dict[str, object]:
        return {**dataclasses.asdict(record), "file": shown(record.file)}

    document = {
        "format": 1,
        "kernels": list(map(fields, advice.kernels)),
        "findings": [
            {**_record(first, patches), "related": [_record(each, patches) for each in related]}
            for first, *related in _by_cause(advice.findings)
        ],
        **({"sites": list(map(fields, advice.sites))} if lists_all else {}),
        "errors": advice.errors,
        "summary": summary(advice, has_compiler),
        "note": NOTE,
    }
    return json.dumps(document, indent=1) + "\n"
