"""Single tree nodes as C over the vector types of vectors.h."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from autoselect.core.dtypes import FLOATS, HALVES
from autoselect.core.errors import UnsupportedError
from autoselect.formula import primitives
from autoselect.formula.reader import obstacle
from autoselect.formula.tree import Node


def vector_type(node: Node) -> str:
    """Half values are held widened, and booleans as all-ones masks."""
    return "vf" if node.dtype in FLOATS else "vi"


def _constant(node: Node) -> str:
    if node.dtype not in FLOATS:
        return f"splat_int({int(node.value)})"
    with np.errstate(over="ignore"):
        value = float(np.float32(node.value))
    if math.isnan(value):
        return "splat(NOT_A_NUMBER)"
    if math.isinf(value):
        return "splat(-INF)" if value < 0 else "splat(INF)"
    return f"splat({value.hex()}f)"


def _cast(node: Node, value: str) -> str:
    source, dtype = node.args[0], node.dtype
    if dtype == "bool":
        return f"{value} != 0"
    if source.dtype == "bool":
        value = f"({value} & 1)"
    if (source.dtype in FLOATS) == (dtype in FLOATS):
        return value
    return f"to_float({value})" if dtype in FLOATS else f"to_int({value})"


def _extremum(node: Node, a: str, b: str) -> str:
    larger = node.op.startswith("maximum")
    if node.dtype not in FLOATS:
        return f"choose_int({a} {'>' if larger else '<'} {b}, {a}, {b})"
    for constant, (fixed, other) in zip(node.args, [(a, b), (b, a)], strict=True):
        if constant.op == "const" and not math.isnan(constant.value):
            # Only one side can be NaN, so the order of one instruction's operands settles it.
            order = f"{fixed}, {other}" if node.op.endswith("_nan") else f"{other}, {fixed}"
            return f"{'greater' if larger else 'lesser'}({order})"
    return f"v_{node.op}({a}, {b})"


def _operator(node: Node, *args: str) -> str:
    sign = primitives.PRIMITIVES[node.op].operator
    return f"{args[0]} {sign} {args[1]}" if len(args) == 2 else f"{sign}{args[0]}"


def _where(node: Node, *args: str) -> str:
    return f"{'choose' if node.dtype in FLOATS else 'choose_int'}({', '.join(args)})"


def _abs(node: Node, x: str) -> str:
    return f"v_abs({x})" if node.dtype in FLOATS else f"choose_int({x} < 0, -{x}, {x})"


def _only_triton(node: Node, *args: str) -> str:
    raise UnsupportedError(obstacle(node))


def _only_nvidia(node: Node, x: str) -> str:
    raise UnsupportedError(f"only an NVIDIA GPU has {node.op}")


# Those that are not `v_name` in maths.h. Each is called with the node and its arguments' names.
# Reductions are loops, in source.py.
IN_C: dict[str, Callable[..., str]] = {
    **dict.fromkeys(primitives.OPERATORS, _operator),
    **dict.fromkeys(primitives.EXTREMA, _extremum),
    **dict.fromkeys(("fdiv", "div_rn"), lambda node, a, b: f"{a} / {b}"),
    **dict.fromkeys(primitives.HARDWARE, _only_nvidia),
    "sqrt_rn": lambda node, x: f"v_sqrt({x})",
    "fma": lambda node, a, b, c: f"{a} * {b} + {c}",
    "library": lambda node, x: f"v_{node.value}({x})",
    "bitcast": lambda node, x: f"({vector_type(node)}){x}",
    "abs": _abs,
    "where": _where,
    "cast": _cast,
    "const": _constant,
    "call": _only_triton,
}


def expression(node: Node, args: list[str]) -> str:
    value = IN_C[node.op](node, *args) if node.op in IN_C else f"v_{node.op}({', '.join(args)})"
    rounds = node.dtype in HALVES and node.op not in primitives.PASSING_ON
    return f"round_{node.dtype}({value})" if rounds else value


def of_several(node: Node, names: Sequence[str], args: Sequence[list[str]]) -> list[str]:
    """The lines that define one node for several vectors, each with its arguments."""
    if node.op not in ("sin", "cos") or node.dtype != "float32":
        pairs = zip(names, args, strict=True)
        return [f"{vector_type(node)} {name} = {expression(node, own)};" for name, own in pairs]
    # A branch after each would keep the processor from working on them together.
    given = {name: x for name, [x] in zip(names, args, strict=True)}
    is_far = " | ".join(f"is_far({x})" for x in given.values())
    return [
        *(f"vf {name} = near_{node.op}({x});" for name, x in given.items()),
        f"if (__builtin_expect(any_lane({is_far}), 0)) {{",
        *(f"{name} = far_{node.op}({x}, {name});" for name, x in given.items()),
        "}",
    ]
