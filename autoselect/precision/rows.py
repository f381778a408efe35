"""The rule for an op of whole rows: the rows that it is tried on, and how results are judged."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from autoselect.backends.layout import power_of_two
from autoselect.core.dtypes import FLOATS
from autoselect.precision import slack
from autoselect.precision.bounds import Bound
from autoselect.precision.comparison import Array, Mask, conclude
from autoselect.precision.probes import as_tensor
from autoselect.precision.values import ValueOracle
from autoselect.precision.verdict import Verdict

# One more than a device's largest block, so that a longer row runs the same code.
LONGEST_WITH_EVERY_KIND = 2**15 + 1


def _accumulating_kinds(columns: int) -> Iterator[tuple[str, Array]]:
    """Those whose error can grow with their length."""
    noise = np.random.default_rng(0).standard_normal(columns)
    yield "a long row with a large mean", noise + 100
    yield "a long rising row", np.linspace(-8, 8, columns)
    yield "a long row of equal values but one", np.where(np.arange(columns) == 0, 1.0, 0.1)


def _kinds(dtype: str, columns: int) -> Iterator[tuple[str, Array]]:
    random = np.random.default_rng(0)
    half = max(columns // 2, 1)

    def noise() -> Array:
        return random.standard_normal(columns)

    def holding(value: float, where: int | slice) -> Array:
        row = noise()
        row[where] = value
        return row

    yield from (("an ordinary row", noise() * size) for size in (1, 4, 20))
    yield "a rising row", np.linspace(-80, 80, columns)
    yield from (("a row with a large mean", noise() + mean) for mean in (100, -1e3, 1e4, -3e4))
    for value, where in ((3000, 0), (-3000, half - 1), (3e4, -1)):
        yield "a row with one outlier", holding(value, where)
    yield from (("a constant row", np.full(columns, value)) for value in (0, 0.1, -1000.3))
    for value in (1000.0, -1552.0, 28672.0):
        last_place = 2.0 ** np.floor(np.log2(abs(value))) * FLOATS[dtype].epsilon
        yield "a nearly constant row", value + last_place * (np.arange(columns) == half - 1)
    for masked in (slice(half), slice(half, None), slice(1, None)):
        yield "a masked row", holding(-np.inf, masked)
    yield "a masked row", holding(-FLOATS[dtype].largest, slice(half))
    yield "a row that is all masked", np.full(columns, -np.inf)
    yield "a row that is all masked", np.full(columns, -FLOATS[dtype].largest)
    yield "a row that holds inf", holding(np.inf, half - 1)
    yield from (("a row that holds NaN", holding(np.nan, where)) for where in (0, -1))
    for exponent in (-10, 12) if dtype == "float16" else (-130, -40, -10, 40, 60, 70, 120):
        yield f"a row scaled by 2^{exponent}", noise() * 2.0**exponent
    yield "a row with one huge value", holding(FLOATS[dtype].largest / 4, half - 1)
    yield "a row of huge values", np.full(columns, FLOATS[dtype].largest / 4)
    yield "a row that falls until e^x is 0", np.linspace(0, -110, columns)
    yield "a row with one low value", holding(-90, half - 1)
    # What the other entries add to a sum of exponentials that is about 1.
    for rest in (5e-8, 1e-5, 1e-3, 0.03, 0.3, 1):
        row = np.full(columns, np.log(rest / (columns - 1)))
        yield "a row with one dominant value", np.where(np.arange(columns) == half - 1, 0, row)


def probe_rows(
    dtype: str, columns: int, weights: int, is_exact: bool = False
) -> Iterator[tuple[list[torch.Tensor], list[str]]]:
    """Sets of rows with `weights` operands of one value for each column; and each row's kind."""
    # A verdict holds for all lengths up to a power of two, and dividing by that one is exact.
    columns = max(columns if is_exact else power_of_two(columns) - 1, 2)
    sets = [_kinds(dtype, min(columns, LONGEST_WITH_EVERY_KIND))]
    sets += [_accumulating_kinds(columns)] if columns > LONGEST_WITH_EVERY_KIND else []
    for each in sets:
        kinds, rows = zip(*each, strict=True)
        by_column = np.random.default_rng(1).standard_normal((weights, len(rows[0])))
        yield [as_tensor(values, dtype) for values in (np.stack(rows), *by_column)], list(kinds)


class RowOracle(ValueOracle):
    """The per-value rule. `row_slack` is a further allowance, as a fraction of the row's rms."""

    def __init__(
        self,
        inputs: Sequence[torch.Tensor],
        reference: Callable[..., torch.Tensor],
        incumbent: torch.Tensor,
        dtype: str,
        bound: Bound,
        row_slack: float,
        kinds: Sequence[str] = (),
        may_share_faults: bool = False,
    ) -> None:
        self._columns = columns = inputs[0].shape[-1]
        self._kinds, rows = kinds, len(inputs[0])

        def at_every_element(result: torch.Tensor) -> torch.Tensor:
            return result.reshape(rows, -1).expand(rows, columns)

        def of_rows(*flat: torch.Tensor) -> torch.Tensor:
            return at_every_element(reference(*(values.view(-1, columns) for values in flat)))

        # Flushing is excused value by value, which has no meaning here.
        bound = replace(bound, may_flush_subnormals=False)
        theirs = at_every_element(incumbent)
        super().__init__(inputs, of_rows, theirs, dtype, bound, may_share_faults=may_share_faults)
        squares = np.nan_to_num(self.expected, posinf=0, neginf=0).reshape(-1, columns) ** 2
        share = 0.0 if bound.strict else row_slack
        self._row_slack = np.repeat(share * np.sqrt(squares.mean(axis=1)), columns) if share else 0
        self.allowed += self._row_slack

    def _judge(self, got: Array, may_be_inexact: bool = False) -> Verdict:
        """It may be given one value for each row."""
        is_whole = len(got) == len(self.expected)
        return super()._judge(got if is_whole else np.repeat(got, self._columns), may_be_inexact)

    def _lost(self, got: Array) -> Mask:
        """A value that nearly equals its row's mean is rounding noise in the original too."""
        return super()._lost(got) & (np.abs(self.expected) > self._row_slack)

    def _measured_slack(self, incumbents_errors: Array) -> Array:
        return slack.by_result(self.expected, incumbents_errors)

    def _conclude(self, errors: Array, got: Array) -> Verdict:
        """Of the first row that fails, or else of the worst."""
        worst = errors.reshape(-1, self._columns).max(axis=1)
        row = int((worst > 1).argmax() if worst.max() > 1 else worst.argmax())
        part = slice(row * self._columns, (row + 1) * self._columns)
        verdict = conclude(
            errors[part], got[part], self.expected[part], [self.inputs[0][part]], "x"
        )
        if verdict.passed or not self._kinds:
            return verdict
        return replace(verdict, reason=f"{verdict.reason}, in {self._kinds[row]}")
