"""Which variants may stand in for a site. With no device, every verdict comes from emulation."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from autoselect.backends.instructions import InstructionSet
from autoselect.backends.targets import a3
from autoselect.catalogue import published
from autoselect.catalogue.compounds import COMPOUNDS
from autoselect.catalogue.definition import Definition
from autoselect.core.dtypes import FLOATS, HALVES, NUMBER, short_name
from autoselect.core.errors import CompileError, UnsupportedError
from autoselect.core.tolerance import Tolerance
from autoselect.formula import text, tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.program import Input, Program
from autoselect.formula.tree import Node
from autoselect.invention.cost import Cost, varying_by
from autoselect.kernel.replacement import substitution_for
from autoselect.kernel.rewrites import Substitution
from autoselect.kernel.sites import Site
from autoselect.kernel.values import INTEGER
from autoselect.precision import probes
from autoselect.precision.demands import Demand
from autoselect.precision.sites import MODERATE, NO_NAN, SiteRule, retyped
from autoselect.precision.verdict import Verdict
from autoselect.selection.recipe import Pick
from autoselect.tools.advice.findings import Alternative, Request, SiteReport, Use

Dtypes = tuple[str, ...]


class Replacement(NamedTuple):
    pick: Substitution
    #: The promise that it needs, and that the line does not make.
    condition: str | None
    is_exact: bool


class _Judged(NamedTuple):
    """All that a verdict depends on, but the variant. Many sites share one."""

    op: Definition
    written: Node
    dtypes: Dtypes
    tolerance: str | Tolerance
    rules: Demand
    promised: frozenset[str]
    instructions: InstructionSet


@functools.lru_cache(maxsize=6)
def _rule(judged: _Judged) -> SiteRule:
    op, written, dtypes, tolerance, rules, promised, instructions = judged
    result = retyped(written, dtypes).dtype
    return SiteRule(op, written, dtypes, result, tolerance, rules, promised, instructions)


@functools.cache
def _verdict(judged: _Judged, pick: Pick) -> Verdict:
    try:
        return _rule(judged).judge(judged.op.formula(pick, tree.arguments(judged.dtypes)))
    except UnsupportedError as error:
        return Verdict(None, f"it cannot be checked without a device: {error}")


@functools.cache
def _is_an_identity(op: Definition, variant: str) -> bool:
    """A polynomial is not: in float64 it would lose most of the digits."""
    given = [x.double().clamp(-20, 20) for x in probes.moderate_operands(op.arity)]
    got, expected = (
        evaluate(op.formula_in_float32(variant), given, exact=True),
        op.reference(*given),
    )
    return bool(torch.isclose(got, expected, rtol=1e-10, atol=1e-13)[expected.isfinite()].all())


def is_known(site: Site) -> bool:
    return set(site.kinds) - {NUMBER, INTEGER} <= FLOATS.keys()


def dtypes_of(site: Site, assumed: str) -> Dtypes:
    """A number or an integer takes the type of the float beside it."""
    floats = [k if k in FLOATS else assumed for k in site.kinds if k not in (NUMBER, INTEGER)]
    return tuple(
        floats[0] if kind in (NUMBER, INTEGER) else kind if kind in FLOATS else assumed
        for kind in site.kinds
    )


def _substitutions(site: Site, variant: str) -> Iterator[tuple[Substitution, Pick]]:
    """The plainest spelling first, each with the pick that it is gated as."""
    wide, in_half = Pick(variant), Pick(variant, in_half=True)
    if is_known(site):
        dtypes = dtypes_of(site, "float32")
        kinds = [kind if kind in FLOATS else NUMBER for kind in site.kinds]
        yield substitution_for(wide, kinds, retyped(site.written, dtypes).dtype), wide
        return
    if not _is_an_identity(site.op, variant):
        return
    cases = [dtypes_of(site, dtype) for dtype in HALVES]
    written = [retyped(site.written, dtypes).dtype for dtypes in cases]
    own = [site.formula(in_half, dtypes).dtype for dtypes in cases]
    like = None if set(written) == {"float32"} else "like"
    if own == written or like:
        uncast = (False,) * len(site.kinds)
        yield Substitution(variant, uncast, None if own == written else like), in_half
    casts = tuple(kind not in (NUMBER, INTEGER, "float32") for kind in site.kinds)
    yield Substitution(variant, casts, like, spares_float64=True), wide


def _can_be_written(site: Site, variant: str) -> bool:
    ops = {node.op for node in tree.walk(site.op.formula_in_float32(variant))}
    # These refuse a plain number or another dtype beside a tensor, which `/` accepts.
    needs_known_operands = ops & {"div_rn", "fdiv"} and set(site.kinds) != {"float32"}
    has_integers = INTEGER in site.kinds and site.op.primitive != "div"
    return not (ops & {"library", "call"} or needs_known_operands or has_integers)


def _cases(site: Site, pick: Pick) -> list[Dtypes]:
    """The dtypes that the source allows. Mixed ones matter where operands are not widened."""
    cases = [dtypes_of(site, dtype) for dtype in (*HALVES, "float32")]
    for narrow in cases[:2] if pick.in_half else ():
        for k, kind in enumerate(site.kinds):
            if kind not in (NUMBER, INTEGER):
                cases.append((*cases[2][:k], narrow[k], *cases[2][k + 1 :]))
    return list(dict.fromkeys(cases))


def _replacement(site: Site, use: Use, variant: str, request: Request) -> Replacement | None:
    """Where the source does not show the site's dtype, it must be safe in every one."""
    if not use.suits_other_forms or site.document.has_comment_inside(site.syntax):
        return None
    if not _can_be_written(site, variant):
        return None
    further = MODERATE if site.is_quotient else NO_NAN
    for condition in [None] if further in site.promises else [None, further]:
        promised = site.promises | ({condition} if condition else set())
        for substitution, pick in _substitutions(site, variant):
            cases = _cases(site, pick)
            judged = (
                _Judged(
                    site.op,
                    site.written,
                    d,
                    request.tolerance,
                    use.rules,
                    promised,
                    request.instructions,
                )
                for d in cases
            )
            if all(_verdict(each, pick).passed for each in judged):
                exact = all(site.is_exact(pick, dtypes) for dtypes in cases)
                return Replacement(substitution, condition, exact)
    return None


