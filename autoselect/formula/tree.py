"""The expression tree, typed by Triton's promotion rules."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoselect.core.dtypes import FLOATS
from autoselect.core.errors import UnsupportedError
from autoselect.formula.primitives import DIVISIONS, EXTREMA, PLACEHOLDERS, PRIMITIVES


def _operator(op: str, is_reflected: bool = False) -> Callable[..., Node]:
    return lambda *operands: apply(op, *(operands[::-1] if is_reflected else operands))


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Equal subtrees are the same object, so `is` compares whole formulas.

    `op` is one of PRIMITIVES or of PLACEHOLDERS.
    """

    op: str
    dtype: str
    args: tuple[Node, ...] = ()
    value: Any = None

    # So that a formula can be written as mathematics.
    __add__, __sub__, __mul__, __truediv__, __neg__ = map(
        _operator, ("add", "sub", "mul", "div", "neg")
    )
    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        _operator(op, True) for op in ("add", "sub", "mul", "div")
    )


Operand = Node | int | float

_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def node(op: str, dtype: str, args: Sequence[Node] = (), value: Any = None) -> Node:
    assert op in PLACEHOLDERS or len(args) == PRIMITIVES[op].arity, op
    # repr keeps 0, 0.0 and -0.0 apart.
    identity = (op, dtype, tuple(args), id(value) if op == "call" else repr(value))
    with _interning:
        return _interned.setdefault(identity, Node(op, dtype, tuple(args), value))


def argument(position: int, dtype: str) -> Node:
    return node("input", dtype, value=position)


def arguments(dtypes: Sequence[str]) -> list[Node]:
    return [argument(position, dtype) for position, dtype in enumerate(dtypes)]


def cast(operand: Node, dtype: str) -> Node:
    return node("cast", dtype, [operand])


def convert(operand: Node, dtype: str) -> Node:
    return operand if operand.dtype == dtype else cast(operand, dtype)


def together(several: Sequence[Node]) -> Node:
    """One root for a kernel's results. It has the last one's dtype."""
    return several[0] if len(several) == 1 else node("results", several[-1].dtype, several)


def results(root: Node) -> tuple[Node, ...]:
    return root.args if root.op == "results" else (root,)


def _common_dtype(operands: Sequence[Operand]) -> str:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Node)}
    for dtype in FLOATS:
        if dtype in dtypes:
            return "float32" if dtype == "bfloat16" and len(dtypes) > 1 else dtype
    if any(isinstance(operand, float) for operand in operands):
        return "float32"
    return "bool" if dtypes == {"bool"} and all(isinstance(o, Node) for o in operands) else "int32"


def _typed(operand: Operand, dtype: str) -> Node:
    if isinstance(operand, Node):
        return convert(operand, dtype)
    if dtype == "int32" and not -(2**31) <= operand < 2**31:
        raise UnsupportedError(f"the constant {operand} does not fit int32")
    return node("const", dtype, value=operand + 0 if isinstance(operand, bool) else operand)


@functools.cache
def _extrema_widen() -> bool:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


def _computing_dtype(op: str, operands: Sequence[Operand]) -> str:
    dtype = _common_dtype(operands)
    # Before Triton 3.9, and so on Ascend, a maximum takes a Python float or a bfloat16 as float32.
    is_wide = dtype == "bfloat16" or any(isinstance(operand, float) for operand in operands)
    return (
        "float32" if op in DIVISIONS or (op in EXTREMA and is_wide and _extrema_widen()) else dtype
    )


def apply(op: str, *operands: Operand, value: Any = None) -> Node:
    """Build an operation. Python numbers take the type of the values beside them."""
    if op == "where":
        condition, *branches = operands
        if not isinstance(condition, Node) or condition.dtype != "bool":
            raise UnsupportedError("the condition of a where is not a comparison")
        dtype = _common_dtype(branches)
        return node(op, dtype, [condition, *(_typed(branch, dtype) for branch in branches)])
    if not any(isinstance(operand, Node) for operand in operands):
        raise UnsupportedError(f"{op} is applied to constants alone")
    dtype = _computing_dtype(op, operands)
    if dtype not in PRIMITIVES[op].takes:
        raise UnsupportedError(f"{op} is applied to {dtype}")
    args = [_typed(operand, dtype) for operand in operands]
    return node(op, "bool" if PRIMITIVES[op].compares else dtype, args, value)


def walk(root: Node) -> list[Node]:
    """Each node once, after its arguments."""
    seen: dict[Node, None] = {}
    pending = [root]
    while pending:
        if missing := [arg for arg in pending[-1].args if arg not in seen]:
            pending.extend(reversed(missing))
        else:
            seen[pending.pop()] = None
    return list(seen)


def transform(root: Node, change: Callable[[Node], Node]) -> Node:
    """Rebuild bottom-up, passing each node through `change` once its arguments are rebuilt."""
    rebuilt: dict[Node, Node] = {}
    for old in walk(root):
        rebuilt[old] = change(node(old.op, old.dtype, [rebuilt[a] for a in old.args], old.value))
    return rebuilt[root]


def replaced(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """A replaced node may lie inside another that is replaced too."""
    rebuilt: dict[Node, Node] = {}
    for old in walk(root):
        same = node(old.op, old.dtype, [rebuilt[arg] for arg in old.args], old.value)
        rebuilt[old] = replacements.get(old, same)
    return rebuilt[root]


def without(op: str, root: Node) -> Node:
    """With each node of a one-argument kind replaced by its argument."""
    return transform(root, lambda n: n.args[0] if n.op == op else n)


def substitute(root: Node, arguments: Sequence[Node]) -> Node:
    return transform(root, lambda n: arguments[n.value] if n.op == "input" else n)
