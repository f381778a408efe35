"""The advice on one kernel and its helpers."""

import re
from collections import defaultdict
from dataclasses import replace

from autoselect.backends.targets import a3
from autoselect.kernel.functions import Function
from autoselect.tools.advice import (
    broken,
    buffer,
    divisions,
    faster,
    launch_calls,
    recompile,
    replacements,
    scalar,
    structure,
    unsafe,
)
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.changes import Changes
from autoselect.tools.advice.findings import (
    Address,
    Advice,
    Count,
    Finding,
    KernelReport,
    Passed,
    Request,
)
from autoselect.tools.advice.launches import programs_run
from autoselect.tools.advice.live_branches import Branches
from autoselect.tools.advice.stated import Stated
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
    for use in () if tried else changes.uses.values():  # Findings rest on types all the same.
        for name, flag in sorted(use.guessed_operands | use.guessed_destinations):
            values[name][str(changes.types[-1].get(name, re.split("[ =]", flag)[-1]))] = None
    assumed = {name: " or ".join(each) for name, each in values.items()} | compiler.guesses
    file, definition = changes.kernel.document.path, changes.kernel.definition
    compiled = bool(changes.trials)
    counts, fault = _counts(as_written, changes.trials), broken.fault(compiler, compiled)
    place = file, definition.name, definition.lineno
    return KernelReport(
        *place, compiled, reason if compiled else fault or reason, assumed, counts, fault
    )


def _passages(changes: Changes, is_kernel: bool) -> dict[Address, dict[Address, Passed]]:
    """A helper's unknown callers may give it any type, so none suits it."""
    suited = [form for form, suits in changes.integer_forms.items() if suits and is_kernel]
    return {
        Address(f.document.path, f.document.span(f.definition), f.definition.name): {
            Address.of(form.passage()): Passed(form.edit.text, form.guesses)
            for form in suited
            if form.function is f
        }
        for f in changes.functions
    }


def _certain_values(kernel: Function, request: Request, unread: Unread) -> list[Stated]:
    """Of each launch. A default is not among them, since a caller may give another."""
    read = [launch for call in launch_calls.calls_of(kernel, request) for launch in call.launches]
    known = [launch.stated for launch in launch_calls.recorded(kernel, request) or read]
    is_open = not known or (unread and not launch_calls.recorded(kernel, request))
    return [values | request.given for values in (*known, *([{}] if is_open else []))]


def examine(
    function: Function, request: Request, is_kernel: bool, unread: Unread, why_not: str | None
) -> Advice:
    """`why_not` is a reason not to compile it."""
    changes = Changes(function, request, unread)
    branches = Branches(function, _certain_values(function, request, unread))
    changes.sites = branches.reached(changes.sites)
    changes.chains = branches.reached(changes.chains)
    found: list[Finding] = []
    further: list[Trial] = []
    if is_kernel and not why_not:
        if request.target == "a3":
            a3.keep_source_lines()
        changes.trials, further = changes.compiler.run()
        found += buffer.findings(changes, [*changes.trials, *further])
    lines, as_written = scalar.lines(changes), list(changes.trials)
    for trial in changes.trials:
        changes.compiler.observe(trial, [*changes.sites, *changes.chains])
    found += [
        *divisions.findings(changes, as_written),
        *structure.findings(changes, as_written, further),
    ]
    vector = sum(t.work.vector * programs_run(t.arguments.launches) for t in as_written)
    # In this order, since an earlier change to an expression rules out a later one.
    found += [
        *unsafe.findings(changes, branches),
        *recompile.findings(function, request),
        *scalar.findings(changes, lines),
        *(replace(f, work=max(f.size, 0) * vector) for f in faster.findings(changes)),
    ]
    found = [finding for finding in found if not branches.is_off(finding.file, finding.line)]
    listed = faster.float_sites(changes) if request.lists_all else []
    return Advice(
        kernels=[_report(changes, as_written, why_not)] if is_kernel else [],
        findings=[replace(finding, kernel=function.definition.name) for finding in found],
        sites=[
            replacements.site_report(s, changes.uses[s], dtypes, request) for s, dtypes in listed
        ],
        vetoes=changes.vetoes,
        passages=_passages(changes, is_kernel),
        uses={Address.of(site): use for site, use in changes.uses.items()},
    )
