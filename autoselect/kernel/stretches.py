"""Finds runs of statements whose integer tiles the A3 takes one element at a time.

Those are `%`, and nearly all arithmetic in int64. Their other form is right under limits on the
values that they start from, which are checked once, before the first statement.
"""

import ast
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from autoselect.core.dtypes import NUMBER
from autoselect.kernel import promises
from autoselect.kernel.functions import SIMPLE_STATEMENTS, assigned
from autoselect.kernel.magnitudes import DIVIDES_EXACTLY, FITS_INT32, Limit, Magnitudes, simplified
from autoselect.kernel.term_reading import Reading, Visit
from autoselect.kernel.terms import Term

_SLOW = (
    *("add", "sub", "mul", "div", "mod", "neg", "shr", "compare"),
    *("minimum", "maximum", "min", "max", "sum"),
)
# These cost nothing more in int64, and go to int32 only with the steps around them.
_PASSIVE = ("cast", "shaped")
_MOST_STATEMENTS = 40


def is_power_of_two(term: Term) -> bool:
    value = term.literal or 0
    return 0 < value < FITS_INT32 and value & (value - 1) == 0


def operands_of(expression: ast.expr, visit: Visit) -> list[ast.expr]:
    """The integers of a step that could be done in int32. Nothing for any other expression."""
    term = visit.of.get(expression)
    if term is None or term.op not in (*_SLOW, *_PASSIVE) or isinstance(expression, ast.Name):
        return []
    inner: Sequence[ast.AST] = list(ast.iter_child_nodes(expression))
    if isinstance(expression, ast.Call):
        inner = [getattr(expression.func, "value", expression.func), *expression.args]
    found = [child for child in inner if isinstance(child, ast.expr) and child in visit.of]
    found = [child for child in found if visit.of[child] in term.args]
    if [visit.of[child] for child in found[: len(term.args)]] != list(term.args):
        return []
    found = found[: len(term.args)]
    is_whole = term.is_integer or term.op == "compare"
    return found if is_whole and all(visit.of[child].is_integer for child in found) else []


def is_changed(expression: ast.expr, visit: Visit) -> bool:
    """Whether it is a step on a tile that has another form."""
    terms = [visit.of[operand] for operand in operands_of(expression, visit)]
    is_wide = any(term.dtype == "int64" for term in terms)
    return any(term.is_tile for term in terms) and (
        is_wide or visit.of[expression].op in ("mod", "cast")
    )


def value_of(statement: ast.stmt, visit: Visit) -> ast.expr | None:
    """For `a += b`, that is `a + b`."""
    if isinstance(statement, ast.AugAssign):
        sums = (e for e in visit.of if isinstance(e, ast.BinOp) and e.left is statement.target)
        return next(sums, None)
    return statement.value if isinstance(statement, SIMPLE_STATEMENTS) else None


def outermost(node: ast.AST, among: Container[ast.AST]) -> Iterator[ast.expr]:
    if isinstance(node, ast.expr) and node in among:
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from outermost(child, among)


@dataclass
class Stretch:
    visit: Visit
    #: Every expression of the function that is slow as written.
    slow: set[ast.expr]
    statements: list[ast.stmt] = field(default_factory=list)
    #: The outermost expressions that change, in each simple statement at any depth.
    roots: dict[ast.stmt, list[ast.expr]] = field(default_factory=dict)
    limits: list[Limit] = field(default_factory=list)
    #: Loads in the first statement that a limit is on. They get names, before the check.
    loads: dict[ast.expr, str] = field(default_factory=dict)
    #: What its lines would have to promise, beyond what they do.
    promise: str | None = None

    @property
    def terms(self) -> list[Term]:
        """Those whose types it rests on."""
        before = self.visit.before[self.statements[0]] if self.limits else {}
        replaced = [before[name] for name in assigned(self.statements) & before.keys()]
        waiting = [root for roots in self.roots.values() for root in roots]
        for expression in waiting:
            waiting += operands_of(expression, self.visit)
        return [*replaced, *(self.visit.of[expression] for expression in waiting)]


def spare_name(stem: str, visit: Visit, taken: Sequence[str] = ()) -> str:
    nodes = ast.walk(visit.function.definition)
    used = {getattr(node, "id", getattr(node, "arg", None)) for node in nodes}
    while stem in used or stem in taken:
        stem += "_"
    return stem


