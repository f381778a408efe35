"""The source text that puts a variant in a site's place. What is launched is what a patch shows."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autoselect.core.dtypes import HALVES
from autoselect.formula import text, tree
from autoselect.formula.scope import Scope
from autoselect.formula.tree import Node
from autoselect.kernel import chain_writing
from autoselect.kernel.chains import Chain
from autoselect.kernel.document import Document, Edit
from autoselect.kernel.functions import Function
from autoselect.kernel.passages import Passage, spelled_out
from autoselect.kernel.rewrites import SIMPLE, Rewrite, Substitution, bracketed
from autoselect.kernel.sites import Site, Spot
from autoselect.selection.recipe import Pick

_INLINE_UP_TO = 12


def _needs_brackets(site: Spot) -> bool:
    (start, end), source = site.span, site.document.text
    has_them = source[start - 1 : start] + source[end : end + 1] == "()"
    return not (has_them or site.stands_alone)


class _Writer:
    def __init__(
        self, rewrite: Rewrite, site: Spot, scope: Scope, library: Callable[[str], Any]
    ) -> None:
        self.rewrite, self.site, self.scope, self.library = rewrite, site, scope, library
        self.tl = rewrite.language(scope)

    def _imported(self, name: str, value: Any) -> str:
        self.rewrite.imports[name] = value
        return name

    def _override(self, node: Node, args: list[str]) -> str | None:
        if node.op == "library":
            return f"{self._imported(f'library_{node.value}', self.library(node.value))}({args[0]})"
        if node.op == "call":
            name = self._imported(f"variant_{node.value.fn.__name__}", node.value)
            return f"{name}({', '.join(args)})"
        return None

    def _body(
        self, formula: Node, pick: Substitution, names: Sequence[str], inline: bool
    ) -> tuple[list[str], str]:
        tl = self.tl
        lines, wide = [], list(names)
        for k, name in enumerate(names):
            if pick.casts[k] and pick.spares_float64:
                wide[k] = f"wide{k}"
                # Not a cast by its dtype: Triton makes an argument of 1 a number, which has none.
                one = f"{tl}.full((), 1, {tl}.float32)"
                lines.append(f"{wide[k]} = {name} * {one}  # At least float32.")
            elif pick.casts[k]:
                wide[k] = f"{tl}.cast({name}, {tl}.float32)"
        steps, result = text.statements(
            formula, wide, tl=tl, temporaries=None if inline else "t", override=self._override
        )
        lines += steps
        if pick.result == "like":
            return lines, f"{bracketed(result)}.to({bracketed(' + '.join(names))}.dtype)"
        return lines, f"{bracketed(result)}.to({tl}.{pick.result})" if pick.result else result

    def expression(self, pick: Substitution, operands: Sequence[str]) -> str:
        assert isinstance(self.site, Site)
        op, variant = self.site.op, pick.variant
        formula = op.formula_in_float32(variant)
        nodes = tree.walk(formula)
        uses = Counter(arg for node in nodes for arg in node.args)
        # An operand that is more than a name may load or count, and must be evaluated once.
        repeats_work = any(
            (uses[node] > 1 or pick.result == "like") and not SIMPLE.fullmatch(operands[node.value])
            for node in nodes
            if node.op == "input"
        )
        repeats_work = repeats_work or any(uses[node] > 1 for node in nodes if node.args)
        if len(nodes) <= _INLINE_UP_TO and not repeats_work and not pick.spares_float64:
            return self._body(
                formula,
                pick,
                [bracketed(o) if not SIMPLE.fullmatch(o) else o for o in operands],
                True,
            )[1]
        parameters = [f"x{position}" for position in range(len(operands))]
        lines, result = self._body(formula, pick, parameters, False)
        body = f"({', '.join(parameters)}):\n" + "".join(
            f"    {line}\n" for line in [*lines, f"return {result}"]
        )
        name = re.sub(r"\W|^(?=\d)", "_", f"{op.name}_{variant}", flags=re.ASCII)
        name = self.rewrite.helper(name, body, self.scope)
        return f"{name}({', '.join(f'({o})' if chr(10) in o else o for o in operands)})"


def operand_texts(site: Spot, edits: Sequence[Edit]) -> list[str]:
    return [o if isinstance(o, str) else site.document.edited(edits, o) for o in site.operands]


def function_of(site: Spot, functions: Sequence[Function]) -> Function:
    inside = (
        f
        for f in functions
        if f.document is site.document and any(n is site.syntax for n in ast.walk(f.definition))
    )
    return next(inside)


def innermost_first(sites: Sequence[Spot]) -> list[Spot]:
    """And those of earlier statements first, since a chain may move its leaves out of them."""
    return sorted(sites, key=lambda site: (site.span[1], -site.span[0]))


def rewrite(
    functions: Sequence[Function], picks: Mapping[Spot, Substitution], library: Callable[[str], Any]
) -> dict[Document, Rewrite]:
    rewrites: dict[Document, Rewrite] = {}
    for site in innermost_first(list(picks)):
        document = site.document
        current = rewrites.setdefault(document, Rewrite(document))
        current.edited.append(site.syntax)
        scope = function_of(site, functions).scope
        if isinstance(site, Passage):
            source = spelled_out(picks[site].text, current, scope)
        elif isinstance(site, Chain):
            source = chain_writing.expression(current, site, picks[site], scope)
        else:
            writer = _Writer(current, site, scope, library)
            source = writer.expression(picks[site], operand_texts(site, current.edits))
        source = bracketed(source) if _needs_brackets(site) else source
        current.edits.append(Edit(site.span, site.prefix + source))
    return rewrites


def substitution_for(pick: Pick, dtypes: Sequence[str], result: str) -> Substitution:
    """For a site whose dtypes are known."""
    widened = tuple(dtype in HALVES and not pick.in_half for dtype in dtypes)
    is_all_float32 = not set(dtypes) & set(HALVES) and result == "float32"
    return Substitution(pick.variant, widened, None if is_all_float32 else result)
