"""What every backend must do. The tests and `autoselect doctor --selftest` both run this."""

import functools
from collections.abc import Callable, Sequence

import torch

from autoselect.backends.layout import Argument, analyse
from autoselect.backends.protocol import Backend, LaunchSettings, default_settings
from autoselect.dtypes import FLOATS, dtype_name
from autoselect.formula import tree
from autoselect.formula.program import Input, Program
from autoselect.formula.tree import Node, apply

Check = Callable[[Backend], None]

_GUARD = 64


class ContractError(AssertionError):
    pass


def require(holds: object, what: str) -> None:
    if not holds:
        raise ContractError(what)


def noise(backend: Backend, *shape: int, dtype: str = "float32") -> torch.Tensor:
    values = torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))) + 0.5
    return values.to(getattr(torch, dtype)).to(backend.device)


def _compare(
    backend: Backend,
    formula: Callable[..., Node],
    expected: Callable[..., torch.Tensor],
    operands: Sequence[Argument],
    changes: LaunchSettings | None = None,
) -> None:
    """Run a formula into the middle of a larger buffer, and compare it with float64 torch."""
    dtypes = [dtype_name(getattr(x, "dtype", "float32")) for x in operands]
    widened = [tree.convert(tree.argument(k, d), "float32") for k, d in enumerate(dtypes)]
    root = tree.convert(formula(*widened), dtypes[0])
    layout = analyse(operands, Program(root, ()).reduces)
    assert layout is not None
    [kernel] = backend.compile([Program(root, tuple(map(Input, dtypes, layout.accesses)))])
    if isinstance(kernel, Exception):
        raise kernel
    buffer = torch.full((layout.elements + 2 * _GUARD,), -7.0, dtype=getattr(torch, dtypes[0]))
    buffer = buffer.to(backend.device)
    out = buffer.as_strided(layout.shape, layout.strides, _GUARD)
    settings = {**default_settings(backend.launch_space(layout)), **(changes or {})}
    kernel.bind(layout, settings)(out, *operands)
    backend.synchronise()
    guards = torch.cat([buffer[:_GUARD], buffer[-_GUARD:]]).cpu()
    require((guards == -7).all(), f"it wrote outside an output of shape {layout.shape}")
    truth = expected(*(x.cpu().double() if isinstance(x, torch.Tensor) else x for x in operands))
    rtol = max(1e-5, FLOATS[dtypes[0]].epsilon)
    torch.testing.assert_close(out.cpu().double(), truth, rtol=rtol, atol=0, equal_nan=True)


def _exp(x: Node) -> Node:
    return apply("exp", x)


def describes_itself(backend: Backend) -> None:
    require(backend.model() and backend.identity(), "the device has no name")
    require(backend.toolchain() == backend.toolchain(), "the toolchain's description varies")
    require(all(backend.toolchain().values()), "a part of the toolchain has no version")
    require(backend.free_bytes() > 0, "it reports no free memory")
    require(not backend.is_capturing(), "it reports a capture where there is none")


def computes_ragged_sizes(backend: Backend, dtype: str) -> None:
    for size in (1, 31, 4097, 200_003):
        _compare(backend, _exp, torch.exp, [noise(backend, size, dtype=dtype)])


def reads_unaligned_and_permuted_tensors(backend: Backend) -> None:
    _compare(backend, _exp, torch.exp, [noise(backend, 1001)[1:]])
    _compare(backend, _exp, torch.exp, [noise(backend, 5, 6, 7).permute(2, 0, 1)])
    _compare(backend, _exp, torch.exp, [noise(backend, 37, 100)[:, 3:70]])


def broadcasts(backend: Backend) -> None:
    shapes = [(37, 131), (37, 1), (131,), ()]
    _compare(
        backend,
        lambda x, row, column, scalar, number: apply(
            "add", apply("mul", apply("div", x, row), column), apply("mul", scalar, number)
        ),
        lambda x, row, column, scalar, number: x / row * column + scalar * number,
        [*(noise(backend, *shape) for shape in shapes), 3],
    )


def sums_rows(backend: Backend) -> None:
    for shape in [(19, 77), (1, 1000)]:
        _compare(
            backend,
            lambda x: apply("div", x, tree.node("mean", "float32", [_exp(x)])),
            lambda x: x / x.exp().mean(-1, keepdim=True),
            [noise(backend, *shape)],
        )


def keeps_nan_and_infinity(backend: Backend) -> None:
    x = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, -1.0]).to(backend.device)
    _compare(backend, lambda x: apply("maximum_nan", x, 0), torch.relu, [x])


def gives_one_result_under_every_setting(backend: Backend) -> None:
    x = noise(backend, 300_007)
    layout = analyse([x])
    assert layout is not None
    for name, values in backend.launch_space(layout).items():
        for value in values[1:3]:
            _compare(backend, _exp, torch.exp, [x], {name: value})


def tells_programs_apart(backend: Backend) -> None:
    x, layout = tree.argument(0, "float32"), analyse([noise(backend, 4096)])
    assert layout is not None
    formulas = [_exp(x), _exp(tree.cast(x, "float32")), apply("log", x)]
    settings = default_settings(backend.launch_space(layout))
    codes = []
    for kernel in backend.compile([Program(f, (Input("float32"),)) for f in formulas]):
        if isinstance(kernel, Exception):
            raise kernel
        codes.append(kernel.machine_code(layout, settings))
    require(codes[0] == codes[1], "one program has two digests")
    require(codes[0] != codes[2], "two programs have one digest")


CHECKS: dict[str, Check] = {
    **{
        f"computes_ragged_sizes_in_{dtype}": functools.partial(computes_ragged_sizes, dtype=dtype)
        for dtype in FLOATS
    },
    **{
        check.__name__: check
        for check in (
            describes_itself,
            reads_unaligned_and_permuted_tensors,
            broadcasts,
            sums_rows,
            keeps_nan_and_infinity,
            gives_one_result_under_every_setting,
            tells_programs_apart,
        )
    },
}
