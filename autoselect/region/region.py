"""A region: the user's own calls at one call site, and our reading of them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autoselect.backends.layout import row_major_strides
from autoselect.catalogue.definition import Definition
from autoselect.core.calls import Function
from autoselect.core.digest import digest
from autoselect.core.dtypes import dtype_name
from autoselect.core.torch_internals import is_autocast_on
from autoselect.formula import terms, tree
from autoselect.formula.program import Extent
from autoselect.formula.tree import Node
from autoselect.precision.steps import Original
from autoselect.region import lowering, references, written_out
from autoselect.region.dry_run import DryRuns, OutputSpec
from autoselect.region.names import common_name
from autoselect.region.original import OpCode


@dataclass(frozen=True, eq=False)
class Region:
    """`written` is the chain step by step. If the region ends in a total, it gives the terms."""

    written: Node
    operands: int
    code: Original
    calls: tuple[str, ...]
    location: str | None = None
    extent: Extent = "elements"
    #: For each result that is written into an operand, that operand. Both are given by position.
    destinations: Mapping[int, int] = field(default_factory=dict)
    #: The operands that no other code can overwrite.
    private: frozenset[int] = frozenset()
    #: Whether it rounds or compares values of its own, which must then keep eager's bits.
    keeps_bits: bool = False
    rounds_every_step: bool = False

    @property
    def original(self) -> Function:
        return self.code.run

    @functools.cached_property
    def under_strict(self) -> "Region":
        return replace(self, rounds_every_step=True)

    def as_torch_has_it(self, device: torch.device) -> "Region":
        """With each op that this device's torch computes as another replaced by that one."""

        def followed(node: Node) -> Node:
            if node.op != "site" or node.value.lookalike is None:
                return node
            op = node.value.as_torch_has_it(device, getattr(torch, node.dtype))
            return tree.node("site", node.dtype, node.args, op)

        written = tree.transform(self.written, followed)
        return self if written is self.written else replace(self, written=written)

    @functools.cached_property
    def recognised(self) -> Node:
        return self.written if self.rounds_every_step else written_out.recognise(self.written)

    @functools.cached_property
    def computed(self) -> Node:
        return references.expanded(self.recognised)

    @functools.cached_property
    def differentiated(self) -> Node:
        if self.rounds_every_step:
            return self.computed
        return references.expanded(written_out.recognise(self.written, for_gradient=True))

    @functools.cached_property
    def axes(self) -> dict[lowering.Axis, str]:
        return lowering.axes(self.computed)

    @property
    def ops(self) -> list[Definition]:
        """Those with an axis, then any whose reference was traced."""
        traced = (site.value for site in terms.sites(self.written) if not site.value.variants)
        return [*(op for op, _ in self.axes), *traced]

    @functools.cached_property
    def reduces(self) -> bool:
        return terms.reduces(self.written)

    @functools.cached_property
    def name(self) -> str:
        written = " and ".join(f"x{k}" for k in self.destinations.values())
        total = {"sum": ", summed", "mean": ", averaged"}.get(self.extent, "")
        formula = lowering.describe(self.recognised, self.operands)
        return formula + total + (written and f", into {written}")

    @functools.cached_property
    def label(self) -> str:
        """For `torch.profiler`."""
        return f"autoselect::{common_name(self.recognised)}"

    @functools.cached_property
    def lone_op(self) -> Definition | None:
        """The op, if the region is nothing but one call of it, and its gate is enough."""
        root = self.written
        inputs = tuple(tree.argument(k, root.dtype) for k in range(self.operands))
        is_lone = root.op == "site" and root.args == inputs and not self.destinations
        is_lone = is_lone and self.extent == root.value.extent and not root.value.may_be_inexact
        return root.value if is_lone else None

    @functools.cached_property
    def _dry_runs(self) -> DryRuns:
        calls_users_code = not all(site.value.built_in for site in terms.sites(self.written))
        return DryRuns(self.original, bool(self.destinations) or calls_users_code, self.extent)

    def output_spec(
        self, operands: Sequence[Any], shape: Sequence[int], training: bool = False
    ) -> OutputSpec | None:
        """Of the original. A built-in op's plainest calls are spared the cost of a dry run."""
        is_built_in = isinstance(self.code, OpCode) and self.written.value.built_in
        is_plain = is_built_in and not training and not is_autocast_on()
        if is_plain and all(x.stride() == row_major_strides(x.shape) for x in operands):
            return OutputSpec(operands[0].dtype)
        return self._dry_runs.output_spec(operands, shape, training)

    @functools.cached_property
    def _structure(self) -> str:
        dtypes = [node.dtype for node in tree.walk(terms.unmarked(self.written))]
        return digest(lowering.describe(self.written, self.operands), dtypes, self.calls)

    @property
    def source_digest(self) -> str:
        parameters = [op.unusual_parameters for op in self.ops if op.constants]
        return digest(self._structure, [op.source_digest for op in self.ops], *parameters)


@functools.lru_cache(maxsize=256)
def region_of(op: Definition, dtype: torch.dtype) -> Region:
    """One call of an op."""
    name = dtype_name(dtype)
    site = tree.node("site", name, tree.arguments([name] * op.arity), op)
    return Region(site, op.arity, OpCode(op, name), (op.name,), extent=op.extent)
