"""Whether a kernel failed to compile by a fault of its own, and not by a wrong guess of ours."""

import ast
import re
from collections.abc import Iterator

from autoselect.backends.npu import OVERFLOW
from autoselect.kernel.functions import Function, assigned, reachable
from autoselect.tools.advice.arguments import Arguments
from autoselect.tools.advice.trials import Trials
from autoselect.tools.advice.usage import names_in

# An overflow is a finding of its own, and the others say nothing of the kernel.
_NOT_ITS_FAULT = re.compile(
    rf"{re.escape(OVERFLOW)}|whose definition was not found|took longer than the limit"
    r"|extra\.(cann|ascend)|has no attribute '(cann|ascend)'"
)
_WITH_ANY_ARGUMENTS = re.compile(
    r"module 'triton[\w.]*' has no attribute|has no triton\.|is not defined|unsupported AST node"
    r"|unexpected keyword argument|missing \d+ required|missing a required argument"
    r"|positional arguments? but|too many positional arguments|multiple values for argument"
)
_WITH_ANY_TYPES = re.compile(
    r"power of 2|incompatible dimensions|[Cc]annot broadcast|cannot change total number"
    r"|exceeds triton maximum|must be of type tl.constexpr"
)
_QUOTED_LINE = re.compile(r", at `(.*)`$")


def _following(names: set[str], function: Function) -> set[str]:
    """With the constants that are worked out from them."""
    for node in ast.walk(function.definition):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            is_constant = not any(isinstance(n, ast.Call) for n in ast.walk(node.value))
            if (is_constant or "constexpr" in ast.unparse(node)) and names & names_in([node.value]):
                names = names | assigned([node])
    return names


def _lines_behind_a_guess(kernel: Function, guessed: set[str], types: set[str]) -> Iterator[str]:
    """Those in a branch that the real arguments may never take, and in the helpers it calls."""
    for function in reachable(kernel):
        own = {a.arg for a in function.definition.args.args if "constexpr" in ast.unparse(a)}
        is_given_guesses = function is not kernel and bool(guessed)
        doubted = _following(guessed | own if is_given_guesses else guessed, function)
        for node in ast.walk(function.definition):
            if not isinstance(node, ast.If | ast.IfExp):
                continue
            asks_for_a_type = types and re.search(r"type\b|\bNone\b", ast.unparse(node.test))
            if asks_for_a_type or doubted & names_in([node.test]):
                yield from function.document.lines[node.lineno - 1 : node.end_lineno]
                called = [function.calls[n] for n in ast.walk(node) if n in function.calls]
                for helper in (each for one in called for each in reachable(one)):
                    definition = helper.definition
                    yield from helper.document.lines[definition.lineno : definition.end_lineno]


def _is_its_fault(compiler: Trials, arguments: Arguments, reason: str) -> bool:
    bodies = [statement for f in reachable(compiler.kernel) for statement in f.definition.body]
    unread = compiler.guesses.keys() & names_in(bodies)
    if _NOT_ITS_FAULT.search(_QUOTED_LINE.sub("", reason)):
        return False
    if not (arguments.guessed or unread):
        return True
    constants = (arguments.guessed & compiler.usage.constexprs) | unread
    if quoted := _QUOTED_LINE.search(reason):
        doubted = _lines_behind_a_guess(compiler.kernel, constants, arguments.guessed)
        is_of_an_unread_name = unread.intersection(re.findall(r"(\w+)[(.]", quoted[1]))
        if is_of_an_unread_name or any(line.strip().startswith(quoted[1]) for line in doubted):
            return False
    is_of_known_shapes = not constants and _WITH_ANY_TYPES.search(reason)
    return bool(is_of_known_shapes or _WITH_ANY_ARGUMENTS.search(reason))


def fault(compiler: Trials, has_compiled: bool) -> str | None:
    """The reason, if there is one. Once some arguments compile, only recorded ones count."""
    for arguments, reason in compiler.failures:
        is_recorded = any(launch.calls for launch in arguments.launches)
        if (is_recorded or not has_compiled) and _is_its_fault(compiler, arguments, reason):
            return reason
    return None
