"""The gate for ops of whole rows: the rows that it tries, and how their results are judged."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from autoselect.backends.layout import power_of_two
from autoselect.dtypes import FLOATS
from autoselect.selection.gate import Array, Mask, Standard, conclude
from autoselect.selection.probes import as_tensor
from autoselect.store.decision import Verdict
from autoselect.tolerance import Bound

# One more than a device's largest block, so that a longer row runs the same code.
LONGEST_PROBED = 2**15 + 1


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
    for exponent in (-10, 12) if dtype == "float16" else (-40, -10, 40):
        yield f"a row scaled by 2^{exponent}", noise() * 2.0**exponent


def probe_rows(dtype: str, columns: int, weights: int) -> tuple[list[torch.Tensor], list[str]]:
    """The rows and `weights` operands with one value for each column; and each row's kind."""
    # A verdict holds for all lengths up to a power of two, and dividing by that one is exact.
    columns = min(max(power_of_two(columns) - 1, 2), LONGEST_PROBED)
    kinds, rows = zip(*_kinds(dtype, columns), strict=True)
    by_column = np.random.default_rng(1).standard_normal((weights, columns))
    return [as_tensor(values, dtype) for values in (np.stack(rows), *by_column)], list(kinds)


class RowStandard(Standard):
    """The per-value rule. `row_slack` is a further allowance, as a fraction of the row's rms."""

    def __init__(
        self,
        inputs: Sequence[torch.Tensor],
        reference: Callable[..., torch.Tensor],
        incumbent: torch.Tensor,
        dtype: str,
        bound: Bound,
        is_exempt: Callable[..., Mask] | None,
        row_slack: float,
        kinds: Sequence[str] = (),
    ) -> None:
        self._columns = columns = incumbent.shape[-1]
        self._kinds = kinds

        def of_rows(*flat: torch.Tensor) -> torch.Tensor:
            return reference(*(values.view(-1, columns) for values in flat))

        def is_in_exempt_row(*flat: Array) -> Mask:
            assert is_exempt is not None
            return np.repeat(is_exempt(*flat).reshape(-1, columns).any(axis=1), columns)

        # Flushing is excused value by value, which has no meaning here.
        bound = replace(bound, may_flush_subnormals=False)
        super().__init__(inputs, of_rows, incumbent, dtype, bound, is_exempt and is_in_exempt_row)
        if row_slack and not bound.strict:
            squares = np.nan_to_num(self.expected, posinf=0, neginf=0).reshape(-1, columns) ** 2
            self._allowed += np.repeat(row_slack * np.sqrt(squares.mean(axis=1)), columns)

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
