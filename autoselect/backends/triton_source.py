"""Prints a program as a Triton kernel, for CUDA and Ascend alike.

Formula and tile are written into the source. triton-ascend refuses a function passed as a
constexpr, and with no constexprs every Triton release takes the same launch arguments.
"""

import __future__

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoselect.backends.layout import Layout, power_of_two
from autoselect.core.digest import digest
from autoselect.formula import passes, text, tree
from autoselect.formula.primitives import HARDWARE, REDUCTIONS
from autoselect.formula.program import SUMS, TOTALS, Extent, Program
from autoselect.formula.tree import Node

# One name for all, so that equal programs give equal machine code.
KERNEL_NAME = "autoselect_kernel"
_INT32_SAFE = 2**31 - 2**24


@dataclass(frozen=True)
class Tile:
    """What one loop step covers. No `rows` means that the output is one flat run.

    With `in_passes`, a step is one reduced row, which is read `columns` at a time in each pass.
    """

    columns: int
    rows: int | None = None
    wide_offsets: bool = False
    stacks: int = 0
    in_passes: bool = False
    keeps_terms: bool = False

    def across(self, layout: Layout) -> int:
        return -(-layout.columns // self.columns)

    def down(self, layout: Layout) -> int:
        in_a_matrix = layout.levels[0].size
        return layout.rows // in_a_matrix * -(-in_a_matrix // (self.rows or 1))

    def count(self, layout: Layout) -> int:
        return self.down(layout) * (1 if self.in_passes else self.across(layout))

    def partial_sums(self, layout: Layout, extent: Extent) -> tuple[int, int]:
        """Each tile writes sums of its own. This is their shape, to be summed over its rows."""
        if extent in TOTALS:
            return self.down(layout) * self.across(layout), 1
        if extent == "row sums":
            return self.across(layout), layout.rows
        return self.down(layout), layout.columns


def tile_for(layout: Layout, block: int) -> Tile:
    reach = sum(level.size * max(level.strides) for level in layout.levels)
    is_wide = max(reach, layout.elements) > _INT32_SAFE
    if layout.is_flat:
        return Tile(block, wide_offsets=is_wide, keeps_terms=layout.keeps_terms)
    columns = min(power_of_two(layout.columns), block)
    in_passes = layout.reduces and layout.columns > block
    return Tile(
        columns, block // columns, is_wide, len(layout.stacks), in_passes, layout.keeps_terms
    )


def size_arguments(layout: Layout) -> tuple[int, ...]:
    """What the kernel takes after the outputs and the operands."""
    if layout.is_flat:
        return (layout.columns,)
    return (layout.columns, *(n for level in layout.levels for n in (level.size, *level.strides)))


def _size_parameters(tile: Tile, operands: int) -> list[str]:
    if tile.rows is None:
        return ["columns"]
    names = ["columns", "rows", *(f"stride{k}" for k in range(operands))]
    for level in range(tile.stacks):
        names += [f"stack{level}", *(f"stack{level}_stride{k}" for k in range(operands))]
    return names


def _columns(first: str, tile: Tile) -> list[str]:
    inside = "(row < rows)[:, None] & (column < columns)[None, :]"
    return [
        f"column = {first} * {tile.columns} + tl.arange(0, {tile.columns})",
        f"inside = {'column < columns' if tile.rows is None else inside}",
    ]


def _tiles_across(tile: Tile) -> str:
    # Rounding up by adding a tile first would overflow int32 just below 2^31.
    return f"((columns - 1) // {tile.columns} + 1)"


def _indices(tile: Tile, operands: int) -> tuple[str, list[str]]:
    """How many steps there are, and the lines that find one step's elements."""
    step = "tl.cast(step, tl.int64)" if tile.wide_offsets else "step"
    if tile.rows is None:
        return _tiles_across(tile), _columns(step, tile)
    across = "1" if tile.in_passes else _tiles_across(tile)
    steps, lines = f"((rows - 1) // {tile.rows} + 1) * {across}", []
    if tile.stacks:  # As scalars, since Ascend would loop over a vector of remainders.
        lines += [f"matrix = {step} // ({steps})", f"within = {step} % ({steps})", "left = matrix"]
        step, steps = "within", " * ".join([steps, *(f"stack{n}" for n in range(tile.stacks))])
        for level in range(tile.stacks):
            lines += [f"index{level} = left % stack{level}", f"left = left // stack{level}"]
        for k in range(operands):
            parts = (f"index{level} * stack{level}_stride{k}" for level in range(tile.stacks))
            lines.append(f"start{k} = {' + '.join(parts)}")
    lines.append(f"row = {step} // {across} * {tile.rows} + tl.arange(0, {tile.rows})")
    return steps, lines if tile.in_passes else [*lines, *_columns(f"{step} % {across}", tile)]


def _load(position: int, access: str, tile: Tile) -> str:
    if access == "number":
        return f"in{position}"
    if access == "scalar":
        return f"tl.load(in{position})"
    if tile.rows is None:
        return f"tl.load(in{position} + column, mask=inside)"
    if access == "column":
        return f"tl.load(in{position} + column, mask=column < columns)[None, :]"
    pointer = f"in{position} + start{position}" if tile.stacks else f"in{position}"
    if access == "row":
        return f"tl.load({pointer} + row * stride{position}, mask=row < rows)[:, None]"
    return f"tl.load({pointer} + row[:, None] * stride{position} + column[None, :], mask=inside)"


def _library_name(node: Node) -> str | None:
    return {"library": node.value, "pow": "pow", "fmod": "fmod"}.get(node.op)


def _called(program: Program) -> list[Any]:
    return list(dict.fromkeys(node.value for node in program.nodes if node.op == "call"))


_SUM = "tl.sum(tl.where(inside, {0}, 0.0), 1)[:, None]"
_MAX = 'tl.max(tl.where(inside, {0}, float("-inf")), 1)[:, None]'
# Of a tile that holds whole rows.
REDUCED_AT_ONCE = {
    "sum": _SUM,
    "mean": f"({_SUM} / columns)",
    "max": _MAX,
    "sum_exp": _SUM.format(f"tl.exp(({{0}}) - {_MAX})"),
}
# What `{total}` starts at, the lines that add a tile to it, and those that end the row. The online
# sum's `top` starts finite, so that a run of -inf adds 0 and not NaN.
REDUCED_IN_PASSES: dict[str, tuple[dict[str, str], list[str], list[str]]] = {
    "sum": ({"": "0.0"}, ["{total} += " + _SUM], []),
    "mean": ({"": "0.0"}, ["{total} += " + _SUM], ["{total} = {total} / columns"]),
    "max": ({"": 'float("-inf")'}, ["{total} = tl.maximum({total}, " + _MAX + ")"], []),
    "sum_exp": (
        {"": "0.0", "_top": "-3.4028234663852886e38"},
        [
            "{total}_risen = tl.maximum({total}_top, " + _MAX + ")",
            "{total} *= tl.exp({total}_top - {total}_risen)",
            "{total} += " + _SUM.format("tl.exp({0} - {total}_risen)"),
            "{total}_top = {total}_risen",
        ],
        [],
    ),
}


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Printer:
    def __init__(self, program: Program, tile: Tile) -> None:
        self.program, self.tile = program, tile
        self.names = [f"x{position}" for position in range(len(program.inputs))]
        #: The reductions whose pass has ended, each as an input beyond the operands.
        self.finished: dict[Node, Node] = {}

    def _spell(self, node: Node, args: list[str]) -> str | None:
        if node.op == "call":
            return f"variant{_called(self.program).index(node.value)}({', '.join(args)})"
        if name := _library_name(node):
            return f"library_{name}({', '.join(args)})"
        if node.op == "column":
            return "column.to(tl.float32)[None, :]"
        if node.op in HARDWARE:
            return text.inline_assembly(node.op, args[0])
        return REDUCED_AT_ONCE[node.op].format(*args) if node.op in REDUCTIONS else None

    def _computing(self, roots: Sequence[Node], prefix: str) -> list[str]:
        """Statements from the loads to `{prefix}0`, `{prefix}1` and so on."""
        root = tree.replaced(tree.together(roots), self.finished)
        read, loads = {node.value for node in tree.walk(root) if node.op == "input"}, []
        for k, (dtype, access) in enumerate(self.program.inputs):
            loaded = _load(k, access, self.tile)
            loads += [f"x{k} = {loaded}{' != 0' if dtype == 'bool' else ''}"] if k in read else []
        lines, results = text.statements(
            root, self.names, temporaries=f"{prefix}_t", override=self._spell
        )
        targets = ", ".join(f"{prefix}{k}" for k in range(len(roots)))
        return [*loads, *lines, f"{targets} = {results}"]

    def _along_the_row(self, body: Sequence[str]) -> list[str]:
        header = f"for part in range(0, {_tiles_across(self.tile)}):"
        return [header, *_indented([*_columns("part", self.tile), *body])]

    def _pass(self, group: Sequence[Node]) -> list[str]:
        prefix = f"term{len(self.names)}_"
        before, after, body = [], [], self._computing([node.args[0] for node in group], prefix)
        for k, node in enumerate(group):
            total = f"total{len(self.names)}"
            starts, step, end = REDUCED_IN_PASSES[node.op]
            before += [f"{total}{n} = tl.full((1, 1), {v}, tl.float32)" for n, v in starts.items()]
            body += [line.format(f"{prefix}{k}", total=total) for line in step]
            after += [line.format(total=total) for line in end]
            self.finished[node] = tree.argument(len(self.names), node.dtype)
            self.names.append(total)
        return [*before, *self._along_the_row(body), *after]

    def _partial_sum(self, k: int, extent: Extent) -> str:
        tile, terms = self.tile, f"tl.where(inside, y{k}.to(tl.float32), 0.0)"
        step = "tl.cast(step, tl.int64)" if tile.wide_offsets else "step"
        across = _tiles_across(tile)
        down, part = (
            (step, "part") if tile.in_passes else (f"{step} // {across}", f"{step} % {across}")
        )
        if extent == "row sums":
            all_rows = " * ".join(["rows", *(f"stack{n}" for n in range(tile.stacks))])
            target = f"{part} * {all_rows} + {self._first_row}row"
            return f"tl.store(out{k} + ({target}), tl.sum({terms}, 1), mask=row < rows)"
        if extent == "column sums":
            target = f"{down} * columns + column"
            return f"tl.store(out{k} + ({target}), tl.sum({terms}, 0), mask=column < columns)"
        total = f"tl.sum({terms if tile.rows is None else f'tl.sum({terms}, 1)'}, 0)"
        return (
            f"tl.store(out{k} + {f'{step} * {across} + part' if tile.in_passes else step}, {total})"
        )

    @property
    def _first_row(self) -> str:
        return "matrix * rows + " if self.tile.stacks else ""

    def _store(self, k: int, extent: Extent) -> str:
        if extent in SUMS and not self.tile.keeps_terms:
            return self._partial_sum(k, extent)
        if extent == "row values":
            target, inside = f"{self._first_row}row[:, None]", "(row < rows)[:, None]"
            return f"tl.store(out{k} + {target}, y{k}, mask={inside})"
        target = "column" if self.tile.rows is None else "row[:, None] * columns + column[None, :]"
        if self.tile.stacks:
            target = f"matrix * rows * columns + {target}"
        return f"tl.store(out{k} + {target}, y{k}, mask=inside)"

    def _storing(self) -> list[str]:
        stores = [self._store(*output) for output in enumerate(self.program.output_extents)]
        return [*self._computing(tree.results(self.program.formula), "y"), *stores]

    def step(self) -> list[str]:
        if not self.tile.in_passes:
            return self._storing()
        groups = passes.reductions_by_pass(self.program.formula)
        lines = [line for group in groups for line in self._pass(group)]
        if self.program.extents == ("row values",):
            return [*lines, *self._storing()]
        return [*lines, *self._along_the_row(self._storing())]


def kernel_source(program: Program, tile: Tile) -> str:
    """Each program loops over tiles, so the grid may be as small as the device likes."""
    operands = len(program.inputs)
    parameters = [
        *(f"out{k}" for k in range(len(program.output_dtypes))),
        *(f"in{k}" for k in range(operands)),
        *_size_parameters(tile, operands),
    ]
    steps, indices = _indices(tile, operands)
    loop = f"for step in range(tl.program_id(0), {steps}, tl.num_programs(0)):"
    body = [loop, *_indented([*indices, *_Printer(program, tile).step()])]
    return "\n".join([f"def {KERNEL_NAME}({', '.join(parameters)}):", *_indented(body), ""])


def library_names(program: Program) -> list[str]:
    return sorted({name for node in tree.walk(program.formula) if (name := _library_name(node))})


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
