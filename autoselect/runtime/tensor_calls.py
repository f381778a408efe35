"""What the calls of ops and of regions share: which a kernel can take, and how it is served."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from torch import Tensor

from autoselect.backends import DEVICE_TYPES, backend_for
from autoselect.backends.layout import Layout, analyse
from autoselect.backends.native import extension
from autoselect.backends.protocol import Backend
from autoselect.core.calls import Function
from autoselect.core.dtypes import FLOATS, dtype_name
from autoselect.core.errors import Declined, UnsupportedError
from autoselect.core.tolerance import Tolerance
from autoselect.region.call import Call
from autoselect.region.dry_run import OutputSpec
from autoselect.region.op_subject import OpSubject
from autoselect.region.tensor_subject import TensorSubject
from autoselect.region.with_implementations import WithImplementations, with_implementations
from autoselect.runtime import guards, reasons
from autoselect.runtime.dispatcher import Dispatcher, NotNow, report_fallback
from autoselect.runtime.op_gradient import with_gradient
from autoselect.runtime.plan import Plan
from autoselect.selection.subject import Choice

# The gate checks whole rows in float64, so this bounds its memory.
MAX_REDUCED_ROW = 2**20


def examine(
    operands: Sequence[Any],
    training: bool,
    tolerance: str | Tolerance,
    reduces: bool,
    output_spec: Callable[[Layout], OutputSpec],
) -> tuple[Call, OutputSpec]:
    """Raises Declined for a call that no kernel takes, and so may `output_spec`."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    devices = {x.device for x in tensors}
    if len(devices) != 1 or tensors[0].device.type not in DEVICE_TYPES:
        raise Declined("its tensors are not all on one NPU, GPU or CPU")
    indices = {"int64"} if reduces and len(tensors) > 1 else set()
    if others := {dtype_name(x.dtype) for x in tensors} - {*FLOATS, "bool", *indices}:
        raise Declined(f"unsupported dtype: no kernel takes {min(others)}")
    layout = analyse(operands, reduces)
    if layout is None:
        raise Declined(
            "unsupported layout: the innermost dimension must be contiguous or broadcast, "
            "and no dimension may be expanded in every operand"
        )
    if layout.reduces and layout.columns > MAX_REDUCED_ROW:
        raise Declined("unsupported layout: its rows are past 2^20 elements")
    backend = backend_for(tensors[0].device)
    if not all(map(backend.can_read, tensors)):
        raise Declined("unsupported layout: a tensor is in a storage format of the device's")
    if backend.is_capturing():
        raise NotNow(reasons.CAPTURING)
    extension.start_loading()
    spec = output_spec(layout)
    # In the order of the result, if that can be done, so that the result needs no copying.
    layout = analyse(operands, reduces, spec.strides_for(layout)) or layout
    return Call(backend, operands, layout, tolerance, training, _as_served), spec


def tensor_dispatcher(
    name: str, incumbent: Function, subject_for: Callable[..., TensorSubject]
) -> Dispatcher:
    """`subject_for` takes the operands, and whether they need a gradient."""

    def serve(subject: TensorSubject | WithImplementations, choice: Choice) -> Function:
        extension.load()
        kernels = subject.kernels if isinstance(subject, WithImplementations) else subject
        decision, backend = choice.decision, kernels.backend
        on_failure = partial(report_fallback, name)
        try:
            if (
                isinstance(subject, WithImplementations)
                and choice.built.candidate.is_implementation
            ):
                run = guards.unless_it_raises(subject.function(choice.built), incumbent, on_failure)
            else:
                run = guards.guarded(_function(kernels, choice), incumbent, backend, on_failure)
        except UnsupportedError as error:
            raise Declined(str(error)) from None
        if decision.captured_winner is None:
            return run
        limited = guards.only_if_captured if decision.keeps_incumbent else guards.unless_captured
        return limited(run, incumbent, backend)

    return Dispatcher(
        name, incumbent, lambda *call: with_implementations(subject_for(*call)), serve
    )


def _function(subject: TensorSubject, choice: Choice) -> Function:
    if isinstance(subject, OpSubject) and subject.call.training:
        return with_gradient(subject, choice)
    call = subject.operands, subject.layout
    return subject.function(choice.built, choice.decision.settings, *call)


@extension.intercepted
class _FoundEachTime(Dispatcher):
    """It has one plan for every call, and finds it as an op's dispatcher would."""

    def __init__(self, run: Function, incumbent: Function) -> None:
        super().__init__("", incumbent, _raise, _raise)
        self._plan = self._watched = self._intercepted = Plan(run)
        self._shortcuts = self.shortcuts

    def _make_plan(self, call: tuple[Any, ...], must_repeat: bool) -> Plan:
        return self._plan

    def __call__(self, *operands: Any) -> Tensor:
        return self.find(operands)(*operands)


def _raise(error: Exception, *_: object) -> NoReturn:
    raise error


def _as_served(run: Function, incumbent: Function, backend: Backend) -> Function:
    """So that a race times all that a user's call goes through. Here a failure is raised."""
    if run is not incumbent:
        run = guards.guarded(run, incumbent, backend, _raise)
        # A winner of eager calls alone has to ask this, so the race pays for asking.
        run = guards.unless_captured(run, incumbent, backend) if backend.stopwatch else run
    return _FoundEachTime(run, incumbent)
