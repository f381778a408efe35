"""A lower bound on a formula's cycles on the Ascend 950, from its published instruction rates."""

import functools
from dataclasses import dataclass

from autoselect.core.dtypes import FLOATS, short_name
from autoselect.core.files import read_table
from autoselect.formula import primitives
from autoselect.formula.program import Program
from autoselect.formula.tree import Node

_TYPES = {
    "float32": "float",
    "float16": "half",
    "bfloat16": "bfloat16_t",
    "int32": "int32_t",
    "bool": "bool",
}
_INSTRUCTIONS = {
    "abs": "abs",
    "neg": "neg",
    "log": "ln",
    "where": "select",
    "and": "and",
    "or": "or",
}
_WITH_A_SCALAR = {"add": "add", "sub": "add", "mul": "mul", "maximum": "max", "minimum": "min"}


@dataclass(frozen=True)
class Estimate:
    """`not_in_table` cost nothing in the bound. `native` is about Ascend C's API."""

    cycles_per_element_at_least: float
    not_in_table: list[str]
    native: list[str]
    not_native: list[str]


@functools.cache
def _rates() -> dict[tuple[str, str], int]:
    rows = read_table("ascend950_throughput.csv")
    return {
        (row["instruction"], row["source_dtype"]): int(row["elements_per_cycle"]) for row in rows
    }


@functools.cache
def _native() -> set[tuple[str, str]]:
    return {
        (row["operation"], d)
        for row in read_table("ascend_c_functions.csv")
        for d in row["dtypes"].split()
    }


def _operation(node: Node) -> str:
    return str(node.value) if node.op == "library" else node.op


def _dtype(node: Node) -> str:
    return node.args[0].dtype if node.op in (*primitives.COMPARISONS, "cast") else node.dtype


def _instruction(node: Node) -> str | None:
    op = _operation(node).removesuffix("_nan")
    has_scalar = any(arg.op == "const" for arg in node.args)
    if op in primitives.COMPARISONS:
        return f"{op}_scalar" if has_scalar and (f"asc_{op}_scalar", "float") in _rates() else op
    if op == "cast":
        return "int322float" if (_dtype(node), node.dtype) == ("int32", "float32") else None
    if has_scalar and op in _WITH_A_SCALAR:
        return f"{_WITH_A_SCALAR[op]}_scalar"
    return _INSTRUCTIONS.get(op)


def estimate(program: Program) -> Estimate:
    """Work that is done once a row is left out: the bound must hold however long rows are."""
    per_element: set[Node] = set()
    missing: set[str] = set()
    native: set[str] = set()
    other: set[str] = set()
    cycles = 0.0
    for node in program.nodes:
        if per_element.intersection(node.args) or (
            node.op == "input" and program.inputs[node.value].access == "full"
        ):
            per_element.add(node)
        if (
            not node.args
            or node.op == "bitcast"
            or (node.op == "cast" and _dtype(node) == node.dtype)
        ):
            continue
        name = f"{_operation(node)} {short_name(_dtype(node))}"
        rate = _rates().get((f"asc_{_instruction(node)}", _TYPES[_dtype(node)]))
        if rate is None:
            missing.add(name)
        elif node in per_element:
            cycles += 1 / rate
        if node.op not in ("cast", "where", *primitives.COMPARISONS) and node.dtype in FLOATS:
            (native if (_operation(node), short_name(node.dtype)) in _native() else other).add(name)
    return Estimate(cycles, sorted(missing), sorted(native), sorted(other))
