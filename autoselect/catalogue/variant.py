"""One way to write an op."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autoselect.formula.reader import read_or_call
from autoselect.formula.tree import Node, Operand


@dataclass(frozen=True)
class Variant:
    name: str
    #: Gives its formula over the op's arguments, whose dtypes and constant values can shape it.
    tree: Callable[[Sequence[Operand]], Node]
    #: What its formula calls those arguments when it is printed.
    argument_names: tuple[str, ...]
    #: The Triton function that it is read from, if it has one.
    jit: Any = None

    @classmethod
    def of_formula(cls, name: str, formula: Callable[..., Node]) -> "Variant":
        """From a function of nodes, such as `lambda x, y: x * (1 / y)`."""
        names = tuple(inspect.signature(formula).parameters)
        return cls(name, lambda arguments: formula(*arguments), names)

    @classmethod
    def of_jit(cls, jit: Any, is_of_rows: Callable[[], bool]) -> "Variant":
        code = jit.fn.__code__
        names = code.co_varnames[: code.co_argcount]
        return cls(
            jit.fn.__name__, lambda given: read_or_call(jit, given, is_of_rows()), names, jit
        )
