"""The gate: a candidate is run on each oracle's operands, and that oracle judges its results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, Protocol

from torch import Tensor

from autoselect.backends.layout import Argument, Layout
from autoselect.precision.verdict import UNWRITTEN, Verdict, worst_of

#: It is part of every key. Raise it with any change to a probe, a reference, a bound or a rule, so
#: that stored decisions are made again. tests/precision/test_gate_version.py holds you to that.
GATE_VERSION = 2


class Oracle(Protocol):
    """What the results must be on some operands."""

    @property
    def operands(self) -> Sequence[Argument]: ...

    def judge(self, results: Sequence[Tensor]) -> Verdict: ...

    def judge_incumbent(self) -> Verdict: ...


class Rule(Protocol):
    """Makes the oracles for a call. There is one for ops, and one for regions."""

    #: What fills a lookup table, in words.
    table_source: ClassVar[str]

    @property
    def identity(self) -> object:
        """What a verdict depends on, and a key does not hold."""

    def table(self, every_value: Tensor) -> Tensor: ...

    def on_probes(self, operands: Sequence[Argument], layout: Layout) -> Iterator[Oracle]:
        """On inputs of our own, which are read as these operands are."""

    def scalars_used(self, operands: Sequence[Argument], layout: Layout) -> list[str]:
        """The caller's values that are among those probes."""

    def on_callers_data(self, operands: Sequence[Argument], layout: Layout) -> Iterator[Oracle]: ...

    def on_sample(self, operands: Sequence[Argument]) -> Oracle:
        """For results that a full-sized launch has given."""


# Gives None if part of an output was left unwritten.
Run = Callable[[Oracle], Sequence[Tensor] | None]


def gate(run: Run, oracles: Iterable[Oracle]) -> Verdict:
    """The first failure, or else the worst error."""
    verdicts = [Verdict(0.0)]
    for oracle in oracles:
        results = run(oracle)
        verdicts.append(UNWRITTEN if results is None else oracle.judge(results))
        if not verdicts[-1].passed:
            break
    return worst_of(verdicts)
