"""Prints a program as a Triton kernel, for CUDA and Ascend alike.

Formula and tile are written into the source. triton-ascend refuses a function passed as a
constexpr, and with no constexprs every Triton release takes the same launch arguments.
"""

import __future__

import linecache
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autoselect.backends.layout import Layout, power_of_two
from autoselect.digest import digest
from autoselect.errors import UnsupportedError
from autoselect.formula import text, tree
from autoselect.formula.program import Program
from autoselect.formula.tree import Node

# One name for all, so that equal programs give equal machine code.
KERNEL_NAME = "autoselect_kernel"
MAX_REDUCED_ROW = 2**15
_INT32_SAFE = 2**31 - 2**24


@dataclass(frozen=True)
class Tile:
    """What one loop step covers. No `rows` means that the output is one flat run."""

    columns: int
    rows: int | None = None
    wide_offsets: bool = False

    def count(self, layout: Layout) -> int:
        return -(-layout.rows // (self.rows or 1)) * -(-layout.columns // self.columns)


def tile_for(layout: Layout, block: int) -> Tile:
    reach = layout.rows * max(layout.columns, *layout.row_strides)
    if layout.is_flat:
        return Tile(block, wide_offsets=reach > _INT32_SAFE)
    columns = power_of_two(layout.columns)
    if not layout.reduces:
        columns = min(columns, block)
    elif columns > MAX_REDUCED_ROW:
        raise UnsupportedError(f"a summed row may hold at most {MAX_REDUCED_ROW} elements")
    return Tile(columns, max(block // columns, 1), reach > _INT32_SAFE)


def size_arguments(layout: Layout) -> tuple[int, ...]:
    """What the kernel takes after the output and the operands."""
    if layout.is_flat:
        return (layout.columns,)
    return (layout.columns, layout.rows, *layout.row_strides)


def _indices(tile: Tile) -> tuple[str, list[str]]:
    step = "tl.cast(step, tl.int64)" if tile.wide_offsets else "step"
    # Rounding up by adding a tile first would overflow int32 just below 2^31.
    across = f"((columns - 1) // {tile.columns} + 1)"
    if tile.rows is None:
        column = f"column = {step} * {tile.columns} + tl.arange(0, {tile.columns})"
        return across, [column, "inside = column < columns"]
    return f"((rows - 1) // {tile.rows} + 1) * {across}", [
        f"row = {step} // {across} * {tile.rows} + tl.arange(0, {tile.rows})",
        f"column = {step} % {across} * {tile.columns} + tl.arange(0, {tile.columns})",
        "inside = (row < rows)[:, None] & (column < columns)[None, :]",
    ]


def _load(position: int, access: str, tile: Tile) -> str:
    pointer, stride = f"in{position}", f"stride{position}"
    if access == "number":
        return pointer
    if access == "scalar":
        return f"tl.load({pointer})"
    if tile.rows is None:
        return f"tl.load({pointer} + column, mask=inside)"
    if access == "row":
        return f"tl.load({pointer} + row * {stride}, mask=row < rows)[:, None]"
    if access == "column":
        return f"tl.load({pointer} + column, mask=column < columns)[None, :]"
    return f"tl.load({pointer} + row[:, None] * {stride} + column[None, :], mask=inside)"


def _called(program: Program) -> list[Any]:
    return list(dict.fromkeys(node.value for node in program.nodes if node.op == "call"))


def formula_lines(program: Program) -> list[str]:
    """Statements from the loaded operands x0, x1, ... to `result`."""
    called = _called(program)

    def override(node: Node, args: list[str]) -> str | None:
        if node.op == "call":
            return f"variant{called.index(node.value)}({', '.join(args)})"
        if node.op == "library":
            return f"library_{node.value}({args[0]})"
        if node.op in ("sum", "mean"):
            total = f"tl.sum(tl.where(inside, {args[0]}, 0.0), 1)[:, None]"
            return total if node.op == "sum" else f"({total} / columns)"
        return None

    names = [f"x{position}" for position in range(len(program.inputs))]
    lines, result = text.statements(program.formula, names, override=override)
    return [*lines, f"result = {result}"]


def kernel_source(program: Program, tile: Tile) -> str:
    """Each program loops over tiles, so the grid may be as small as the device likes."""
    positions = range(len(program.inputs))
    parameters = ["out", *(f"in{k}" for k in positions), "columns"]
    target = "column"
    if tile.rows is not None:
        parameters += ["rows", *(f"stride{k}" for k in positions)]
        target = "row[:, None] * columns + column[None, :]"
    steps, body = _indices(tile)
    body += [f"x{k} = {_load(k, program.inputs[k].access, tile)}" for k in positions]
    body += [*formula_lines(program), f"tl.store(out + {target}, result, mask=inside)"]
    header = [
        f"def {KERNEL_NAME}({', '.join(parameters)}):",
        f"    for step in range(tl.program_id(0), {steps}, tl.num_programs(0)):",
    ]
    return "\n".join([*header, *(f"        {line}" for line in body), ""])


def library_names(program: Program) -> list[str]:
    return sorted({node.value for node in tree.walk(program.formula) if node.op == "library"})


def called_variants(program: Program) -> dict[str, Any]:
    return {f"variant{number}": jit for number, jit in enumerate(_called(program))}


def define(source: str, name: str, names: Mapping[str, Any]) -> Any:
    """Make a Python function of generated source, where Triton can read that source back."""
    filename = f"<autoselect-{digest(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {**names, "__name__": "autoselect.generated"}
    # Annotations stay unevaluated: a copied kernel may name types that exist only for checkers.
    exec(compile(source, filename, "exec", __future__.annotations.compiler_flag), namespace)
    return namespace[name]
