"""The whole product on one device, against eager torch. The `cuda` and `npu` tests run it too.

It stores decisions that no race made, so it must be given a cache of its own.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autoselect import ops
from autoselect.backends import contract
from autoselect.backends.contract import Check, require
from autoselect.backends.protocol import Backend
from autoselect.core import modes
from autoselect.core.errors import AutoselectWarning
from autoselect.core.settings import configure
from autoselect.decorator import autoselect
from autoselect.runtime.op import Op
from autoselect.selection import final
from autoselect.tools.warming import warm

# No launch settings are searched, since each would have to be compiled.
_BUDGET_S = 1e-3
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


@contextmanager
def _through_a_kernel(eager: bool = True) -> Iterator[None]:
    """Fails if torch ran instead, whatever the reason."""
    before = modes.kernels_chosen
    with final.leader_always_wins(eager), configure(budget_s=_BUDGET_S), warnings.catch_warnings():
        warnings.simplefilter("error", AutoselectWarning)
        yield
    require(modes.kernels_chosen > before, "no kernel was chosen")


def _noise(backend: Backend, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return contract.noise(backend, *shape).sub(1).mul(6).to(dtype)


def _compare(got: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for ours, theirs in zip(got, expected, strict=True):
        slack = _TOLERANCES[theirs.dtype]
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=slack, atol=slack)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate) * up


def _regions(backend: Backend) -> list[tuple[Callable[..., Tensor], list[Tensor]]]:
    half = torch.bfloat16
    return [
        (_rms_norm, [_noise(backend, 37, 300, dtype=half), _noise(backend, 300, dtype=half)]),
        (_geglu, [_noise(backend, 300, 37).T, _noise(backend, 300, 37).flip(0).T]),
    ]


def races_an_op(backend: Backend) -> None:
    [decision] = warm("sigmoid", "fp32", [(256, 1024)], device=backend.device, progress=False)
    timed = [candidate for candidate in decision.candidates if candidate.time_us]
    require(len(timed) > 1, f"no candidate was timed: {decision.candidates}")
    on_device = all(candidate.device_time_us for candidate in timed)
    require(on_device or not backend.stopwatch, f"the device was not timed: {timed}")


def serves_every_layout(backend: Backend) -> None:
    for x in (
        _noise(backend, 70, 130).T,
        _noise(backend, 2, 9, 11, 13).permute(0, 3, 1, 2),
        _noise(backend, 2, 3, 4, 5, 6),
        _noise(backend, 37, 100)[:, 3:70],
        _noise(backend, 5001)[1:],
    ):
        with _through_a_kernel():
            results = [ops.sigmoid(x) for _ in range(3)]  # The third takes the native warm path.
        expected = torch.sigmoid(x)
        _compare(results, [expected] * 3)
        require(results[-1].stride() == expected.stride(), f"other strides for {x.stride()}")


def fuses_regions(backend: Backend) -> None:
    for function, operands in _regions(backend):
        with _through_a_kernel():
            result = autoselect(function)(*operands)
        _compare([result], [function(*operands)])


def trains_through_regions(backend: Backend) -> None:
    for function, operands in _regions(backend):
        leaves = [x.requires_grad_() for x in operands]
        grad = _noise(backend, 37, 300, dtype=leaves[0].dtype) / 16
        with _through_a_kernel():
            gradients = torch.autograd.grad(autoselect(function)(*leaves), leaves, grad)
        _compare(gradients, torch.autograd.grad(function(*leaves), leaves, grad))


def selects_in_a_users_kernel(backend: Backend) -> None:
    from autoselect.tools.doctor.sample_kernel import add_gate

    gates = _noise(backend, 5000)
    totals = gates.flip(0)
    expected = totals + torch.sigmoid(gates)
    with _through_a_kernel():
        autoselect(add_gate)[(5,)](totals, gates, 5000, BLOCK=1024)
    _compare([totals], [expected])


def is_captured_into_a_graph(backend: Backend) -> None:
    """As a launch-bound kernel is, which eager calls leave to torch."""
    from autoselect.tools.doctor.sample_kernel import logistic

    torch_ran_in_capture = []

    def reference(x: Tensor) -> Tensor:
        torch_ran_in_capture.append(backend.is_capturing())
        return torch.sigmoid(x)

    op = Op("self-test sigmoid", reference)
    op._outside = None  # The reference only takes notes, so no kernel can go stale.
    op.variant(logistic)
    api: Any = backend.api  # type: ignore[attr-defined]
    x = _noise(backend, 70, 130)
    graph = api.NPUGraph() if hasattr(api, "NPUGraph") else api.CUDAGraph()
    with _through_a_kernel(eager=False):
        op(x)
        with api.graph(graph):
            result = op(x)
    require(not any(torch_ran_in_capture), "the graph holds torch's op, and not the kernel")
    x.neg_()
    graph.replay()
    _compare([result], [torch.sigmoid(x)])


def _by_name(*checks: Check) -> dict[str, Check]:
    return {check.__name__: check for check in checks}


EVERYWHERE = _by_name(races_an_op, serves_every_layout, fuses_regions, trains_through_regions)
ON_A_DEVICE = _by_name(selects_in_a_users_kernel, is_captured_into_a_graph)


def checks_for(backend: Backend) -> dict[str, Check]:
    return contract.CHECKS | EVERYWHERE | (ON_A_DEVICE if backend.stopwatch else {})
