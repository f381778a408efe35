"""Single tree nodes as C over the vector types of vectors.h."""

import math

import numpy as np

from autoselect.dtypes import FLOATS, HALVES
from autoselect.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.reader import obstacle
from autoselect.formula.tree import Node

# Each gives one of its operands, at most with another sign.
PASS_VALUES_ON = ("where", "neg", "abs", *tree.EXTREMA)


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
        return f"splat({'-' * (value < 0)}INF)"
    return f"splat({value.hex()}f)"


def _cast(source: Node, dtype: str, value: str) -> str:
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


def _unrounded(node: Node, args: list[str]) -> str:
    is_float = node.dtype in FLOATS
    match node.op:
        case "const":
            return _constant(node)
        case "cast":
            return _cast(node.args[0], node.dtype, args[0])
        case "bitcast":
            return f"({vector_type(node)}){args[0]}"
        case "where":
            return f"{'choose' if is_float else 'choose_int'}({', '.join(args)})"
        case "neg" | "not":
            return f"{'-' if node.op == 'neg' else '~'}{args[0]}"
        case "abs" if not is_float:
            return f"choose_int({args[0]} < 0, -{args[0]}, {args[0]})"
        case "fdiv" | "div_rn":
            return f"{args[0]} / {args[1]}"
        case "fma":
            return f"{args[0]} * {args[1]} + {args[2]}"
        case "library":
            return f"v_{node.value}({args[0]})"
        case "call":
            raise UnsupportedError(obstacle(node))
    if node.op in tree.INFIX:
        return f"{args[0]} {tree.INFIX[node.op]} {args[1]}"
    if node.op in tree.EXTREMA:
        return _extremum(node, *args)
    return f"v_{node.op.removesuffix('_rn')}({args[0]})"


def expression(node: Node, args: list[str]) -> str:
    value = _unrounded(node, args)
    rounds = node.dtype in HALVES and node.op not in PASS_VALUES_ON
    return f"round_{node.dtype}({value})" if rounds else value
