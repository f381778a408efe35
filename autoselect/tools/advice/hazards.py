"""Lines that overflow on ordinary inputs, found by evaluating them against float64.

Each loaded value is swept in turn, with the rest held at ordinary numbers. A row's sum or
maximum is treated as one element, so a softmax that subtracts its maximum is seen to be safe.
"""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from autoselect.core.dtypes import FLOATS
from autoselect.core.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.scope import JitSource
from autoselect.formula.tree import Node
from autoselect.kernel.functions import Function, Walker, parameters_of, reachable
from autoselect.kernel.values import INTEGER, Values, called_name
from autoselect.precision import overflow

_MAX_STEPS = 400
_PASSED_THROUGH = ("sum", "max", "min", "trans", "reshape", "broadcast_to", "expand_dims")
# Of the reductions, of `store` and of `where`.
_KEYWORDS = ("input", "pointer", "value", "mask", "condition", "x", "y")


@dataclass(frozen=True)
class Hazard:
    function: Function
    syntax: ast.expr
    dtype: str
    #: Whether the dtype is that of a load or an argument, and not one that the source names.
    follows_a_load: bool
    #: Such as "NaN at x=88.75, expected 1".
    example: str
    formula: Node
    #: What a step of the formula holds, for each swept input whose true result is ordinary.
    values: Callable[[Node], torch.Tensor]


class _Values(Values):
    """It also reads through reductions, and through masks that are not comparisons."""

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


