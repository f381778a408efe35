"""One kernel under examination: its trials, and what changes do to them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from autoselect.core.errors import CompileError
from autoselect.kernel.chains import find_chains
from autoselect.kernel.functions import Function, reachable
from autoselect.kernel.integer_forms import IntegerForm, find_integer_forms, read
from autoselect.kernel.passages import Passage
from autoselect.kernel.rewrites import Substitution
from autoselect.kernel.signatures import Signature
from autoselect.kernel.sites import Spot, find_sites
from autoselect.precision.demands import Unstated
from autoselect.tools.advice.arguments import Guess, complete
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.findings import Address, Request
from autoselect.tools.advice.trials import Trial, Trials
from autoselect.tools.advice.uses import find_uses, ordinary_arguments, typings

# A smaller part of a kernel's work is listed only with `--all`. The A3's count leaves out its
# loads and stores, which hide a small gain.
_LEAST_SHARE_ON_A_GPU, _LEAST_SHARE_ON_THE_A3 = 0.02, 0.1
_FEW_STEPS, _SLIGHT_SHARE = 64, 0.02

Picks = Mapping[Spot, Substitution]


def addressed(picks: Picks) -> dict[Address, Substitution]:
    return {Address.of(site): pick for site, pick in picks.items()}


def are_few(scalar_steps: int, vector_work: int) -> bool:
    """Whether they are too few to be worth a change, beside the rest of a program's work."""
    return scalar_steps <= max(min(_FEW_STEPS, vector_work / 2), _SLIGHT_SHARE * vector_work)


class Effect(NamedTuple):
    """Of a change, on each trial that reaches it."""

    before: list[Trial]
    after: list[Trial]

    def _costs(self) -> Iterator[tuple[tuple[int, int], ...]]:
        for pair in zip(self.before, self.after, strict=True):
            yield tuple((trial.work.scalar_steps, trial.work.vector) for trial in pair)

    @property
    def is_a_gain(self) -> bool:
        pairs = zip(self.before, self.after, strict=True)
        if any(b.compiled.lost_multibuffering < a.compiled.lost_multibuffering for b, a in pairs):
            return False
        costs = list(self._costs())
        return all(new <= old for old, new in costs) and any(new < old for old, new in costs)

    @property
    def changes_every_program(self) -> bool:
        pairs = zip(self.before, self.after, strict=True)
        return all(old.compiled.digest != new.compiled.digest for old, new in pairs)

    @property
    def saves_scalar_steps(self) -> bool:
        return any(new[0] < old[0] for old, new in self._costs())

    @property
    def saves_few_steps(self) -> bool:
        (old_steps, vector), (new_steps, _) = self._largest
        return are_few(old_steps - new_steps, vector)

    @property
    def _largest(self) -> tuple[tuple[int, int], ...]:
        """The scalar steps and the vector work, before and after, where most is saved."""
        return max(self._costs(), key=lambda c: (c[0][0] - c[1][0], c[0][1] - c[1][1]))

    @property
    def share(self) -> float:
        (_, old), (_, new) = self._largest
        return (old - new) / max(old, 1)

    @property
    def is_minor(self) -> bool:
        is_on_a_gpu = self.before[0].work.instructions is not None
        return self.share < (_LEAST_SHARE_ON_A_GPU if is_on_a_gpu else _LEAST_SHARE_ON_THE_A3)

    def __str__(self) -> str:
        pairs = [(old.work, new.work) for old, new in zip(self.before, self.after, strict=True)]
        was, now = max(pairs, key=lambda pair: pair[0].vector - pair[1].vector)
        if was.main_loop and now.main_loop and was.main_loop > now.main_loop:
            return f"instructions in the main loop {was.main_loop:,} -> {now.main_loop:,}"
        if was.instructions:
            return f"instructions {was.instructions:,} -> {now.instructions:,}"
        (old_steps, old), (new_steps, new) = self._largest
        steps = f"scalar steps {old_steps:,} -> {new_steps:,}, " if old_steps != new_steps else ""
        return f"{steps}vector work {old:,} -> {new:,}"


def _in_common(found: Sequence[Mapping[IntegerForm, bool]]) -> dict[IntegerForm, bool]:
    """Each form of any launch, with the guesses of all, and with whether it suits all."""
    guesses: dict[IntegerForm, frozenset[Unstated]] = defaultdict(frozenset)
    for form in (form for forms in found for form in forms):
        guesses[form] |= form.guesses
    return {
        replace(form, guesses=own): all(forms.get(form) for forms in found)
        for form, own in guesses.items()
    }


class Changes:
    """Each change is judged on top of those before it, as the patch will hold them all."""

    def __init__(self, kernel: Function, request: Request, unread: Unread) -> None:
        self.kernel, self.request, self.functions = kernel, request, reachable(kernel)
        self.compiler = Trials(kernel, request)
        [launches, *_], guess = self.compiler.launches(), Guess(0, request.dtype)
        #: Those of the arguments, for each launch.
        self.types = [complete(self.compiler.usage, each.stated, guess).types for each in launches]
        self.sites = find_sites(self.functions)
        self.chains = find_chains(self.functions)
        spots = [*self.sites, *self.chains]
        self.ordinary = ordinary_arguments(kernel, self.compiler.usage, request, unread)
        self.uses = find_uses(kernel, spots, self.compiler.usage, request, unread)
        given = typings(kernel, self.compiler.usage, request, unread)
        distinct = {frozenset(each.items()): each for each in given}.values()
        readings = [read(kernel, each) for each in distinct] if request.target == "a3" else []
        #: The kernel and its helpers, under the types of its first launch.
        self.visits = readings[0].visits if readings and readings[0] else []
        self.integer_forms = _in_common([find_integer_forms(r) if r else {} for r in readings])
        #: Empty if the kernel was not compiled.
        self.trials: list[Trial] = []
        self.vetoes: set[tuple[Address, str | None]] = set()
        self._accepted: dict[Spot, Substitution] = {}

    def is_taken(self, site: Spot) -> bool:
        return any(map(site.excludes, self._accepted))

    @property
    def if_sizes_are_guessed(self) -> str:
        """Words to follow a count of elements."""
        is_guessed = any(t.arguments.guessed & self.compiler.usage.sizes for t in self.trials)
        return " (at a guessed size)" if is_guessed else ""

    def effect(self, picks: Picks) -> Effect | None:
        """None if it does not compile, or if it would undo an earlier change."""
        if any(map(self.is_taken, picks)):
            return None
        is_anywhere = any(isinstance(site, Passage) for site in picks)
        before = [trial for trial in self.trials if is_anywhere or trial.seen.keys() & picks.keys()]
        both = {**self._accepted, **picks}
        try:
            after = [replace(self.compiler.compile(t.arguments, both), seen=t.seen) for t in before]
        except CompileError:
            return None
        return Effect(before, after)

    def accept(self, picks: Picks, effect: Effect) -> None:
        self._accepted.update(picks)
        for old, new in zip(effect.before, effect.after, strict=True):
            self.trials[self.trials.index(old)] = new

    def signatures(self, site: Spot) -> set[Signature]:
        return {found for trial in self.trials for found in trial.seen.get(site, ())}
