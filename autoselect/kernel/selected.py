"""A jit function whose every launch goes to the winner for that kind of launch."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from triton.runtime import Heuristics

from autoselect.core import modes, settings
from autoselect.core.errors import Declined
from autoselect.core.tolerance import Tolerance
from autoselect.core.torch_internals import hidden_from_dynamo, is_dynamo_watching
from autoselect.core.triton_internals import is_jit, is_wrap_triton
from autoselect.kernel import live
from autoselect.kernel.devices import target_for
from autoselect.kernel.functions import Function
from autoselect.kernel.launch_guard import BEYOND_LIMITS, LaunchGuard
from autoselect.kernel.subject import KernelSubject
from autoselect.precision.chains import is_ordinary
from autoselect.runtime import call_counts, reasons
from autoselect.runtime.call_counts import Place
from autoselect.runtime.dispatcher import Dispatcher, NotNow
from autoselect.runtime.plan import Plan
from autoselect.selection.subject import Choice

# Any other option that is an integer may follow the grid, as triton-ascend's `grid_num_tiles` does.
_COUNTING_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_WRAPPERS = ("run", "warmup", "run_unwatched", "inner", "_fn")
_NEEDS_A_CHECK = (
    "its winner needs a check at each launch, which what `warmup` returns would not get; "
    "launch it as kernel[grid](...)"
)


class _ThisThread(threading.local):
    #: The jit function whose launches are not selected just now.
    as_written: Any = None
    #: How the latest launch was served.
    served: Plan | None = None


this_thread = _ThisThread()


class AsWritten:
    """Inside it, this thread's launches of `jit` run the original, even in a selected package."""

    def __init__(self, jit: Any) -> None:
        self._jit = jit

    def __enter__(self) -> None:
        self._outer, this_thread.as_written = this_thread.as_written, self._jit

    def __exit__(self, *_: object) -> None:
        this_thread.as_written = self._outer


