"""Writes a chain's form in place of its last step, and the statements that it needs before that."""

import ast
import math
from collections import Counter

from autoselect.formula import primitives, text, tree
from autoselect.formula.scope import Scope
from autoselect.formula.tree import Node
from autoselect.invention.forms import formula_of
from autoselect.kernel.chains import Chain, Leaf
from autoselect.kernel.document import Edit
from autoselect.kernel.rewrites import NOT_FLOAT64, SIMPLE, Rewrite, Substitution, bracketed
from autoselect.precision.chains import LEAST_ORDINARY, MOST_ORDINARY

ORDINARY = f"between 2^{math.log2(LEAST_ORDINARY):.0f} and {MOST_ORDINARY:.0f} in size"
_HELPERS = {
    "rcp_approx": "1 / x to 1 ulp, on an NVIDIA GPU. Subnormal inputs and results become 0.",
    "lg2_approx": "log2(x) on an NVIDIA GPU, with a relative error of 2^-22, or absolute near 1.",
    "tanh_approx": "tanh(x) on an NVIDIA GPU, with a relative error of 2^-11.",
}


def leaf_text(rewrite: Rewrite, leaf: Leaf, must_be_named: bool) -> str:
    """If it must be named, it is computed just before its statement."""
    span = rewrite.document.span(leaf.syntax)
    source = rewrite.document.edited(rewrite.edits, span)
    source = f"({source})" if "\n" in source else source
    if must_be_named and source != leaf.spare_name:
        rewrite.insert_before(leaf.statement, f"{leaf.spare_name} = {source}")
        if not isinstance(leaf.syntax, ast.Name):
            rewrite.edits.append(Edit(span, leaf.spare_name))
    return leaf.spare_name if must_be_named else source


def _may_be_none(output: str, chain: Chain) -> bool:
    """Not if the kernel adds an offset to it outside every branch."""
    kernel = next(f for f in chain.document.functions if chain.statement in ast.walk(f))
    branches = (node for node in ast.walk(kernel) if isinstance(node, ast.If | ast.IfExp))
    conditional = {node for branch in branches for node in ast.walk(branch)}
    sums = (n for n in ast.walk(kernel) if isinstance(n, ast.BinOp) and n not in conditional)
    return not any(getattr(node.left, "id", None) == output for node in sums)


def _assertions(chain: Chain, pick: Substitution, names: list[str], tl: str) -> list[str]:
    """What the form rests on, so that whoever changes a launch can see it."""
    assert pick.form
    lines = []
    for name in (names[position] for position in pick.form.ordinary):
        size, least = f"{tl}.abs({name})", f"2**{math.log2(LEAST_ORDINARY):.0f}"
        lines.append(f"{tl}.device_assert(({size} >= {least}) & ({size} <= {MOST_ORDINARY:.0f}))")
    is_narrow = {"float16": ".primitive_bitwidth == 16", "bfloat16": f" == {tl}.bfloat16"}
    for output in pick.outputs if pick.form.finest in is_narrow else ():
        line = f"{tl}.static_assert({output}.dtype.element_ty{is_narrow[pick.form.finest]})"
        is_optional = _may_be_none(output, chain)
        lines.append(f"if {output} is not None:\n    {line}" if is_optional else line)
    for name, dtype in zip(names, pick.pinned, strict=False):
        test = f"!= {tl}.float64" if dtype == NOT_FLOAT64 else f"== {tl}.{dtype}"
        lines += [f"{tl}.static_assert({name}.dtype {test})"] if dtype else []
    return lines


def expression(rewrite: Rewrite, chain: Chain, pick: Substitution, scope: Scope) -> str:
    assert pick.form
    formula = formula_of(pick.form, tree.arguments(["float32"] * len(chain.leaves)))
    uses, tl = Counter(arg for n in tree.walk(formula) for arg in n.args), rewrite.language(scope)
    names = []
    for position, leaf in enumerate(chain.leaves):
        is_repeated = uses[tree.argument(position, "float32")] > 1 or any(
            pick.pinned[position:][:1]
        )
        is_work = leaf.constant is None and not SIMPLE.fullmatch(leaf.text)
        source = leaf_text(rewrite, leaf, not leaf.lasts_if_rewritten or (is_repeated and is_work))
        names.append(bracketed(source))

    def spelled(node: Node, args: list[str]) -> str | None:
        if node.op in primitives.HARDWARE:
            lines = (
                "(x):",
                f'"""{_HELPERS[node.op]}"""',
                f"return {text.inline_assembly(node.op, 'x', tl)}",
            )
            body = "\n    ".join(lines) + "\n"
            return f"{rewrite.helper(node.op, body, scope)}({args[0]})"
        return (
            f"{chain.spellings.get(node.value, node.value)}({args[0]})"
            if node.op == "library"
            else None
        )

    steps, result = text.statements(
        formula, names, tl=tl, temporaries=chain.spare_prefix, override=spelled
    )
    lines = [*_assertions(chain, pick, names, tl), *steps]
    if lines or chain.followed or any(n.op in primitives.HARDWARE for n in tree.walk(formula)):
        was = text.statements(chain.written, names, tl=tl, temporaries=None, override=spelled)[1]
        lines.insert(0, f"# Computes {' '.join(was.split())}.")
    for line in lines:
        rewrite.insert_before(chain.statement, line)
    for statement in chain.needless:
        rewrite.remove(statement)
    return result
