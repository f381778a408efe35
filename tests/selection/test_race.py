import math
import random

import optuna
import pytest
import torch

from autoselect import AutoselectWarning, configure, decisions, ops
from autoselect.backends.cpu.backend import CpuBackend, CpuKernel
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection import race, search
from autoselect.selection.race import Race, TimedCandidate
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision
from tests import scripted
from tests.catalogue import outcome


def noisy_clock(seconds, seed, drift=0.0):
    noise, ticks = random.Random(seed), iter(range(10**9))

    def clock(candidate, calls):
        return (
            calls
            * seconds[candidate.name]
            * noise.lognormvariate(0, 0.1)
            * (1 + drift) ** next(ticks)
        )

    return clock


def duel(challenger, seed, drift=0.0, incumbent=1e-3):
    clock = noisy_clock({"new": challenger, "old": incumbent}, seed, drift)
    return Race(clock).beats(TimedCandidate("new", list), TimedCandidate("old", list))


def test_equal_candidates_almost_never_replace_the_incumbent_even_as_the_machine_drifts():
    assert sum(duel(1e-3, seed, drift=-0.01) for seed in range(1000)) <= 5


def test_a_real_gain_is_found_through_noise():
    assert sum(duel(0.75e-3, seed) for seed in range(100)) >= 98


def test_a_gain_smaller_than_the_noise_is_found_where_rounds_are_cheap():
    assert sum(duel(0.88e-5, seed, incumbent=1e-5) for seed in range(100)) >= 90


def test_a_duel_of_slow_calls_stays_short():
    for seed in range(50):
        candidates = TimedCandidate("new", list), TimedCandidate("old", list)
        Race(noisy_clock({"new": 0.92, "old": 1.0}, seed)).beats(*candidates)
        assert len(candidates[0].times) <= 41


def test_heat_drops_clear_losers_early_and_ranks_the_rest():
    seconds = {"slow": 9e-4, "best": 1e-4, "broken": math.inf, "near": 1.15e-4}
    candidates = [TimedCandidate(name, list) for name in seconds]
    ranking = Race(noisy_clock(seconds, 0)).heat(candidates)
    assert [candidate.name for candidate in ranking] == ["best", "near", "slow"]
    assert len(candidates[0].times) == 2 < len(candidates[1].times)


def test_one_disturbed_timing_does_not_shorten_an_entrants_batches():
    delays, candidate = iter([1e-3, 1e-3]), TimedCandidate("new", list)
    Race(lambda _, calls: calls * 1e-5 + next(delays, 0)).round([candidate])
    assert candidate.calls >= 30


def test_loser_dropped_while_the_machine_was_quick_does_not_come_first():
    seconds, ticks = {"loser": 2.1e-4, "best": 1e-4, "second": 1.1e-4}, iter(range(10**9))

    def clock(candidate, calls):
        return calls * seconds[candidate.name] * (1 if next(ticks) < 6 else 3)

    ranking = Race(clock).heat([TimedCandidate(name, list, calls=1) for name in seconds])
    assert [candidate.name for candidate in ranking] == ["best", "second", "loser"]


@pytest.mark.parametrize(("time_of_other", "chosen"), [(0.99, 0), (0.9, 1)])
def test_default_launch_settings_stay_unless_clearly_beaten(time_of_other, chosen, monkeypatch):
    monkeypatch.setattr(CpuBackend, "launch_space", lambda *_: {"threads": [1], "other": [0, 1]})
    monkeypatch.setattr(
        TensorSubject, "runner", lambda _, built, settings: lambda: settings["other"]
    )

    def clock(candidate, calls):
        return calls * 1e-3 * (2 if candidate.name == "torch" else time_of_other ** candidate.run())

    monkeypatch.setattr(race, "wall_clock", clock)
    ops.abs(torch.rand(1000))
    assert decisions()[0].settings["other"] == chosen


def test_search_starts_from_the_default_never_repeats_and_restores_logging():
    tried, compiled, level = [], [], optuna.logging.get_verbosity()

    def cost(point):
        assert point in compiled, "a batch is compiled before any of it is timed"
        a, b = point
        tried.append((a, b))
        return math.inf if a > 5 else abs(a - 4) + abs(b - 2)

    search.explore([range(8), range(8)], cost, math.inf, compiled.extend)
    assert tried[0] == (0, 0) and (4, 2) in tried
    assert len(tried) == len(set(tried))
    assert optuna.logging.get_verbosity() == level


