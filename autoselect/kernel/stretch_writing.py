"""Writes a stretch in int32, and the branch that runs it as written where a limit fails.

Every variable keeps its type. One that later steps read has a second, such as `pos32`.
"""

import ast
import copy
import re
import textwrap

from autoselect.core.dtypes import NUMBER
from autoselect.kernel.document import Edit, Span
from autoselect.kernel.magnitudes import Source
from autoselect.kernel.passages import MARK, TL
from autoselect.kernel.stretches import (
    Stretch,
    is_changed,
    is_power_of_two,
    operands_of,
    outermost,
    spare_name,
    value_of,
)
from autoselect.kernel.terms import Term, parts

_WIDTH = 100


def _parsed(template: str, **operands: ast.expr) -> ast.expr:
    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return operands.get(node.id, node)

    filled: ast.expr = Fill().visit(ast.parse(template, mode="eval").body)
    return filled


def _with(node: ast.expr, replaced: dict[ast.AST, ast.expr]) -> ast.expr:
    """A copy, with these expressions within it replaced."""
    return copy.deepcopy(node, {id(old): new for old, new in replaced.items()})


def _is_never_negative(term: Term) -> bool:
    """As a `tl.arange` and its quotients are. A sum or a product may wrap."""
    ops = ("lanes", "shaped", "cast", "div", "mod", "constant")
    found = parts([term], opaque=("lanes",))
    return all(each.op in ops and each.is_integer and (each.literal or 0) >= 0 for each in found)


def _may_be_huge(term: Term) -> bool:
    return term.dtype == NUMBER and term.literal is None


