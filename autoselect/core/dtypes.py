"""The float types that are accelerated, by name, so that torch need not be imported."""

from collections.abc import Iterable
from typing import NamedTuple

from autoselect.core.errors import unknown


class Format(NamedTuple):
    short: str
    size: int
    epsilon: float
    smallest_normal: float
    largest: float

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * self.epsilon


FLOATS = {
    "float32": Format("fp32", 4, 2.0**-23, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    "float16": Format("fp16", 2, 2.0**-10, 2.0**-14, 65504.0),
    "bfloat16": Format("bf16", 2, 2.0**-7, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
}
HALVES = ("float16", "bfloat16")
#: In the place of a dtype, for a number that is known when a kernel is compiled.
NUMBER = "number"

_ALIASES = {
    **{form.short: name for name, form in FLOATS.items()},
    **{name: name for name in FLOATS},
    "f32": "float32",
    "float": "float32",
    "f16": "float16",
    "half": "float16",
}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(given: object) -> str:
    alias = dtype_name(str(given).strip().lower())
    if alias not in _ALIASES:
        raise unknown("dtype", alias, [form.short for form in FLOATS.values()])
    return _ALIASES[alias]


def narrowest(dtypes: Iterable[str]) -> str:
    return max(dtypes, key=lambda dtype: FLOATS[dtype].epsilon)


def short_name(dtype: str) -> str:
    return FLOATS[dtype].short if dtype in FLOATS else dtype
