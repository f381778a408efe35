"""From a key to what runs: memory, the job's other ranks, bundles, the disk cache, then tuning."""

import gc
from collections.abc import Iterator

from autoselect import settings
from autoselect.backends.protocol import fits
from autoselect.notices import warn_once
from autoselect.selection import exclusion, other_builds, storage
from autoselect.selection.selector import select
from autoselect.selection.subject import Choice, Subject
from autoselect.store import bundle, ranks
from autoselect.store.decision import Decision

_used: dict[str, Decision] = {}
_in_memory: dict[tuple[object, ...], Decision] = {}
_missed: set[tuple[object, ...]] = set()


def decisions() -> list[Decision]:
    """The decisions that this process has used, whether it tuned or loaded them."""
    return list(_used.values())


def _place(subject: Subject) -> tuple[object, ...]:
    return (settings.current().cache_dir, settings.current().bundles, subject.key.id)


def _usable(subject: Subject, decision: Decision | None) -> Choice | None:
    """A stored decision is data: it counts only if it names what we would have built."""
    if decision is None or decision.id != subject.key.id:
        return None
    if decision.keeps_incumbent:
        return Choice(decision, None)
    if not fits(decision.settings, subject.launch_space):
        return None
    [formulation] = subject.build([decision.winner])
    if isinstance(formulation, Exception) or formulation.code != decision.code:
        return None
    return Choice(decision, formulation)


def _stored(subject: Subject) -> Iterator[Decision | None]:
    yield ranks.adopted(subject.key)
    yield from bundle.index(settings.current().bundles).get(subject.key.id, [])
    yield storage.with_cache(lambda cache: cache.get(Decision, subject.key.id))


def _find(subject: Subject) -> Choice | None:
    return next(filter(None, (_usable(subject, d) for d in _stored(subject))), None)


def is_worth_storing(decision: Decision) -> bool:
    """When every candidate fails, the machine is more likely at fault than the code."""
    return {outcome.status for outcome in decision.candidates[1:]} != {"failed"}


def _tune(subject: Subject) -> Choice | None:
    collecting = gc.isenabled()
    gc.disable()  # A collection inside a batch would be charged to a candidate.
    try:
        decision = select(subject, settings.current().budget_s)
    finally:
        if collecting:
            gc.enable()
        storage.save_verdicts()
    if not is_worth_storing(decision):
        reason = decision.candidates[1].reason
        warn_once(f"failed {reason}", f"no candidate for {decision.subject} could run: {reason}")
        return Choice(decision, None)
    standing = storage.with_cache(
        lambda cache: cache.publish([decision], lambda old, _: bool(_usable(subject, old)))
    )
    return _usable(subject, standing[0] if standing else decision)


def _record_miss(subject: Subject) -> None:
    if _place(subject) not in _missed:
        _missed.add(_place(subject))
        miss = subject.miss()
        storage.with_cache(lambda cache: cache.put({miss.key_id: miss}))


def _remembered(subject: Subject) -> Choice | None:
    return _usable(subject, _in_memory.get(_place(subject)))


def resolve(subject: Subject) -> Choice | None:
    """None is a miss in frozen mode. Raises PostponedError if tuning has to wait."""
    if choice := _remembered(subject):
        return choice
    with exclusion.one_thread():
        choice = _remembered(subject) or _find(subject)
        if choice is None and settings.current().mode == "frozen":
            if carried := other_builds.carried_over(subject):
                _used[subject.key.id] = carried.decision
                return carried
            _record_miss(subject)
        elif choice is None:
            with exclusion.one_process(subject.device_identity):
                choice = _find(subject) or _tune(subject)
        if choice is not None:
            choice = _usable(subject, ranks.offer(choice.decision)) or choice
            _in_memory[_place(subject)] = _used[subject.key.id] = choice.decision
        return choice