def safe(site: Site, use: Use, variants: Sequence[str], request: Request) -> Iterator[Replacement]:
    return filter(None, (_replacement(site, use, variant, request) for variant in variants))


def others(site: Site) -> list[str]:
    """The shortest first."""
    names = [name for name in site.op.variants if name != site.variant or site.op in COMPOUNDS]
    names = [name for name in names if site.op.formula_in_float32(name) is not site.written]
    return sorted(names, key=lambda name: len(tree.walk(site.op.formula_in_float32(name))))


def published_row(site: Site, dtype: str, variant: str) -> published.Replacement | None:
    for row in published.replacements() if site.op.built_in else ():
        is_this = (row.op, row.dtype) == (site.op.name, dtype)
        if is_this and site.variant in row.slower and variant in row.faster:
            return row
    return None


def compiled_alone(site: Site, dtypes: Dtypes, variant: str | None) -> a3.Compiled | CompileError:
    """The site by itself, or a variant in its place."""
    written = retyped(site.written, dtypes)
    typed = site.formula(Pick(variant), dtypes) if variant else written
    inputs = tuple(Input(*pair) for pair in zip(dtypes, site.op.accesses, strict=True))
    try:
        return a3.compile_program(Program(tree.convert(typed, written.dtype), inputs))
    except CompileError as error:
        return error


def _works_on_a_part(formula: Node) -> bool:
    """Such a step is cheap if those operands are scalars, or broadcast."""
    inputs = [{n for n in tree.walk(node) if n.op == "input"} for node in tree.walk(formula)]
    steps = [own for node, own in zip(tree.walk(formula), inputs, strict=True) if node.args]
    return any(own < inputs[-1] for own in steps)


def may_gain(site: Site, dtypes: Dtypes, variant: str, request: Request) -> bool:
    """Whether it is worth compiling a whole kernel for."""
    formula = site.op.formula_in_float32(variant)
    if len(tree.walk(formula)) > len(tree.walk(site.written)) + 5:
        return False
    if request.target != "a3":
        cost = Cost(request.instructions, varying_by(site.op.accesses))
        return cost(formula) < cost(site.written)
    if _works_on_a_part(formula):
        return True
    before, after = (compiled_alone(site, dtypes, name) for name in (None, variant))
    if isinstance(before, CompileError) or isinstance(after, CompileError):
        return False
    return len(after.instructions) < len(before.instructions)


def _instructions(site: Site, dtypes: Dtypes, variant: str | None, request: Request) -> str | None:
    if request.target != "a3" or not request.has_compiler:
        return None
    written, compiled = (compiled_alone(site, dtypes, name) for name in (None, variant))
    if isinstance(compiled, CompileError):
        return f"does not compile for the A3: {compiled}"
    if variant and getattr(written, "digest", None) == compiled.digest:
        return "the same program as written"
    return f"A3 instructions, {a3.counted(compiled.instructions)}"


def _alternative(
    site: Site, use: Use, dtypes: Dtypes, variant: str, request: Request
) -> Alternative:
    judged = _Judged(
        site.op,
        site.written,
        dtypes,
        request.tolerance,
        use.rules,
        site.promises,
        request.instructions,
    )
    verdict = _verdict(judged, Pick(variant))
    profiles: Sequence[str] = () if verdict.passed else ("default", "loose")
    wider = (p for p in profiles if _verdict(judged._replace(tolerance=p), Pick(variant)).passed)
    row = published_row(site, dtypes[0], variant) if request.target == "a3" else None
    return Alternative(
        variant=variant,
        formula=text.one_line(site.op.formula_in_float32(variant), "xyzuvw"),
        is_safe=verdict.passed,
        reason=verdict.reason,
        admitted_by=next(wider, None),
        published_gain=f"+{row.gain_percent}%" if row else None,
        instructions=_instructions(site, dtypes, variant, request),
    )


def site_report(site: Site, use: Use, dtypes: Dtypes, request: Request) -> SiteReport:
    step = use.rules.discontinuity
    variants = [v for v in others(site) if not step or site.is_exact(Pick(v), dtypes)]
    found = [_alternative(site, use, dtypes, variant, request) for variant in variants]
    return SiteReport(
        file=site.document.path,
        line=site.syntax.lineno,
        op=site.name,
        text=site.text,
        dtype="/".join(dict.fromkeys(map(short_name, dtypes))),
        dtype_is_assumed=not is_known(site),
        feeds=step,
        instructions=_instructions(site, dtypes, None, request),
        alternatives=sorted(found, key=lambda a: (not a.is_safe, not a.published_gain)),
    )