class _Writer:
    def __init__(self, stretch: Stretch) -> None:
        self._stretch, self._visit = stretch, stretch.visit
        self._document = document = stretch.visit.function.document
        first, last = stretch.statements[0], stretch.statements[-1]
        end = document.span(last)[1]
        rest = re.match(r"[ \t]*#[^\r\n]*", document.text[end:])
        self.span: Span = document.span(first)[0], end + (rest.end() if rest else 0)
        self._margin = re.match(r"[ \t]*", document.lines[first.lineno - 1])[0]  # type: ignore[index]
        self._break = document.newline + self._margin
        #: The int32 twins of variables, and the lines that make those of earlier ones.
        self._twins: dict[Term, str] = {}
        self._prelude: list[str] = []
        self._taken: list[str] = []
        self._read: set[str] = set()

    def _twin_name(self, name: str) -> str:
        """Each holds one value only, though its variable may be set again."""
        self._taken.append(
            spare_name(f"{name}{'_' * name[-1].isdigit()}32", self._visit, self._taken)
        )
        return self._taken[-1]

    def _as_written(self, expression: ast.expr) -> ast.expr:
        """But for the slow steps and the named loads within it."""
        slow = outermost(expression, self._stretch.slow)
        inner: dict[ast.AST, ast.expr] = {e: self._same_type(e, self._narrow(e)) for e in slow}
        inner |= {load: _parsed(name) for load, name in self._stretch.loads.items()}
        return _with(expression, inner)

    def _leaf(self, expression: ast.expr) -> ast.expr:
        term, before = self._visit.of[expression], self._visit.before[self._stretch.statements[0]]
        if term.dtype != "int64":
            return self._as_written(expression)
        operands = operands_of(expression, self._visit)
        if operands and term.op == "cast" and term.args[0].dtype == "int32":
            return self._as_written(operands[0])
        if isinstance(expression, ast.Name):
            name = expression.id
            is_shared = self._stretch.limits and term.is_tile and before.get(name) is term
            if is_shared and term not in self._twins:
                twin = self._twin_name(name)
                self._twins[term] = twin
                self._prelude.append(f"{twin} = {name}.to({TL}.int32)")
            if term in self._twins:
                self._read.add(self._twins[term])
                return _parsed(self._twins[term])
        return _parsed(f"{TL}.cast(x, {TL}.int32)", x=self._as_written(expression))

    def _narrow(self, expression: ast.expr) -> ast.expr:
        if not is_changed(expression, self._visit):
            return self._leaf(expression)
        term, operands = self._visit.of[expression], operands_of(expression, self._visit)
        narrowed = [self._narrow(operand) for operand in operands]
        if term.op == "cast":
            return narrowed[0]
        if self._stretch.limits and any(arg.dtype == "int64" for arg in term.args):
            # Triton compiles both branches, and refuses a constant that int32 cannot hold.
            narrowed = [
                _parsed(f"{TL}.cast(x, {TL}.int32)", x=own) if _may_be_huge(arg) else own
                for arg, own in zip(term.args, narrowed, strict=True)
            ]
        if term.op != "mod":
            return _with(expression, dict(zip(operands, narrowed, strict=True)))
        a, b = narrowed
        if is_power_of_two(term.args[1]):
            bits = ast.Constant((term.args[1].literal or 0) - 1)
            if _is_never_negative(term.args[0]):
                return _parsed("a & bits", a=a, bits=bits)
            return _parsed(f"{MARK}low_bits(a, bits)", a=a, bits=bits)
        is_whole = any(expression is value_of(s, self._visit) for s in self._stretch.roots)
        are_simple = is_whole and all(
            isinstance(each, ast.Name | ast.Constant) for each in narrowed
        )
        return _parsed("a - a // b * b" if are_simple else f"{MARK}remainder(a, b)", a=a, b=b)

    def _same_type(self, root: ast.expr, narrowed: ast.expr) -> ast.expr:
        is_wide = self._visit.of[root].dtype == "int64"
        return _parsed(f"x.to({TL}.int64)", x=narrowed) if is_wide else narrowed

    def _root_edit(self, statement: ast.stmt, root: ast.expr, narrowed: ast.expr) -> Edit:
        changed, value = self._same_type(root, narrowed), value_of(statement, self._visit)
        source, span = ast.unparse(changed), self._document.span(root)
        if root is value:
            is_augmented = isinstance(statement, ast.AugAssign)
            return Edit(span, f"{ast.unparse(root.left)} = {source}" if is_augmented else source)  # type: ignore[attr-defined]
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        is_an_argument = any(root in (*c.args, *(k.value for k in c.keywords)) for c in calls)
        text = self._document.text
        has_brackets = text[span[0] - 1] + text[span[1] : span[1] + 1] == "()"
        is_bare = isinstance(changed, ast.Call) or is_an_argument or has_brackets
        return Edit(span, source if is_bare else f"({source})")

    def _variable_set_by(self, statement: ast.stmt) -> str | None:
        """If it may have a twin. One that is set in a branch or a loop may not."""
        [root, *_] = self._stretch.roots[statement]
        is_whole = (
            root is value_of(statement, self._visit) and self._visit.of[root].dtype == "int64"
        )
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)):
                before = self._document.lines[statement.lineno - 1][: statement.col_offset]
                is_own_line = not before.strip()
                is_outermost = statement in self._stretch.statements
                return name if is_whole and is_outermost and is_own_line else None
        return None

    def fast_edits(self) -> list[Edit]:
        narrowed, twins = {}, {}
        for statement in sorted(self._stretch.roots, key=self._document.span):
            roots = self._stretch.roots[statement]
            narrowed[statement] = list(map(self._narrow, roots))
            if name := self._variable_set_by(statement):
                twins[statement] = name, self._twin_name(name)
                self._twins[self._visit.of[roots[0]]] = twins[statement][1]
        edits = []
        for statement, roots in self._stretch.roots.items():
            name, twin = twins.get(statement, ("", ""))
            if twin in self._read:
                value = ast.unparse(narrowed[statement][0])
                lines = [f"{twin} = {value}", f"{name} = {twin}.to({TL}.int64)"]
                edits.append(Edit(self._document.span(statement), self._break.join(lines)))
            else:
                pairs = zip(roots, narrowed[statement], strict=True)
                edits += [self._root_edit(statement, *pair) for pair in pairs]
        return edits

    def _condition(self, indent: str) -> str:
        def size(source: Source) -> str:
            return f"{MARK}magnitude({source.text or f'{TL}.num_programs({source.at_launch})'})"

        tests = [limit.text(size) for limit in self._stretch.limits]
        joined = " & ".join(f"({test})" for test in tests) if tests[1:] else tests[0]
        if len(self._margin + joined.replace(MARK, "")) + len("if :") <= _WIDTH:
            return joined
        inner = self._break + indent
        wrapped = [f"({test})" for test in tests]
        for at, test in enumerate(wrapped):
            if len(inner + test.replace(MARK, "")) > _WIDTH:
                wrapped[at] = test.replace(" + ", f"{inner}{indent}+ ")
        return f"({inner}{f'{inner}& '.join(wrapped)}{self._break})"

    def text(self, is_checked_here: bool) -> str:
        document, stretch = self._document, self._stretch
        named = [Edit(document.span(load), name) for load, name in stretch.loads.items()]
        fast = document.edited([*named, *self.fast_edits()], self.span)
        fast = self._break.join([*self._prelude, fast])
        loads = [f"{name} = {ast.unparse(load)}" for load, name in stretch.loads.items()]
        if not (stretch.limits and is_checked_here):
            return self._break.join([*loads, fast])
        indent = "\t" if "\t" in self._margin else "    "
        fast, slow = (
            textwrap.indent(self._margin + each, indent).removeprefix(self._margin)
            for each in (fast, document.edited(named, self.span))
        )
        note = "# In int32, which the A3 computes in vectors, wherever the values allow it."
        lines = [note, f"if {self._condition(indent)}:", fast, "else:  # autoselect: keep", slow]
        return self._break.join([*loads, *lines])


def written(stretch: Stretch, is_checked_here: bool = True) -> Edit:
    """Without its branch, if whoever launches it checks its limits."""
    writer = _Writer(stretch)
    return Edit(writer.span, writer.text(is_checked_here))
