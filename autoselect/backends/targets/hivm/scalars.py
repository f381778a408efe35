"""Scalar arithmetic. An integer is a Python int that wraps as its type does; a float, a tensor."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from autoselect.backends.targets.hivm.memory import DTYPES
from autoselect.backends.targets.hivm.syntax import Operation
from autoselect.core.errors import UnsupportedError


def _towards_zero(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _same(value: Any) -> Any:
    return value


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("addi", "addf"), operator.add),
    **dict.fromkeys(("subi", "subf"), operator.sub),
    **dict.fromkeys(("muli", "mulf"), operator.mul),
    **dict.fromkeys(("index_cast", "trunci", "extsi", "extui", "extf", "truncf", "sitofp"), _same),
    "index_castui": _same,  # Only sizes are cast so, and none is negative.
    "divsi": _towards_zero,
    "remsi": lambda a, b: a - _towards_zero(a, b) * b,
    "divf": operator.truediv,
    "negf": operator.neg,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "maximumf": torch.maximum,
    "minimumf": torch.minimum,
    "sqrt": torch.sqrt,
    "absf": torch.abs,
    "maxsi": max,
    "minsi": min,
}
_AFFINE = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def typed(value: Any, kind: str) -> Any:
    if kind == "i1":
        return int(value) & 1
    if kind.startswith("i"):
        half = 2 ** (63 if kind == "index" else int(kind[1:]) - 1)
        return (int(value) + half) % (2 * half) - half
    if kind not in DTYPES:
        raise UnsupportedError(f"the compiled program holds values of type {kind}")
    return torch.as_tensor(value, dtype=DTYPES[kind], device="cpu")


def _constant(text: str, kind: str) -> Any:
    if not kind:
        return int(text == "true")
    if kind.startswith("i"):
        return int(text)
    if not text.startswith("0x"):
        return typed(float(text), kind)
    # Infinities and NaN are printed as their bits.
    bits = f"i{8 * DTYPES[kind].itemsize}"
    return torch.tensor(typed(int(text, 16), bits), dtype=DTYPES[bits]).view(DTYPES[kind])


def arithmetic(operation: Operation, operands: list[Any]) -> Any:
    name, kind = operation.name.partition(".")[2], operation.types.rpartition(" ")[2]
    if name == "constant":
        return _constant(operation.text, kind)
    if name == "select":
        return operands[1] if operands[0] else operands[2]
    if name in ("cmpi", "cmpf"):
        predicate = operation.text.partition(",")[0]
        # Unsigned and unordered comparisons are left out, but for "not equal".
        if predicate == "une" or (predicate[0] != "u" and predicate not in ("one", "ord")):
            return int(getattr(operator, predicate[-2:])(*operands))
    if name not in _ARITHMETIC:
        raise UnsupportedError(f"the compiled program uses {operation.name} {operation.text}")
    return typed(_ARITHMETIC[name](*operands), kind)


def _evaluate(node: ast.expr, symbols: Mapping[str, int]) -> int:
    if isinstance(node, ast.Name):
        return symbols[node.id]
    if isinstance(node, ast.BinOp):
        left, right = _evaluate(node.left, symbols), _evaluate(node.right, symbols)
        return int(_AFFINE[type(node.op)](left, right))
    if isinstance(node, ast.UnaryOp):
        return -_evaluate(node.operand, symbols)
    return int(ast.literal_eval(node))


@functools.cache
def _expressions(source: str) -> list[ast.expr]:
    parsed = ast.parse(f"[{source}]", mode="eval").body
    assert isinstance(parsed, ast.List)
    return parsed.elts


def affine(source: str, symbols: Mapping[str, int]) -> list[int]:
    return [_evaluate(expression, symbols) for expression in _expressions(source)]
