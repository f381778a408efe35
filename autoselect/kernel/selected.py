"""`@autoselect` on a Triton kernel."""

import copy
import functools
import inspect
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

import torch
from triton.runtime import Heuristics

from autoselect import settings
from autoselect.kernel import live
from autoselect.kernel.devices import device_for
from autoselect.kernel.rewritten import Rewritten
from autoselect.kernel.sites import Function
from autoselect.kernel.subject import KernelSubject
from autoselect.notices import warn_once
from autoselect.pointwise.recognition import MAX_PLANS
from autoselect.selection import reasons, tally
from autoselect.selection.dispatch import Dispatch, NotNow, plan_holders
from autoselect.selection.subject import Choice
from autoselect.selection.tally import Account, Place
from autoselect.tolerance import Tolerance
from autoselect.triton_internals import is_jit

_UNKNOWN = (None, Account())


def _callers() -> Iterator[types.CodeType]:
    return (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_being_autotuned() -> bool:
    """Triton's autotuner tries every config. Only the one it settles on is worth a search."""
    return any("bench" in code.co_name and "autotuner" in code.co_filename for code in _callers())


def _is_under_libentry() -> bool:
    """It keeps the first compiled kernel that it is given, for every size and every mode."""
    return any(
        code.co_name == "run" and code.co_filename.endswith("libentry.py") for code in _callers()
    )


def _rewritten_kernel(subject: KernelSubject, choice: Choice) -> Any:
    assert isinstance(choice.formulation, Rewritten)
    return choice.formulation.kernel


class SelectedKernel(Heuristics):  # type: ignore[misc]
    """Launches like the jit function in `fn`, whose other attributes it also answers for.

    It is a Heuristics with no values, because `libentry` raises on any other kind of wrapper.
    """

    def __init__(self, jit: Any, tolerance: str | Tolerance | None) -> None:
        super().__init__(jit, jit.arg_names, {})
        self._tolerance = tolerance
        self.__name__, self.__doc__ = jit.fn.__name__, jit.fn.__doc__
        self._location = f"{jit.fn.__code__.co_filename}:{jit.fn.__code__.co_firstlineno}"
        parameters = inspect.signature(jit.fn).parameters
        self._names = list(parameters)
        self._at_run_time = {
            n for n, p in parameters.items() if "constexpr" not in str(p.annotation)
        }
        self._winners: dict[tuple[object, ...], tuple[Any, Account]] = {}
        self._dispatch = Dispatch(self.__name__, jit)
        plan_holders.add(self)

    def __getattr__(self, name: str) -> Any:
        if name == "fn":
            raise AttributeError(name)
        return getattr(self.fn, name)

    def __getitem__(self, grid: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # The user's compiler takes the kernel as written.
            return self.fn[grid]
        return functools.partial(self.run, grid=grid, warmup=False)

    def forget_plans(self) -> None:
        self._winners.clear()

    @functools.cached_property
    def _functions(self) -> list[Function]:
        return live.read_kernel(self.fn)

    def _traits(self, given: dict[str, Any]) -> dict[str, object]:
        exact, traits = settings.current().shape_key == "exact", {}
        for name, value in given.items():
            trait: object = value
            if isinstance(value, torch.Tensor):
                trait = (
                    value.dtype,
                    tuple(value.shape) if exact else (value.numel() - 1).bit_length(),
                )
            elif name in self._at_run_time:
                trait = type(value).__name__
            elif not isinstance(value, int | str):
                trait = repr(value)
            traits[name] = trait
        return traits

    def run(self, *args: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        kernel = self.fn
        if not warmup and settings.current().mode != "off":
            given = dict(zip(self._names, args, strict=False), **keywords)
            tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
            traits = self._traits(given)
            device = tensors[0].device if tensors else None
            launch = (device, torch.are_deterministic_algorithms_enabled(), *traits.items())
            kernel, account = self._winners.get(launch, _UNKNOWN)
            if kernel is None:
                is_sound = tensors and len(given) == len(args) + len(keywords)
                found = self._select(given, tensors, traits, grid) if is_sound else None
                kernel, account = found or (self.fn, Account("it is given no tensor"))
                if kernel is not None and len(self._winners) < MAX_PLANS:
                    self._winners[launch] = kernel, account
            if tally.active and not _is_being_autotuned():
                tally.record(Place(self.__name__, location=self._location), account)
        return (self.fn if kernel is None else kernel).run(
            *args, grid=grid, warmup=warmup, **keywords
        )

    def warmup(self, *args: Any, **keywords: Any) -> Any:
        return self.fn.warmup(*args, **keywords)

    def _select(
        self,
        given: dict[str, Any],
        tensors: list[torch.Tensor],
        traits: dict[str, object],
        grid: Any,
    ) -> tuple[Any, Account]:
        """The kernel to launch, or None if the original runs only this time, and why."""
        if _is_under_libentry():
            warn_once(f"libentry {self.__name__}", f"{self.__name__} runs unchanged under libentry")
            return None, Account("it runs under libentry")
        if _is_being_autotuned() or self._dispatch.is_waiting():
            return None, Account(reasons.WAITING)
        if any(
            type(x) not in (torch.Tensor, torch.nn.Parameter) or (not x.numel() and x is tensors[0])
            for x in tensors
        ):
            return None, Account("a tensor is empty, or a subclass")

        def find_subject() -> KernelSubject:
            device = device_for(self.fn, tensors)
            if device is None:
                raise NotNow("its tensors are not on one device that Triton runs on")
            if device.is_capturing():
                raise NotNow(reasons.CAPTURING)
            tolerance = self._tolerance or settings.current().tolerance
            return KernelSubject(self.fn, self._functions, device, given, traits, grid, tolerance)

        return self._dispatch.plan(find_subject, _rewritten_kernel)


def select_kernel(kernel: Any, tolerance: str | Tolerance | None) -> Any:
    """Selection goes innermost, under copies of any `autotune` and `heuristics` wrappers."""
    if isinstance(kernel, SelectedKernel):
        return SelectedKernel(kernel.fn, tolerance)
    if is_jit(kernel):
        return SelectedKernel(kernel, tolerance)
    wrapper = copy.copy(kernel)
    vars(wrapper).update({k: dict(v) for k, v in vars(kernel).items() if isinstance(v, dict)})
    wrapper.fn = select_kernel(kernel.fn, tolerance)
    return wrapper
