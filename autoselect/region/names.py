"""What people call a region."""

from autoselect.formula import tree
from autoselect.formula.terms import is_identity, sites, unmarked
from autoselect.formula.tree import Node

# An activation times a second operand.
_GATED = {"silu": "SwiGLU", "gelu": "GeGLU", "gelu_tanh": "GeGLU"}
_NORMS = {"layer_norm": "LayerNorm", "rms_norm": "RMSNorm"}


def _is_mean_square(node: Node) -> bool:
    inner = node.args[0] if node.op == "mean" else node
    return node.op == "mean" and inner.op == "mul" and inner.args[0] is inner.args[1]


def _written_out_norm(root: Node) -> str | None:
    roots = (site for site in sites(root) if site.value.primitive in ("sqrt", "rsqrt"))
    squares = [node for site in roots for node in tree.walk(site) if _is_mean_square(node)]
    if not squares:
        return None
    squared = squares[0].args[0].args[0]
    is_centred = squared.op == "sub" and squared.args[1].op == "mean"
    return "LayerNorm" if is_centred else "RMSNorm"


def _gated(root: Node) -> str | None:
    if root.op != "mul" or not any(arg.op == "input" for arg in root.args):
        return None
    return next((_GATED.get(arg.value.name) for arg in root.args if arg.op == "site"), None)


def common_name(formula: Node) -> str:
    """A layer's usual name, or else the names of its ops."""
    *earlier, last = tree.results(tree.without("cast", unmarked(formula)))
    named = (node for node in tree.walk(formula) if node.op in ("site", "composite"))
    ops = dict.fromkeys(_NORMS.get(n.value.name, n.value.name) for n in named if not is_identity(n))
    name = _written_out_norm(last) or _gated(last) or " + ".join(ops)
    if not name:
        return "arithmetic"
    return f"add + {name}" if any(result.op == "add" for result in earlier) else name
