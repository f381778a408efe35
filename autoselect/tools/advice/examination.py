"""The advice on one kernel and its helpers."""

from collections import defaultdict
from dataclasses import replace

from autoselect.backends.targets import a3
from autoselect.kernel.functions import Function
from autoselect.kernel.sites import Spot
from autoselect.tools.advice import buffer, faster, recompile, replacements, scalar, unsafe
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.changes import Changes
from autoselect.tools.advice.findings import Address, Advice, Count, Finding, KernelReport, Request
from autoselect.tools.advice.trials import Trial

NO_COMPILER = "the A3 compiler is not installed"


def _counts(before: list[Trial], after: list[Trial]) -> list[Count]:
    shown = [trial.arguments.shown(set(trial.arguments.constants)) for trial in before]
    telling = {name for each in shown for name in each if each[name] != shown[0].get(name)}
    return [
        Count(
            {name: value for name, value in case.items() if name in telling},
            bool(old.work.main_loop),
            *(t.work.main_loop or t.work.instructions or 0 for t in (old, new)),
        )
        for case, old, new in zip(shown, before, after, strict=True)
        if old.work.instructions
    ]


def _report(changes: Changes, as_written: list[Trial], reason: str | None) -> KernelReport:
    compiler, tried = changes.compiler, [trial.arguments for trial in changes.trials]
    if not tried and compiler.failures:
        arguments, reason = compiler.failures[0]
        tried = [arguments]
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for arguments in tried:
        for name, value in arguments.shown(arguments.guessed).items():
            values[name][value] = None
    assumed = {name: " or ".join(each) for name, each in values.items()} | compiler.guesses
    file, definition = changes.kernel.document.path, changes.kernel.definition
    compiled = bool(changes.trials)
    counts = _counts(as_written, changes.trials)
    return KernelReport(file, definition.name, definition.lineno, compiled, reason, assumed, counts)


def examine(
    function: Function, request: Request, is_kernel: bool, unread: Unread, why_not: str | None
) -> Advice:
    """`why_not` is a reason not to compile it."""
    changes = Changes(function, request, unread)
    found: list[Finding] = []
    if is_kernel and not why_not:
        if request.target == "a3":
            a3.keep_source_lines()
        changes.trials, further = changes.compiler.run()
        found += buffer.findings(changes.compiler, [*changes.trials, *further])
    lines, as_written = scalar.lines(changes), list(changes.trials)
    sites: list[Spot] = [
        *changes.sites,
        *changes.chains,
        *dict.fromkeys(s for line in lines for s in line.sites),
    ]
    for trial in changes.trials:
        changes.compiler.observe(trial, sites)
    # In this order, since an earlier change to an expression rules out a later one.
    found += [
        *unsafe.findings(changes),
        *recompile.findings(function, request),
        *scalar.findings(changes, lines),
        *faster.findings(changes),
    ]
    listed = faster.float_sites(changes) if request.lists_all else []
    return Advice(
        kernels=[_report(changes, as_written, why_not)] if is_kernel else [],
        findings=[replace(finding, kernel=function.definition.name) for finding in found],
        sites=[
            replacements.site_report(s, changes.uses[s], dtypes, request) for s, dtypes in listed
        ],
        vetoes=changes.vetoes,
        uses={Address.of(site): use for site, use in changes.uses.items()},
    )
