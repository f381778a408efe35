"""Decisions that differ from a key only in how kernels were built or judged, as after an upgrade.

Their times and verdicts are stale, so tuning replaces them. A frozen process cannot tune, and
would lose every gain. It keeps their winners, once today's build of each has passed today's gate.
"""

from dataclasses import replace

from autoselect import settings
from autoselect.backends.protocol import default_settings
from autoselect.selection import storage
from autoselect.selection.subject import Choice, Subject
from autoselect.store import bundle
from autoselect.store.decision import Decision, Key


def _stored(key: Key, bundles_only: bool) -> list[Decision]:
    """Bundles before the cache, and the cache's newest first."""
    wanted = key.id_across_builds
    if wanted == key.id:
        return []
    bundled = [d for group in bundle.index(settings.current().bundles).values() for d in group]
    cached: list[Decision] = []
    if not bundles_only:
        cached = storage.with_cache(lambda cache: cache.all(Decision, mentioning=key.source)) or []
    return [
        decision
        for decision in (*bundled, *sorted(cached, key=bundle.tuning_time, reverse=True))
        if (decision.source, decision.size) == (key.source, key.size)
        and decision.id_across_builds == wanted
        and decision.id != key.id
    ]


def _gated_again(subject: Subject, decision: Decision) -> Choice | None:
    name = decision.replacement
    if name is None:
        return Choice(decision, None)
    kept = {n: v for n, v in decision.settings.items() if v in subject.launch_space.get(n, ())}
    launch = default_settings(subject.launch_space) | kept
    [formulation] = subject.build([name])
    if isinstance(formulation, Exception):
        return None
    subject.prepare()
    if not subject.formulations().offers(name):  # A variant in it may fail its own gate.
        return None
    if not (formulation.gate(launch).passed and formulation.confirm(launch).passed):
        return None
    return Choice(replace(decision, settings=launch), formulation)


def carried_over(subject: Subject, bundles_only: bool) -> Choice | None:
    """Nothing is timed, and nothing is stored."""
    stored = _stored(subject.key, bundles_only)
    return next(filter(None, (_gated_again(subject, decision) for decision in stored)), None)
