"""Format 1 was first written without recipes. A winner's is then read from its name."""

import re

from autoselect.core.dtypes import FLOATS
from autoselect.selection.recipe import AS_WRITTEN, IN_HALF, Candidate, Pick

_LONG_NAMES = {form.short: name for name, form in FLOATS.items()}


def _pick(name: str) -> Pick:
    place, _, variant = name.rpartition("=")
    site, _, signature = place.partition(":")
    dtypes = tuple(_LONG_NAMES.get(each, each) for each in re.findall(r"[^/>]+", signature))
    return Pick(variant.removesuffix(IN_HALF), variant.endswith(IN_HALF), site, dtypes)


def candidate_named(name: str) -> Candidate:
    return Candidate(() if name == AS_WRITTEN else tuple(map(_pick, name.split(", "))))
