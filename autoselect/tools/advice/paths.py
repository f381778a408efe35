"""A function's values as formulas, along one path through its branches at a time."""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence

from autoselect.formula import tree
from autoselect.formula.scope import Scope
from autoselect.formula.tree import Node
from autoselect.kernel.functions import Walker, assigned, parameters_of
from autoselect.kernel.values import INTEGER, Values, called_name
from autoselect.tools.advice.live_branches import Reach

_MAX_PATHS = 24
_PASSED_THROUGH = ("sum", "max", "min", "trans", "reshape", "broadcast_to", "expand_dims")
# Of the reductions, of `store` and of `where`.
_KEYWORDS = ("input", "pointer", "value", "mask", "condition", "x", "y")
_CLAMPS = ("minimum", "maximum", "clamp", "where")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_OPPOSITES = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In}
_OPPOSITES |= {ast.GtE: ast.Lt, ast.LtE: ast.Gt}

#: A test that no launch decides, and the way that it goes.
Choice = tuple[ast.expr, bool]


@functools.lru_cache(maxsize=4096)
def _within(syntax: ast.AST) -> list[ast.AST]:
    """Every path asks for the same ones."""
    return [node for node in ast.walk(syntax) if isinstance(node, ast.expr | ast.stmt)]


@functools.lru_cache(maxsize=64)
def _names_read(definition: ast.FunctionDef) -> set[str]:
    names = (node for node in _within(definition) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


class _Values(Values):
    """It also reads through reductions, and through masks that are not comparisons."""

    def __init__(self, scope: Scope, choose: Callable[[ast.IfExp], object]) -> None:
        super().__init__(scope)
        self._choose = choose

    def evaluate(self, expression: ast.expr) -> object:
        if isinstance(expression, ast.IfExp) and expression not in self.of:
            self.of[expression] = self._choose(expression)
        return super().evaluate(expression)

    def _truth(self, value: object) -> Node:
        node = value if isinstance(value, Node) else self.leaf(INTEGER)
        return node if node.dtype == "bool" else tree.apply("ne", node, 0.0)

    def _arguments(self, call: ast.Call) -> list[object]:
        """In order, with a method's own tensor first."""
        own = self.of[call.func.value] if isinstance(call.func, ast.Attribute) else None
        named = {keyword.arg: keyword.value for keyword in call.keywords}
        written = [*call.args, *(named[name] for name in _KEYWORDS if name in named)]
        return [*([own] if isinstance(own, Node) else []), *(self.of[each] for each in written)]

    def _read(self, expression: ast.expr) -> object:
        if isinstance(expression, ast.BinOp) and isinstance(expression.op, ast.BitAnd | ast.BitOr):
            sides = [self.of[expression.left], self.of[expression.right]]
            if any(getattr(side, "dtype", "") == "bool" for side in sides):
                op = "and" if isinstance(expression.op, ast.BitAnd) else "or"
                return tree.apply(op, *map(self._truth, sides))
        if isinstance(expression, ast.Call):
            name, given = called_name(expression, self.scope), self._arguments(expression)
            if name in _PASSED_THROUGH and given and isinstance(given[0], Node):
                return given[0]
            if name == "store" and len(given) > 2:
                name, given = "where", [given[2], given[1], 0.0]
            if name == "where" and len(given) == 3 and all(map(_is_a_value, given[1:])):
                return tree.apply("where", self._truth(given[0]), *given[1:])  # type: ignore[arg-type]
        return super()._read(expression)


def _is_a_value(value: object) -> bool:
    return isinstance(value, Node | int | float)


class Trace(Walker):
    """It makes the `first` choices, and after those prefers one that is not yet `tried`."""

    def __init__(self, reach: Reach, first: Sequence[Choice], tried: set[Choice]) -> None:
        super().__init__(reach.function, _Values(reach.function.scope, self._chosen_value))
        self._reach, self._first, self._tried = reach, first, tried
        self.choices: list[Choice] = []
        #: The tests on values that hold on this path.
        self.conditions: list[Node] = []
        #: Where each formula is first written, and the name that it is first given.
        self.syntax: dict[Node, ast.expr] = {}
        self.names: dict[Node, str] = {}
        self.parameters: set[Node] = set()
        #: The leaves that hold a tensor's values, and those that a branch may keep in range.
        self.data: set[Node] = set()
        self.held: set[Node] = set()
        self.guarded: set[Node] = set()
        #: Those that leave the arithmetic, as into a store or a matrix product.
        self._escaping: set[Node] = set()
        #: Those that were given a name which only other paths read.
        self._unread: set[object] = set()
        self._defined: set[str] = set()
        self._decided: dict[object, bool] = {}
        self._literals: dict[object, object] = {}
        self._has_returned = False
        self.walk()

    def roots(self) -> list[Node]:
        """The whole formulas whose value is used."""
        inner = {arg for root in self.syntax for node in tree.walk(root) for arg in node.args}
        unused = (inner | self._unread) - self._escaping
        return [node for node in self.syntax if node.args and node not in unused]

    def _note_parameters(self) -> None:
        """A helper's are data. A kernel's own are pointers, sizes and scales."""
        for parameter in parameters_of(self.function.definition):
            leaf = self.values.variables[parameter.arg]
            assert isinstance(leaf, Node)
            self.names[leaf] = parameter.arg
            self.parameters.add(leaf)
            self._defined.add(parameter.arg)
        returns = (n for n in _within(self.function.definition) if isinstance(n, ast.Return))
        if any(found.value for found in returns):
            self.data.update(leaf for leaf in self.parameters if self.values.kind(leaf) is None)

    def _data_in(self, syntax: ast.AST) -> set[Node]:
        values = (self.values.of.get(n) for n in _within(syntax) if isinstance(n, ast.expr))
        return {n for x in values if isinstance(x, Node) for n in tree.walk(x) if n in self.data}

    def _is_under_a_guard(self) -> bool:
        """A limit on any loaded value may well be what keeps a branch's body safe."""
        tests = [around.test for around in self.around if isinstance(around, ast.If)]
        compared = (n for test in tests for n in _within(test) if isinstance(n, ast.Compare))
        return any(self._data_in(n) for n in compared if isinstance(n.ops[0], _ORDERINGS))

    def visit(self, expression: ast.expr, statement: ast.stmt) -> None:
        is_guarded = self._is_under_a_guard()
        for syntax in reversed([n for n in _within(expression) if isinstance(n, ast.expr)]):
            if not isinstance(node := self.values.of.get(syntax), Node):
                continue
            self._unread.discard(node)
            if node in self.syntax:
                continue
            self.syntax[node] = syntax
            self.guarded.update([node] if is_guarded else [])
            if node.op == "leaf" and isinstance(syntax, ast.Call):
                name = called_name(syntax, self.function.scope)
                self.data.update([node] if name in ("load", "dot") else [])
                given = map(
                    self.values.of.get, [*syntax.args, getattr(syntax.func, "value", syntax)]
                )
                self._escaping.update(value for value in given if isinstance(value, Node))
        value = self.values.of[expression]
        if isinstance(value, Node) and isinstance(statement, ast.Assign):
            while value.op in ("converted", "cast", "index"):
                value = value.args[0]
            self.names.setdefault(value, ast.unparse(statement.targets[0]))

    def _assign(self, target: ast.AST, value: object) -> None:
        super()._assign(target, value)
        if isinstance(target, ast.Name):
            self._defined.add(target.id)
            if isinstance(value, Node) and target.id in _names_read(self.function.definition):
                self._unread.add(value)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        if not self.names:
            self._note_parameters()
        for statement in statements:
            if statement in self._reach.nodes and not self._has_returned:
                super()._block([statement])
                self._has_returned |= isinstance(statement, ast.Return)

    def _compound(self, statement: ast.If | ast.For | ast.While | ast.With) -> None:
        if isinstance(statement, ast.If):
            self._branch(statement)
        elif isinstance(statement, ast.With):
            self._block(statement.body)
        else:
            self._loop(statement)

    def _loop(self, loop: ast.For | ast.While) -> None:
        """One pass stands for all, so what it carries to the next is unknown."""
        names = (n for n in _within(loop) if isinstance(n, ast.Name) and n in self._reach.nodes)
        changed = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        variables = self.values.variables
        carried = changed & self._defined
        self._unread -= {variables[name] for name in carried}
        self._forget(changed)
        if isinstance(loop, ast.For):
            variables.update({name: self.values.leaf(INTEGER) for name in assigned([loop.target])})
        self._block(loop.body)
        self._unread -= {variables[name] for name in carried}
        self._forget(changed)

    def _clamps(self, expression: ast.AST) -> bool:
        calls = (n for n in _within(expression) if isinstance(n, ast.Call))
        return any(called_name(call, self.function.scope) in _CLAMPS for call in calls)

    def _clamped_in(self, arm: Sequence[ast.stmt]) -> set[str]:
        inner = (n for statement in arm for n in _within(statement) if n in self._reach.nodes)
        clamping = (n for n in inner if isinstance(n, ast.Assign) and self._clamps(n.value))
        return assigned([target for statement in clamping for target in statement.targets])

    def _held(self, value: object) -> object:
        """A clamp that can be left out is taken to be there whenever the value needs it."""
        if not isinstance(value, Node):
            return value
        self._unread.discard(value)
        self.held.add(leaf := self.values.leaf(self.values.kind(value)))
        return leaf

    def _branch(self, statement: ast.If) -> None:
        arms = statement.body, statement.orelse
        taken, other = arms if self._decide(statement.test) else arms[::-1]
        self._block(taken)
        for name in self._clamped_in(other) - self._clamped_in(taken):
            self.values.variables[name] = self._held(self.values.variables[name])

    def _chosen_value(self, choice: ast.IfExp) -> object:
        arms = choice.body, choice.orelse
        taken, other = arms if self._decide(choice.test) else arms[::-1]
        value = self.values.evaluate(taken)
        skips_a_clamp = other in self._reach.nodes and self._clamps(other)
        return self._held(value) if skips_a_clamp and not self._clamps(taken) else value

    def _decide(self, test: ast.expr) -> bool:
        match test:
            case _ if test in self._reach.truths:
                return self._reach.truths[test]
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return not self._decide(inner)
            case ast.BoolOp(op=op, values=parts):
                return (any if isinstance(op, ast.Or) else all)(map(self._decide, parts))
        truth, value = self._agreeing(test), self.values.evaluate(test)
        if isinstance(value, Node) and value.dtype == "bool":
            self.conditions.append(value if truth else tree.apply("not", value))
        # A test that cannot be read may bound whatever it is given.
        self.held |= self._data_in(test).difference(
            tree.walk(value) if isinstance(value, Node) else ()
        )
        return truth

    def _identity(self, expression: ast.expr) -> object:
        names = (n.id for n in _within(expression) if isinstance(n, ast.Name))
        return ast.dump(expression), *map(self.values.variables.get, names)

    def _agreeing(self, test: ast.expr) -> bool:
        """A choice that agrees with the earlier ones: `MODE == 1` rules out `MODE == 2`."""
        match test:
            case ast.Compare(left, [op], [right]):
                sign = _OPPOSITES.get(type(op), type(op))
                is_direct, subject = isinstance(op, sign), self._identity(left)
                literal = self.values.evaluate(right)
                names_a_value = sign is ast.Eq and isinstance(literal, int | float | str)
                if names_a_value and subject in self._literals:
                    return (self._literals[subject] == literal) == is_direct
                holds = self._choice(test, (subject, sign, self._identity(right)))
                if names_a_value and holds:
                    self._literals[subject] = literal
                return holds == is_direct
        return self._choice(test, self._identity(test))

    def _choice(self, test: ast.expr, question: object) -> bool:
        if question not in self._decided:
            if len(self.choices) < len(self._first):
                _, answer = self._first[len(self.choices)]
            else:
                answer = (test, True) not in self._tried
            self.choices.append((test, answer))
            self._decided[question] = answer
        return self._decided[question]


def traces(reach: Reach) -> Iterator[Trace]:
    """Every path, up to a limit. Those that enter a new branch come first."""
    waiting: list[list[Choice]] = [[]]
    tried: set[Choice] = set()
    for _ in range(_MAX_PATHS):
        if not waiting:
            return
        waiting.remove(first := min(waiting, key=lambda each: tried.issuperset(each[-1:])))
        yield (trace := Trace(reach, first, tried))
        tried.update(trace.choices)
        for at, (test, answer) in list(enumerate(trace.choices))[len(first) :]:
            waiting.append([*trace.choices[:at], (test, not answer)])
