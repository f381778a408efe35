"""The advice on one kernel and its helpers."""

from collections import defaultdict
from dataclasses import replace

from autoselect.backends.targets import a3
from autoselect.kernel.functions import Function
from autoselect.kernel.sites import Spot
from autoselect.tools.advice import buffer, faster, replacements, scalar, unsafe
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.changes import Changes
from autoselect.tools.advice.findings import Address, Advice, Finding, KernelReport, Request

NO_COMPILER = "the A3 compiler is not installed"


def _report(changes: Changes, reason: str | None) -> KernelReport:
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
    return KernelReport(file, definition.name, definition.lineno, compiled, reason, assumed)


def examine(
    function: Function, request: Request, is_kernel: bool, unread: Unread, why_not: str | None
) -> Advice:
    """`why_not` is a reason not to compile it."""
    changes = Changes(function, request, unread)
    found: list[Finding] = []
    if is_kernel and not why_not:
        a3.keep_source_lines()
        changes.trials, further = changes.compiler.run()
        found += buffer.findings(changes.compiler, [*changes.trials, *further])
    lines = scalar.lines(changes)
    sites: list[Spot] = [*changes.sites, *dict.fromkeys(s for line in lines for s in line.sites)]
    for trial in changes.trials:
        changes.compiler.observe(trial, sites)
    # In this order, since an earlier change to an expression rules out a later one.
    found += [
        *unsafe.findings(changes),
        *scalar.findings(changes, lines),
        *faster.findings(changes),
    ]
    listed = faster.float_sites(changes) if request.lists_all else []
    return Advice(
        kernels=[_report(changes, why_not)] if is_kernel else [],
        findings=[replace(finding, kernel=function.definition.name) for finding in found],
        sites=[
            replacements.site_report(s, changes.uses[s], dtypes, request) for s, dtypes in listed
        ],
        vetoes=changes.vetoes,
        uses={Address.of(site): use for site, use in changes.uses.items()},
    )
