"""Why a stored decision does not apply here."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from autoselect.backends import DEVICE_TYPES, backend_for, is_present
from autoselect.backends.protocol import Backend
from autoselect.core import settings
from autoselect.core.errors import ToolchainError, warn_once
from autoselect.core.keys import BUILD_FIELDS, Key, size_in_words
from autoselect.selection import storage
from autoselect.selection.store import bundle
from autoselect.selection.store.decision import Decision
from autoselect.selection.store.privacy import relative_path

_INSTRUCTIONS = "tuned on a processor with other instructions"


def backends_here(kinds: Collection[str | None] = DEVICE_TYPES) -> dict[str, Backend]:
    """By their model of device."""
    found = {}
    for kind in (kind for kind in DEVICE_TYPES if kind in kinds and is_present(kind)):
        with suppress(ToolchainError):
            backend = backend_for(torch.device(kind))
            found[backend.model()] = backend
    return found


def _toolchain_difference(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str | None:
    for name in {**ours, **theirs}:
        there, here = theirs.get(name, "unset"), ours.get(name, "unset")
        if name not in BUILD_FIELDS and there != here:
            spelled = f"tuned with {name} {there}, and here it is {here}"
            return _INSTRUCTIONS if name == "instructions" else spelled
    return None


def machine_difference(decision: Decision, backends: Mapping[str, Backend]) -> str | None:
    if (backend := backends.get(decision.device)) is None:
        here = ", ".join(backends) or "no working toolchain"
        return f"tuned on {decision.device}, and this machine has {here}"
    return _toolchain_difference(decision.toolchain, backend.toolchain())


def _circumstance_difference(decision: Decision, key: Key) -> str | None:
    if decision.device != key.device:
        return f"tuned on {decision.device}, and this call runs on {key.device}"
    return _toolchain_difference(decision.toolchain, key.toolchain)


def _differences(decision: Decision, key: Key) -> list[str]:
    """Of two keys for one subject, the weightiest first."""
    found = [_circumstance_difference(decision, key)]
    if decision.tolerance != key.tolerance:
        found += [f"tuned for the tolerance {decision.tolerance}, and here it is {key.tolerance}"]
    if decision.source != key.source:
        found += ["tuned for other code, or other variants"]
    if decision.dtype != key.dtype:
        found += [f"tuned for {decision.dtype}, and this is {key.dtype}"]
    if decision.size != key.size:
        found += [f"tuned for {size_in_words(decision.size)}; this is {size_in_words(key.size)}"]
    if decision.compiler != key.compiler:
        found += [f"raced against {decision.compiler or 'eager torch'}"]
    return list(filter(None, found)) or ["stale: its winner has changed, or fails today's gate"]


def bundled() -> list[Decision]:
    return [d for group in bundle.index(settings.current().bundles).values() for d in group]


def why_missed(key: Key) -> str:
    cached = storage.with_cache(lambda cache: cache.all(Decision, mentioning=key.source)) or []
    related = [_differences(d, key) for d in (*bundled(), *cached) if d.subject == key.subject]
    if not related:
        return "it was never tuned"
    return f"the nearest decision is {min(related, key=len)[0]}"


def warn_of_foreign_bundles(key: Key) -> None:
    """Once, if none of them is for this machine. A fleet's folder may also hold other machines'."""
    bundles = settings.current().bundles
    if not bundles or key.id in bundle.index(bundles):
        return
    decisions = bundled()
    if not decisions or not all(_circumstance_difference(d, key) for d in decisions):
        return
    backends = backends_here()  # They may be for another of this machine's devices.
    machines = {(d.device, *d.toolchain.items()): d for d in decisions}.values()
    differences = Counter(machine_difference(decision, backends) for decision in machines)
    if None not in differences:
        names, [(difference, _)] = ", ".join(map(str, bundles)), differences.most_common(1)
        warn_once(f"foreign {names}", f"no decision in {names} fits this machine: {difference}")


def warn_of_stale_bundles(key: Key, location: str | None) -> None:
    """Once, if one holds this decision as it was before an upgrade or an edit."""
    bundles = settings.current().bundles
    if not bundles or key.id in bundle.index(bundles):
        return
    for decision in bundled():
        # Regions and kernels of one name may be different code, and a kernel has a key for each
        # of its constexprs.
        is_same_place = key.kind == "region" and decision.location == relative_path(location or "")
        source = key.source if key.kind == "op" or is_same_place else decision.source
        is_alike = (decision.subject, decision.size) == (key.subject, key.size)
        if is_alike and replace(decision, source=source).id_across_builds == key.id_across_builds:
            cause = (
                "the code or its variants" if source != decision.source else "our checks or kernels"
            )
            names = ", ".join(map(str, bundles))
            warn_once(
                f"stale {names}",
                f"a decision for {key.subject} in {names} is stale, since {cause} have changed. "
                "Run `autoselect warm` and `autoselect export` again",
            )
            return
