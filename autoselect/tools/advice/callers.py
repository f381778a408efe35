"""The callers that cannot be read in full, and the signs that a tensor of theirs is no float."""

import ast
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import IntEnum

from autoselect.formula.scope import UNKNOWN, JitSource, resolve
from autoselect.kernel.document import Document
from autoselect.kernel.functions import Function, assigned, parameters_of
from autoselect.tools.advice import stated
from autoselect.tools.advice.files import FileScope

# In any name or string, and as a whole attribute: `FP8_TYPE`, `torch.int8`, `x.long()`.
_IN_A_WORD = re.compile(r"(?i)int\d|f(loat|p)[48]|e4m3|e5m2")
_ATTRIBUTES = re.compile(r"int|long|short|char|byte|bool|arange|randint|arg(max|min|sort)")


class Unread(IntEnum):
    """What is known of the callers other than plain launches and direct calls."""

    NONE = 0
    #: There are some, so every type is a guess.
    SOME = 1
    #: And they may give what `--dtype` cannot state.
    DOUBTFUL = 2


def _names_another_type(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr=word):
            return bool(_IN_A_WORD.search(word) or _ATTRIBUTES.fullmatch(word))
        case ast.Name(id=word) | ast.Constant(value=str(word)):
            return " " not in word and bool(_IN_A_WORD.search(word))
    return False


def _in_scope(scope: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, ast.FunctionDef):
            yield from _in_scope(child)


@functools.lru_cache(maxsize=2**16)
def around(node: ast.AST, document: Document) -> list[ast.FunctionDef]:
    """The outermost first."""
    line = getattr(node, "lineno", 0)
    found = (f for f in document.functions if f.lineno <= line <= (f.end_lineno or 0))
    return sorted(found, key=lambda function: function.lineno)


@functools.lru_cache(maxsize=1024)
def _bindings(scope: ast.AST) -> dict[str, list[ast.AST]]:
    """What each name or attribute is set to in it."""
    found: dict[str, list[ast.AST]] = {}
    for node in _in_scope(scope):
        if isinstance(node, ast.FunctionDef):
            found.setdefault(node.name, []).append(node)
        elif value := getattr(node, "iter", None) or getattr(node, "value", None):
            targets = getattr(node, "targets", [getattr(node, "target", ast.Pass())])
            for part in (part for target in targets for part in ast.walk(target)):
                if isinstance(part, ast.Name | ast.Attribute):
                    found.setdefault(_word(part), []).append(value)
    return found


def _word(name: ast.Name | ast.Attribute) -> str:
    return name.id if isinstance(name, ast.Name) else name.attr


@functools.lru_cache(maxsize=2**16)
def _sources(name: ast.Name | ast.Attribute, document: Document) -> list[ast.AST]:
    """Whatever in the file may give it its value."""
    spelled, functions = _word(name), around(name, document)
    scopes = [document.module, *(functions if isinstance(name, ast.Name) else document.functions)]
    found = [value for scope in scopes for value in _bindings(scope).get(spelled, ())]
    for function in functions if isinstance(name, ast.Name) else ():
        if spelled in (parameter.arg for parameter in parameters_of(function)):
            found.append(function.args)
            for call in stated.calls_in(document):
                if function.name == getattr(call.func, "id", getattr(call.func, "attr", None)):
                    found += [*call.args, *call.keywords]
    return found


def _is_jit(node: ast.AST) -> bool:
    return any("jit" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))


@functools.lru_cache(maxsize=2**16)
def _words_in_host_code(node: ast.AST) -> list[ast.AST]:
    """Without kernels, whose own integers say nothing of their arguments."""
    if _is_jit(node):
        return []
    own = [node] if isinstance(node, ast.Name | ast.Attribute | ast.Constant) else []
    children = ast.iter_child_nodes(node)
    return [*own, *(word for child in children for word in _words_in_host_code(child))]


@functools.lru_cache(maxsize=1024)
def may_be_no_float(expression: ast.AST, document: Document) -> bool:
    """Whether something that it is made from names an integer or an 8-bit float."""
    waiting, seen = [expression], set[object]()
    while waiting:
        for node in _words_in_host_code(waiting.pop()):
            if _names_another_type(node):
                return True
            if isinstance(node, ast.Name | ast.Attribute):
                place = (type(node), _word(node), *around(node, document))
                waiting += [] if place in seen else _sources(node, document)
                seen.add(place)
    return False


def doubted(
    kernel: Function, call: ast.Call, names: Iterable[str], document: Document
) -> frozenset[str]:
    """Those of these arguments that this launch may give as something other than a float."""
    given = stated.bound(kernel, call)
    spread = [k.value for k in call.keywords if not k.arg]
    spread += call.args if any(isinstance(a, ast.Starred) for a in call.args) else []
    return frozenset(
        name
        for name in names
        if any(may_be_no_float(e, document) for e in ([given[name]] if name in given else spread))
    )


def _meant(node: ast.Name | ast.Attribute, scope: FileScope) -> list[object]:
    if isinstance(node, ast.Attribute):
        found = resolve(node, scope)  # It is unknown for such as `self.kernel`.
        return scope.meanings(node.attr) if found is UNKNOWN else [found]
    meanings = scope.meanings(node.id)
    if any(isinstance(meaning, JitSource) for meaning in meanings):
        for function in around(node, scope.document):
            if node.id in assigned(function.body) | {p.arg for p in parameters_of(function)}:
                return []
    return meanings


def launches_elsewhere(
    functions: Sequence[Function], scope: FileScope
) -> Iterator[tuple[Function, ast.Call]]:
    """Each `kernel[grid](...)` or `module.kernel[grid](...)` of a kernel that this file imports."""
    by_definition = {f.definition: f for f in functions if f.document is not scope.document}
    for call in stated.calls_in(scope.document):
        named = call.func.value if isinstance(call.func, ast.Subscript) else None
        if isinstance(named, ast.Name | ast.Attribute):
            if isinstance(named, ast.Attribute) and resolve(named, scope) is UNKNOWN:
                continue
            for meaning in _meant(named, scope):
                if isinstance(meaning, JitSource) and meaning.definition in by_definition:
                    yield by_definition[meaning.definition], call


def unread(
    functions: Sequence[Function], scopes: Iterable[FileScope], elsewhere: Collection[ast.Call]
) -> dict[Function, Unread]:
    """By each mention of a function that is neither a launch that was read nor a direct call."""
    by_definition = {function.definition: function for function in functions}
    read: set[ast.AST] = {call.func for function in functions for call in function.calls}
    launches = [*elsewhere, *(call for f in functions for call in stated.launch_calls(f))]
    read |= {call.func.value for call in launches if isinstance(call.func, ast.Subscript)}
    known, found = {function.definition.name for function in functions}, dict[Function, Unread]()
    for scope in scopes:
        module = scope.document.module
        nodes = list(ast.walk(module))
        names = known | {n.asname for n in nodes if isinstance(n, ast.alias) and n.name in known}
        for node in nodes:
            if not isinstance(node, ast.Name | ast.Attribute) or node in read:
                continue
            if _word(node) not in names:
                continue
            for meaning in _meant(node, scope):
                if isinstance(meaning, JitSource) and (f := by_definition.get(meaning.definition)):
                    context = next(iter(around(node, scope.document)), module)
                    if found.get(f) is not Unread.DOUBTFUL:
                        is_doubtful = _is_jit(context) or may_be_no_float(context, scope.document)
                        found[f] = Unread.DOUBTFUL if is_doubtful else Unread.SOME
    return found
