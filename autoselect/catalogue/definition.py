"""What an op is, apart from how it is called."""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autoselect.backends.layout import row_major_strides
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
from autoselect.tolerance import Bound, Tolerance, bound_for
from autoselect.torch_internals import is_autocast_on

Function = Callable[..., torch.Tensor]
# Called as backward(grad, *operands), it gives one gradient for each argument.
Backward = Callable[..., Sequence[torch.Tensor]]


def one_tensor(input: Any) -> tuple[Any, ...]:
    return (input,)


@dataclass(eq=False)
class Definition:
    """An op's record. Its variants are in the module of the same name under `variants/`."""

    name: str
    #: torch's own op, or for a user's op the reference.
    incumbent: Function
    #: The true value, on float64 CPU tensors. It must not cancel.
    reference: Function
    #: It serves `ops.*` and regions alike.
    derivative: Derivative | None = None
    #: The names that torch has for it, as functions or methods.
    spellings: tuple[str, ...] = ()
    #: Takes the arguments of such a call, and gives the op's. None if the call means another op.
    signature: Callable[..., tuple[Any, ...] | None] = one_tensor
    #: The variants that are recognised in model code. Each has the op's values and gradient.
    written_out: tuple[str, ...] = ()
    #: The primitive or library function that computes the same, if there is one.
    primitive: str | None = None
    #: Whether its last operand has one value for each row.
    by_row: bool = False
    #: Whether it compares its operands, so that their rounding can change its gradient.
    has_kink: bool = False
    #: The op's own slack, which `strict` ignores: an atol, and inputs that are not checked.
    atol: float = 0.0
    is_exempt: Callable[..., Any] | None = None
    #: Whether the sign of a zero counts under every tolerance.
    signs_zero: bool = False
    #: Another op, which some devices compute when they are asked for this one.
    lookalike: "Definition | None" = None
    #: From a user's `derivative`, which is torch code.
    backward: Backward | None = None
    built_in: bool = False
    registered: dict[str, Any] = field(default_factory=dict)
    _digest: str | None = None
    _formulas: dict[tuple[Any, ...], Node] = field(default_factory=dict)

    @property
    def variants(self) -> dict[str, Any]:
        if self.built_in:
            importlib.import_module(f"autoselect.variants.{self.name}")
        return self.registered

    @property
    def arity(self) -> int | None:
        first = next(iter(self.variants.values()), None)
        return None if first is None else int(first.fn.__code__.co_argcount)

    @property
    def accesses(self) -> list[Access]:
        """How its operands are read in the usual call."""
        usual: list[Access] = ["full"] * (self.arity or 1)
        return [*usual[:-1], "row"] if self.by_row else usual

    def example(self, shape: Sequence[int], dtype: str, device: torch.device) -> list[torch.Tensor]:
        """The operands of the usual call. They are uninitialised, so no memory is touched."""
        first = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        return [first if a == "full" else first.new_empty((*shape[:-1], 1)) for a in self.accesses]

    def bound(self, tolerance: str | Tolerance, dtype: str) -> Bound:
        bound = bound_for(tolerance, dtype, self.atol)
        return replace(bound, signs_zero=bound.signs_zero or self.signs_zero)

    def standard(self, operands: Sequence[torch.Tensor], tolerance: str | Tolerance) -> Standard:
        """What a variant must give on these operands."""
        theirs = self.incumbent(*(operand.clone() for operand in operands))
        dtype = dtype_name(operands[0].dtype)
        bound = self.bound(tolerance, dtype)
        return Standard(operands, self.reference, theirs, dtype, bound, self.is_exempt)

    def register(self, jit: Any) -> None:
        self.registered[jit.fn.__name__] = jit
        self._digest = None

    def read(self, jit: Any, arguments: tuple[Node, ...]) -> Node:
        if (jit.fn, arguments) not in self._formulas:
            self._formulas[jit.fn, arguments] = read_or_call(jit, arguments)
        return self._formulas[jit.fn, arguments]

    @property
    def source_digest(self) -> str:
        variants = self.variants
        if self._digest is None:
            reference = None if self.built_in else callable_outline(self.reference)
            self._digest = digest(
                {n: jit_digest(v) for n, v in variants.items()}, reference, self.atol
            )
        return self._digest

    @functools.cached_property
    def reference_digest(self) -> str:
        """Its values reveal a change in what it reads by ways that its code does not show."""
        values = self.reference(*(x.double() for x in probes.moderate_operands(self.arity or 1)))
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
    references = [op.reference_digest for op in ops if not op.built_in and op.variants]
    return {"gate": digest(gate_edition(), references)}
