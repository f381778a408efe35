"""What an op must compute, and the oracles that hold a variant to it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from torch import Tensor

from autoselect.backends.layout import Argument, Layout
from autoselect.core.calls import Function
from autoselect.core.dtypes import dtype_name
from autoselect.core.tolerance import Tolerance
from autoselect.precision import probes
from autoselect.precision.bounds import Bound, bound_for
from autoselect.precision.gate import Oracle
from autoselect.precision.rows import RowOracle, probe_rows
from autoselect.precision.values import ValueOracle

# As layer_norm's, since a user's op may subtract a row's mean too.
_USERS_ROW_SLACK = 1e-5


@dataclass(eq=False)
class Specification:
    name: str
    #: torch's own op, or for a user's op the reference. Both take the op's own arguments.
    incumbent: Function
    #: The true value, on float64 CPU tensors. It must not cancel. Its signature names the
    #: parameters, and gives their defaults.
    reference: Function
    _: KW_ONLY
    built_in: bool = False
    of_rows: bool = False
    #: Whether it may be a last place off where torch's result is exact. Not in model code.
    may_be_inexact: bool = False
    #: Slack that `strict` ignores: a user's atol, and inputs that are not checked.
    atol: float = 0.0
    is_exempt: Callable[..., Any] | None = None
    #: More of it for a row op, as a fraction of the row's root mean square.
    row_slack: float = 0.0
    #: The range that a user has promised the operands to lie in.
    domain: tuple[float, float] | None = None
    #: Whether the sign of a zero counts under every tolerance.
    signs_zero: bool = False

    @property
    def reduces(self) -> bool:
        """Whether each result depends on a whole row."""
        return self.of_rows

    def bound(self, tolerance: str | Tolerance, dtype: str) -> Bound:
        bound = bound_for(tolerance, dtype, self.atol)
        keeps_exact = bound.keeps_exact and (bound.strict or not self.may_be_inexact)
        signs_zero = bound.signs_zero or self.signs_zero
        return replace(bound, signs_zero=signs_zero, keeps_exact=keeps_exact)


@dataclass(frozen=True)
class OpRule:
    op: Specification
    tolerance: str | Tolerance
    #: Those of the op's parameters that are not at their defaults, in words.
    parameters: Sequence[str] = ()
    #: Such code may share torch's own overflows, and may take only the caller's length of row.
    is_for_implementation: bool = False
    table_source: ClassVar[str] = "the reference in float64"

    @property
    def identity(self) -> object:
        return self.parameters, self.op.may_be_inexact

    def table(self, every_value: Tensor) -> Tensor:
        return self.op.reference(every_value.double())

    def oracle(self, operands: Sequence[Any], kinds: Sequence[str] = ()) -> ValueOracle:
        """`kinds` describe a row op's rows."""
        op, dtype = self.op, dtype_name(operands[0].dtype)
        if op.reduces:
            operands = [operands[0], *(x.squeeze(0) for x in operands[1:])]
        theirs = op.incumbent(*(operand.clone() for operand in operands))
        basis = (operands, op.reference, theirs, dtype, op.bound(self.tolerance, dtype))
        # A user's reference is what we replace, so its own overflow is no fault of a variant.
        may_share_faults = not op.built_in or self.is_for_implementation
        if op.reduces:
            slack = op.row_slack if op.built_in else _USERS_ROW_SLACK
            return RowOracle(*basis, slack, kinds, may_share_faults=may_share_faults)
        return ValueOracle(*basis, op.is_exempt, op.domain, may_share_faults=may_share_faults)

    def on_probes(self, operands: Sequence[Any], layout: Layout) -> Iterator[ValueOracle]:
        dtype, device, accesses = dtype_name(operands[0].dtype), operands[0].device, layout.accesses
        if self.op.reduces:
            weights, is_exact = len(operands) - 1, self.is_for_implementation
            for rows, kinds in probe_rows(dtype, layout.columns, weights, is_exact):
                yield self.oracle([x.to(device) for x in rows], kinds)
            return
        for seed in range(len(probes.scalar_values(dtype)) if "scalar" in accesses else 1):
            made = probes.operands([dtype] * len(accesses), accesses, seed)
            if self.op.domain:
                made = [probes.moved_into(self.op.domain, x) for x in made]
            yield self.oracle([x.to(device) for x in made])

    def scalars_used(self, operands: Sequence[Argument], layout: Layout) -> list[str]:
        return []

    def on_callers_data(self, operands: Sequence[Argument], layout: Layout) -> Iterator[Oracle]:
        """None, because the probes cover the op's whole range."""
        return iter(())

    def on_sample(self, operands: Sequence[Argument]) -> ValueOracle:
        return self.oracle(operands).of_a_sample()
