"""Chooses, once per kind of call, between a kernel and the incumbent."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from autoselect.backends import DEVICE_TYPES, backend_for
from autoselect.backends.layout import Argument, Layout, analyse
from autoselect.backends.protocol import Backend
from autoselect.dtypes import FLOATS, dtype_name
from autoselect.errors import Declined
from autoselect.native import extension
from autoselect.pointwise import guards
from autoselect.pointwise.built import Built
from autoselect.pointwise.recognition import (
    MAX_PLANS,
    Function,
    Plans,
    is_autograd_watched,
    signature,
)
from autoselect.pointwise.rehearsal import Conduct
from autoselect.pointwise.subject import PointwiseSubject
from autoselect.selection import reasons
from autoselect.selection.dispatch import Dispatch, NotNow, plan_holders, report_fallback
from autoselect.selection.subject import Choice
from autoselect.selection.tally import Account
from autoselect.store.decision import Decision
from autoselect.torch_internals import may_be_checkpointed

# The gate checks whole rows in float64, so this bounds its memory.
MAX_REDUCED_ROW = 2**20
_ONLY_TORCH_KNOWS = Account(
    "it runs under a tracer, a transform or a dispatch mode, or a tensor is empty, sparse, "
    "nested or a subclass"
)
_WATCHED = Account(reasons.WATCHED)


def elements_of(operands: Sequence[Any]) -> int:
    """The size of a call that a kernel takes, one of whose operands is as large as its result."""
    return max((x.numel() for x in operands if isinstance(x, torch.Tensor)), default=0)


class Dispatcher(ABC):
    reduces = False

    def __init__(self, name: str, incumbent: Function) -> None:
        self.name, self.incumbent = name, incumbent
        self.plans = Plans(incumbent)
        self._dispatch = Dispatch(name, incumbent)
        self._accounts: dict[object, Account] = {}
        plan_holders.add(self)

    @abstractmethod
    def conduct(self, operands: Sequence[Argument], layout: Layout, training: bool) -> Conduct:
        """Of the incumbent. Like the next two, it raises Declined to leave a call to that."""

    @abstractmethod
    def subject(
        self, backend: Backend, operands: Sequence[Argument], layout: Layout, training: bool
    ) -> PointwiseSubject:
        """For a call that has a `conduct`."""

    @abstractmethod
    def function(
        self,
        built: Built,
        decision: Decision,
        operands: Sequence[Argument],
        layout: Layout,
        training: bool,
    ) -> Function:
        """What runs when a kernel has won."""

    def forget_plans(self) -> None:
        self.plans.clear()
        self._accounts.clear()

    def plan(self, operands: tuple[Any, ...]) -> Function | None:
        """None where the incumbent runs this time, but the next call may be different."""
        return self.plans.find(operands, self._new_plan)

    def account(self, operands: Sequence[Any]) -> Account:
        """Of a call that `plan` has just been asked for."""
        unknown = _WATCHED if is_autograd_watched() else _ONLY_TORCH_KNOWS
        return self._accounts.get(signature(operands), unknown)

    def subject_for(self, operands: Sequence[Any], training: bool = False) -> PointwiseSubject:
        """Raises Declined for a call that no kernel takes."""
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors}
        if len(devices) != 1 or tensors[0].device.type not in DEVICE_TYPES:
            raise Declined("its tensors are not all on one NPU, GPU or CPU")
        if others := {dtype_name(x.dtype) for x in tensors} - {*FLOATS, "bool"}:
            raise Declined(f"unsupported dtype: no kernel takes {min(others)}")
        layout = analyse(operands, self.reduces)
        if layout is None:
            raise Declined(
                "unsupported layout: the innermost dimension must be contiguous or broadcast, "
                "and one operand must have the result's shape"
            )
        if layout.reduces and layout.columns > MAX_REDUCED_ROW:
            raise Declined("unsupported layout: its rows are past 2^20 elements")
        backend = backend_for(tensors[0].device)
        if not all(map(backend.can_read, tensors)):
            raise Declined("unsupported layout: a tensor is in a storage format of the device's")
        if backend.is_capturing():
            raise NotNow(reasons.CAPTURING)
        extension.start_loading()
        conduct = self.conduct(operands, layout, training)
        # In the order of the result, if that can be done, so that the result needs no copying.
        layout = analyse(operands, self.reduces, conduct.strides_for(layout.shape)) or layout
        return self.subject(backend, operands, layout, training)

    def _new_plan(self, operands: Sequence[Any], training: bool) -> Function | None:
        def serve(subject: PointwiseSubject, choice: Choice) -> Function:
            assert isinstance(choice.formulation, Built)
            extension.load()
            built, decision = choice.formulation, choice.decision
            run = self.function(built, decision, operands, subject.layout, training)
            return self._served(run, decision, subject.backend)

        # A checkpoint's recomputation must run what its first pass ran.
        must_repeat = training and may_be_checkpointed()
        find_subject = functools.partial(self.subject_for, operands, training)
        plan, account = self._dispatch.plan(find_subject, serve, must_repeat)
        if len(self._accounts) >= MAX_PLANS:
            self.forget_plans()
        self._accounts[signature(operands)] = account
        return plan

    def _served(self, run: Function, decision: Decision, backend: Backend) -> Function:
        on_failure = functools.partial(report_fallback, self.name)
        run = guards.guarded(run, self.incumbent, backend, on_failure)
        if decision.captured_winner is None:
            return run
        limited = guards.only_if_captured if decision.keeps_incumbent else guards.unless_captured
        return limited(run, self.incumbent, backend)
