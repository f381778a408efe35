"""A formula together with what a kernel needs to know about its operands."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node

# How an operand is read when the output is seen as [rows, columns].
Access = Literal["full", "column", "row", "scalar", "number"]
VARIES_ALONG_ROW = ("full", "column")

# What is stored of a result. "row values" is for one that is the same all along each row.
Extent = Literal["elements", "row values", "row sums", "column sums", "sum", "mean"]
#: These add up the elements, which are then called terms. A kernel writes them in float32.
SUMS = ("row sums", "column sums", "sum", "mean")
TOTALS = ("sum", "mean")
#: How another kernel would read each.
READ_AS: dict[Extent, Access] = {
    "elements": "full",
    "row values": "row",
    "row sums": "row",
    "column sums": "column",
    "sum": "scalar",
    "mean": "scalar",
}


class Input(NamedTuple):
    dtype: str
    access: Access = "full"


@dataclass(frozen=True)
class Program:
    """One kernel's work: `formula` at every element. Each of its results has an output."""

    formula: Node
    inputs: tuple[Input, ...]
    #: One for each result, or none if every element of each is stored.
    extents: tuple[Extent, ...] = ()

    @property
    def output_extents(self) -> tuple[Extent, ...]:
        return self.extents or tuple("elements" for _ in self.output_dtypes)

    @property
    def output_dtypes(self) -> list[str]:
        return [result.dtype for result in tree.results(self.formula)]

    @property
    def nodes(self) -> list[Node]:
        return tree.walk(self.formula)

    @property
    def reduces(self) -> bool:
        return any(node.op in primitives.REDUCTIONS for node in self.nodes)
