"""Why `advise --check` fails, and what it could not look at."""

from collections.abc import Iterator

from autoselect.tools.advice.files import shown
from autoselect.tools.advice.findings import Advice


def failures(advice: Advice, has_functions: bool) -> Iterator[str]:
    if not has_functions:  # As after a folder is moved.
        yield "no kernel was found, so nothing was checked"
    for finding in advice.findings:
        if finding.fails_check and not finding.is_minor:
            yield f"{shown(finding.file)}:{finding.line}: {finding.kind}"
    for kernel in advice.kernels:
        if kernel.fault:
            place = f"{shown(kernel.file)}:{kernel.line}"
            yield f"{place}: {kernel.name} cannot compile: {kernel.fault}"


def unchecked(advice: Advice) -> str | None:
    """Of the kernels that did not compile, for a cause that may be ours."""
    names = [kernel.name for kernel in advice.kernels if not (kernel.compiled or kernel.fault)]
    if not names:
        return None
    return (
        f"--check could not look for scalar loops in {len(names)} of {len(advice.kernels)} "
        f"kernels, which did not compile: {', '.join(names)}. If a guess is the cause, "
        "give --arg or --launches"
    )
