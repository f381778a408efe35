"""A candidate is the recipe that builds it. Its name is only ever printed."""

from dataclasses import dataclass, field
from typing import Literal, NewType

from autoselect.core.dtypes import short_name

IN_HALF, AS_WRITTEN = ":half", "as_written"


Origin = Literal["written", "derived", "fitted", "implementation"]
#: A stored number that may be negative.
Signed = NewType("Signed", float)


@dataclass(frozen=True)
class Step:
    """One node of a formula. `args` are the positions of earlier steps."""

    op: str
    args: tuple[int, ...] = ()
    #: A constant's value, or an operand's position.
    number: Signed | None = None
    #: The function of a `library` step, or the dtype of a cast.
    name: str | None = None


@dataclass(frozen=True)
class Form:
    """An invented formula, whole, so that rebuilding it takes no search and no fit."""

    origin: Literal["derived", "fitted"]
    steps: tuple[Step, ...]
    #: In a kernel, what it rests on: the operands that must be ordinary scalars, and the most
    #: precise dtype that its value may be stored in.
    ordinary: tuple[int, ...] = ()
    finest: Literal["float32", "float16", "bfloat16"] = "float32"


@dataclass(frozen=True)
class Pick:
    """One variant, and where it goes."""

    variant: str
    #: Whether it computes in its operands' 16-bit dtype, instead of widening them.
    in_half: bool = False
    #: The label of a site in a region or a kernel. Empty if the variant is the whole subject.
    site: str = ""
    #: At a site in a kernel, the operands' dtypes and then the result's. One if all are the same.
    dtypes: tuple[str, ...] = ()
    #: For a variant that nobody wrote.
    form: Form | None = field(default=None, repr=False)
    #: Whether it names a torch function, which stands for the whole subject.
    is_implementation: bool = field(default=False, repr=False)

    @property
    def place(self) -> str:
        """Such as `exp#1:fp32`, or `div#2:fp16/number>fp32`."""
        *operands, result = map(short_name, self.dtypes or [""])
        dtypes = f"{'/'.join(operands)}>{result}" if operands else result
        return f"{self.site}:{dtypes}" if dtypes else self.site

    @property
    def name(self) -> str:
        variant = self.variant + IN_HALF if self.in_half else self.variant
        return f"{self.place}={variant}" if self.site else variant


@dataclass(frozen=True)
class Candidate:
    """A variant for each site that it changes. Launch settings are searched apart from it."""

    picks: tuple[Pick, ...]

    @property
    def name(self) -> str:
        return ", ".join(pick.name for pick in self.picks) or AS_WRITTEN

    @property
    def invented(self) -> list[Pick]:
        return [pick for pick in self.picks if pick.form]

    @property
    def is_implementation(self) -> bool:
        return any(pick.is_implementation for pick in self.picks)

    @property
    def origin(self) -> Origin:
        """That of its pick which is furthest from what anybody wrote."""
        if self.is_implementation:
            return "implementation"
        origins = {pick.form.origin for pick in self.picks if pick.form}
        return "fitted" if "fitted" in origins else "derived" if origins else "written"


#: All the results of a function of one 16-bit value.
LOOKUP = Candidate((Pick("lookup_table"),))
