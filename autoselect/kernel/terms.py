"""A value in a kernel, as the integer arithmetic that makes it. All other steps are opaque."""

import ast
import functools
from collections.abc import Iterable
from dataclasses import dataclass

from autoselect.core.dtypes import NUMBER
from autoselect.precision.demands import Unstated

#: The types whose arithmetic is followed. NUMBER is an integer that is compiled in.
INTEGERS = (NUMBER, "int32", "int64")
#: These pass on one of their operands' values, or all of them in another shape.
CHOICES = ("minimum", "maximum", "min", "max", "either", "shaped", "argument")
# On a regular range and on scalars, these give a regular range or a mask of one.
_LINEAR = ("add", "sub", "neg", "offset", "cast", "shaped", "argument", "compare", "and", "mul")


@dataclass(frozen=True, eq=False)
class Term:
    """Within one reading of a kernel, the same steps on the same values are one object."""

    op: str
    #: A pointer's starts with `*`. None if it is not known.
    dtype: str | None
    args: tuple["Term", ...] = ()
    #: A constant, a parameter's name, an axis, an index such as `:, None`, or a loop.
    value: object = None
    #: Also if that is not known.
    is_tile: bool = False
    #: The loops in which it may differ from one pass to the next.
    loops: frozenset[ast.stmt] = frozenset()
    #: The guessed types that its own rests on.
    guesses: frozenset[Unstated] = frozenset()

    @property
    def is_integer(self) -> bool:
        return self.dtype in INTEGERS

    @property
    def is_pointer(self) -> bool:
        return str(self.dtype).startswith("*")

    @property
    def literal(self) -> int | None:
        return self.value if self.op == "constant" and type(self.value) is int else None

    @functools.cached_property
    def may_be_unset(self) -> bool:
        """Whether it is a variable's value that only one branch gives it."""
        is_joined = self.op in ("either", "carried")
        return self.op == "unsure" or (is_joined and any(arg.may_be_unset for arg in self.args))

    @functools.cached_property
    def is_regular(self) -> bool:
        """Whether a compiler can turn it into sizes and strides, and so need not compute it."""
        if not self.is_tile or self.op == "lanes":
            return True
        if self.op in ("carried", "either", "unsure"):
            return all(arg.is_regular for arg in self.args) and bool(self.args)
        is_linear = self.op in _LINEAR and (
            self.op != "mul" or not all(a.is_tile for a in self.args)
        )
        is_typed = self.is_integer or self.is_pointer or self.dtype == "bool"
        return is_linear and is_typed and all(arg.is_regular for arg in self.args)


def parts(roots: Iterable[Term], opaque: tuple[str, ...] = ()) -> set[Term]:
    """They, and all that they are made from, but not what these ops are made from."""
    found, waiting = set[Term](), list(roots)
    while waiting:
        if (term := waiting.pop()) not in found:
            found.add(term)
            waiting += () if term.op in opaque else term.args
    return found


def bases(address: Term) -> set[str]:
    """The kernel's parameters that an address may start from."""
    own = parts([address], opaque=("load",))
    return {str(term.value) for term in own if term.op == "parameter" and term.is_pointer}


def promoted(operands: Iterable[Term]) -> str | None:
    dtypes = {operand.dtype for operand in operands}
    if dtypes <= set(INTEGERS):
        return max(dtypes, key=INTEGERS.index)
    return None