@hidden_from_dynamo
def run_unwatched(run: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Dynamo follows a launch that it does not know, as of a `libentry`, and would trace tuning."""
    return run(*args, **keywords)


def _is_tried_by_autotuner(frame: FrameType | None) -> bool:
    while frame:
        name, file = frame.f_code.co_name, frame.f_code.co_filename
        if name in ("kernel_call", "warmup") and "autotuner" in file:
            return True
        # Each wrapper has one, and Dynamo renames it or adds its own.
        is_a_wrapper = name in _WRAPPERS or name.startswith("torch_dynamo_resume_in_run")
        frame = frame.f_back if is_a_wrapper else None
    return False


def steps_aside(jit: Any) -> bool:
    """Whether the `run` or `warmup` that asks must use the original.

    An autotuner always times the original: only the config that it settles on is worth a search,
    and `libtuner` stores its findings for processes that run without us.
    """
    is_off = this_thread.as_written is jit or modes.is_off()
    return is_off or _is_tried_by_autotuner(sys._getframe(1))


def size_trait(tensor: torch.Tensor, exact: bool) -> object:
    return tuple(tensor.shape) if exact else (tensor.numel() - 1).bit_length()


def _specialisation(value: object) -> object:
    """What Triton compiles in of a run-time argument: its type, and an integer that is 1.

    Some forms are right only for ordinary floats, so the others have keys of their own.
    """
    if isinstance(value, float) and not is_ordinary(value):
        return "extreme float"
    if type(value) is int:
        if value == 1:
            return "1"
        return "int" if -(2**31) <= value < 2**31 else "int64" if value < 2**63 else "uint64"
    if isinstance(value, tuple):
        return tuple(map(_specialisation, value))
    kind = type(value).__name__
    return repr(value) if kind in ("str", "dtype", "constexpr") or is_jit(value) else kind


def _is_a_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _winning_kernel(subject: KernelSubject, choice: Choice) -> Any:
    built = choice.built
    return LaunchGuard(built.kernel, built.limits) if built.limits else built.kernel


class SelectedKernel(Heuristics):  # type: ignore[misc]
    """Launches like the jit function in `fn`, whose other attributes it also answers for.

    It is a Heuristics with no values, because `libentry` raises on any other kind of wrapper.
    """

    def __init__(self, jit: Any, tolerance: str | Tolerance | None) -> None:
        super().__init__(jit, jit.arg_names, {})
        self.tolerance = tolerance
        self.__name__, self.__doc__ = jit.fn.__name__, jit.fn.__doc__
        location = f"{jit.fn.__code__.co_filename}:{jit.fn.__code__.co_firstlineno}"
        self.place = Place(self.__name__, location=location)
        parameters = inspect.signature(jit.fn).parameters
        self._names, self._known_names = list(parameters), {*parameters, *_COUNTING_OPTIONS}
        self._at_run_time = {
            n for n, p in parameters.items() if "constexpr" not in str(p.annotation)
        }
        self.beyond_limits = Plan(jit, BEYOND_LIMITS, is_final=False)
        self._dispatcher = Dispatcher(self.__name__, jit, self._subject_for, _winning_kernel)

    def __getattr__(self, name: str) -> Any:
        if name == "fn":
            raise AttributeError(name)
        return getattr(self.fn, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`torch.library.wrap_triton` takes a jit function, and refuses a Heuristics."""
        return type(self.fn if is_wrap_triton(sys._getframe(1)) else self)

    def __getitem__(self, grid: Any) -> Any:
        if is_dynamo_compiling():  # The user's compiler takes the kernel as written.
            return self.fn[grid]
        return functools.partial(self.run, grid=grid, warmup=False)

    @functools.cached_property
    def _functions(self) -> list[Function]:
        return live.read_kernel(self.fn)

    def _traits(self, given: dict[str, Any]) -> dict[str, object]:
        exact, traits = settings.current().shape_key == "exact", {}
        for name, value in given.items():
            trait: object = value
            if isinstance(value, torch.Tensor):
                trait = (value.dtype, size_trait(value, exact))
            elif name in self._at_run_time:
                trait = _specialisation(value)
            elif name not in self._known_names and _is_a_count(value):
                trait = "int"
            elif type(value) not in (int, str):
                trait = repr(value)
            traits[name] = trait
        return traits

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        if is_dynamo_compiling() or is_dynamo_watching():
            return run_unwatched(self.run, *args, grid=grid, warmup=warmup, **keywords)
        kernel, is_original = self.fn, steps_aside(self.fn)
        with AsWritten(self.fn):
            if warmup and not is_original:
                kernel = self._kernel_to_keep(args, keywords, grid)
            elif not is_original:
                kernel, grid = self._serve(args, keywords, grid)
            return kernel.run(*args, grid=grid, warmup=warmup, **keywords)

    def _serve(self, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> tuple[Any, Any]:
        """The kernel to launch, and its grid."""
        plan = self._plan_for(args, keywords, grid)
        kernel = plan.run
        if isinstance(kernel, LaunchGuard):
            holds, grid = kernel.check(args, keywords, grid)
            kernel, plan = (kernel.kernel, plan) if holds else (self.fn, self.beyond_limits)
        this_thread.served = plan
        if call_counts.active:
            call_counts.record(self.place, plan)
        return kernel, grid

    def _plan_for(self, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> Plan:
        given = self._by_name(args, keywords)
        tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
        traits = self._traits(given)
        device = tensors[0].device if tensors else None
        launch = (device, torch.are_deterministic_algorithms_enabled(), *traits.items())
        if (plan := self._dispatcher.plans.get(launch)) is None:
            if not tensors or len(given) < len(args) + len(keywords):
                plan = Plan(self.fn, "it is given no tensor")
            elif reason := self._reason_to_wait(tensors):
                plan = Plan(self.fn, reason, is_final=False)
            else:
                plan = self._dispatcher.new_plan(launch, given, tensors, traits, grid)
        return plan

    def warmup(self, /, *args: Any, grid: Any, **keywords: Any) -> Any:
        is_original = steps_aside(self.fn)
        with AsWritten(self.fn):
            kernel = self.fn if is_original else self._kernel_to_keep(args, keywords, grid)
            return kernel.warmup(*args, grid=grid, **keywords)

    def _kernel_to_keep(self, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> Any:
        """Libraries keep what `warmup` compiles, and launch it with other arguments, past us."""
        plan, given = self._plan_for(args, keywords, grid), self._by_name(args, keywords)
        recipe = plan.decision and plan.decision.replacement_recipe
        has_floats = any(isinstance(given.get(name), float) for name in self._at_run_time)
        trusts_floats = (
            has_floats and recipe and any(p.form and p.form.ordinary for p in recipe.picks)
        )
        if trusts_floats or isinstance(plan.run, LaunchGuard):
            plan = Plan(self.fn, _NEEDS_A_CHECK)
        if call_counts.active:
            call_counts.record(self.place._replace(name=f"{self.__name__}.warmup"), plan)
        return plan.run

    def _by_name(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False), **keywords)

    def _reason_to_wait(self, tensors: list[torch.Tensor]) -> str | None:
        """It is asked at each such launch, so it comes before the cost of making a subject."""
        if self._dispatcher.is_waiting():
            return reasons.WAITING
        is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
        return None if is_plain and tensors[0].numel() else "a tensor is empty, or a subclass"

    def _subject_for(
        self,
        given: dict[str, Any],
        tensors: list[torch.Tensor],
        traits: dict[str, object],
        grid: Any,
    ) -> KernelSubject:
        target = target_for(self.fn, tensors)
        if target is None:
            raise Declined("its tensors are not on one device that Triton runs on")
        if target.device.is_capturing():
            raise NotNow(reasons.CAPTURING)
        tolerance = self.tolerance or settings.current().tolerance
        return KernelSubject(self.fn, self._functions, target, given, traits, grid, tolerance)
