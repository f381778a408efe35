"""What an op is, apart from how it is called."""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

import torch

from autoselect.backends.layout import row_major_strides
from autoselect.catalogue.parameters import Constants, Parameters, key_for, merged
from autoselect.digest import digest
from autoselect.dtypes import dtype_name
from autoselect.formula.fingerprint import callable_digest, callable_outline, jit_digest
from autoselect.formula.primitives import Derivative
from autoselect.formula.program import Access
from autoselect.formula.reader import read_or_call
from autoselect.formula.tree import Node
from autoselect.pointwise.rehearsal import Conduct, Rehearsals
from autoselect.selection import probes
from autoselect.selection.edition import gate_edition
from autoselect.selection.gate import Standard
from autoselect.selection.rows import RowStandard, probe_rows
from autoselect.tolerance import Bound, Tolerance, bound_for
from autoselect.torch_internals import is_autocast_on

Function = Callable[..., torch.Tensor]
# Called as backward(grad, *operands), it gives one gradient for each argument.
Backward = Callable[..., Sequence[torch.Tensor]]


def one_tensor(input: Any) -> tuple[Any, ...]:
    return (input,)


def with_numbers(input: Any, *parameters: Any) -> tuple[Any, ...] | None:
    return None if any(map(torch.is_tensor, parameters)) else (input, *parameters)


