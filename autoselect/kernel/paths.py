"""Which statement gives a variable its value, and which others read that value."""

import ast
from collections.abc import Collection, Iterator, Sequence

from autoselect.kernel.flags import constexprs_of
from autoselect.kernel.functions import assigned

_LOOPS = (ast.For, ast.While)


def _reads_in(name: str, syntax: ast.AST) -> list[ast.Name]:
    augmented = [syntax.target] if isinstance(syntax, ast.AugAssign) else []
    names = (node for node in ast.walk(syntax) if isinstance(node, ast.Name) and node.id == name)
    return [node for node in names if isinstance(node.ctx, ast.Load) or node in augmented]


def _equality(test: ast.expr) -> tuple[str, object, bool] | None:
    match test:
        case ast.Compare(ast.Name(id=name), [ast.Eq() | ast.NotEq() as op], [ast.Constant(value)]):
            return name, value, isinstance(op, ast.Eq)
    return None


class Paths:
    """Those through a function. With `through`, only the ones that reach that statement."""

    def __init__(self, definition: ast.FunctionDef, through: ast.stmt | None = None) -> None:
        #: For each statement, the block that it is in and the statement that has that block.
        self._homes: dict[ast.stmt, tuple[list[ast.stmt], ast.stmt]] = {
            statement: (block, owner)
            for owner in ast.walk(definition)
            if isinstance(owner, ast.stmt)
            for block in (getattr(owner, "body", []), getattr(owner, "orelse", []))
            for statement in block
        }
        self._constants = constexprs_of(definition)
        self._taken = {
            owner: block is owner.body
            for _, block, owner in (self._outwards(through) if through else ())
            if isinstance(owner, ast.If)
        }

    def _outwards(self, statement: ast.stmt) -> Iterator[tuple[int, list[ast.stmt], ast.stmt]]:
        """Its position, its block and that block's owner, and then the same for each owner."""
        while statement in self._homes:
            block, owner = self._homes[statement]
            yield block.index(statement), block, owner
            statement = owner

    def loop_around(self, statement: ast.stmt) -> ast.stmt | None:
        return next((o for _, _, o in self._outwards(statement) if isinstance(o, _LOOPS)), None)

    def precedes_in_its_block(self, earlier: ast.stmt, later: ast.stmt) -> bool:
        """Whether its block also holds the later one, at whatever depth."""
        return any(block is self._homes[earlier][0] for _, block, _ in self._outwards(later))

    def _truth(self, branch: ast.If) -> bool | None:
        """As `KIND == 1` is false on the way to a statement under `KIND == 2`."""
        if branch in self._taken:
            return self._taken[branch]
        if not {n.id for n in ast.walk(branch.test) if isinstance(n, ast.Name)} <= self._constants:
            return None
        for other, is_true in self._taken.items():
            if ast.dump(other.test) == ast.dump(branch.test):
                return is_true
            own, known = _equality(branch.test), _equality(other.test)
            if own and known and own[0] == known[0] and known[2] == is_true:
                return (own[1] == known[1]) == own[2]
        return None

    def _branches(self, branch: ast.If) -> list[list[ast.stmt]]:
        truth = self._truth(branch)
        return (
            [branch.body, branch.orelse] if truth is None else [[branch.orelse, branch.body][truth]]
        )

    def _last_to_assign(
        self, name: str, block: Sequence[ast.stmt], ignored: Collection[ast.stmt]
    ) -> ast.stmt | None:
        for statement in reversed(block):
            if isinstance(statement, ast.If) and len(branches := self._branches(statement)) == 1:
                if found := self._last_to_assign(name, branches[0], ignored):
                    return found
            elif statement not in ignored and name in assigned([statement]):
                return statement
        return None

    def source_of(
        self, name: str, at: ast.stmt, ignored: Collection[ast.stmt] = ()
    ) -> ast.stmt | None:
        """The last statement before `at` that may assign it, within the loop around `at`."""
        for position, block, owner in self._outwards(at):
            found = self._last_to_assign(name, block[:position], ignored)
            if found or isinstance(owner, _LOOPS):
                return found
        return None

    def _reads(self, name: str, block: Sequence[ast.stmt]) -> tuple[list[ast.Name], bool]:
        """Those of the value that it has on entry, and whether that is surely gone at the end."""
        found: list[ast.Name] = []
        for statement in block:
            if isinstance(statement, ast.If):
                inner = [self._reads(name, branch) for branch in self._branches(statement)]
                found += [*_reads_in(name, statement.test), *(n for ns, _ in inner for n in ns)]
                is_gone = all(gone for _, gone in inner)
            elif isinstance(statement, _LOOPS):
                header = statement.iter if isinstance(statement, ast.For) else statement.test
                found += _reads_in(name, header) + self._reads(name, statement.body)[0]
                found += self._reads(name, statement.orelse)[0]
                is_gone = False
            else:
                found += _reads_in(name, statement)
                is_assignment = isinstance(statement, ast.Assign | ast.AugAssign)
                is_gone = is_assignment and name in assigned([statement])
            if is_gone:
                return found, True
        return found, False

    def readers(self, name: str, source: ast.stmt) -> set[ast.Name]:
        """Of the value that `source` gives it, in a later pass of a loop too."""
        found: set[ast.Name] = set()
        for position, block, owner in self._outwards(source):
            reads, is_gone = self._reads(name, block[position + 1 :])
            found.update(reads)
            if is_gone:
                break
            if isinstance(owner, _LOOPS):
                found.update(self._reads(name, [owner])[0])
        return found
