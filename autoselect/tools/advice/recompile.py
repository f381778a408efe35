"""The `recompile` findings: constexprs that change from launch to launch, and need not be any."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence

from autoselect.formula.scope import KEEP_COMMENT, resolve
from autoselect.kernel.flags import constexprs_of
from autoselect.kernel.functions import Function, parameters_of
from autoselect.tools.advice import launch_calls
from autoselect.tools.advice.files import shown
from autoselect.tools.advice.findings import Finding, Request
from autoselect.tools.advice.launches import Launch
from autoselect.tools.advice.usage import names_in

_LEAST_VALUES = 3
_MAX_LISTED = 6
_FOLDED = ("cdiv", "min", "max", "int", "float", "next_power_of_2", "constexpr")
_GIVE_VARIABLES = ("program_id", "num_programs", "arange", "load")
_TAKE_VARIABLES = (
    *("load", "store", "advance", "range", "where", "minimum", "maximum", "min", "max", "cdiv"),
    *("sqrt", "rsqrt", "exp", "log"),
)


def _called(call: ast.Call, function: Function) -> str:
    own = getattr(call.func, "attr", getattr(call.func, "id", ""))
    return str(getattr(resolve(call.func, function.scope), "leaf", own))


def _must_be_constant(call: ast.Call, function: Function) -> list[ast.expr]:
    """Any argument of a function that is not known to take variables."""
    name, keywords = _called(call, function), call.keywords
    if name == "make_block_ptr":
        return [*call.args[4:], *(k.value for k in keywords if k.arg in ("block_shape", "order"))]
    if name in _TAKE_VARIABLES or name.startswith("atomic_"):
        return [k.value for k in keywords if k.arg in ("num_stages", "loop_unroll_factor")]
    return [*call.args, *(keyword.value for keyword in keywords)]


def _is_needed(name: str, function: Function, callers: tuple[Function, ...] = ()) -> bool:
    """Whether the compiler may need its value: for a tile, an unrolled loop or a branch."""
    nodes = [node for part in function.definition.body for node in ast.walk(part)]
    variables = {p.arg for p in parameters_of(function.definition)}
    variables -= {name, *constexprs_of(function.definition)}
    derived = {name}

    def follows(expression: ast.expr) -> bool:
        """Whether it may be a constant that is computed from this one."""
        if isinstance(expression, ast.Tuple | ast.List | ast.BoolOp):
            parts = ast.iter_child_nodes(expression)
            return any(follows(part) for part in parts if isinstance(part, ast.expr))
        calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
        is_folded = all(c in function.calls or _called(c, function) in _FOLDED for c in calls)
        names = names_in([expression])
        return is_folded and bool(names & derived) and not names & variables

    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        match node:
            case ast.AnnAssign(annotation=kind, value=ast.expr() as value):
                if "constexpr" in ast.unparse(kind) and derived & names_in([value]):
                    return True
            case ast.Assign(targets=targets, value=value) if follows(value):
                derived |= names_in(targets)
            case ast.Assign(targets=targets, value=value):
                calls = (_called(c, function) for c in ast.walk(value) if isinstance(c, ast.Call))
                if names_in([value]) & variables or {*calls} & {*_GIVE_VARIABLES}:
                    variables |= names_in(targets) - derived
            case ast.For(target=target):
                variables |= names_in([target])
    for node in nodes:
        if isinstance(node, ast.If | ast.IfExp) and follows(node.test):
            return True
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and follows(node):
            return True  # A tensor has no `**`.
        if isinstance(node, ast.Call) and (helper := function.calls.get(node)):
            own = [parameter.arg for parameter in parameters_of(helper.definition)]
            given = [*zip(own, node.args, strict=False), *((k.arg, k.value) for k in node.keywords)]
            for inner in (str(inner) for inner, value in given if follows(value)):
                is_declared = inner in constexprs_of(helper.definition)
                if (
                    is_declared
                    or helper in callers
                    or _is_needed(inner, helper, (*callers, helper))
                ):
                    return True
        elif isinstance(node, ast.Call) and any(map(follows, _must_be_constant(node, function))):
            return True
    return False


def _values_seen(name: str, launches: Sequence[Launch], others: set[str]) -> list[float]:
    """The most that it took between launches with the same types and the same `others`."""
    groups: dict[str, set[float]] = defaultdict(set)
    for launch in launches:
        value = launch.stated.get(name)
        if isinstance(value, int | float) and not isinstance(value, bool):
            alike = (
                (key, repr(each))
                for key, each in launch.stated.items()
                if key in others or not isinstance(each, int | float)
            )
            groups[repr(sorted(alike))].add(value)
    return max(map(sorted, groups.values()), key=len, default=[])


def _reasons(kernel: Function, request: Request) -> Iterator[tuple[ast.arg, str, int]]:
    """Each parameter, how it varies, and the number of its values."""
    calls, launches = launch_calls.calls_of(kernel, request), launch_calls.recorded(kernel, request)
    constexprs = constexprs_of(kernel.definition)
    by_batch = {name for call in calls for name in call.by_batch}
    for parameter in parameters_of(kernel.definition):
        name = parameter.arg
        seen = _values_seen(name, launches, constexprs - by_batch - {name})
        is_varied = len(seen) >= _LEAST_VALUES
        if name not in constexprs or not (is_varied or name in by_batch):
            continue
        if _is_needed(name, kernel):
            continue
        if is_varied:
            listed = ", ".join(
                [*map(str, seen[:_MAX_LISTED]), *["..."] * (len(seen) > _MAX_LISTED)]
            )
            reason = f"took {len(seen)} values in the recorded launches ({listed})"
        else:
            call = next(call for call in calls if name in call.by_batch)
            place = f"{shown(call.file)}:{call.line}"
            reason = f"follows the batch or sequence (`{call.by_batch[name]}` at {place})"
        yield parameter, f"`{name}` {reason}", max(len(seen), 1)


def findings(kernel: Function, request: Request) -> Iterator[Finding]:
    """One for the kernel, since it stops recompiling only once all of them are variables."""
    document = kernel.document
    found = list(_reasons(kernel, request))
    is_kept = [bool(KEEP_COMMENT.search(document.comments.get(p.lineno, ""))) for p, _, _ in found]
    wanted = [each for each, kept in zip(found, is_kept, strict=True) if not kept]
    if found:
        parameters, reasons, counts = zip(*(wanted or found), strict=True)
        lines = sorted({parameter.lineno for parameter in parameters})
        sketch = "\n".join(document.lines[line - 1].strip() for line in lines)
        for parameter in parameters:
            sketch = sketch.replace(document.text[slice(*document.span(parameter))], parameter.arg)
        yield Finding(
            "recompile",
            document.path,
            lines[0],
            f"the constexpr {' and '.join(reasons)}, so each new value compiles the kernel again. "
            f"{'They size' if reasons[1:] else 'It sizes'} no tile: drop `tl.constexpr`",
            size=max(counts),
            is_minor=not wanted,
            sketch=sketch,
        )
