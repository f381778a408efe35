"""From a key to what runs: memory, the job's other ranks, bundles, the disk cache, then tuning."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from autoselect.backends.protocol import fits
from autoselect.core import settings
from autoselect.core.errors import PostponedError, warn_once
from autoselect.selection import exclusion, fit, other_builds, storage, watch
from autoselect.selection.selector import select
from autoselect.selection.store import bundle, ranks
from autoselect.selection.store.decision import Decision
from autoselect.selection.subject import AnySubject, Choice

# A disturbed race is run again at once, and twice by each later process. On a machine that is
# always busy, the last of this many stands.
MAX_RACES = 6

_used: dict[str, Decision] = {}
_in_memory: dict[tuple[object, ...], Decision] = {}
_missed: set[tuple[object, ...]] = set()


def decisions() -> list[Decision]:
    """The decisions that this process has used, whether it tuned or loaded them.

    >>> import torch
    >>> result = ops.tanh(torch.ones(1000))
    >>> [(decision.subject, decision.size) for decision in decisions()]
    [('tanh', 'up to 1024')]
    """
    return list(_used.values())


def _place(subject: AnySubject) -> tuple[object, ...]:
    return (settings.current().cache_dir, settings.current().bundles, subject.key.id)


def _warn_of(decision: Decision, reason: str | None) -> None:
    message = f"the stored winner for {decision.subject} is not used: {reason}"
    warn_once(message, message)


def _usable(subject: AnySubject, decision: Decision | None) -> Choice | None:
    """A stored decision is data: it counts only if it names what we would have built."""
    if decision is None or decision.id != subject.key.id:
        return None
    if (recipe := decision.replacement_recipe) is None:
        return Choice(decision)
    launch_space = subject.launch_space_of(recipe)
    if recipe.name != decision.replacement or not fits(decision.settings, launch_space):
        return None
    [built] = subject.build([recipe])
    if isinstance(built, Exception) or built.code != decision.code:
        if recipe.invented:
            _warn_of(decision, "its formula does not rebuild the code that was raced")
        return None
    if recipe.invented:
        verdict = subject.gate_invented(built, decision.settings)
        storage.save_verdicts()
        if not verdict.passed:
            _warn_of(decision, verdict.reason)
            return None
    return Choice(decision, built)


def _first_usable(subject: AnySubject, found: Iterable[Decision | None]) -> Choice | None:
    return next(filter(None, (_usable(subject, decision) for decision in found)), None)


def _bundled(subject: AnySubject) -> list[Decision]:
    return bundle.index(settings.current().bundles).get(subject.key.id, [])


def _stored(subject: AnySubject) -> Iterator[Decision]:
    yield from _bundled(subject)
    if cached := storage.with_cache(lambda cache: cache.get(Decision, subject.key.id)):
        yield cached


def _stands(decision: Decision, warming: bool) -> bool:
    """Whether it needs no other race."""
    if not decision.disturbed:
        return True
    if watch.is_supervised():
        return False
    if any(watch.was_fatal(outcome.reason) for outcome in decision.candidates):
        return True  # Only a supervised process would survive that candidate.
    return not warming and decision.races >= MAX_RACES


def is_worth_storing(decision: Decision) -> bool:
    """When every candidate fails, the machine is more likely at fault than the code."""
    return {outcome.status for outcome in decision.candidates[1:]} - {"duplicate"} != {"failed"}


def _race(subject: AnySubject) -> Decision:
    """A second race costs little, since its candidates are compiled and gated already."""
    decision = select(subject, settings.current().budget_s)
    if not decision.disturbed:
        return decision
    return replace(select(subject, settings.current().budget_s), races=2)


def _tune(subject: AnySubject, earlier: list[Decision]) -> Choice | None:
    """`earlier` are the stored decisions that did not stand."""
    try:
        decision = _race(subject)
    finally:
        storage.save_verdicts()
    if not is_worth_storing(decision):
        reason = next(c.reason for c in decision.candidates if c.status == "failed")
        warn_once(f"failed {reason}", f"no candidate for {decision.subject} could run: {reason}")
        return Choice(decision)
    races = decision.races + sum(each.races for each in earlier[-1:] if each.disturbed)
    decision = replace(decision, races=races)

    def outranks(stored: Decision, _: Decision) -> bool:
        return not stored.disturbed and bool(_usable(subject, stored))

    standing = storage.with_cache(lambda cache: cache.publish([decision], outranks))
    return _usable(subject, standing[0] if standing else decision)


def _find_or_tune(subject: AnySubject, warming: bool) -> Choice | None:
    standing = (decision for decision in _stored(subject) if _stands(decision, warming))
    if choice := _first_usable(subject, standing):
        return choice
    earlier = list(_stored(subject))
    try:
        with exclusion.one_process(subject.device.identity()):
            # Another process may have raced while this one waited.
            new = (d for d in _stored(subject) if d not in earlier or _stands(d, warming))
            choice = _usable(subject, ranks.adopted(subject.key)) or _first_usable(subject, new)
            return choice or _tune(subject, earlier)
    except PostponedError:
        if warming or not (choice := _first_usable(subject, earlier)):
            raise
        return choice


def _record_miss(subject: AnySubject) -> None:
    if _place(subject) not in _missed:
        _missed.add(_place(subject))
        reason = fit.why_missed(subject.key)
        miss = replace(subject.miss(), location=subject.location, reason=reason)
        storage.with_cache(lambda cache: cache.put({miss.key_id: miss}))


def _without_tuning(subject: AnySubject, bundles_only: bool) -> Choice | None:
    choice = _first_usable(subject, _bundled(subject) if bundles_only else _stored(subject))
    choice = choice or other_builds.carried_over(subject, bundles_only)
    if choice is None and settings.current().mode == "frozen":
        _record_miss(subject)
    return choice


def _remembered(subject: AnySubject, warming: bool) -> Choice | None:
    decision = _in_memory.get(_place(subject))
    return None if warming and decision and decision.disturbed else _usable(subject, decision)


def _agreed(subject: AnySubject, warming: bool) -> Choice | None:
    """The decision for this process, and for every other rank of its job."""
    choice = _usable(subject, ranks.adopted(subject.key))
    if choice is None and settings.current().mode == "frozen":
        choice = _without_tuning(subject, bundles_only=False)
    elif choice is None:
        choice = _find_or_tune(subject, warming)
    if choice is not None and choice.decision.id == subject.key.id:  # Not one of another build.
        choice = _usable(subject, ranks.offer(choice.decision)) or choice
        _in_memory[_place(subject)] = choice.decision
    return choice


def resolve(subject: AnySubject, warming: bool = False) -> Choice | None:
    """None is a miss, where nothing may be tuned. Raises PostponedError if tuning has to wait."""
    is_offline = warming or watch.is_supervised()
    # What a race found, now or in the past, would make the bits depend on the clock.
    bundles_only = torch.are_deterministic_algorithms_enabled() and not is_offline
    if not bundles_only and (choice := _remembered(subject, warming)):
        return choice
    with exclusion.one_thread:
        fit.warn_of_foreign_bundles(subject.key)
        fit.warn_of_stale_bundles(subject.key, subject.location)
        if bundles_only:
            choice = _without_tuning(subject, bundles_only)
        else:
            choice = _remembered(subject, warming) or _agreed(subject, warming)
        if choice is not None:
            _used[subject.key.id] = choice.decision
        return choice
