"""Formulas as Triton source."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from autoselect.formula import tree
from autoselect.formula.tree import Node

_MAX_NESTING = 12


def _literal(value: float) -> str:
    if not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def _spell(node: Node, args: list[str], grouped: list[str], tl: str, library: str) -> str:
    if node.op in tree.INFIX:
        return f"{grouped[0]} {tree.INFIX[node.op]} {grouped[1]}"
    if node.op in ("neg", "not"):
        return f"{'-' if node.op == 'neg' else '~'}{grouped[0]}"
    if node.op in ("cast", "bitcast"):
        dtype = "int1" if node.dtype == "bool" else node.dtype
        return f"{grouped[0]}.to({tl}.{dtype}{', bitcast=True' * (node.op == 'bitcast')})"
    if node.op.endswith("_nan"):
        return f"{tl}.{node.op[:-4]}({', '.join(args)}, propagate_nan={tl}.PropagateNan.ALL)"
    if node.op == "library":
        return f"{library}.{node.value}({args[0]})"
    if node.op == "call":
        return f"{node.value.fn.__name__}({', '.join(args)})"
    if node.op in ("sum", "mean", "lookup"):
        return f"{node.op}({args[0]})"
    return f"{tl}.{node.op}({', '.join(args)})"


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
    nodes = tree.walk(root)
    uses = Counter(arg for node in nodes for arg in node.args)
    lines: list[str] = []
    text: dict[Node, str] = {}
    grouped: dict[Node, str] = {}
    nesting: dict[Node, int] = {}
    for node in nodes:
        nesting[node] = 1 + max((nesting[arg] for arg in node.args), default=-1)
        if node.op == "input":
            spelled = names[node.value]
        elif node.op == "const":
            spelled = _literal(node.value)
        else:
            args, safe = [text[a] for a in node.args], [grouped[a] for a in node.args]
            spelled = override(node, safe) or _spell(node, args, safe, tl, library)
        compound = node.op in tree.INFIX or node.op in ("neg", "not", "mean")
        if temporaries and node.args and (uses[node] > 1 or nesting[node] > _MAX_NESTING):
            lines.append(f"{temporaries}{len(lines)} = {spelled}")
            spelled, compound, nesting[node] = f"{temporaries}{len(lines) - 1}", False, 0
        text[node], grouped[node] = spelled, f"({spelled})" if compound else spelled
    return lines, text[root]


def one_line(root: Node, names: Sequence[str]) -> str:
    lines, result = statements(root, names)
    return "; ".join([*lines, result])
