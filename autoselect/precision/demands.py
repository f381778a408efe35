"""What the rest of a kernel asks of a site's replacement, and the types that this rests on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from autoselect.core.dtypes import FLOATS, HALVES, NUMBER

UNKNOWN_TYPE = "unknown"
#: That of an argument which is None. No branch that reads or writes it is compiled.
ABSENT = "absent"


class Unstated(NamedTuple):
    """An argument whose type is a guess, and the flag that would state it."""

    name: str
    flag: str


class Typed(NamedTuple):
    """A dtype that a value may have. If that is a guess, `guess` says how to confirm it."""

    dtype: str
    guess: Unstated | None = None
    is_scalar: bool = False

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith(("int", "uint", "bool"))


Types = frozenset[Typed]


def guesses_in(types: Types) -> frozenset[Unstated]:
    return frozenset(typed.guess for typed in types if typed.guess)


def are_halves(types: Types) -> bool:
    return bool(types) and all(typed.dtype in HALVES for typed in types)


def coarse_type(types: Types) -> str | None:
    """In words, one of these in which a last bit can become a whole step."""
    for typed in sorted(types or [Typed(UNKNOWN_TYPE)], key=str):
        if typed.dtype not in (*FLOATS, "float64", ABSENT):
            return "an unknown type" if typed.dtype in (UNKNOWN_TYPE, NUMBER) else typed.dtype
    return None


def promoted(first: Types, second: Types) -> Types:
    """Of arithmetic on the two. Beside a float tensor, integers and numbers become floats."""

    def beside(own: Types, other: Types) -> set[Typed]:
        if not other or not all(t.dtype in FLOATS and not t.is_scalar for t in other):
            return set(own)
        return {
            Typed("float16" if t.is_integer else t.dtype, None if t.is_scalar else t.guess)
            for t in own
            if t.dtype != NUMBER and not (t.is_integer and (t.is_scalar or not t.guess))
        }

    return frozenset(beside(first, second) | beside(second, first))


@dataclass(frozen=True)
class Demand:
    """The default asks for nothing. `|` gives what two uses ask together."""

    #: A step that the site feeds, and that only an exact replacement may, such as "a comparison".
    discontinuity: str | None = None
    #: Whether a tiny result, or an exact one, may show in what is stored.
    keeps_small: bool = False
    keeps_exact: bool = False
    #: The positions of the operands that may be subnormal, unlike a root or a sum with a 1 in it.
    subnormal_operands: frozenset[int] = frozenset()
    #: Only of a chain. The most precise dtype that its value shows in, and how it gets there.
    finest: str = "bfloat16"
    is_stored: bool = False
    is_an_exponent: bool = False
    #: Only of a chain. Whether it enters a matrix product, whose other factor may be large.
    is_a_factor: bool = False
    #: Only of a chain. Whether it is multiplied before it is rounded, and so may be of any size.
    is_scaled: bool = False
    operands: tuple[Types, ...] = ()
    #: The guesses at the types that it is stored as, or cast to.
    guessed_destinations: frozenset[Unstated] = frozenset()
    #: The arguments that it is stored through.
    outputs: frozenset[str] = frozenset()

    def __or__(self, other: "Demand") -> "Demand":
        both = zip(self.operands or other.operands, other.operands or self.operands, strict=True)
        return Demand(
            self.discontinuity or other.discontinuity,
            self.keeps_small or other.keeps_small,
            self.keeps_exact or other.keeps_exact,
            self.subnormal_operands | other.subnormal_operands,
            min(self.finest, other.finest, key=lambda dtype: FLOATS[dtype].epsilon),
            self.is_stored or other.is_stored,
            self.is_an_exponent or other.is_an_exponent,
            self.is_a_factor or other.is_a_factor,
            self.is_scaled or other.is_scaled,
            tuple(own | theirs for own, theirs in both),
            self.guessed_destinations | other.guessed_destinations,
            self.outputs | other.outputs,
        )

    @classmethod
    def strictest(cls, operands: int) -> "Demand":
        """Of a value that may go anywhere."""
        return cls(None, True, True, frozenset(range(operands)), "float32", is_stored=True)

    def covers(self, other: "Demand") -> bool:
        """Whether a replacement that meets these rules meets the other's."""
        return (self | other).rules == self.rules

    @property
    def rules(self) -> "Demand":
        """With only what a verdict depends on."""
        return replace(self, operands=(), guessed_destinations=frozenset(), outputs=frozenset())
