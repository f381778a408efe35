"""What to warm: one job for each call to be made."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from autoselect.backends import DEVICE_TYPES, best_device, is_present
from autoselect.catalogue import parameters
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.registry import BUILT_IN, by_name
from autoselect.core.dtypes import FLOATS, parse_dtype, short_name
from autoselect.core.errors import InputError, unknown
from autoselect.region.with_implementations import with_implementations
from autoselect.runtime.op import Op
from autoselect.runtime.op_calls import op_subject_for
from autoselect.selection.store.decision import Miss
from autoselect.selection.subject import AnySubject
from autoselect.tools.warming.shapes import parse_shapes

HEADLINE_OPS = ("exp2", "relu", "sigmoid", "tanh", "abs", "normalise")
DEFAULT_SHAPE = (1024, 1024)
# On a device the default shape takes less time than a launch, so no kernel can show its worth.
LARGE_SHAPE = (8192, 8192)
MAX_JOBS = 10_000


@dataclass(frozen=True)
class Job:
    """With a `miss`, the call is made again as it was recorded, under the same settings."""

    op: Definition
    dtype: str
    shape: tuple[int, ...]
    miss: Miss | None = None

    def __str__(self) -> str:
        return f"{self.op.name} {short_name(self.dtype)} {'x'.join(map(str, self.shape))}"

    def subject(self, device: torch.device) -> AnySubject:
        op = self.op.usual
        if self.miss:
            constants = parameters.from_text(self.miss.constants)
            op = self.op.with_constants(constants) if constants else self.op
        return with_implementations(op_subject_for(op, self.operands(device)))

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """Uninitialised: tuning makes its own data, and a hit then touches no memory."""
        dtype = getattr(torch, self.dtype)
        if self.miss:
            layouts = zip(self.miss.shapes, self.miss.strides, strict=True)
            return [torch.empty_strided(*layout, dtype=dtype, device=device) for layout in layouts]
        return self.op.usual.example(self.shape, self.dtype, device)


def parse_op(given: str | Op) -> Definition:
    return given._definition if isinstance(given, Op) else _op_called(str(given).strip())


def _op_called(name: str) -> Definition:
    known = by_name()
    folded = {known_name.lower(): op for known_name, op in reversed(known.items())}
    alias = name.lower().replace("-", "_").replace(" ", "_")
    op = known.get(name) or folded.get(name.lower()) or folded.get(alias)
    if op is None and alias != "normalize":
        raise unknown("op", name, known)
    return op or known["normalise"]


def parse_device(given: str | torch.device | None) -> torch.device:
    kind, _, index = str(given or best_device()).strip().lower().partition(":")
    if kind not in DEVICE_TYPES or not (index.isdecimal() or not index):
        raise unknown("device", str(given), DEVICE_TYPES)
    if not is_present(kind):
        raise InputError(f"there is no {kind} device here; `autoselect doctor` says what there is")
    if kind == "cpu":
        return torch.device(kind)
    count = getattr(torch, kind).device_count()
    if not index and "LOCAL_RANK" in os.environ:
        index = str(int(os.environ["LOCAL_RANK"]) % count)
    if index and int(index) >= count:
        raise InputError(f"there is no {kind}:{index}; this machine has {count}")
    return torch.device(f"{kind}:{index}" if index else kind)


def _listed(given: Any, default: Iterable[Any]) -> Iterable[Any]:
    if given is None:
        return default
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def combinations(ops: Any, dtypes: Any, shapes: Any, device: torch.device) -> list[Job]:
    usual = [DEFAULT_SHAPE] if device.type == "cpu" else [DEFAULT_SHAPE, LARGE_SHAPE]
    parsed = (
        map(BUILT_IN.get, HEADLINE_OPS) if ops is None else map(parse_op, _listed(ops, ())),
        map(parse_dtype, _listed(dtypes, FLOATS)),
        (shape for given in _listed(shapes, usual) for shape in parse_shapes(given)),
    )
    axes = [list(itertools.islice(axis, MAX_JOBS + 1)) for axis in parsed]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise InputError(f"that is more than the limit of {MAX_JOBS:,} combinations")
    return list(dict.fromkeys(itertools.starmap(Job, itertools.product(*axes))))


def from_misses(misses: Iterable[Miss], device: torch.device) -> tuple[list[Job], list[str]]:
    """The jobs, and a line for each reason why misses cannot be made again from here."""
    jobs, skipped = [], defaultdict[str, list[str]](list)
    for miss in misses:
        if miss.kind != "op":
            why = f"a {miss.kind} is warmed by running its program: autoselect warm -- COMMAND"
        elif miss.device_type != device.type:
            why = f"it was missed on {miss.device_type}; warm it with --device {miss.device_type}"
        elif miss.subject not in by_name():
            why = "no such op is defined; name its module with --import"
        else:
            jobs.append(Job(by_name()[miss.subject], miss.dtype, miss.shapes[0], miss))
            continue
        skipped[why].append(f"{miss.subject} {short_name(miss.dtype)}")
    return jobs, [
        f"{first}{f' and {len(others)} more' if others else ''}: {why}"
        for why, (first, *others) in skipped.items()
    ]
