"""The rule for a chain of steps, which is its own reference: in a user's kernel, or a region."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoselect.backends.instructions import InstructionSet
from autoselect.core.dtypes import FLOATS
from autoselect.core.tolerance import Tolerance
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.tree import Node
from autoselect.precision import probes
from autoselect.precision.bounds import Bound, bound_for
from autoselect.precision.comparison import Array, flat64
from autoselect.precision.demands import Demand
from autoselect.precision.emulation import emulate, judge_emulated
from autoselect.precision.sites import (
    MODERATE,
    MOST_MODERATE,
    NO_NAN,
    Compute,
    bound_in_a_kernel,
    retyped,
)
from autoselect.precision.values import ValueOracle
from autoselect.precision.verdict import Verdict

#: The sizes of an ordinary scalar, such as a scale, a temperature or a soft cap.
LEAST_ORDINARY, MOST_ORDINARY = 2.0**-24, 128.0
_PROBES = 2**18
# An exponent's absolute error is its power's relative one. It gets this share of the tolerance.
_SHARE_OF_AN_EXPONENT = 1 / 8
# What even float64 loses where a sum near 1 cancels.
_CANCELLED = 2.0**-48


def is_ordinary(value: float) -> bool:
    return LEAST_ORDINARY <= abs(value) <= MOST_ORDINARY


class Operand(NamedTuple):
    """What is known of its values."""

    dtype: str = "float32"
    is_whole: bool = False
    is_ordinary: bool = False
    constant: float | None = None


def _ordinary(count: int, seed: int) -> Array:
    """A third are of any ordinary size, a third are near 1, and a third are round or at an end."""
    random = np.random.default_rng(seed)
    least, most = np.log2([LEAST_ORDINARY, MOST_ORDINARY])
    anywhere, near_one = (2 ** random.uniform(low, most, count) for low in (least, -most))
    named = random.choice([LEAST_ORDINARY, 0.125, 1, 2, 3, 30, 50, MOST_ORDINARY], count)
    sizes = np.choose(random.integers(3, size=count), [anywhere, near_one, named])
    return np.asarray(sizes * random.choice([1, 1, -1], count))


@dataclass(frozen=True)
class ChainRule:
    """Formulas are given as they read in float32. Each is judged in the operands' own dtypes."""

    written: Node
    operands: tuple[Operand, ...]
    tolerance: str | Tolerance
    demand: Demand
    promises: frozenset[str]
    instructions: InstructionSet
    #: On a device, it computes what is otherwise emulated.
    compute: Compute | None = None

    def _typed(self, formula: Node) -> Node:
        return retyped(formula, [operand.dtype for operand in self.operands])

    def _with_constants(self, position: int, probed: Tensor) -> Tensor:
        """A further eighth, in which the chain's own constants occur, since `x - 8` is 0 at 8."""
        written = [node.value for node in tree.walk(self.written) if node.op == "const"]
        named = [each.constant for each in self.operands if each.constant is not None]
        constants, random = np.array([1, *written, *named], float), np.random.default_rng(position)
        others = random.permutation(flat64(probed[: len(probed) // 8]))
        own = random.choice(np.concatenate([constants, -constants]), len(others))
        further = torch.from_numpy(np.where(random.random(len(own)) < 0.4, own, others))
        return torch.cat([probed, further.to(probed.dtype)])

    def _possible(self, position: int, probed: Tensor) -> Tensor:
        """With the values that this operand cannot have replaced by some that it can."""
        operand, values = self.operands[position], flat64(probed)
        sizes, others = np.abs(values), _ordinary(len(values), position)
        if operand.constant is not None:
            return torch.full_like(probed, operand.constant)
        is_impossible = np.full(len(values), operand.is_ordinary)
        if position not in self.demand.subnormal_operands:
            is_impossible |= (sizes > 0) & (sizes < FLOATS["float32"].smallest_normal)
        if MODERATE in self.promises:
            is_extreme = (sizes < 1 / MOST_MODERATE) | (sizes > MOST_MODERATE)
            is_impossible |= is_extreme & (sizes > 0) & (sizes < np.inf)
        if operand.is_whole:
            is_impossible |= ~(sizes <= 2.0**63)
        values = np.where(is_impossible, others, values)
        whole = np.copysign(np.ceil(np.abs(values)), values) + 0.0
        return probes.as_tensor(whole if operand.is_whole else values, operand.dtype)

    @property
    def _is_only_an_exponent(self) -> bool:
        return self.demand.is_an_exponent and not self.demand.is_stored

    @property
    def _shown_in(self) -> str:
        """The dtype whose precision it needs."""
        own, demand = self._typed(self.written).dtype, self.demand
        may_round = own == "float32" and not demand.is_an_exponent and self.tolerance != "strict"
        return demand.finest if may_round else own

    @property
    def _dtype(self) -> str:
        """That in which results are judged. A later factor may bring any into float16's range."""
        needs_range = self.demand.is_scaled and self._shown_in == "float16"
        return self._typed(self.written).dtype if needs_range else self._shown_in

    def _bound(self, written: Tensor, truth: Tensor) -> Bound:
        tolerance, demand, dtype = self.tolerance, self.demand, self._dtype
        bound = bound_in_a_kernel(bound_for(tolerance, dtype), tolerance, dtype, demand)
        if tolerance == "default" and self._is_only_an_exponent and dtype == "float32":
            shown_in = "float32" if demand.finest == "float32" else "float16"
            atol = bound_for(tolerance, shown_in).rtol * _SHARE_OF_AN_EXPONENT
            bound = replace(bound, rtol=4 * FLOATS[dtype].epsilon, atol=atol, keeps_small=False)
        elif tolerance == "default" and demand.is_a_factor and not bound.keeps_small:
            # Subnormals may be flushed only if the chain as written loses nearly all of them too.
            smallest = FLOATS["float32"].smallest_normal
            if ((written == 0) & (truth.abs() > smallest / 8)).any():
                bound = replace(bound, atol=smallest)
            else:
                bound = replace(bound_for(tolerance, dtype), keeps_exact=bound.keeps_exact)
        if self._shown_in != dtype:  # Half of the tolerance is left for the rounding.
            bound = replace(bound, rtol=bound_for(tolerance, self._shown_in).rtol / 2)
        return replace(bound, probes_nan=bound.probes_nan and NO_NAN not in self.promises)

    def _oracle(self, probed: Sequence[Tensor], compute: Compute | None) -> ValueOracle:
        operands = [self._possible(k, self._with_constants(k, x)) for k, x in enumerate(probed)]
        compute = compute or functools.partial(emulate, instructions=self.instructions)
        written = compute(self._typed(self.written), operands)

        def reference(*given: Tensor) -> Tensor:
            return evaluate(self._typed(self.written), given, exact=True)

        bound, rounded = self._bound(written, reference(*operands)), getattr(torch, self._dtype)
        basis = (operands, reference, written.to(rounded), self._dtype, bound)
        return ValueOracle(*basis, may_share_faults=True)

    @functools.cached_property
    def screening_oracle(self) -> ValueOracle:
        return self._oracle(probes.few_operands([each.dtype for each in self.operands]), None)

    @functools.cached_property
    def _full_oracle(self) -> ValueOracle:
        dtypes = [operand.dtype for operand in self.operands]
        if len(dtypes) == 1:
            return self._oracle(probes.operands(dtypes, ["full"]), self.compute)
        return self._oracle(probes.mixed_operands(dtypes, _PROBES), self.compute)

    def _judge(self, formula: Node, oracle: ValueOracle, compute: Compute | None) -> Verdict:
        if step := self.demand.discontinuity:
            return Verdict(None, f"it is not exact, and feeds {step}")
        typed, is_zero = self._typed(formula), torch.from_numpy(oracle.incumbent == 0)
        if typed.dtype != self._typed(self.written).dtype:
            return Verdict(None, f"its result is {typed.dtype}, unlike the chain's as written")
        given = [x[is_zero].double() for x in oracle.operands]
        own = evaluate(typed, given, exact=True)
        noise = _CANCELLED * torch.stack(given).abs().clamp(min=1).prod(0)
        has_cancelled = (own - torch.from_numpy(oracle.expected)[is_zero]).abs() <= noise

        def excuse(results: Tensor) -> Tensor:
            """As written, 1 + tanh(-20) is 0 even in float64. A form may give the true value."""
            got, excused = results[is_zero], results.clone()
            is_true = has_cancelled & ((got - own).abs() <= own.abs() / 2) & (own.abs() <= noise)
            excused[is_zero] = got.masked_fill(is_true & own.isfinite(), 0)
            return excused

        if compute is None:
            return judge_emulated(typed, oracle, self.instructions, excuse)
        results = compute(typed, oracle.operands).to(getattr(torch, oracle.dtype))
        return oracle.judge([excuse(results)])

    def screen(self, formula: Node) -> Verdict:
        with np.errstate(all="ignore"):
            return self._judge(formula, self.screening_oracle, None)

    def judge(self, formula: Node) -> Verdict:
        with np.errstate(all="ignore"):
            return self._judge(formula, self._full_oracle, self.compute)
