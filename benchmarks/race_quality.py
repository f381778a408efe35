"""How often the race is right: between identical candidates, and against a long re-timing."""

import functools
import itertools
import statistics

import torch

from autoselect import decisions, ops
from autoselect.backends import backend_for, best_device
from autoselect.runtime.op_calls import op_subject_for
from autoselect.selection.candidates import Candidates
from autoselect.selection.race import Race, TimedCandidate, wall_clock
from benchmarks.harness import DTYPES, empty_cache, hardware, interleaved, ratio
from benchmarks.speed import operands

DEVICE = best_device()
ELEMENTWISE = [name for name in ops.__all__ if not getattr(ops, name)._definition.reduces]


def false_winners(races: int = 200) -> int:
    """The whole procedure: a heat among six copies of one call, then its leader against one."""
    count, synchronise = 0, backend_for(DEVICE).synchronise
    for power in itertools.islice(itertools.cycle((10, 16, 20)), races):
        call = functools.partial(torch.sigmoid, torch.randn(2**power, device=DEVICE))
        incumbent, *others = (TimedCandidate(str(n), call, synchronise) for n in range(6))
        race = Race(wall_clock)
        leader = next(e for e in race.heat([incumbent, *others]) if e is not incumbent)
        count += race.beats(leader.fresh(), incumbent.fresh())
    return count


def regret(name: str, dtype: torch.dtype, power: int) -> tuple[float, str]:
    """The winner's time over that of the best of every admitted candidate under every setting."""
    op, given = getattr(ops, name), operands(name, dtype, power, DEVICE)
    op(*given)
    decision = decisions()[-1]
    subject = op_subject_for(
        op._definition.usual, [given[0], given[1][:, None]] if name == "normalise" else given
    )
    subject.prepare()
    space = subject.launch_space
    points = [dict(zip(space, point, strict=True)) for point in itertools.product(*space.values())]
    admitted = Candidates(subject).admit(subject.search_space().listed)
    runners = {f"{b.candidate.name} {p}": subject.runner(b, p) for b in admitted for p in points}
    runners["torch {}"] = subject.dispatched_incumbent()
    times = interleaved(runners, 61, 5e-4, DEVICE.type)
    best = min(times, key=lambda label: statistics.median(times[label]))
    winner = f"{decision.winner} {decision.settings}"
    return ratio(times, winner, best).median, f"{winner} won, and {best} was best"


if __name__ == "__main__":
    print(hardware(DEVICE))
    print(f"false winners among identical candidates: {false_winners()} of 200")
    with empty_cache():
        keys = itertools.product(ELEMENTWISE, DTYPES, (10, 16, 20))
        regrets = {key: regret(key[0], DTYPES[key[1]], key[2]) for key in keys}
    missed = [f"{key}: {over:.2f}, {who}" for key, (over, who) in regrets.items() if over > 1.05]
    print(f"winner within 5% of the best: {len(regrets) - len(missed)} of {len(regrets)} keys")
    print(*missed, sep="\n")
