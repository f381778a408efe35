"""An imported jit function: reading it with its helpers, and building edited copies."""

import ast
import importlib
import linecache
from collections.abc import Mapping, Sequence
from typing import Any

import triton

from autoselect.backends.triton_source import define
from autoselect.core.triton_internals import compiler_flags, source_text
from autoselect.formula.scope import JitSource, LiveScope, jit_source
from autoselect.kernel.document import Document
from autoselect.kernel.functions import Function, helper_calls, reachable
from autoselect.kernel.rewrites import Rewrite

_JIT_OPTIONS = (
    "do_not_specialize",
    "do_not_specialize_on_alignment",
    "debug",
    "noinline",
    "launch_metadata",
)


def _scope(function: Function | JitSource) -> LiveScope:
    assert isinstance(function.scope, LiveScope)
    return function.scope


def _locate(source: JitSource, documents: dict[str, Document]) -> Function:
    """In its file, so that lines and patches are the user's; on its own if the file has changed."""
    jit = _scope(source).jit
    code = jit.fn.__code__
    try:
        if code.co_filename not in documents:
            text = "".join(linecache.getlines(code.co_filename, jit.fn.__globals__))
            documents[code.co_filename] = Document(code.co_filename, text)
        document = documents[code.co_filename]
        for found in document.functions:
            first = min([found.lineno, *(d.lineno for d in found.decorator_list)])
            if (
                first == code.co_firstlineno
                and list(map(ast.dump, found.body[1:]))
                == list(map(ast.dump, source.definition.body[1:]))
                and found.name == source.definition.name
            ):
                return Function(document, found, source.scope)
    except SyntaxError:
        pass
    alone = Document(f"<{code.co_name}>", source_text(jit))
    return Function(alone, alone.functions[0], source.scope)


def read_kernel(jit: Any) -> list[Function]:
    """The kernel first, then every jit helper that it reaches."""
    documents: dict[str, Document] = {}
    functions: dict[Any, Function] = {}

    def read(source: JitSource) -> Function:
        identity = _scope(source).jit.fn
        if identity not in functions:
            functions[identity] = function = _locate(source, documents)
            function.calls.update({call: read(helper) for call, helper in helper_calls(function)})
        return functions[identity]

    return reachable(read(jit_source(jit)))


def _copy(
    function: Function, rewrite: Rewrite | None, copies: Mapping[Function, Any], suffix: str
) -> Any:
    document, original = function.document, _scope(function).jit
    names = dict(_scope(function).names)
    for name, value in rewrite.imports.items() if rewrite else ():
        names[name] = importlib.import_module(value) if isinstance(value, str) else value
    for name, source in rewrite.helpers.items() if rewrite else ():
        names[name] = triton.jit(define(source, name, names))

    edited = ast.parse(document.edited(rewrite.edits if rewrite else []))
    definitions = [node for node in ast.walk(edited) if isinstance(node, ast.FunctionDef)]
    definition = definitions[document.functions.index(function.definition)]
    # Under a new name, or it would share the original's compiled kernels.
    definition.name, definition.decorator_list = f"{definition.name}_{suffix}", []
    renamed = {
        ast.unparse(call.func): copies[f] for call, f in function.calls.items() if f in copies
    }
    for call in (node for node in ast.walk(definition) if isinstance(node, ast.Call)):
        if (spelling := ast.unparse(call.func)) in renamed:
            call.func = ast.Name(f"{spelling.replace('.', '_')}_{suffix}", ast.Load())
            names[call.func.id] = renamed[spelling]
    copy = define(f"{ast.unparse(definition)}\n", definition.name, names)
    copy.__annotations__ = original.fn.__annotations__
    options = {name: value for name in _JIT_OPTIONS if (value := getattr(original, name, None))}
    return triton.jit(**options, **compiler_flags(original))(copy)


def build(
    functions: Sequence[Function], rewrites: Mapping[Document, Rewrite], suffix: str = "selected"
) -> Any:
    """A new kernel with the edits made. The user's objects are not touched."""
    copies: dict[Function, Any] = {}
    for function in reversed(functions):
        rewrite = rewrites.get(function.document)
        start, end = function.document.span(function.definition)
        is_edited = rewrite and any(start <= edit.span[0] < end for edit in rewrite.edits)
        if is_edited or any(helper in copies for helper in function.calls.values()):
            copies[function] = _copy(function, rewrite, copies, suffix)
    return copies[functions[0]]
