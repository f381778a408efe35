"""Shapes, and ranges of them, as people write them."""

import itertools
import math
import operator
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from autoselect.core import settings
from autoselect.core.errors import InputError

MAX_ELEMENTS = 2**32
MAX_DIMENSIONS = 16
MAX_RANGES = 4
_NUMBER = r"\s*(0|[1-9]\d{0,19})(?:\.0{1,2})?\s*"


def rejoin_brackets(pieces: Iterable[str]) -> list[str]:
    """Undo the splitting of `[4096, 4096]` at its comma."""
    joined: list[str] = []
    for piece in pieces:
        # Only a shape continues: a note may well have a bracket that is never closed.
        if joined and re.fullmatch(r"(?i)\s*(torch\.size)?[\[(]+[\d\s,.\u2026]{0,200}", joined[-1]):
            joined[-1] += f",{piece}"
        else:
            joined.append(piece)
    return joined


def _sizes(given: str) -> list[tuple[int, int]]:
    """The least and the most of each dimension."""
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
    # A word processor turns dots into an ellipsis, which NFKC has made three dots.
    pattern = rf"{_NUMBER}(?:\.{{2,3}}{_NUMBER})?"
    sizes = [re.fullmatch(pattern, size) for size in re.split("[x\u00d7*,]", text)]
    if not all(sizes):
        raise InputError(
            f"shape {shown} is not whole numbers such as 4096x4096, [4096, 4096] or 1..4096x512"
        )
    return [(int(size[1]), int(size[2] or size[1])) for size in sizes if size]


def _bounds(size: Any) -> tuple[int, int]:
    if isinstance(size, range):
        return (min(size[0], size[-1]), max(size[0], size[-1])) if size else (0, 0)
    return operator.index(size), operator.index(size)


def _bucket(count: int) -> int:
    return (count - 1).bit_length()


def _ladder(least: int, most: int) -> list[int]:
    """Both ends of every power-of-two bucket in the range. No step is more than a doubling."""
    edges = (2**k + above for k in range(_bucket(most)) for above in (0, 1))
    return sorted({least, most, *(size for size in edges if least < size < most)})


def _one_for_each_bucket(sizes: list[tuple[int, int]]) -> list[tuple[int, ...]]:
    """The largest that is tried, for each bucket of the element count and of the row length."""
    *outer, last = [_ladder(*size) for size in sizes] or [[]]
    # The outer sizes grow one at a time. No step is more than a doubling, so no bucket is skipped.
    starts = [tuple(ladder[0] for ladder in outer)]
    for dim, ladder in enumerate(outer):
        starts += [(*starts[-1][:dim], size, *starts[-1][dim + 1 :]) for size in ladder[1:]]
    shapes = sorted([(*start, size) for start in starts for size in last] or [()], key=math.prod)
    largest = {(_bucket(math.prod(shape)), *map(_bucket, shape[-1:])): shape for shape in shapes}
    return list(largest.values())


def parse_shapes(given: Any) -> list[tuple[int, ...]]:
    """One shape, or one for each bucket if it has ranges."""
    try:
        is_many = isinstance(given, Iterable)
        listed = itertools.islice(given, MAX_DIMENSIONS + 1) if is_many else [given]
        sizes = _sizes(given) if isinstance(given, str) else list(map(_bounds, listed))
    except TypeError:
        raise InputError(f"shape {given!r} is not whole numbers") from None
    if len(sizes) > MAX_DIMENSIONS:
        raise InputError(f"a shape may have at most {MAX_DIMENSIONS} dimensions")
    shown = "x".join(str(least) if least == most else f"{least}..{most}" for least, most in sizes)
    if any(least > most for least, most in sizes):
        raise InputError(f"shape {shown} has a range that runs backwards")
    if any(least < 1 for least, _ in sizes):
        raise InputError(f"shape {shown} has no elements to tune on; sizes start at 1")
    if math.prod(most for _, most in sizes) > MAX_ELEMENTS:
        raise InputError(f"shape {shown} is past the limit of 2^32 elements")
    ranges = sum(least < most for least, most in sizes)
    if ranges > MAX_RANGES:
        raise InputError(f"shape {shown} has more than the limit of {MAX_RANGES} ranges")
    if ranges and settings.current().shape_key == "exact":
        raise InputError(f"shape {shown} is a range, which needs shape_key=bucket, not exact")
    return _one_for_each_bucket(sizes)
