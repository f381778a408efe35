"""What could replace each site of a file. With no device, every verdict comes from emulation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from autoselect.catalogue import published
from autoselect.catalogue.definition import Definition
from autoselect.dtypes import FLOATS, HALVES
from autoselect.errors import UnsupportedError
from autoselect.formula import primitives, text, tree
from autoselect.formula.tree import Node
from autoselect.kernel.replacement import Pick, pick_for
from autoselect.kernel.site_gate import SiteGate, arguments, retyped
from autoselect.kernel.sites import Site
from autoselect.kernel.values import INTEGER, NUMBER
from autoselect.store.decision import Verdict
from autoselect.tolerance import Tolerance

# These are exact in any dtype, integers included, so a patch need not widen around them.
_EXACT = (
    "input",
    "const",
    "where",
    "neg",
    "abs",
    "or",
    *primitives.COMPARISONS,
    *primitives.EXTREMA,
)


@dataclass(frozen=True)
class Alternative:
    """`admitted_by` is the profile under which an unsafe one would pass, if there is one."""

    variant: str
    formula: Node
    verdict: Verdict
    admitted_by: str | None
    published_gain: str | None

    @property
    def text(self) -> str:
        return text.one_line(self.formula, "xyzuvw")


@dataclass(frozen=True)
class Advice:
    """`fault` is where the code as written goes wrong. `suggestion` is what a patch would use."""

    site: Site
    dtype: str
    dtype_is_known: bool
    fault: Verdict | None = None
    alternatives: Sequence[Alternative] = ()
    suggestion: Pick | None = None


def _formula(op: Definition, variant: str) -> Node:
    return op.read(op.variants[variant], tuple(arguments(["float32"] * op.arity)))


@functools.lru_cache(maxsize=4)
def _gate(op: Definition, written: Node, dtype: str, tolerance: str | Tolerance) -> SiteGate:
    dtypes = [dtype] * op.arity
    return SiteGate(op, written, dtypes, retyped(written, dtypes).dtype, tolerance)


@functools.cache
def _verdict(
    op: Definition, written: Node, dtype: str, tolerance: str | Tolerance, variant: str | None
) -> Verdict:
    """Of a variant in the site's place, or with no variant of the site against its op."""
    gate = _gate(op, written, dtype, tolerance)
    try:
        return gate.judge(variant) if variant else gate.judge_as_written()
    except UnsupportedError as error:
        return Verdict(None, f"it cannot be checked without a device: {error}")


def _published_gain(site: Site, dtype: str, variant: str) -> str | None:
    for row in published.replacements() if site.op.built_in else ():
        if (
            (row.op, row.dtype) == (site.op.name, dtype)
            and site.variant in row.slower
            and variant in row.faster
        ):
            return f"+{row.gain_percent}%"
    return None


def _fault(site: Site, dtype: str) -> Verdict | None:
    """A NaN or inf from an ordinary input. Swallowing NaN may well be meant, and is not one."""
    verdict = _verdict(site.op, site.written, dtype, "loose", None)
    return verdict if not verdict.passed and verdict.error is None and verdict.example else None


def _pick_for_any_dtype(site: Site, alternative: Alternative) -> Pick:
    widens = any(node.op not in _EXACT for node in tree.walk(alternative.formula))
    in_half = [retyped(site.written, [dtype] * len(site.operands)).dtype for dtype in HALVES]
    widened = [widens and kind != NUMBER for kind in site.kinds]
    return Pick(alternative.variant, widened, None if set(in_half) == {"float32"} else "like")


def _suggestion(advice: Advice, tolerance: str | Tolerance) -> Pick | None:
    site = advice.site
    if site.document.has_comment_inside(site.syntax) or INTEGER in site.kinds:
        return None
    for alternative in sorted(advice.alternatives, key=lambda a: a.published_gain is None):
        ops = {node.op for node in tree.walk(alternative.formula)}
        # These refuse a plain number or another dtype beside a tensor, which `/` accepts.
        needs_known_operands = ops & {"div_rn", "fdiv"} and set(site.kinds) != {"float32"}
        if ops & {"library", "call"} or needs_known_operands:
            continue
        dtypes = [advice.dtype] if advice.dtype_is_known else list(FLOATS)
        if not (advice.fault or alternative.published_gain) or not all(
            _verdict(site.op, site.written, dtype, tolerance, alternative.variant).passed
            for dtype in dtypes
        ):
            continue
        if (
            advice.fault
            and not _verdict(site.op, alternative.formula, "float32", "loose", None).passed
        ):
            continue
        if advice.dtype_is_known and advice.dtype == "float32":
            return pick_for(alternative.variant, ["float32"] * len(site.operands), "float32")
        return _pick_for_any_dtype(site, alternative)
    return None


def advise(site: Site, assumed: str, tolerance: str | Tolerance) -> Advice:
    """`assumed` is the dtype of a site whose own dtype the source does not show."""
    kinds = set(site.kinds) - {NUMBER, INTEGER}
    known = next(iter(kinds)) if len(kinds) == 1 and kinds <= FLOATS.keys() else None
    dtype, is_known = known or ("float32" if "float32" in kinds else assumed), known is not None
    if site.feeds_rounding:
        return Advice(site, dtype, is_known)
    alternatives = []
    for variant in (name for name in site.op.variants if name != site.variant):
        verdict = _verdict(site.op, site.written, dtype, tolerance, variant)
        wider = (
            p
            for p in ("default", "loose")
            if _verdict(site.op, site.written, dtype, p, variant).passed
        )
        profile = None if verdict.passed else next(wider, None)
        gain = _published_gain(site, dtype, variant)
        alternatives.append(
            Alternative(variant, _formula(site.op, variant), verdict, profile, gain)
        )
    advice = Advice(site, dtype, is_known, _fault(site, dtype), alternatives)
    return Advice(**{**vars(advice), "suggestion": _suggestion(advice, tolerance)})
