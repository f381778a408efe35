"""Which stored decisions an upgrade has left behind."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from autoselect.backends.protocol import Backend
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.registry import BUILT_IN
from autoselect.precision.gate import GATE_VERSION
from autoselect.selection import fit
from autoselect.selection.recipe import IN_HALF, LOOKUP
from autoselect.selection.store.decision import Decision

# A process chooses these, or they are the machine's own. The rest of a toolchain is installed.
_NOT_VERSIONS = ("threads", "instructions", "overflow", "fp_fusion", "gate")


def _has_users_variant(decision: Decision, op: Definition) -> bool:
    """This process need not have imported it."""
    written = (c.name for c in decision.candidates[1:] if c.origin == "written")
    return any(name.removesuffix(IN_HALF) not in (*op.variants, LOOKUP.name) for name in written)


def _reason(decision: Decision, backends: Mapping[str, Backend]) -> str | None:
    gate, _, of_users_ops = decision.toolchain.get("gate", "").partition("+")
    if gate != str(GATE_VERSION):
        return "had other precision checks"
    if decision.kind == "op" and decision.subject in BUILT_IN and not of_users_ops:
        with suppress(ImportError):  # Its variants need Triton.
            op = BUILT_IN[decision.subject]
            if decision.source != op.source_digest and not _has_users_variant(decision, op):
                return "had other variants"
    here = backends[decision.device].toolchain() if decision.device in backends else {}
    if here.get("instructions") != decision.toolchain.get("instructions"):
        return None  # It is another machine's.
    changed = (n for n in here if n not in _NOT_VERSIONS and here[n] != decision.toolchain.get(n))
    return next((f"had another {name}" for name in changed), None)


def marked(decisions: Sequence[Decision]) -> list[Decision]:
    """With `stale` filled in. Edits to the user's own code cannot be seen from here."""
    backends = fit.backends_here({decision.device_type for decision in decisions})
    return [replace(decision, stale=_reason(decision, backends)) for decision in decisions]
