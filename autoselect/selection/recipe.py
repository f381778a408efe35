"""A candidate is the recipe that builds it. Its name is only ever printed."""

from dataclasses import dataclass

from autoselect.core.dtypes import short_name

IN_HALF, AS_WRITTEN = ":half", "as_written"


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


#: All the results of a function of one 16-bit value.
LOOKUP = Candidate((Pick("lookup_table"),))