class _Finder:
    def __init__(self, reading: Reading, visit: Visit) -> None:
        self._reading, self._visit, self._document = reading, visit, visit.function.document
        self._slow = set(filter(self._is_slow, visit.of))

    def _is_slow(self, expression: ast.expr) -> bool:
        if not is_changed(expression, self._visit):
            return False
        term = self._visit.of[expression]
        is_computed = term in self._reading.computed or not term.is_regular
        inner = operands_of(expression, self._visit)
        return is_computed if term.op in _SLOW else any(map(self._is_slow, inner))

    def _roots(self, statement: ast.stmt) -> dict[ast.stmt, list[ast.expr]]:
        simple = (s for s in ast.walk(statement) if isinstance(s, SIMPLE_STATEMENTS))
        values = {s: value_of(s, self._visit) for s in simple if not self._document.is_kept(s)}
        found = {s: list(outermost(value, self._slow)) for s, value in values.items() if value}
        has_comment = self._document.has_comment_inside
        return {
            s: roots for s, roots in found.items() if roots and not any(map(has_comment, roots))
        }

    def _needs(self, expression: ast.expr) -> Iterator[tuple[ast.expr, int]]:
        """The values in it that must be small, each with the size that it must stay below."""
        term = self._visit.of[expression]
        if not is_changed(expression, self._visit):
            if term.dtype == "int64":
                yield expression, FITS_INT32
            for inner in outermost(expression, self._slow):
                yield from self._needs(inner)
            return
        operands = operands_of(expression, self._visit)
        terms = [self._visit.of[operand] for operand in operands]
        is_wide = any(each.dtype == "int64" for each in terms)
        if term.op == "div" or (term.op == "mod" and not is_power_of_two(terms[1])):
            yield operands[0], DIVIDES_EXACTLY
        if is_wide and term.op in ("add", "sub", "mul", "neg", "sum", "div", "mod"):
            yield expression, FITS_INT32
        for operand, own in zip(operands, terms, strict=True):
            if is_wide and own.dtype == NUMBER:
                yield operand, FITS_INT32
            yield from self._needs(operand)
        if term.op == "shr" and not 0 <= (terms[1].literal or -1) < 32:
            yield operands[1], 32

    def _unpromised(self, roots: dict[ast.stmt, list[ast.expr]]) -> list[tuple[Term, int]]:
        found = []
        for statement, own in roots.items():
            made = promises.made_for(statement, self._document)
            waived = [DIVIDES_EXACTLY] * (promises.FITS_24_BITS in made)
            waived += [FITS_INT32] * (promises.FITS_INT32 in made)
            needs = (need for root in own for need in self._needs(root))
            found += [(self._visit.of[e], below) for e, below in needs if below not in waived]
        return found

    def _limits(
        self, roots: dict[ast.stmt, list[ast.expr]], names: Mapping[Term, str]
    ) -> list[Limit] | None:
        """On what a launch shows, if that will do. None if one cannot be checked, or hold."""
        needs = self._unpromised(roots)
        for traces_scalars in (True, False):
            magnitudes = Magnitudes(names, traces_scalars)
            bounds = [(magnitudes.of(term), below) for term, below in needs]
            limits = [Limit(bound, below) for bound, below in bounds if bound is not None]
            if len(limits) < len(needs) or not all(each.holds(lambda _: 2) for each in limits):
                return None
            if all(limit.is_shown_by_a_launch for limit in limits):
                break
        return simplified(limits)

    def _loads(self, statement: ast.stmt, roots: Sequence[ast.expr]) -> dict[ast.expr, str]:
        """They may come first only if nothing else in the statement writes, or may skip them."""
        visit, found = self._visit, dict[ast.expr, str]()
        accesses = {a.call: a.name for a in visit.accesses if a.call in ast.walk(statement)}
        inner = {name for call, name in accesses.items() if call is not value_of(statement, visit)}
        is_plain = inner <= {"load"} and not any(
            node in visit.function.calls or isinstance(node, ast.IfExp | ast.BoolOp)
            for node in ast.walk(statement)
        )
        waiting = list(roots) if is_plain else []
        while waiting:
            node = waiting.pop(0)
            waiting += operands_of(node, visit)
            if node in accesses and not any(outermost(node, self._slow)):
                found[node] = spare_name("loaded", visit, list(found.values()))
        return found

    def _stands_alone(self, statement: ast.stmt) -> bool:
        """On lines of its own, so that it can be indented."""
        (start, end), text = self._document.span(statement), self._document.text
        before = text[self._document.offset(statement.lineno) : start]
        after = text[end:].partition("\n")[0].strip()
        return not before.strip() and after[:1] in ("", "#")

    def _may_branch(self, statements: Sequence[ast.stmt]) -> bool:
        """Only tensors come out of a branch, and each with the type that it went in with."""
        before, after = self._visit.before[statements[0]], self._visit.after[statements[-1]]
        for name in assigned(statements):
            old, new = before.get(name), after.get(name)
            if not isinstance(new, Term) or (new.op in ("name", "constant") and not new.dtype):
                return False
            is_typed = isinstance(old, Term) and (old.is_integer or old.is_pointer)
            if old and not (is_typed and (old.dtype, old.is_tile) == (new.dtype, new.is_tile)):
                return False
        nested = [node for s in statements for node in ast.walk(s) if node is not s]
        is_constant = any("constexpr" in ast.unparse(statement) for statement in statements)
        has_exit = any(isinstance(node, ast.Return) for node in nested)
        return all(map(self._stands_alone, statements)) and not (is_constant or has_exit)

    def _names_before(self, statement: ast.stmt) -> dict[Term, str]:
        """A variable that only one branch sets counts only if this statement surely reads it."""
        nodes = list(ast.walk(statement))
        is_plain = not any(isinstance(node, ast.IfExp | ast.BoolOp) for node in nodes)
        read = {node.id for node in nodes if isinstance(node, ast.Name) and is_plain}
        return {
            term: name
            for name, term in reversed(self._visit.before[statement].items())
            if isinstance(term, Term) and (name in read or not term.may_be_unset)
        }

    def _is_needed_later(self, taken: Sequence[ast.stmt], later: Sequence[ast.stmt]) -> bool:
        """An address or a mask that comes out of a branch is no longer seen to be regular."""
        variables = self._visit.before[later[0]] if later else {}
        terms = {n: t for n in assigned(taken) if isinstance(t := variables.get(n), Term)}
        regular = {n for n, t in terms.items() if t.is_tile and t in self._reading.addressing}
        for statement in later:
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            if any(name.id in regular and isinstance(name.ctx, ast.Load) for name in names):
                return True
            regular -= assigned([statement]) if isinstance(statement, ast.Assign) else set()
        return False

    def _ends_a_stretch(self, statement: ast.stmt) -> bool:
        """Such a statement is not worth writing twice, or may have another form of its own."""
        nodes = set(ast.walk(statement))
        accesses = [access for access in self._visit.accesses if access.call in nodes]
        if not isinstance(statement, SIMPLE_STATEMENTS):
            return True
        if not self._roots(statement):
            return bool(accesses) or not nodes.isdisjoint(self._visit.function.calls)
        return not all(access.address.is_regular for access in accesses)

    def _from(self, block: Sequence[ast.stmt]) -> Stretch | None:
        """The longest that starts with the block's first statement."""
        first, visit = block[0], self._visit
        roots = self._roots(first)
        loads = self._loads(first, roots[first])
        names = self._names_before(first) | {visit.of[load]: name for load, name in loads.items()}
        found = None
        for count, statement in enumerate(block[:_MOST_STATEMENTS], 1):
            own = self._roots(statement)
            limits = self._limits(roots | own, names)
            if found and not found.limits and (limits or not own):
                break
            if limits is None or (limits and not self._may_branch(block[:count])):
                break
            if found and self._ends_a_stretch(statement):
                break
            roots |= own
            is_closed = not (limits and self._is_needed_later(block[:count], block[count:]))
            if is_closed and (own or not found):
                sources = {source.text for limit in limits for source in limit.sources}
                named = {load: name for load, name in loads.items() if name in sources}
                found = Stretch(visit, self._slow, [*block[:count]], dict(roots), limits, named)
        return found

    def _under_a_promise(self, statement: ast.stmt) -> Stretch | None:
        roots = self._roots(statement)
        sizes = {below for _, below in self._unpromised(roots)}
        promise = promises.FITS_24_BITS if DIVIDES_EXACTLY in sizes else promises.FITS_INT32
        is_possible = sizes and sizes <= {FITS_INT32, DIVIDES_EXACTLY}
        found = Stretch(self._visit, self._slow, [statement], roots, promise=promise)
        return found if is_possible else None

    def in_block(self, block: Sequence[ast.stmt]) -> Iterator[Stretch]:
        rest = list(block)
        while rest:
            first, found = rest[0], None
            if isinstance(first, SIMPLE_STATEMENTS) and self._roots(first):
                found = self._from(rest) or self._under_a_promise(first)
            if found:
                yield found
            else:
                yield from self.in_block(getattr(first, "body", []))
                yield from self.in_block(getattr(first, "orelse", []))
            del rest[: len(found.statements) if found else 1]


def find_stretches(reading: Reading, visit: Visit) -> list[Stretch]:
    return list(_Finder(reading, visit).in_block(visit.function.definition.body))