@dataclass(eq=False)
class Definition:
    """An op's record. Its variants are in the module of the same name under `variants/`."""

    name: str
    #: torch's own op, or for a user's op the reference. Both take the op's own arguments.
    incumbent: Function
    #: The true value, on float64 CPU tensors. It must not cancel. Its signature names the
    #: parameters, and gives their defaults.
    reference: Function
    #: It serves `ops.*` and regions alike.
    derivative: Derivative | None = None
    #: The names that torch has for it, as functions or methods.
    spellings: tuple[str, ...] = ()
    #: Takes the arguments of such a call, and gives the op's. None if the call means another op.
    signature: Callable[..., tuple[Any, ...] | None] = one_tensor
    #: The variants that are recognised in model code. Each has the op's values, NaN included.
    written_out: tuple[str, ...] = ()
    #: Whether its derivative cancels where that of those steps does not, so that theirs is used.
    slope_cancels: bool = False
    #: The primitive or library function that computes the same, if there is one.
    primitive: str | None = None
    #: Whether its last operand has one value for each row.
    by_row: bool = False
    #: Whether each result depends on a whole row. Further operands then have one value a column.
    reduces: bool = False
    #: Whether it compares its operands, so that their rounding can change its gradient.
    has_kink: bool = False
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
    #: Another op, which some devices compute when they are asked for this one.
    lookalike: "Definition | None" = None
    #: From a user's `derivative`, which is torch code.
    backward: Backward | None = None
    built_in: bool = False
    registered: dict[str, Any] = field(default_factory=dict)
    #: Set by `with_constants`, with the record that this one was made from.
    constants: Constants = ()
    general: "Definition | None" = None
    _digest: str | None = None
    _bound: dict[object, "Definition"] = field(default_factory=dict)
    _formulas: dict[tuple[Any, ...], Node] = field(default_factory=dict)

    @property
    def variants(self) -> dict[str, Any]:
        if self.built_in:
            importlib.import_module(f"autoselect.variants.{self.name}")
        return self.general.variants if self.general else self.registered

    @functools.cached_property
    def parameters(self) -> Parameters:
        return self.general.parameters if self.general else Parameters.of(self.reference)

    @property
    def argument_count(self) -> int | None:
        """How many its variants take. None if it has none."""
        first = next(iter(self.variants.values()), None)
        return None if first is None else int(first.fn.__code__.co_argcount)

    @property
    def arity(self) -> int:
        """How many operands it takes."""
        return self.constants.count(None) or self.argument_count or len(self.parameters.names) or 1

    @property
    def usual(self) -> "Definition":
        """With each parameter that has a default at that, unless it is a number already."""
        general, names, defaults = (
            self.general or self,
            self.parameters.names,
            self.parameters.defaults,
        )
        constants = self.constants or (None,) * self.arity
        pairs = zip(constants, chain(names, repeat("")), strict=False)
        return general.with_constants(tuple(defaults.get(n) if c is None else c for c, n in pairs))

    @property
    def unusual_parameters(self) -> list[str]:
        return self.parameters.unusual(self.constants)

    def with_constants(self, constants: Constants) -> "Definition":
        """The op with some arguments fixed. Its functions take only the remaining operands."""
        has_parameters = self.built_in and self.parameters.defaults
        if set(constants) == {None} and not has_parameters and len(constants) == self.arity:
            return self
        if (key := key_for(constants)) not in self._bound:
            # So that 2, 2.0 and NumPy's 2.0 are one key. A user's reference may need a real int.
            plain = (
                c if c is None or (type(c) is int and not self.built_in) else float(c)
                for c in constants
            )
            self._bound[key] = self._fixing(tuple(plain))
        return self._bound[key]

    def _fixing(self, constants: Constants) -> "Definition":
        def of_operands(function: Function) -> Function:
            return lambda *operands: function(*merged(constants, operands))

        def for_operands(rule: Any, leading: int) -> Any:
            """A derivative, whose first `leading` arguments are not the op's."""

            def fixed(*given: Any) -> list[Any]:
                parts = rule(*given[:leading], *merged(constants, given[leading:]))
                return [part for part, c in zip(parts, constants, strict=False) if c is None]

            return rule and fixed

        is_usual = not self.parameters.unusual(constants)
        return replace(
            self,
            incumbent=self.incumbent if is_usual else of_operands(self.incumbent),
            reference=of_operands(self.reference),
            derivative=for_operands(self.derivative, leading=2),
            backward=for_operands(self.backward, leading=1),
            constants=constants,
            general=self,
            _formulas={},
        )

    @property
    def accesses(self) -> list[Access]:
        """How its operands are read in the plainest call."""
        others: Access = "column" if self.reduces else "row" if self.by_row else "full"
        return ["full" if k == 0 else others for k in range(self.arity)]

    def example(self, shape: Sequence[int], dtype: str, device: torch.device) -> list[torch.Tensor]:
        """The operands of that call. They are uninitialised, so no memory is touched."""
        first = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        shapes = {"row": (*shape[:-1], 1), "column": shape[-1:]}
        return [first if a == "full" else first.new_empty(shapes[a]) for a in self.accesses]

    def bound(self, tolerance: str | Tolerance, dtype: str) -> Bound:
        bound = bound_for(tolerance, dtype, self.atol)
        keeps_exact = bound.keeps_exact and (bound.strict or not self.may_be_inexact)
        signs_zero = bound.signs_zero or self.signs_zero
        return replace(bound, signs_zero=signs_zero, keeps_exact=keeps_exact)

    def standard(
        self,
        operands: Sequence[torch.Tensor],
        tolerance: str | Tolerance,
        kinds: Sequence[str] = (),
    ) -> Standard:
        """What a variant must give on these operands. `kinds` describe a row op's rows."""
        dtype = dtype_name(operands[0].dtype)
        if self.reduces:
            operands = [operands[0], *(by_column.reshape(-1) for by_column in operands[1:])]
        theirs = self.incumbent(*(operand.clone() for operand in operands))
        basis = (operands, self.reference, theirs, dtype, self.bound(tolerance, dtype))
        if self.reduces:
            return RowStandard(*basis, self.row_slack, kinds)
        return Standard(*basis, self.is_exempt, self.domain)

    def probes(
        self, dtype: str, accesses: Sequence[Access], columns: int
    ) -> Iterator[tuple[list[torch.Tensor], list[str]]]:
        """Each set of the gate's operands, and for a row op the kind of each row."""
        if self.reduces:
            yield from probe_rows(dtype, columns, weights=self.arity - 1)
            return
        for seed in range(len(probes.scalar_values(dtype)) if "scalar" in accesses else 1):
            made = probes.operands([dtype] * len(accesses), accesses, seed)
            yield [probes.moved_into(self.domain, x) if self.domain else x for x in made], []

    def register(self, jit: Any) -> None:
        self.registered[jit.fn.__name__] = jit
        self._digest = None

    def read(self, jit: Any, arguments: tuple[Node, ...]) -> Node:
        if (jit.fn, arguments) not in self._formulas:
            self._formulas[jit.fn, arguments] = read_or_call(
                jit, merged(self.constants, arguments), self.reduces
            )
        return self._formulas[jit.fn, arguments]

    @property
    def source_digest(self) -> str:
        if self.general:
            return self.general.source_digest
        variants = self.variants
        if self._digest is None:
            reference = None if self.built_in else callable_outline(self.reference)
            self._digest = digest(
                {n: jit_digest(v) for n, v in variants.items()},
                reference,
                self.atol,
                *(self.domain or ()),
            )
        return self._digest

    @functools.cached_property
    def reference_digest(self) -> str:
        """Its values reveal a change in what it reads by ways that its code does not show."""
        rounded = []
        with suppress(Exception):  # It may need parameters, which only a call can supply.
            usual = self.usual
            values = usual.reference(*(x.double() for x in probes.moderate_operands(usual.arity)))
            rounded = [f"{value:.6e}" for value in values.flatten().tolist()]
        return digest(callable_digest(self.reference), rounded)

    @functools.cached_property
    def _rehearsals(self) -> Rehearsals:
        return Rehearsals(self.incumbent, may_write=not self.built_in)

    def conduct(
        self, operands: Sequence[torch.Tensor], shape: Sequence[int], training: bool = False
    ) -> Conduct | None:
        """Of the incumbent. The plainest calls need no rehearsal, which would cost a whole op."""
        is_plain = self.built_in and not training and not is_autocast_on()
        if is_plain and all(x.stride() == row_major_strides(x.shape) for x in operands):
            return Conduct(operands[0].dtype)
        return self._rehearsals.conduct(operands, shape, training)

    def as_torch_has_it(self, device: torch.device, dtype: torch.dtype) -> "Definition":
        """The op that the incumbent really computes there."""
        return self if self.lookalike is None else _nearer(self, device, dtype)

    def __repr__(self) -> str:
        return f"<{self.name} at {id(self):#x}>"


@functools.cache
def _nearer(op: Definition, device: torch.device, dtype: torch.dtype) -> Definition:
    assert op.lookalike is not None
    probe = torch.linspace(-4, 4, 257, dtype=torch.float32, device="cpu").to(dtype)
    theirs = op.incumbent(probe.to(device)).cpu().double()

    def distance(meaning: Definition) -> float:
        truth = meaning.reference(probe.double())
        return float(((theirs - truth).abs() / (truth.abs() + 1e-3)).sum())

    return min(op, op.lookalike, key=distance)


def gate_of(ops: Iterable[Definition]) -> dict[str, str]:
    """The part of a key's toolchain that says what its candidates were judged by."""
    references = [(op.general or op).reference_digest for op in ops if not op.built_in]
    return {"gate": "+".join([gate_edition(), *([digest(references)] if references else [])])}
