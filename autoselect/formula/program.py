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
    """One kernel's work: `formula`, whose dtype is the output's, at every element."""

    formula: Node
    inputs: tuple[Input, ...]

    @property
    def nodes(self) -> list[Node]:
        return tree.walk(self.formula)

    @property
    def reduces(self) -> bool:
        return any(node.op in primitives.REDUCTIONS for node in self.nodes)
