"""Decisions that differ from a key only in how kernels were built or judged, as after an upgrade.

Their times and verdicts are stale, so tuning replaces them. A frozen process cannot tune, and
would lose every gain. It keeps their winners, once today's build of each has passed today's gate.
"""

from dataclasses import replace

from autoselect.backends.protocol import default_settings
from autoselect.core.keys import Key
from autoselect.selection import fit, storage
from autoselect.selection.store import bundle
from autoselect.selection.store.decision import Decision
from autoselect.selection.subject import AnySubject, Choice


def _stored(key: Key, bundles_only: bool) -> list[Decision]:
    """Bundles before the cache, and the cache's newest first."""
    wanted = key.id_across_builds
    if wanted == key.id:
        return []
    cached: list[Decision] = []
    if not bundles_only:
        cached = storage.with_cache(lambda cache: cache.all(Decision, mentioning=key.source)) or []
    return [
        decision
        for decision in (*fit.bundled(), *sorted(cached, key=bundle.tuning_time, reverse=True))
        if (decision.source, decision.size) == (key.source, key.size)
        and decision.id_across_builds == wanted
        and decision.id != key.id
    ]


def _gated_again(subject: AnySubject, decision: Decision) -> Choice | None:
    recipe = decision.replacement_recipe
    if recipe is None:
        return Choice(decision)
    space = subject.launch_space_of(recipe)
    kept = {name: v for name, v in decision.settings.items() if v in space.get(name, ())}
    launch = default_settings(space) | kept
    [built] = subject.build([recipe])
    if isinstance(built, Exception) or recipe.name != decision.replacement:
        return None
    subject.prepare()
    if not subject.search_space().offers(recipe):  # A variant in it may fail its own gate.
        return None
    if recipe.invented and not subject.gate_invented(built, launch).passed:
        return None
    if not (subject.gate(built, launch).passed and subject.confirm(built, launch).passed):
        return None
    return Choice(replace(decision, settings=launch), built)


def carried_over(subject: AnySubject, bundles_only: bool) -> Choice | None:
    """Nothing is timed, and nothing is stored."""
    stored = _stored(subject.key, bundles_only)
    return next(filter(None, (_gated_again(subject, decision) for decision in stored)), None)
