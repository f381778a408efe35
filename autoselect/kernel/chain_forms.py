"""The forms that are invented for a chain, each with the least that it has to assume."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from autoselect.backends.instructions import InstructionSet
from autoselect.core.dtypes import FLOATS, HALVES, NUMBER
from autoselect.core.tolerance import Tolerance
from autoselect.formula import tree
from autoselect.formula.tree import Node
from autoselect.invention.cost import PASSES, Cost, Varies, is_scalar
from autoselect.invention.forms import formula_of
from autoselect.invention.inventing import for_chain
from autoselect.kernel.chains import Chain
from autoselect.kernel.signatures import Signature
from autoselect.precision.chains import ChainRule, Operand
from autoselect.precision.demands import Demand
from autoselect.precision.sites import Compute
from autoselect.precision.verdict import Verdict
from autoselect.selection.recipe import Form, Pick

_WHOLE = ("int32", "int64")


def takes(signature: Signature) -> bool:
    """Beside a 16-bit value, the type of a number or an integer would depend on its place."""
    dtypes = set(signature.operands)
    if dtypes & set(HALVES):
        return dtypes <= FLOATS.keys() and signature.result in FLOATS
    return (
        "float32" in dtypes
        and dtypes <= {"float32", NUMBER, *_WHOLE}
        and signature.result in FLOATS
    )


def formula(chain: Chain, form: Form) -> Node:
    return formula_of(form, tree.arguments(["float32"] * len(chain.leaves)))


@dataclass(frozen=True)
class ChainForms:
    chain: Chain
    signature: Signature
    demand: Demand
    #: The kernel's arguments that are known to be ordinary scalars. None for a chain in a helper,
    #: which can name neither those nor the kernel's outputs.
    ordinary: Collection[str] | None
    tolerance: str | Tolerance
    instructions: InstructionSet
    compute: Compute | None = None

    @property
    def _most_assumed(self) -> Form:
        """A form with no steps, that assumes all that is known."""
        leaves, names = enumerate(self.chain.leaves), self.ordinary or ()
        ordinary = [k for k, leaf in leaves if leaf.is_parameter and leaf.text in names]
        finest: Any = "float32" if self.ordinary is None else self.demand.finest
        return Form("derived", (), tuple(ordinary), finest)

    def rule(self, form: Form) -> ChainRule:
        """Under what the form assumes."""
        operands = tuple(
            Operand(
                dtype if dtype in FLOATS else "float32",
                dtype in _WHOLE,
                k in form.ordinary,
                leaf.constant,
            )
            for k, (dtype, leaf) in enumerate(
                zip(self.signature.operands, self.chain.leaves, strict=True)
            )
        )
        demand = replace(self.demand.rules, finest=form.finest)
        what = operands, self.tolerance, demand, self.chain.promises, self.instructions
        return ChainRule(self.chain.written, *what, self.compute)

    def _integer_steps(self, root: Node) -> set[Node]:
        """Those that would be done in integers, and so could wrap around."""
        whole = tree.arguments(["float32"] * len(self.chain.leaves))
        whole = [
            x for x, dtype in zip(whole, self.signature.operands, strict=True) if dtype in _WHOLE
        ]
        steps = (node for node in tree.walk(root) if node.args and node.op != "div")
        return {node for node in steps if set(node.args) <= set(whole)}

    def may_use(self, form: Form) -> bool:
        """Whether it can be written here, and all that it assumes is known."""
        known, root = self._most_assumed, formula(self.chain, form)
        calls = {node.value for node in tree.walk(root) if node.op == "library"}
        return (
            set(form.ordinary) <= set(known.ordinary)
            and FLOATS[form.finest].epsilon <= FLOATS[known.finest].epsilon
            and calls <= self.chain.spellings.keys()
            and all(self.instructions.has(node.op) for node in tree.walk(root))
            and not self._integer_steps(root)
        )

    def judge(self, form: Form) -> Verdict:
        return self.rule(form).judge(formula(self.chain, form))

    @functools.cached_property
    def _varies(self) -> tuple[Varies, ...]:
        return tuple(
            frozenset(axis for axis, size in enumerate(reversed(shape)) if size > 1)
            | ({PASSES} if leaf.changes_in_the_loop else set())
            for shape, leaf in zip(self.signature.shapes, self.chain.leaves, strict=True)
        )

    def cost(self, form: Form | None) -> float:
        root = self.chain.written if form is None else formula(self.chain, form)
        return Cost(self.instructions, self._varies)(root)

    def _assuming_less(self, form: Form) -> Iterator[Callable[[Form], Form]]:
        for dtype in ("float16", "float32"):
            if FLOATS[dtype].epsilon < FLOATS[form.finest].epsilon:
                yield functools.partial(replace, finest=dtype)
        for position in form.ordinary:
            yield functools.partial(_without_ordinary, position)

    def invent(self, judge: Callable[[Form], Verdict]) -> Iterator[tuple[Pick, Verdict]]:
        """The cheapest first. `judge` is this one's own, perhaps with its verdicts stored."""
        known = self._most_assumed
        if all(map(is_scalar, self._varies)) or self.demand.discontinuity:
            return
        if self._integer_steps(self.chain.written):
            return
        for pick in for_chain(self.rule(known), Cost(self.instructions, self._varies)):
            assert pick.form
            form = most = replace(pick.form, ordinary=known.ordinary, finest=known.finest)
            if not self.may_use(form):
                continue
            for lessened in self._assuming_less(most):
                if self.rule(lessened(form)).screen(formula(self.chain, form)).passed:
                    form = lessened(form)
            form = form if judge(form).passed else most
            yield replace(pick, form=form), judge(form)


def _without_ordinary(position: int, form: Form) -> Form:
    return replace(form, ordinary=tuple(k for k in form.ordinary if k != position))
