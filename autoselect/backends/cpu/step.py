"""One step of a kernel's inner loop, which works on several vectors."""

import math
from collections.abc import Sequence

from autoselect.core.dtypes import HALVES

# Vectors in flight per loop step, a power of two. Fewer leave the processor waiting on its own
# results, and more spill registers.
UNROLL = 4
STEP = f"({UNROLL} * LANES)"
_IDENTITIES = {0.0: "(vf){0}", -math.inf: "splat(-INF)"}


def element(dtype: str) -> str:
    return "half" if dtype in HALVES else {"bool": "byte", "int64": "long"}.get(dtype, "float")


def columns_of(copy: int, is_paired: bool) -> str:
    """Within the step. Of a pair of vectors, one has the even columns and the other the odd."""
    if is_paired:
        return f"lane_numbers() * 2 + {copy & ~1} * LANES + {copy % 2}"
    return f"lane_numbers() + {copy} * LANES"


def terms_of(
    name: str, values: Sequence[str], identity: float, is_paired: bool
) -> tuple[list[str], list[str]]:
    """The lines that give a step's terms, with none beyond the row's end; and their names."""
    terms, nothing = [f"{name}_term{copy}" for copy in range(UNROLL)], _IDENTITIES[identity]
    naming = [f"vf {term} = {value};" for term, value in zip(terms, values, strict=True)]
    masking = [
        f"{term} = choose({columns_of(copy, is_paired)} < (int)left, {term}, {nothing});"
        for copy, term in enumerate(terms)
    ]
    return [*naming, "if (__builtin_expect(tail, 0)) {", *masking, "}"], terms
