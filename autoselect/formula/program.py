"""A formula together with what a kernel needs to know about its operands."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node

# How an operand is read when the output is seen as [rows, columns].
Access = Literal["full", "column", "row", "scalar", "number"]
VARIES_ALONG_ROW = ("full", "column")


class Input(NamedTuple):
    dtype: str
    access: Access = "full"


@dataclass(frozen=True)
class Program:
    """One kernel's work: `formula` at every element. Each of its results has an output."""

    formula: Node
    inputs: tuple[Input, ...]

    @property
    def output_dtypes(self) -> list[str]:
        return [result.dtype for result in tree.results(self.formula)]

    @property
    def nodes(self) -> list[Node]:
        return tree.walk(self.formula)

    @property
    def reduces(self) -> bool:
        return any(node.op in primitives.REDUCTIONS for node in self.nodes)