class _Judge(Walker):
    def __init__(self, function: Function, dtype_of: Callable[[ast.expr | None], str]) -> None:
        super().__init__(function, _Values(function.scope))
        self._dtype_of = dtype_of
        #: Where each formula is first written, and the name that it is first given.
        self._syntax: dict[Node, ast.expr] = {}
        self._names: dict[Node, str] = {}
        #: Those that leave the arithmetic, as into a store or a matrix product.
        self._escaping: set[Node] = set()
        self._guarded: set[Node] = set()
        self._data: set[Node] = set()
        #: The steps that a swept value went through, and those in a formula that was not proved.
        self._tried: set[Node] = set()
        self._doubted: set[Node] = set()

    def _is_under_a_guard(self) -> bool:
        """A branch on a value may well be what keeps its body safe."""
        tests = [around.test for around in self.around if isinstance(around, ast.If)]
        compared = [n for test in tests for n in ast.walk(test) if isinstance(n, ast.Compare)]
        names = [n.id for c in compared for n in ast.walk(c) if isinstance(n, ast.Name)]
        known = [x for name in names if isinstance(x := self.values.variables.get(name), Node)]
        return any(self._data.intersection(tree.walk(node)) for node in known)

    def _note_parameters(self) -> None:
        """A helper's are data. A kernel's own are pointers, sizes and scales."""
        returns = (n for n in ast.walk(self.function.definition) if isinstance(n, ast.Return))
        for parameter in parameters_of(self.function.definition):
            leaf = self.values.variables[parameter.arg]
            assert isinstance(leaf, Node)
            self._names[leaf] = parameter.arg
        if any(found.value for found in returns):
            self._data.update(leaf for leaf in self._names if self.values.kind(leaf) is None)

    def visit(self, expression: ast.expr, statement: ast.stmt) -> None:
        if not self._names:
            self._note_parameters()
        is_guarded = self._is_under_a_guard()
        for syntax in reversed([n for n in ast.walk(expression) if isinstance(n, ast.expr)]):
            if not isinstance(node := self.values.of.get(syntax), Node) or node in self._syntax:
                continue
            self._syntax[node] = syntax
            self._guarded.update([node] if is_guarded else [])
            if node.op == "leaf" and isinstance(syntax, ast.Call):
                name = called_name(syntax, self.function.scope)
                self._data.update([node] if name in ("load", "dot") else [])
                given = map(
                    self.values.of.get, [*syntax.args, getattr(syntax.func, "value", syntax)]
                )
                self._escaping.update(value for value in given if isinstance(value, Node))
        value = self.values.of[expression]
        if isinstance(value, Node) and isinstance(statement, ast.Assign):
            while value.op in ("converted", "cast", "index"):
                value = value.args[0]
            self._names.setdefault(value, ast.unparse(statement.targets[0]))

    def _roots(self) -> list[Node]:
        inner = {arg for root in self._syntax for node in tree.walk(root) for arg in node.args}
        return [n for n in self._syntax if n.args and (n not in inner or n in self._escaping)]

    def _follows_a_load(self, leaf: Node) -> bool:
        """A matrix product is of the kind FLOAT, and gives float32."""
        return leaf in self._data and self.values.kind(leaf) is None

    def _leaf_dtype(self, leaf: Node) -> str:
        if self._follows_a_load(leaf):
            return self._dtype_of(self._syntax.get(leaf))
        return kind if (kind := self.values.kind(leaf)) in FLOATS else "float32"

    def _typed(self, root: Node, leaves: list[Node]) -> dict[Node, Node]:
        """Each step with its real dtype, over the leaves as inputs."""
        typed: dict[Node, tree.Operand] = {}
        for node in tree.walk(root):
            args = [typed[arg] for arg in node.args]
            if node.op == "leaf":
                dtype = self._leaf_dtype(node)
                typed[node] = tree.argument(
                    leaves.index(node), dtype if dtype in FLOATS else "float32"
                )
            elif node.op == "const":
                typed[node] = float(node.value)
            elif node.op in ("index", "converted"):
                typed[node] = args[0]
            elif node.op == "cast" and isinstance(args[0], Node):
                typed[node] = tree.cast(args[0], node.dtype)
            elif node.op == "bitcast":
                raise UnsupportedError("its bits have no meaning in float64")
            else:
                typed[node] = tree.apply(node.op, *args, value=node.value)
        return {node: found for node, found in typed.items() if isinstance(found, Node)}

    def _swept(self, root: Node, leaves: list[Node]) -> Iterator[Node]:
        """Not those in a difference with another value, which may well be its maximum."""
        paired = set()
        for node in tree.walk(root):
            sides = [{n for n in tree.walk(arg) if n.op == "leaf"} for arg in node.args]
            if node.op == "sub" and all(sides) and not sides[0] & sides[1]:
                paired |= sides[0] | sides[1]
        for leaf in leaves:
            if leaf in self._data and leaf not in paired and self._leaf_dtype(leaf) in FLOATS:
                yield leaf

    def _hazard(self, root: Node) -> Hazard | None:
        """The first in this formula. A second shows once that is mended."""
        nodes = tree.walk(root)
        leaves = [node for node in nodes if node.op == "leaf"]
        if not self._data.intersection(leaves):
            return None
        if len(nodes) > _MAX_STEPS:
            raise UnsupportedError("it has too many steps")
        typed = self._typed(root, leaves)
        for leaf in self._swept(root, leaves):
            inputs = [torch.tensor([0.75 + k % 8 / 8]) for k in range(len(leaves))]
            inputs[leaves.index(leaf)] = sweep = overflow.sweep(typed[leaf].dtype)
            wrong = overflow.fails(typed[root], inputs)
            self._tried.update(node for node in nodes if node.args and leaf in tree.walk(node))
            # A product with 0 is no fault of the line's: its other factor has overflowed truly.
            if not wrong.any() or not evaluate(typed[root], inputs, exact=True).nan_to_num().any():
                continue
            self._doubted.update(nodes)
            at = int(wrong.int().argmax())
            example = [x[at : at + 1] if x is sweep else x for x in inputs]
            written = (n for n in nodes if n in self._syntax and n in typed and n.args)
            culprit = next(n for n in written if overflow.fails(typed[n], example).any())
            if culprit in self._guarded or self._is_a_helpers_own(culprit):
                continue
            return self._told(culprit, typed, leaf, example, inputs)
        return None

    def _told(
        self,
        culprit: Node,
        typed: dict[Node, Node],
        leaf: Node,
        inputs: list[torch.Tensor],
        swept: list[torch.Tensor],
    ) -> Hazard:
        """`inputs` are the one point of `swept` that is shown."""
        formula = typed[culprit]
        got, expected = (float(evaluate(formula, inputs, exact)) for exact in (False, True))
        name = self._names.get(leaf) or ast.unparse(self._syntax[leaf])[:40]
        given = float(evaluate(typed[leaf], inputs))
        example = f"{got:g} at {name}={given:g}, expected {expected:.4g}".replace("nan ", "NaN ", 1)
        # The step that overflows comes before any division, which Triton widens.
        first = next(
            n for n in tree.walk(formula) if n.args and not evaluate(n, inputs).isfinite().all()
        )
        is_cast = any(node.op == "cast" and leaf in node.args for node in tree.walk(culprit))
        is_ordinary = overflow.is_ordinary(formula, swept)

        def values(step: Node) -> torch.Tensor:
            held = evaluate(typed.get(step, step), swept)
            return held.expand_as(is_ordinary)[is_ordinary]

        return Hazard(
            function=self.function,
            syntax=self._syntax[culprit],
            dtype=first.dtype,
            follows_a_load=self._follows_a_load(leaf) and not is_cast,
            example=example,
            formula=culprit,
            values=values,
        )

    def _is_a_helpers_own(self, culprit: Node) -> bool:
        """That is told at the helper's line."""
        called = getattr(self._syntax[culprit], "func", None)
        return called is not None and isinstance(self.values.of.get(called), JitSource)

    def hazards(self) -> list[Hazard]:
        self.walk()
        found = {}
        for root in self._roots():
            try:
                if hazard := self._hazard(root):
                    found[hazard.syntax] = hazard
            except UnsupportedError:  # Such as integer arithmetic.
                self._doubted.update(tree.walk(root))
        return list(found.values())

    def unproved_helpers(self) -> Iterator[Function]:
        """Not one whose argument is bounded here, or whose bad results are masked."""
        for call, helper in self.function.calls.items():
            result = self.values.of.get(call)
            if not isinstance(result, Node) or result not in self._tried - self._doubted:
                yield helper


def find_hazards(kernel: Function, dtype_of: Callable[[ast.expr | None], str]) -> Iterator[Hazard]:
    """In its helpers too. `dtype_of` gives a load's dtype, or with None a helper's argument's."""
    unproved = {kernel}
    for function in reachable(kernel):
        if function in unproved:
            judge = _Judge(function, dtype_of)
            yield from judge.hazards()
            unproved.update(judge.unproved_helpers())
