"""Formulas as Triton source."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node

_MAX_NESTING = 12
_PRECEDENCE = {"add": 1, "sub": 1, "mul": 2, "div": 2}
_OF_PLACEHOLDERS = {
    "results": "{args}",
    "lookup": "lookup({0})",
    "column": "column",
    "call": "{node.value.fn.__name__}({args})",
}


def _literal(value: float) -> str:
    if not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def _grouped(node: Node, position: int, arg: Node, text: str) -> str:
    """Brackets only where the order of operations needs them."""
    if text.isidentifier() or arg.op not in primitives.OPERATORS:
        return text
    inner, outer = _PRECEDENCE.get(arg.op, 0), _PRECEDENCE.get(node.op, 9)
    is_operator = node.op in (*primitives.OPERATORS, "cast", "bitcast")
    binds_tighter = inner > outer or (inner == outer and position == 0)
    return text if binds_tighter or not is_operator else f"({text})"


def _template(op: str) -> str:
    if op in _OF_PLACEHOLDERS:
        return _OF_PLACEHOLDERS[op]
    primitive = primitives.PRIMITIVES[op]
    if sign := primitive.operator:
        return f"{{0}} {sign} {{1}}" if primitive.arity == 2 else f"{sign}{{0}}"
    return primitive.in_triton or "{tl}.{node.op}({args})"


def _spell(node: Node, args: list[str], tl: str, library: str) -> str:
    dtype = "int1" if node.dtype == "bool" else node.dtype
    return _template(node.op).format(
        *args, args=", ".join(args), node=node, dtype=dtype, tl=tl, library=library
    )


def statements(
    root: Node,
    names: Sequence[str],
    *,
    tl: str = "tl",
    library: str = "libdevice",
    temporaries: str | None = "t",
    override: Callable[[Node, list[str]], str | None] = lambda node, args: None,
) -> tuple[list[str], str]:
    """Assignments of shared values, then the result. No `temporaries` gives one expression."""
    # Triton has no fence. A backend that contracts is told not to for the whole kernel.
    root = tree.without("fence", root)
    nodes = tree.walk(root)
    uses = Counter(arg for node in nodes for arg in node.args)
    lines: list[str] = []
    text: dict[Node, str] = {}
    nesting: dict[Node, int] = {}
    for node in nodes:
        nesting[node] = 1 + max((nesting[arg] for arg in node.args), default=-1)
        if node.op == "input":
            spelled = names[node.value]
        elif node.op == "const":
            spelled = _literal(node.value)
        else:
            args = [_grouped(node, k, arg, text[arg]) for k, arg in enumerate(node.args)]
            spelled = override(node, args) or _spell(node, args, tl, library)
        is_named = uses[node] > 1 or nesting[node] > _MAX_NESTING
        if temporaries and node.args and node.op != "results" and is_named:
            lines.append(f"{temporaries}{len(lines)} = {spelled}")
            spelled, nesting[node] = f"{temporaries}{len(lines) - 1}", 0
        text[node] = spelled
    return lines, text[root]


def one_line(root: Node, names: Sequence[str]) -> str:
    lines, result = statements(root, names)
    return "; ".join([*lines, result])


def inline_assembly(op: str, argument: str, tl: str = "tl") -> str:
    """A hardware form."""
    instruction = f'"{primitives.PRIMITIVES[op].ptx} $0, $1;"'
    return (
        f'{tl}.inline_asm_elementwise({instruction}, "=f,f", [{argument}], {tl}.float32, True, 1)'
    )
