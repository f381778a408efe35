"""What every backend must do. The tests and `autoselect doctor --selftest` both run this."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoselect.backends.layout import Argument, layout_of
from autoselect.backends.protocol import Backend, LaunchSettings, default_settings
from autoselect.core.dtypes import FLOATS, dtype_name
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.program import Extent, Input, Program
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
    formula: Callable[..., Any],
    expected: Callable[..., Any],
    operands: Sequence[Argument],
    changes: LaunchSettings | None = None,
) -> None:
    """Run a formula into the middle of larger buffers, and compare it with float64 torch.

    Both functions give a result, or a tuple of them.
    """
    dtypes = [dtype_name(getattr(x, "dtype", "float32")) for x in operands]
    arguments = [tree.argument(k, dtype) for k, dtype in enumerate(dtypes)]
    made = formula(*(x if x.dtype == "bool" else tree.convert(x, "float32") for x in arguments))
    results = made if isinstance(made, tuple) else (made,)
    root = tree.together([tree.convert(result, dtypes[0]) for result in results])
    layout = layout_of(operands, Program(root, ()).reduces)
    [kernel] = backend.compile([Program(root, tuple(map(Input, dtypes, layout.accesses)))])
    if isinstance(kernel, Exception):
        raise kernel
    size, dtype = layout.elements + 2 * _GUARD, getattr(torch, dtypes[0])
    buffers = [torch.full((size,), -7.0, dtype=dtype).to(backend.device) for _ in results]
    outputs = [buffer.as_strided(layout.shape, layout.strides, _GUARD) for buffer in buffers]
    settings = {**default_settings(backend.launch_space(layout)), **(changes or {})}
    kernel.bind(layout, settings)(*outputs, *operands)
    backend.synchronise()
    guards = torch.cat([part for b in buffers for part in (b[:_GUARD], b[-_GUARD:])]).cpu()
    require((guards == -7).all(), f"it wrote outside an output of shape {layout.shape}")
    truth = expected(*(x.cpu().double() if isinstance(x, torch.Tensor) else x for x in operands))
    torch.testing.assert_close(
        tuple(output.cpu().double() for output in outputs),
        truth if isinstance(truth, tuple) else (truth,),
        rtol=max(1e-5, FLOATS[dtypes[0]].epsilon),
        atol=0,
        equal_nan=True,
    )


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

    def formula(x: Any, row: Any, column: Any, scalar: Any, number: Any) -> Any:
        return x / row * column + scalar * number

    _compare(backend, formula, formula, [*(noise(backend, *shape) for shape in shapes), 3])


def sums_rows(backend: Backend) -> None:
    for shape in [(19, 77), (1, 1000)]:
        _compare(
            backend,
            lambda x: x / apply("mean", _exp(x)),
            lambda x: x / x.exp().mean(-1, keepdim=True),
            [noise(backend, *shape)],
        )


def reduces_short_and_long_rows_in_several_passes(backend: Backend) -> None:
    def formula(x: Node) -> tuple[Node, Node]:
        e = _exp(x - apply("max", x))
        return e / apply("sum_exp", x), e + apply("sum", e * apply("mean", e))

    def expected(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        e = (x - x.amax(-1, keepdim=True)).exp()
        return x.softmax(-1), e + (e * e.mean(-1, keepdim=True)).sum(-1, keepdim=True)

    for shape in [(19, 77), (2, 200_003)]:
        x = noise(backend, *shape) * torch.linspace(-9, -2, shape[1]).to(backend.device)
        x[0, : shape[1] // 2] = -torch.inf
        _compare(backend, formula, expected, [x])


def stores_rows_values_and_sums(backend: Backend) -> None:
    """In short rows, in rows that take several passes, on several levels, and in one flat run."""
    x = tree.argument(0, "float32")
    of_rows = x * apply("mean", x)
    cases: list[tuple[Node, tuple[Extent, ...], list[torch.Tensor]]] = [
        (apply("sum", x * x), ("row values",), [noise(backend, 19, 77), noise(backend, 2, 40_003)]),
        (x * x, ("mean",), [noise(backend, 70_001), noise(backend, 99, 80)[:, :77]]),
        (
            tree.together([of_rows, of_rows * 2, of_rows * 3]),
            ("sum", "row sums", "column sums"),
            [noise(backend, 3, 50, 77)[:, :45], noise(backend, 3, 9_001)],
        ),
    ]
    for formula, extents, operands in cases:
        program = Program(formula, (Input("float32"),), extents)
        [kernel] = backend.compile([program])
        if isinstance(kernel, Exception):
            raise kernel
        for operand in operands:
            layout = layout_of([operand], program.reduces)
            outputs = [layout.empty(torch.float32, backend.device, extent) for extent in extents]
            kernel.bind(layout, default_settings(backend.launch_space(layout)))(*outputs, operand)
            for output, result in zip(outputs, tree.results(formula), strict=True):
                truth = evaluate(result, [operand.cpu()], exact=True).sum_to_size(output.shape)
                truth /= layout.elements if extents == ("mean",) else 1
                torch.testing.assert_close(output.cpu().double(), truth, rtol=1e-5, atol=0)


def reads_masks_and_any_outer_strides(backend: Backend) -> None:
    for dtype in ("float32", "bfloat16"):
        x = noise(backend, 2, 5, 3, 70, dtype=dtype).transpose(1, 2)
        others = [noise(backend, 2, 1, 5, 80)[..., :70] > 1, noise(backend, 3, 1, 1, dtype=dtype)]
        _compare(
            backend,
            lambda x, mask, by_head: apply("where", mask, x, by_head),
            lambda x, mask, by_head: torch.where(mask != 0, x, by_head),
            [x, *others],
        )


def keeps_nan_and_infinity(backend: Backend) -> None:
    x = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, -1.0]).to(backend.device)
    _compare(backend, lambda x: apply("maximum_nan", x, 0), torch.relu, [x])


def gives_one_result_under_every_setting(backend: Backend) -> None:
    x = noise(backend, 300_007)
    layout = layout_of([x])
    for name, values in backend.launch_space(layout).items():
        for value in values[1:3]:
            _compare(backend, _exp, torch.exp, [x], {name: value})


def tells_programs_apart(backend: Backend) -> None:
    x, layout = tree.argument(0, "float32"), layout_of([noise(backend, 4096)])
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
            reduces_short_and_long_rows_in_several_passes,
            stores_rows_values_and_sums,
            reads_masks_and_any_outer_strides,
            keeps_nan_and_infinity,
            gives_one_result_under_every_setting,
            tells_programs_apart,
        )
    },
}
