"""Generated programs do under `@autoselect` what they do in eager torch.

`make test-programs` runs many more. PROGRAMS=1234:1235 repeats the program with that seed.
"""

import os
import zlib
from dataclasses import replace
from random import Random

import pytest
import torch

from autoselect import autoselect, configure, decisions
from autoselect.catalogue import registry
from autoselect.core import errors
from autoselect.region import torch_calls
from autoselect.region.subject import RegionSubject
from autoselect.runtime import tensor_calls
from autoselect.selection import race
from tests import shortcuts
from tests.differential import oracle, programs, steps
from tests.differential.arguments import Arguments
from tests.differential.observation import observe

SEEDS = range(*map(int, os.environ.get("PROGRAMS", "0:80").split(":")))
# The programs of a batch share a process and a cache, as the layers of a model do.
BATCH = 40


class Races:
    """Any formulation may win, and for one program in four torch does. Counts kernel calls."""

    def __init__(self, monkeypatch):
        self.seed, self.kernel_calls = 0, 0
        search_space, served = RegionSubject.search_space, tensor_calls._function

        def two_candidates(subject):
            """Compiling them all would take most of the time."""
            offered, random = search_space(subject), Random(self.seed)
            varied = random.choice(offered.axes or [None])
            axes = [
                random.sample(picks, min(len(picks), 2 if picks is varied else 1))
                for picks in offered.axes
            ]
            return replace(offered, axes=axes)

        def counted_plan(*arguments):
            run = served(*arguments)

            def counted(*operands):
                self.kernel_calls += 1
                return run(*operands)

            return counted

        monkeypatch.setattr(RegionSubject, "search_space", two_candidates)
        monkeypatch.setattr(tensor_calls, "_function", counted_plan)
        monkeypatch.setattr(race, "own_clock", self._seconds)
        shortcuts.build_only_the_winner(monkeypatch)

    def _seconds(self, candidate, calls):
        if candidate.name == "torch":
            return calls * (1e-3 if self.seed % 4 == 3 else 8e-3)
        return calls * (2 + zlib.crc32(f"{self.seed} {candidate.name}".encode()) % 5) * 1e-3


def calls_of(random, tuned_on):
    """Arguments, with the order of the derivatives to take. The first call tunes."""
    first = int(any(tuned_on.needs_grad))
    number = random.choice([1.5, 1.5, 0.0, -2.0, 0.1, 1e5])
    yield tuned_on, first
    for data in ("wide", "special", "small"):
        yield replace(tuned_on, data=data), first
    if first:
        yield tuned_on, 2
    changed = random.choice([tuned_on, tuned_on.laid_out(random), tuned_on.resized(random)])
    yield replace(changed, data="wide", number=number), first


def differences_in(seed, device):
    random = Random(seed)
    tuned_on = replace(Arguments.drawn(random), device=device)
    source = programs.generate(random, tuned_on)
    function = programs.function_of(source)
    tolerance = "strict" if random.random() < 0.1 else None
    selected = autoselect(programs.function_of(source), tolerance=tolerance)
    calls = list(calls_of(random, tuned_on))
    observed = [observe(selected, arguments, order) for arguments, order in calls]
    for ours, (arguments, order) in zip(observed, calls, strict=True):
        if found := oracle.differences(ours, function, arguments, order):
            return "\n".join(
                [f"seed {seed}, {tolerance}, order {order}, {arguments}", source, *found]
            )
    return None


@pytest.mark.filterwarnings("ignore::UserWarning", "error::autoselect.AutoselectWarning")
@pytest.mark.parametrize(
    "start", [SEEDS[0], *(pytest.param(s, marks=pytest.mark.slow) for s in SEEDS[BATCH::BATCH])]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_generated_programs_do_what_eager_does(device, start, monkeypatch, record_property):
    torch.compiler.reset()
    races, found, with_kernels = Races(monkeypatch), [], 0
    seeds = range(start, min(start + BATCH, SEEDS.stop))
    for seed in seeds:
        races.seed, races.kernel_calls = seed, 0
        # Each launch setting that is searched on a device has to be compiled.
        with configure(budget_s=3 if device == "cpu" else 1e-3):
            found += filter(None, [differences_in(seed, device)])
        with_kernels += races.kernel_calls > 0
    record_property("programs that ran a kernel", with_kernels)
    assert not found, "\n\n".join(found)
    assert not errors._warned, "Dynamo swallows the error that such a warning is turned into"
    if len(seeds) == BATCH:
        assert with_kernels >= BATCH // 4
        assert any(decision.winner == "torch" and decision.speedup for decision in decisions())


def test_every_torch_call_that_is_read_is_also_generated():
    text = " ".join(template for kind, _ in steps.KINDS for template in kind)
    spelled_otherwise = {"truediv", "mod", "invert", "first_max", "first_min", "log_sigmoid"}
    of_ops = {name for op in registry.BUILT_IN.values() for name in op.aliases}
    read = {*torch_calls._READERS, *torch_calls.COMPOSITES, *of_ops}
    assert [
        name for name in read - spelled_otherwise - {"lt", "ge", "eq", "ne"} if name not in text
    ] == []
