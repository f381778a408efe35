"""What each primitive costs on a kind of device, and how far off its instructions may be.

A cost is about a count of instructions. It orders the search for forms, and never picks a winner.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from autoselect.formula.primitives import HARDWARE

_ULP = 2.0**-23
_FREE = dict.fromkeys(("input", "const", "bitcast", "fence", "results"), 0)


class Approximation(NamedTuple):
    """The error is at most `relative` times the result, or `absolute` if that is more."""

    relative: float
    absolute: float = 0.0
    flushes_subnormals: bool = False


@dataclass(frozen=True, eq=False)
class InstructionSet:
    name: str
    #: By primitive or library function. One that is not listed costs 1.
    costs: Mapping[str, float]
    #: Whether a product and the sum that takes it become one instruction.
    has_multiply_add: bool
    approximations: Mapping[str, Approximation] = field(default_factory=dict)
    #: Whether its compiler turns `x * (1 / y)` back into a division, unless y is broadcast.
    undoes_reciprocals: bool = False
    #: The primitives that its compiler expands less precisely than their emulation suggests.
    imprecise: tuple[str, ...] = ()

    def has(self, primitive: str) -> bool:
        return primitive not in HARDWARE or primitive in self.approximations


def _of_libraries(cost: float) -> dict[str, float]:
    return dict.fromkeys(("pow", "fmod", "expm1", "log1p", "tan", "atan", "sinh", "cosh"), cost)


#: By the steps in maths.h. A division takes about as long as five other instructions.
CPU = InstructionSet(
    "cpu",
    {
        **_FREE,
        **_of_libraries(100),
        **dict.fromkeys(("div", "fdiv", "div_rn", "sqrt", "sqrt_rn"), 5),
        **{"rsqrt": 8, "exp": 14, "exp2": 9, "sum_exp": 16, "log": 24, "log2": 24, "log10": 25},
        **{"sigmoid": 21, "tanh": 32, "erf": 33, "sin": 18, "cos": 18},
    },
    has_multiply_add=True,
)

#: Vector instructions from ascendnpu-ir 1.2.0. A division counts twice, as in `targets/work.py`.
A3 = InstructionSet(
    "a3",
    {
        **_FREE,
        **_of_libraries(20),
        **dict.fromkeys(("div", "fdiv", "div_rn"), 2),
        **{"neg": 2, "subtract_from_scalar": 2, "maximum": 7, "minimum": 7},
        **{"rsqrt": 3, "exp2": 2, "sum_exp": 3, "log2": 4, "log10": 3, "expm1": 2, "log1p": 2},
        **{"sigmoid": 6, "tanh": 8, "erf": 25, "sin": 25, "cos": 25},
    },
    has_multiply_add=False,
    undoes_reciprocals=True,
    imprecise=("library", "erf"),
)

#: SASS instructions from Triton 3.9 for sm_90. The errors are the bounds that NVIDIA's PTX manual
#: (ISA 9.1, "Floating Point Instructions") gives for the instruction that each is compiled to.
NVIDIA = InstructionSet(
    "sm_90",
    {
        **_FREE,
        **_of_libraries(28),
        **{"div": 8, "fdiv": 8, "div_rn": 21, "sqrt_rn": 16, "lg2_approx": 4},
        **{"exp": 5, "sum_exp": 7, "log": 25, "log2": 27, "log10": 26},
        **{"sigmoid": 11, "tanh": 16, "erf": 28, "sin": 30, "cos": 30},
    },
    has_multiply_add=True,
    approximations={
        **dict.fromkeys(("div", "fdiv"), Approximation(2 * _ULP)),  # div.full
        "exp": Approximation(2.5 * _ULP),  # ex2.approx, which is 2 ulp from the rounded result.
        "exp2": Approximation(2.5 * _ULP, flushes_subnormals=True),  # ex2.approx.ftz
        "sqrt": Approximation(2.0**-23, flushes_subnormals=True),  # sqrt.approx.ftz
        "rsqrt": Approximation(2.0**-22.9, flushes_subnormals=True),  # rsqrt.approx.ftz
        "rcp_approx": Approximation(_ULP, flushes_subnormals=True),
        "lg2_approx": Approximation(2.0**-22, absolute=2.0**-22),
        "tanh_approx": Approximation(2.0**-11),
    },
)
