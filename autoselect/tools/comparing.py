"""`compare`: what autoselect gains on a whole model or function, by the clock."""

import copy
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from autoselect.backends import ACCELERATOR_TYPES
from autoselect.core import modes
from autoselect.core.errors import InputError, unknown
from autoselect.core.torch_internals import is_compiled, leaves_of
from autoselect.core.triton_internals import is_launchable
from autoselect.decorator import autoselect
from autoselect.model import places, restoring
from autoselect.model.outputs import on_host, tensors_in
from autoselect.model.snapshot import Snapshot, fresh_copy, tensors_within
from autoselect.precision.models import relative_error
from autoselect.runtime.op import Op
from autoselect.tools.comparison import EAGER, OURS, PASSES, Comparison, Ratio, Timing
from autoselect.tools.explaining import explain
from autoselect.tools.report.explanation import Explanation

# Of each pass.
_LEAST_ROUNDS, _MOST_ROUNDS, _PASS_S = 2, 45, 1.25
_BATCH_S = 5e-3
_PLAIN = (Tensor, bool, int, float, str, torch.dtype, torch.device, type(None))


def _twin(module: nn.Module, shared: Sequence[Tensor]) -> nn.Module:
    # torch refuses to copy a tensor that autograd has made, such as a kept activation.
    made = {id(x): x.detach().clone() for x in tensors_within(module, set()) if not x.is_leaf}
    return copy.deepcopy(module, made | {id(x): x for x in shared})


def _version(target: Any, shared: Sequence[Tensor], is_ours: bool) -> Any:
    """With or without the decorator. A module is copied, apart from its tensors."""
    if isinstance(target, Op):
        return target if is_ours else target._definition.incumbent
    if is_ours and not isinstance(target, nn.Module) and restoring.is_decorated(target):
        return target
    plain = restoring.without_decorator(target)
    if not isinstance(owner := getattr(plain, "__self__", plain), nn.Module):
        return autoselect(plain) if is_ours else plain
    twin = _twin(owner, shared)
    if not is_ours:
        restoring.restore(twin)
    elif not restoring.is_decorated(twin):
        autoselect(twin)
    return twin if plain is owner else getattr(twin, plain.__name__)


def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """Through code of its own, since Dynamo compiles any one code only a few times."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=places.unique_name())
    return torch.compile(call, backend=backend)


@dataclass
class _Contestant:
    function: Callable[..., Any]
    is_ours: bool
    calls_per_batch: int = 1


class _Bench:
    """Calls each contestant on copies of the caller's inputs."""

    def __init__(self, inputs: tuple[Any, Any], snapshot: Snapshot) -> None:
        self._inputs, self._snapshot = inputs, snapshot
        self._devices = {x.device for x in (*snapshot.tensors, *tensors_in(inputs))}
        #: One copy serves every call, unless calls change it.
        self._shared: tuple[Any, Any] | None = None

    def _copy(self) -> Any:
        return fresh_copy(self._inputs, self._snapshot.tensors)[0]

    def _clock(self) -> float:
        for device in (d for d in self._devices if d.type in ACCELERATOR_TYPES):
            getattr(torch, device.type).synchronize(device)
        return time.perf_counter()

    def first_call(self, contestant: _Contestant) -> tuple[float, list[Tensor]]:
        """Its seconds and its outputs, from the caller's state."""
        args, kwargs = given = self._copy()
        with (
            self._snapshot.restored_afterwards(given),
            modes.originals_only(not contestant.is_ours),
        ):
            start = self._clock()
            outputs = tensors_in(contestant.function(*args, **kwargs))
            self._devices |= {x.device for x in outputs}
            seconds, outputs = self._clock() - start, on_host(outputs)
        is_plain = all(isinstance(x, _PLAIN) for x in leaves_of(given))
        before, after = tensors_in(self._inputs), tensors_in(given)
        is_same = len(before) == len(after) and all(map(_is_unchanged, before, after))
        self._shared = given if is_plain and is_same else None
        return seconds, outputs

    def seconds_per_call(self, contestant: _Contestant) -> float:
        function, (args, kwargs) = contestant.function, self._shared or self._copy()
        calls = contestant.calls_per_batch
        with modes.originals_only(not contestant.is_ours):
            if calls > 1:  # Untimed, since the contestant before it has emptied the caches.
                function(*args, **kwargs)
            start = self._clock()
            for _ in range(calls):
                function(*args, **kwargs)
            return (self._clock() - start) / calls

    def passes(self, contestants: dict[str, _Contestant]) -> dict[str, list[list[float]]]:
        """Each one's seconds per call, in each round of each pass."""
        round_s = 0.0
        for contestant in contestants.values():
            once = min(self.seconds_per_call(contestant) for _ in range(3))
            contestant.calls_per_batch = math.ceil(_BATCH_S / once) if self._shared else 1
            round_s += once * contestant.calls_per_batch
        rounds = max(_LEAST_ROUNDS, min(_MOST_ROUNDS, int(_PASS_S / round_s)))
        times = {name: [list[float]() for _ in range(PASSES)] for name in contestants}
        order, shuffle = list(contestants), random.Random(0).shuffle
        for number in range(PASSES):
            # Where the inputs lie decides whether the allocator maps fresh memory for each call.
            self._shared = self._shared and self._copy()
            for _ in range(rounds):
                shuffle(order)
                for name in order:
                    times[name][number].append(self.seconds_per_call(contestants[name]))
        return times

    def explained(self, contestant: _Contestant) -> Explanation:
        with explain() as seen:
            self.seconds_per_call(replace(contestant, calls_per_batch=1))
        return seen


