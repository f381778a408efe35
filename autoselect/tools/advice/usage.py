"""What a kernel's body shows of its parameters: which are pointers, integers, flags and sizes."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from autoselect.formula.scope import resolve
from autoselect.kernel.functions import Function, parameters_of
from autoselect.kernel.values import INTEGER, called_name, named_kind
from autoselect.tools.advice import stated

_ON_INTEGERS = (ast.FloorDiv, ast.Mod, ast.LShift, ast.RShift, ast.BitAnd, ast.BitOr, ast.BitXor)
_COUNTING = ("range", "static_range", "arange", "cdiv")
_SHAPING = ("arange", "zeros", "full", "reshape", "broadcast_to", "make_block_ptr")
# Their result has the type of their last arguments.
_PASSING_ON = ("where", "minimum", "maximum", "min", "max", "sum", "get_element", "multiple_of")


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name)}


def _terms(expression: ast.expr) -> Iterator[ast.expr]:
    """Those that could be the pointer in an address."""
    match expression:
        case ast.BinOp(left=left, op=ast.Add(), right=right) | ast.IfExp(body=left, orelse=right):
            yield from (*_terms(left), *_terms(right))
        case ast.BinOp(left=inner, op=ast.Sub()) | ast.Subscript(value=inner):
            yield from _terms(inner)
        case ast.Call(func=ast.Attribute(attr="make_block_ptr" | "advance" | "multiple_of")):
            yield from _terms([*expression.args, *(k.value for k in expression.keywords)][0])
        case _:
            yield expression


class Usage:
    def __init__(self, function: Function, callers: tuple[Function, ...] = ()) -> None:
        self._function = function
        self._nodes = [n for part in function.definition.body for n in ast.walk(part)]
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        parameters = parameters_of(function.definition)
        self.parameters = [parameter.arg for parameter in parameters]
        self.constexprs = {p.arg for p in parameters if "constexpr" in ast.unparse(p)}
        self.defaults = stated.from_defaults(function)
        self.annotated = stated.from_annotations(function)
        self.commented = stated.from_comments(function)
        self.unspecialised = stated.unspecialised(function)
        self._helpers = {
            call: Usage(helper, (*callers, function))
            for call, helper in function.calls.items()
            if helper not in (*callers, function) and len(callers) < 4
        }
        self._values: dict[str, list[ast.expr]] = defaultdict(list)
        for node in self._nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, node.value)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._values[target.id].append(value)
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)

    def _name(self, call: ast.Call) -> str:
        return called_name(call, self._function.scope) or getattr(call.func, "id", "")

    def _arguments(self, names: Iterable[str]) -> list[ast.expr]:
        calls = [call for call in self._calls if self._name(call) in names]
        return [x for call in calls for x in (*call.args, *(k.value for k in call.keywords))]

    def _passed_as(self, role: str) -> list[ast.expr]:
        """The arguments that have this role in a helper."""
        found = []
        for call, usage in self._helpers.items():
            given = dict(zip(usage.parameters, call.args, strict=False))
            given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
            found += [value for name, value in given.items() if name in getattr(usage, role)]
        return found

    def _address(self, call: ast.Call) -> ast.expr | None:
        name = self._name(call)
        given = [*call.args, *(k.value for k in call.keywords if k.arg in ("pointer", "base"))]
        reaches_memory = name in ("load", "store", "make_block_ptr") or name.startswith("atomic_")
        return given[0] if given and reaches_memory else None

    @functools.cached_property
    def _addresses(self) -> list[ast.expr]:
        return [*filter(None, map(self._address, self._calls)), *self._passed_as("pointers")]

    @functools.cached_property
    def _numbers(self) -> set[str]:
        operands: list[ast.expr] = self._arguments(_COUNTING)
        for node in self._nodes:
            if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Add | ast.Sub):
                operands += [node.left, node.right]
            elif isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
                operands += [node.left, *node.comparators]
        terms = (term for operand in operands for term in _terms(operand))
        return self.constexprs | {term.id for term in terms if isinstance(term, ast.Name)}

    def bases(self, address: ast.expr, seen: frozenset[str] = frozenset()) -> set[str]:
        """The parameters that an address starts from."""
        names = [term.id for term in _terms(address) if isinstance(term, ast.Name)]
        for name in sorted(names, key=lambda name: "ptr" not in name.lower()):
            if name in self.parameters and name not in self._numbers:
                return {name}
            values = [] if name in seen or name in self.parameters else self._values[name]
            if found := {base for value in values for base in self.bases(value, seen | {name})}:
                return found
        return set()

    @functools.cached_property
    def pointers(self) -> set[str]:
        attributes = [node for node in self._nodes if isinstance(node, ast.Attribute)]
        typed = [node.value for node in attributes if node.attr == "element_ty"]
        owners = [node.value for node in typed if isinstance(node, ast.Attribute)]
        return {base for address in (*self._addresses, *owners) for base in self.bases(address)}

    def _same_type(self, expression: ast.expr) -> list[ast.expr]:
        """The parts that are integers if the whole is."""
        match expression:
            case ast.BinOp(left=left, op=op, right=right) if not isinstance(op, ast.Div):
                return [left, right]
            case ast.UnaryOp(operand=inner) | ast.Subscript(value=inner):
                return [inner]
            case ast.Name(id=name):
                return self._values[name]
            case ast.Call(args=args) if self._name(expression) in _PASSING_ON:
                return args[1:] if self._name(expression) == "where" else args
        return []

    def _integer_casts(self) -> Iterator[ast.expr]:
        """To a pointer, or of a load itself. A computed float is cast too, as in quantising."""
        for call in self._calls:
            kinds = [named_kind(resolve(argument, self._function.scope)) for argument in call.args]
            inner = getattr(call.func, "value", None)
            if INTEGER in kinds and isinstance(inner, ast.Call) and self._name(inner) == "load":
                yield inner
            if inner and "pointer_type(" in "".join(map(ast.unparse, call.args)):
                yield inner

    @functools.cached_property
    def _integer_syntax(self) -> set[ast.expr]:
        pending = [*self._addresses, *self._arguments(_COUNTING), *self._integer_casts()]
        pending += [n for n in self._nodes if isinstance(getattr(n, "op", 0), _ON_INTEGERS)]  # type: ignore[misc]
        pending += self._passed_as("integers")
        found: set[ast.expr] = set()
        while pending:
            if (expression := pending.pop()) not in found:
                found.add(expression)
                pending += self._same_type(expression)
        return found

    @functools.cached_property
    def integers(self) -> set[str]:
        return {node.id for node in self._integer_syntax if isinstance(node, ast.Name)}

    @functools.cached_property
    def integer_pointers(self) -> set[str]:
        calls = [node for node in self._integer_syntax if isinstance(node, ast.Call)]
        loads = [call for call in calls if self._name(call) == "load"]
        addresses = [*filter(None, map(self._address, loads)), *self._passed_as("integer_pointers")]
        return {base for address in addresses for base in self.bases(address)}

    @functools.cached_property
    def sizes(self) -> set[str]:
        """The constexprs that the size of a tile depends on."""
        names = names_in([*self._arguments(_SHAPING), *self._passed_as("sizes")])
        return (names | names_in(v for name in names for v in self._values[name])) & self.constexprs

    @functools.cached_property
    def lane_counts(self) -> set[str]:
        """The bounds of a `tl.arange`, which can only be integers."""
        given = [*self._arguments(["arange"]), *self._passed_as("lane_counts")]
        return {bound.id for bound in given if isinstance(bound, ast.Name)}

    @functools.cached_property
    def unrolled(self) -> set[str]:
        return names_in([*self._arguments(["static_range"]), *self._passed_as("unrolled")])

    @functools.cached_property
    def flags(self) -> set[str]:
        tests = [node.test for node in self._nodes if isinstance(node, ast.If | ast.IfExp)]
        tests += [k.value for call in self._calls for k in call.keywords if k.arg == "reverse"]
        tests, found = tests + self._passed_as("flags"), set()
        while tests:
            match tests.pop():
                case ast.Name(id=name):
                    found.add(name)
                case ast.BoolOp(values=values):
                    tests += values
                case ast.UnaryOp(op=ast.Not(), operand=inner):
                    tests.append(inner)
        return found - self.sizes

    @functools.cached_property
    def flags_of_helpers(self) -> set[str]:
        return names_in(self._passed_as("flags"))

    @functools.cached_property
    def makes_pointers(self) -> bool:
        is_own = any(self._name(call) == "pointer_type" for call in self._calls)
        return is_own or any(usage.makes_pointers for usage in self._helpers.values())

    @functools.cached_property
    def dtypes(self) -> set[str]:
        given = [k.value for call in self._calls for k in call.keywords if k.arg == "dtype"]
        given += [call.args[-1] for call in self._calls if self._name(call) == "to" and call.args]
        return {x.id for x in (*given, *self._passed_as("dtypes")) if isinstance(x, ast.Name)}

    @functools.cached_property
    def precisions(self) -> set[str]:
        given = [k.value for c in self._calls for k in c.keywords if k.arg == "input_precision"]
        return names_in([*given, *self._passed_as("precisions")])

    def _is_a_range(self, index: ast.expr, seen: frozenset[str] = frozenset()) -> bool:
        names = names_in([index]) - seen
        values = (value for name in names for value in self._values[name])
        is_own = "arange(" in ast.unparse(index)
        return is_own or any(self._is_a_range(value, seen | names) for value in values)

    def _runs_along_a_row(self, index: ast.expr, product: ast.expr) -> bool:
        if not self.has_matrices:
            return self._is_a_range(index)
        # Beside matrices there may be a vector, such as a row at `start + columns * stride`.
        named = (v for each in self._addresses for v in self._values[getattr(each, "id", "")])
        is_whole_offset = any(
            isinstance(a, ast.BinOp) and a.right is product and not self._is_a_range(a.left)
            for a in (*self._addresses, *named)
        )
        is_a_vector = is_whole_offset and isinstance(index, ast.Name) and self._is_a_range(index)
        return is_a_vector or "[None, :]" in ast.unparse(index)

    @functools.cached_property
    def unit_strides(self) -> set[str]:
        """Those of the last dimension. They are mostly 1, which a launch compiles in."""
        products = [n for n in self._nodes if isinstance(n, ast.BinOp) and type(n.op) is ast.Mult]
        pairs = [(n, a, b) for n in products for a, b in ((n.left, n.right), (n.right, n.left))]
        along = {a for product, a, index in pairs if self._runs_along_a_row(index, product)}
        names = [node for node in self._nodes if isinstance(node, ast.Name)]
        # Whatever its name, an integer that does nothing else is a stride too.
        only = self.integers - {node.id for node in names if node not in along}
        found = {node.id for node in names if node in along}
        return {name for name in found if "stride" in name.lower() or name in only}

    def compared_with(self, name: str) -> list[object]:
        """The literals that a branch tests it against."""
        pairs = [(n.left, n) for n in self._nodes if isinstance(n, ast.Compare)]
        tests = [n for left, n in pairs if getattr(left, "id", 0) == name]
        equal = [n.comparators[0] for n in tests if isinstance(n.ops[0], ast.Eq | ast.In)]
        return [c.value for n in equal for c in ast.walk(n) if isinstance(c, ast.Constant)]

    @functools.cached_property
    def has_matrices(self) -> bool:
        indices = [n.slice for n in self._nodes if isinstance(n, ast.Subscript)]
        is_own = any(isinstance(index, ast.Tuple) for index in indices)
        is_own = is_own or bool(self._arguments(("make_block_ptr", "dot", "reshape")))
        return is_own or any(usage.has_matrices for usage in self._helpers.values())
