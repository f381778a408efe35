"""Shapes as people write them."""

import math
import operator
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from autoselect.errors import InputError

MAX_ELEMENTS = 2**32
MAX_DIMENSIONS = 16


def rejoin_brackets(pieces: Iterable[str]) -> list[str]:
    """Undo the splitting of `[4096, 4096]` at its comma."""
    joined: list[str] = []
    for piece in pieces:
        # Only a shape continues: a note may well have a bracket that is never closed.
        if joined and re.fullmatch(r"(?i)\s*(torch\.size)?[\[(]+[\d\s,]{0,200}", joined[-1]):
            joined[-1] += f",{piece}"
        else:
            joined.append(piece)
    return joined


def _sizes(given: str) -> list[int]:
    # NFKC would turn the exponent of 2² into a digit.
    text = unicodedata.normalize("NFKC", re.sub("[⁰¹²³⁴-⁹]", "^", given)).strip().lower()
    shown = repr(given.strip()[:60])
    bracketed = re.fullmatch(r"(?:torch\.size)?(?:\(\[(.*)\]\)|\[(.*)\]|\((.*)\))", text, re.DOTALL)
    if bracketed:
        text = "".join(filter(None, bracketed.groups())).strip().removesuffix(",")
    elif re.search(r"(?<!\d)\d{1,3}(,\d{3})+(?!\d)", text) or ("," in text and "x" in text):
        raise InputError(
            f"shape {shown} is ambiguous: write sizes without thousands separators, as in 4096x512"
        )
    sizes = [
        re.fullmatch(r"\s*(0|[1-9]\d{0,19})(?:\.0{1,2})?\s*", s)
        for s in re.split("[x\u00d7*,]", text)
    ]
    if not all(sizes):
        raise InputError(f"shape {shown} is not whole numbers such as 4096x4096 or [4096, 4096]")
    return [int(size[1]) for size in sizes if size]


def parse_shape(given: Any) -> tuple[int, ...]:
    try:
        listed = given if isinstance(given, Iterable) else [given]
        shape = _sizes(given) if isinstance(given, str) else [operator.index(n) for n in listed]
    except TypeError:
        raise InputError(f"shape {given!r} is not whole numbers") from None
    if len(shape) > MAX_DIMENSIONS:
        raise InputError(f"a shape may have at most {MAX_DIMENSIONS} dimensions")
    shown = "x".join(map(str, shape))
    if any(size < 1 for size in shape):
        raise InputError(f"shape {shown} has no elements to tune on")
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"shape {shown} is past the limit of 2^32 elements")
    return tuple(shape)