def _is_unchanged(before: Tensor, after: Tensor) -> bool:
    is_dense = before.layout == torch.strided and not before.is_nested
    return is_dense and torch.equal(before, after)


@contextmanager
def _gradients_set_aside(tensors: Sequence[Tensor]) -> Iterator[None]:
    kept = [(x, x.grad) for x in tensors if x.is_leaf]
    for x, _ in kept:
        x.grad = None
    try:
        yield
    finally:
        for x, grad in kept:
            x.grad = grad


def _rivals(against: str | Sequence[str]) -> list[str]:
    names = [against] if isinstance(against, str) else list(against or ())
    known = sorted({*torch.compiler.list_backends(exclude_tags=())} - {OURS})
    for name in names:
        if name not in known:
            raise unknown("rival", str(name), known)
    return [name for name in dict.fromkeys(names) if name != EAGER]


def _largest_error(outputs: Sequence[Tensor], eagers: Sequence[Tensor]) -> float:
    return max(map(relative_error, outputs, eagers)) if len(outputs) == len(eagers) else math.inf


def compare(
    target: Callable[..., Any],
    /,
    *inputs: Any,
    against: str | Sequence[str] = (),
    **keyword_inputs: Any,
) -> Comparison:
    """Time a module, one of its methods or a function with autoselect and without, interleaved.

    `against` names Dynamo backends, such as "inductor", to time too. A target that is not decorated
    is tried with the default options. It is left as it was, and so are the inputs.

    >>> import torch
    >>> told = compare(lambda x: x * torch.sigmoid(x), torch.randn(256, 256))
    >>> told.speedup > 0 and told.max_error < 1e-6
    True
    """
    if isinstance(target, type) or is_launchable(target) or not callable(target):
        raise TypeError(
            "compare takes an nn.Module, one of its methods or a function, such as one that "
            f"launches a kernel, not {target!r}"
        )
    module = restoring.module_of(target)
    if any(map(is_compiled, [target, *(module.modules() if module is not None else ())])):
        raise InputError("compare takes what is not compiled; name the compiler in `against`")
    rivals, snapshot = _rivals(against), Snapshot(module)
    bench = _Bench((inputs, keyword_inputs), snapshot)

    def version(is_ours: bool) -> Any:
        return _version(target, snapshot.tensors, is_ours)

    contestants = {
        EAGER: _Contestant(version(False), False),
        OURS: _Contestant(version(True), True),
    }
    for name in rivals:
        contestants[name] = _Contestant(_compiled(version(False), name), False)
    with _gradients_set_aside(snapshot.tensors):
        first = {EAGER: bench.first_call(contestants[EAGER])}
        if not (eagers := first[EAGER][1]):
            raise InputError("compare needs a target that returns at least one tensor")
        first |= {name: bench.first_call(contestants[name]) for name in (OURS, *rivals)}
        with snapshot.restored_afterwards((inputs, keyword_inputs)):
            times = bench.passes(contestants)
            has_kernels = bool(bench.explained(contestants[OURS]).regions)
            is_eager_wrapped = bool(bench.explained(contestants[EAGER]).skipped)
    rounds = {name: [*itertools.chain(*passes)] for name, passes in times.items()}
    timings = {
        name: Timing(statistics.median(rounds[name]), seconds, _largest_error(outputs, eagers))
        for name, (seconds, outputs) in first.items()
    }
    speedups = {name: Ratio.of(times[name], times[OURS]) for name in (EAGER, *rivals)}
    return Comparison(speedups, timings, len(rounds[OURS]), has_kernels, is_eager_wrapped)
