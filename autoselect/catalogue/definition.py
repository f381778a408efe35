"""What an op is, apart from how it is called."""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, TypeVar

import torch

from autoselect.catalogue import published
from autoselect.catalogue.implementation import Implementation
from autoselect.catalogue.parameters import Constants, Parameters, key_for, merged
from autoselect.catalogue.recording import Reach, reach_of
from autoselect.catalogue.variant import Variant
from autoselect.core.calls import Function
from autoselect.core.digest import digest
from autoselect.core.dtypes import HALVES
from autoselect.core.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.fingerprint import callable_digest, callable_outline, jit_digest
from autoselect.formula.primitives import Derivative
from autoselect.formula.program import Access, Extent, Program
from autoselect.formula.tree import Node
from autoselect.invention import forms
from autoselect.precision import probes
from autoselect.precision.derivatives import GivenBackward
from autoselect.precision.gate import GATE_VERSION
from autoselect.precision.op_rule import Specification
from autoselect.selection.recipe import Pick

Jit = TypeVar("Jit")


def one_tensor(input: Any) -> tuple[Any, ...]:
    return (input,)


def with_numbers(input: Any, *parameters: Any) -> tuple[Any, ...] | None:
    return None if any(map(torch.is_tensor, parameters)) else (input, *parameters)


@dataclass(eq=False)
class Definition(Specification):
    """An op's record: what it computes, how torch code calls it, and its variants."""

    #: It serves `ops.*` and regions alike.
    derivative: Derivative | None = None
    #: The names that torch has for it, as functions or methods.
    aliases: tuple[str, ...] = ()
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
    #: Whether it compares its operands, so that their rounding can change its gradient.
    has_kink: bool = False
    #: Whether the last bit of an operand can move its result by a whole step.
    jumps: bool = False
    #: Another op, which some devices compute when they are asked for this one.
    lookalike: "Definition | None" = None
    #: From a user's `derivative`, which is torch code.
    backward: GivenBackward | None = None
    registered: dict[str, Variant] = field(default_factory=dict)
    implementations: dict[str, Implementation] = field(default_factory=dict)
    #: Those that a call may leave out. A variant then gets a number, and an implementation None.
    optional_operands: tuple[str, ...] = ()
    #: Set by `with_constants`, with the record that this one was made from.
    constants: Constants = ()
    general: "Definition | None" = None
    _digest: str | None = None
    _bound: dict[object, "Definition"] = field(default_factory=dict)
    _formulas: dict[tuple[Any, ...], Node] = field(default_factory=dict)

    @property
    def variants(self) -> dict[str, Variant]:
        if self.built_in:
            importlib.import_module(f"autoselect.variants.{self.name}")
        return self.general.variants if self.general else self.registered

    @functools.cached_property
    def reach(self) -> Reach:
        """A user's reference is tried when it is first needed, since it may use later globals."""
        if self.built_in:
            return "its row" if self.of_rows else "its own"
        return reach_of(self.usual.reference, self.usual.arity)

    @property
    def reduces(self) -> bool:
        return self.reach in ("its row", "its row's one")

    @property
    def extent(self) -> Extent:
        return "row values" if self.reach == "its row's one" else "elements"

    @functools.cached_property
    def parameters(self) -> Parameters:
        return self.general.parameters if self.general else Parameters.of(self.reference)

    @property
    def argument_count(self) -> int | None:
        """How many its variants take. None if it has none."""
        first = next(iter(self.variants.values()), None)
        return None if first is None else len(first.argument_names)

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

    def add(self, variant: Variant) -> None:
        self.registered[variant.name] = variant
        self._digest = None

    def variant(self, jit: Jit) -> Jit:
        """Adds a Triton function as a variant, and returns it unchanged."""
        self.add(Variant.of_jit(jit, lambda: self.reduces))
        return jit

    def formula(self, pick: Pick, operands: Sequence[Node]) -> Node:
        """A variant's, over these operands. They are widened first, unless it is picked in half."""
        given = tuple(x if pick.in_half else tree.convert(x, "float32") for x in operands)
        if pick.form:
            return forms.formula_of(pick.form, given, self.reduces)
        variant = self.variants.get(pick.variant)
        if variant is None:
            raise UnsupportedError(f"{self.name} has no variant named {pick.variant}")
        if (variant, given) not in self._formulas:
            self._formulas[variant, given] = variant.tree(merged(self.constants, given))
        return self._formulas[variant, given]

    def formula_in_float32(self, variant: str) -> Node:
        return self.formula(Pick(variant), tree.arguments(["float32"] * self.arity))

    def published_gains(self, dtype: str) -> dict[str, str]:
        return published.gains(self.name, dtype) if self.built_in else {}

    def picks(
        self, dtypes: Sequence[str], computes_in_half: Callable[[Program], bool]
    ) -> list[Pick]:
        """Each variant, and for 16-bit operands each that a backend computes without widening."""
        picks = [Pick(name) for name in self.variants]
        if set(dtypes) <= set(HALVES) and not self.reduces:  # A sum in 16 bits is never precise.
            for pick in [Pick(name, in_half=True) for name in self.variants]:
                with suppress(UnsupportedError):  # Its widened form reports that.
                    if computes_in_half(Program(self.formula(pick, tree.arguments(dtypes)), ())):
                        picks.append(pick)
        # Of two that are the same program the first races, so this order also decides names.
        gains = self.published_gains(dtypes[0])
        return sorted(picks, key=lambda pick: pick.variant not in gains)

    @property
    def source_digest(self) -> str:
        """Of its Triton functions. Any other variant is known by the code that it generates."""
        if self.general:
            return self.general.source_digest
        variants = self.variants
        if self._digest is None:
            reference = None if self.built_in else callable_outline(self.reference)
            self._digest = digest(
                {name: jit_digest(v.jit) for name, v in variants.items() if v.jit},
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

    def as_torch_has_it(self, device: torch.device, dtype: torch.dtype) -> "Definition":
        """The op that the incumbent really computes there."""
        return self if self.lookalike is None else _nearer(self, device, dtype)

    def __repr__(self) -> str:
        return f"<{self.name} at {id(self):#x}>"


def built_in_op(name: str, incumbent: Function, derivative: Any, **more: Any) -> Definition:
    """Unless `more` says otherwise, it is its own reference, and torch knows it by its name.

    Its variants are in the module of that name under `variants/`.
    """
    more = {"reference": incumbent, "aliases": (name,), **more}
    return Definition(name, incumbent, derivative=derivative, built_in=True, **more)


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
    return {"gate": "+".join([str(GATE_VERSION), *([digest(references)] if references else [])])}
