"""The source text that puts a variant in a site's place. What is launched is what a patch shows."""

import ast
import keyword
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autoselect.core.dtypes import HALVES
from autoselect.formula import text, tree
from autoselect.formula.scope import Scope, TritonName
from autoselect.formula.tree import Node
from autoselect.kernel.document import Document, Edit
from autoselect.kernel.functions import Function
from autoselect.kernel.integers import IntegerSite
from autoselect.kernel.sites import Site, Spot
from autoselect.selection.recipe import Pick

_INLINE_UP_TO = 12
_SIMPLE = re.compile(r"[\w.]+(\[[\w:, ]*\])?")


@dataclass(frozen=True)
class Substitution:
    """How a variant is written in a site's place.

    `casts` says which operands are cast: to float32, or in an integer site to int32.
    `result` is the dtype to cast to: a name, "like" for that of the operands, or None for no cast.
    """

    variant: str
    casts: tuple[bool, ...]
    result: str | None
    #: For operands whose dtype is not known.
    spares_float64: bool = False


@dataclass
class Rewrite:
    """Edits to one file, with the definitions that they need: as text, and imports as objects."""

    document: Document
    edits: list[Edit] = field(default_factory=list)
    helpers: dict[str, str] = field(default_factory=dict)
    imports: dict[str, Any] = field(default_factory=dict)
    #: The modules that the helpers name. The file may import them too late, or in a function.
    modules: dict[str, str] = field(default_factory=dict)
    edited: list[ast.AST] = field(default_factory=list)

    def with_definitions(self) -> list[Edit]:
        place, indentation = self.document.above(self.edited)
        present = self.document.imported_before(place)
        imports = {name: module for name, module in self.modules.items() if name not in present}
        lines = [_import_line(name, value) for name, value in (imports | self.imports).items()]
        blocks = ["\n".join(lines) + "\n"] if lines else []
        blocks += [f"@triton.jit\n{source}" for source in self.helpers.values()]
        added = textwrap.indent("".join(f"{block}\n\n" for block in blocks), indentation)
        return [Edit((place, place), added.replace("\n", self.document.newline)), *self.edits]


def _import_line(name: str, value: Any) -> str:
    if isinstance(value, str):
        return f"import {value}" if name == value else f"import {value} as {name}"
    function = getattr(value, "fn", value)
    return f"from {function.__module__} import {function.__name__} as {name}"


def _language_alias(site: Spot, scope: Scope) -> str | None:
    names = {n.id for n in ast.walk(site.document.module) if isinstance(n, ast.Name)}
    aliases = [
        name
        for name in ("tl", *sorted(names))
        if scope.lookup(name) == TritonName("triton.language")
    ]
    return aliases[0] if aliases else None


def _bracketed(source: str) -> str:
    is_atom = _SIMPLE.fullmatch(source) and not source[0].isdigit()
    return (
        source
        if is_atom or isinstance(ast.parse(f"({source})", mode="eval").body, ast.Call)
        else f"({source})"
    )


def _needs_brackets(site: Spot) -> bool:
    (start, end), source = site.span, site.document.text
    has_them = source[start - 1 : start] + source[end : end + 1] == "()"
    return not (has_them or site.stands_alone)


class _Writer:
    def __init__(
        self, rewrite: Rewrite, site: Spot, scope: Scope, library: Callable[[str], Any]
    ) -> None:
        self.rewrite, self.site, self.scope, self.library = rewrite, site, scope, library
        self.tl = _language_alias(site, scope) or self._imported(
            "triton_language", "triton.language"
        )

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
            return lines, f"{_bracketed(result)}.to({_bracketed(' + '.join(names))}.dtype)"
        return lines, f"{_bracketed(result)}.to({tl}.{pick.result})" if pick.result else result

    def _in_int32(self, site: IntegerSite, pick: Substitution, operands: Sequence[str]) -> str:
        tl, pairs = self.tl, zip(operands, pick.casts, strict=True)
        source = site.spelled([f"{tl}.cast({o}, {tl}.int32)" if cast else o for o, cast in pairs])
        return f"{_bracketed(source)}.to({tl}.{pick.result})" if pick.result else source

    def expression(self, pick: Substitution, operands: Sequence[str]) -> str:
        if isinstance(self.site, IntegerSite):
            return self._in_int32(self.site, pick, operands)
        assert isinstance(self.site, Site)
        op, variant = self.site.op, pick.variant
        formula = op.formula_in_float32(variant)
        nodes = tree.walk(formula)
        uses = Counter(arg for node in nodes for arg in node.args)
        # An operand that is more than a name may load or count, and must be evaluated once.
        repeats_work = any(
            (uses[node] > 1 or pick.result == "like")
            and not _SIMPLE.fullmatch(operands[node.value])
            for node in nodes
            if node.op == "input"
        )
        repeats_work = repeats_work or any(uses[node] > 1 for node in nodes if node.args)
        if len(nodes) <= _INLINE_UP_TO and not repeats_work and not pick.spares_float64:
            return self._body(
                formula,
                pick,
                [_bracketed(o) if not _SIMPLE.fullmatch(o) else o for o in operands],
                True,
            )[1]
        parameters = [f"x{position}" for position in range(len(operands))]
        lines, result = self._body(formula, pick, parameters, False)
        body = f"({', '.join(parameters)}):\n" + "".join(
            f"    {line}\n" for line in [*lines, f"return {result}"]
        )
        name = re.sub(r"\W|^(?=\d)", "_", f"{op.name}_{variant}", flags=re.ASCII)
        words = set(re.findall(r"\w+", self.site.document.text))
        while (
            name in words
            or keyword.iskeyword(name)
            or self.rewrite.helpers.get(name, f"def {name}{body}") != f"def {name}{body}"
        ):
            name += "_"
        self.rewrite.helpers[name] = f"def {name}{body}"
        self.rewrite.modules |= {"triton": "triton", self.tl: "triton.language"}
        if self.scope.lookup("triton") != TritonName("triton"):
            self._imported("triton", "triton")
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
    return sorted(sites, key=lambda site: site.span[1] - site.span[0])


def rewrite(
    functions: Sequence[Function], picks: Mapping[Spot, Substitution], library: Callable[[str], Any]
) -> dict[Document, Rewrite]:
    rewrites: dict[Document, Rewrite] = {}
    for site in innermost_first(list(picks)):
        document = site.document
        current = rewrites.setdefault(document, Rewrite(document))
        current.edited.append(site.syntax)
        writer = _Writer(current, site, function_of(site, functions).scope, library)
        source = writer.expression(picks[site], operand_texts(site, current.edits))
        source = _bracketed(source) if _needs_brackets(site) else source
        current.edits.append(Edit(site.span, site.prefix + source))
    return rewrites


def substitution_for(pick: Pick, dtypes: Sequence[str], result: str) -> Substitution:
    """For a site whose dtypes are known."""
    if "int64" in dtypes or result.startswith("int"):
        narrowed = tuple(dtype == "int64" for dtype in dtypes)
        return Substitution(pick.variant, narrowed, result if result == "int64" else None)
    widened = tuple(dtype in HALVES and not pick.in_half for dtype in dtypes)
    is_all_float32 = not set(dtypes) & set(HALVES) and result == "float32"
    return Substitution(pick.variant, widened, None if is_all_float32 else result)