def test_search_stops_at_its_deadline():
    tried = []
    search.explore([range(99)], lambda point: tried.append(point) or 1.0, 0.0, len)
    assert tried == [[0]]


def test_incumbent_wins_a_tie_and_every_candidate_is_accounted_for(monkeypatch):
    monkeypatch.setattr(race, "wall_clock", lambda candidate, calls: calls * 1e-3)
    x = torch.rand(1000)
    assert torch.equal(ops.sqrt(x), x.sqrt())
    [decision] = decisions()
    assert (decision.winner, decision.speedup, decision.settings) == ("torch", 1.0, {})
    assert {c.name: (c.status, c.time_us) for c in decision.candidates} == {
        "torch": ("won", 1000.0),
        "builtin": ("slower", 1000.0),
        "rounded": ("duplicate", None),
        "times_rsqrt": ("rejected", None),
        "inverse_rsqrt": ("rejected", None),
    }


@pytest.mark.parametrize(("passing_on", "winner"), [(0.3e-6, "builtin"), (0.0, "torch")])
def test_tie_goes_to_the_kernel_if_passing_the_call_on_costs_more(passing_on, winner, monkeypatch):
    def clock(candidate, calls):
        is_passed_on = candidate.name == "torch" and candidate.run.func is not torch.sqrt
        return calls * (1e-6 + passing_on * is_passed_on)

    monkeypatch.setattr(race, "wall_clock", clock)
    ops.sqrt(torch.rand(1000))
    [decision] = decisions()
    assert decision.winner == winner
    assert (decision.speedup, outcome(decision, "torch").time_us) == (1.0, 1.0), "of torch alone"
    assert ("passing the call on" in (outcome(decision, "builtin").reason or "")) == bool(
        passing_on
    )


def test_published_gain_orders_the_race_but_does_not_pick_the_winner(favour):
    favour("builtin")
    with configure(tolerance="loose"):  # It admits the builtin.
        ops.exp2(torch.rand(1000))
    [decision] = decisions()
    assert (decision.winner, decision.speedup) == ("builtin", 16.0)
    assert decision.candidates[1].name == "exp_ln2"
    assert decision.candidates[1].published_gain == "published for the A3: +45% over builtin"


def test_when_every_time_is_inf_nothing_is_stored(monkeypatch, cache_dir):
    monkeypatch.setattr(race, "wall_clock", lambda candidate, calls: math.inf)
    monkeypatch.setattr(ops.sqrt._dispatcher, "_retry_at", 0.0)
    x = torch.rand(1000)
    with pytest.warns(AutoselectWarning, match="no finite time"):
        assert torch.equal(ops.sqrt(x), x.sqrt())
    assert DiskCache(cache_dir).all(Decision) == []


def test_candidate_that_raises_fails_alone(monkeypatch):
    def clock(candidate, calls):
        if candidate.name == "builtin":
            raise RuntimeError("launch failed")
        return scripted.clock()(candidate, calls)

    monkeypatch.setattr(race, "wall_clock", clock)
    with configure(tolerance="loose"):  # It admits a second formulation.
        ops.sqrt(torch.rand(1000))
    [decision] = decisions()
    assert decision.winner == "inverse_rsqrt"
    assert outcome(decision, "builtin").reason == "RuntimeError: launch failed"


def test_large_launch_space_is_searched_and_the_pair_that_ships_is_the_pair_checked(monkeypatch):
    """The fastest setting writes half its output, and only at the caller's size."""
    space = {"threads": [1], "a": list(range(5)), "b": list(range(5))}
    monkeypatch.setattr(CpuBackend, "launch_space", lambda self, layout: space)
    real, last = CpuKernel.bind, {}

    def bind(kernel, layout, settings):
        launch = real(kernel, layout, settings)

        def faulty(out, x):
            last.update(settings)
            kept = out[500:].clone()
            launch(out, x)
            if (settings["a"], settings["b"], len(out)) == (3, 3, 1000):
                out[500:] = kept

        return faulty

    def clock(candidate, calls):
        candidate.run()
        distance = 9 if candidate.name == "torch" else abs(last["a"] - 3) + abs(last["b"] - 3)
        return calls * 1e-3 * (1 + distance)

    monkeypatch.setattr(CpuKernel, "bind", bind)
    monkeypatch.setattr(race, "wall_clock", clock)
    x = torch.rand(1000)
    torch.testing.assert_close(ops.rsqrt(x), x.rsqrt())
    [decision] = decisions()
    assert abs(decision.settings["a"] - 3) + abs(decision.settings["b"] - 3) == 1
