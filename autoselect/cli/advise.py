"""`autoselect advise`."""

import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autoselect import settings
from autoselect.cli.compile import counted
from autoselect.cli.console import Imports, import_modules, tell
from autoselect.dtypes import parse_dtype, short_name
from autoselect.errors import CompileError
from autoselect.report.wording import printable
from autoselect.tolerance import parse_tolerance

if TYPE_CHECKING:
    from autoselect.kernel.advice import Advice
    from autoselect.targets.a3 import Compiled

_LONGEST_FORMULA = 72


class Target(str, Enum):
    a3 = "a3"


def _compiled(advice: "Advice", variant: str | None = None) -> "Compiled | CompileError":
    from autoselect.catalogue.subject import variant_formula
    from autoselect.formula import tree
    from autoselect.formula.program import Input, Program
    from autoselect.kernel.site_gate import arguments, retyped
    from autoselect.targets import a3

    site = advice.site
    dtypes = [advice.dtype] * len(site.operands)
    written = retyped(site.written, dtypes)
    typed = variant_formula(site.op, variant, arguments(dtypes)) if variant else written
    per_row = site.op.by_row
    inputs = tuple(Input(d, "row" if per_row and k else "full") for k, d in enumerate(dtypes))
    try:
        return a3.compile_program(Program(tree.convert(typed, written.dtype), inputs))
    except CompileError as error:
        return error


def _instructions(
    compiled: "Compiled | CompileError", written: "Compiled | CompileError | None" = None
) -> str:
    if isinstance(compiled, CompileError):
        return f"does not compile for the A3: {compiled}"
    same = getattr(written, "digest", None) == compiled.digest
    return (
        "the same program as written"
        if same
        else f"A3 instructions, {counted(compiled.instructions)}"
    )


def _lines(advice: "Advice", with_compiler: bool) -> Iterator[str]:
    site = advice.site
    dtype = short_name(advice.dtype) + ("" if advice.dtype_is_known else ", assumed")
    yield f"{site.location}: {site.op.name} ({dtype}): {site.text}"
    if site.feeds_rounding:
        yield "  stays as it is: it feeds an integer cast or a rounding"
        return
    written = _compiled(advice) if with_compiler else None
    if written:
        yield f"  as written: {_instructions(written)}"
    if advice.fault:
        yield f"  warning: unsafe as written: {advice.fault.reason}"
    for other in sorted(
        advice.alternatives, key=lambda a: (not a.verdict.passed, not a.published_gain)
    ):
        notes = [other.text] if len(other.text) <= _LONGEST_FORMULA else []
        notes += [f"published gain {other.published_gain}"] if other.published_gain else []
        if not other.verdict.passed:
            admitted = (
                f"needs the {other.admitted_by} profile"
                if other.admitted_by
                else "no profile admits it"
            )
            notes += [str(other.verdict.reason), admitted]
        if written:
            notes.append(_instructions(_compiled(advice, other.variant), written))
        verdict = "safe  " if other.verdict.passed else "unsafe"
        yield f"  {verdict}  {other.variant}{': ' if notes else ''}{'; '.join(notes)}"


def command(
    files: Annotated[
        list[Path], typer.Argument(help="Python files with Triton kernels. They are not run.")
    ],
    target: Annotated[Target, typer.Option(case_sensitive=False)] = Target.a3,
    dtype: Annotated[
        str, typer.Option(help="For sites whose dtype the source does not show.")
    ] = "fp32",
    tolerance: Annotated[str | None, typer.Option(help="default, strict or loose.")] = None,
    diff: Annotated[
        bool, typer.Option("--diff", help="Print a patch of safe replacements.")
    ] = False,
    imports: Imports = None,
) -> None:
    """List the lines of a kernel that could be written another way, and which ways are safe."""
    assumed = parse_dtype(dtype)
    profile = parse_tolerance(tolerance) if tolerance else settings.current().tolerance
    from autoselect.backends import require_triton
    from autoselect.kernel import replacement
    from autoselect.kernel.advice import advise
    from autoselect.kernel.file_scope import read_file
    from autoselect.kernel.sites import find_sites
    from autoselect.targets import a3

    require_triton()
    from autoselect.backends.npu import ascend_library_function

    import_modules(imports)
    for document, encoding, functions in [read_file(file) for file in files]:
        sites = sorted(find_sites(functions), key=lambda site: site.span)
        found = [advise(site, assumed, profile) for site in sites]
        if not found:
            tell(f"{document.path}: no sites in its {len(functions)} jit functions")
        if not diff:
            for advice in found:
                print("\n".join(map(printable, _lines(advice, a3.is_installed()))))
            continue
        picks = {advice.site: advice.suggestion for advice in found if advice.suggestion}
        for rewrite in replacement.rewrite(functions, picks, ascend_library_function).values():
            mark = "\ufeff" if encoding.endswith("-sig") else ""
            patch = document.patch(rewrite.with_definitions(), mark)
            sys.stdout.buffer.write(patch.encode(encoding.removesuffix("-sig")))
    tell("verdicts come from emulation on the CPU, and gains are published ones: nothing was timed")
