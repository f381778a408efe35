"""Real jit functions for the compiler, made from source. No statement of the file is run."""

import ast
import contextlib
import importlib
import linecache
import types
from collections.abc import Iterator, Mapping
from typing import Any

import triton
import triton.language as tl

from autoselect.backends.targets.work import SourceFile
from autoselect.core.digest import digest
from autoselect.core.errors import CompileError
from autoselect.core.triton_internals import has_ascend_backend
from autoselect.formula.scope import UNKNOWN, JitSource, TritonName
from autoselect.kernel.functions import assigned, parameters_of
from autoselect.tools.advice.files import FileScope, Module, constant
from autoselect.tools.advice.usage import names_in


def tritons_own(name: TritonName) -> Any:
    """Raises CompileError if this release of Triton lacks it."""
    found: Any = triton
    # Later releases of triton-ascend rename this package.
    for path in (name.path, name.path.replace("extra.cann", "extra.ascend")):
        with contextlib.suppress(ImportError, AttributeError):
            found = triton
            for part in path.split(".")[1:]:
                own = getattr(found, part, None)
                found = importlib.import_module(f"{found.__name__}.{part}") if own is None else own
            return found
    release = "triton-ascend" if has_ascend_backend() else "Triton"
    raise CompileError(f"{release} {triton.__version__} has no {name.path}")


def _free_names(definition: ast.FunctionDef) -> Iterator[tuple[ast.Name, ast.AST]]:
    local = assigned(definition.body) | {p.arg for p in parameters_of(definition)}
    for part in (*definition.args.defaults, *definition.body):
        for parent in ast.walk(ast.Expr(part)):  # type: ignore[arg-type]
            for node in ast.iter_child_nodes(parent):
                if isinstance(node, ast.Name) and node.id not in local:
                    yield node, parent


def _unread(name: str) -> types.ModuleType:
    """Stands for anything, with any attributes."""
    if name.startswith("__"):
        raise AttributeError(name)
    module = types.ModuleType(name)
    vars(module)["__getattr__"] = _unread
    return module


class Builder:
    """`given` is what the user says of names. `guesses` collects what had to be guessed."""

    def __init__(self, given: Mapping[str, object], extra: Mapping[str, Any]) -> None:
        self._given, self._extra = given, extra
        self._built: dict[JitSource, Any] = {}
        self.guesses: dict[str, str] = {}
        #: By the name that the compiler knows each under.
        self.files: dict[str, SourceFile] = {}

    def real(self, meaning: object) -> Any:
        if isinstance(meaning, TritonName):
            return tritons_own(meaning)
        return self.jit(meaning) if isinstance(meaning, JitSource) else meaning

    def _guess(self, name: str, scope: FileScope, is_called: bool) -> object:
        """The last of its meanings, which is mostly the plain `else`. Or else by its name."""
        known = [found for found in scope.meanings(name) if found not in (UNKNOWN, None)]
        if not known and is_called and not hasattr(tl, name):
            raise CompileError(f"it calls {name}, whose definition was not found")
        of_triton = TritonName(f"triton.language.{name}")
        guess = known[-1] if known else of_triton if is_called else 1
        definition = getattr(guess, "definition", None)
        self.guesses[name] = str(definition.name if definition else getattr(guess, "path", guess))
        return guess

    def _global(self, name: ast.Name, parent: ast.AST, scope: FileScope, held: Any) -> Any:
        meaning = scope.lookup(name.id)
        if meaning is UNKNOWN:
            is_called = isinstance(parent, ast.Call) and parent.func is name
            given = self._given.get(name.id, UNKNOWN)
            meaning = self._guess(name.id, scope, is_called) if given is UNKNOWN else given
        if isinstance(meaning, Module) and isinstance(parent, ast.Attribute):
            module = held or types.ModuleType(name.id)
            setattr(module, parent.attr, self._as_global(getattr(meaning, parent.attr)))
            return module
        return self._as_global(meaning)

    def _as_global(self, meaning: object) -> Any:
        is_plain = isinstance(meaning, int | float | str | tuple | None)
        return tl.constexpr(meaning) if is_plain else self.real(meaning)

    def _function(self, definition: ast.FunctionDef, scope: FileScope) -> types.FunctionType:
        """It has the right name, parameters and place. Triton reads its body from the text."""
        document = scope.document
        filename = f"<autoselect-{digest(document.path, document.text)}>"
        lines = [line.rstrip("\r\n") + "\n" for line in document.lines]
        linecache.cache[filename] = (len(document.text), None, lines, filename)
        self.files[filename] = SourceFile(document.path, document.fallback_lines)
        parameters = parameters_of(definition)
        header = f"def {definition.name}({', '.join(p.arg for p in parameters)}): pass"
        module = compile("\n" * (definition.lineno - 1) + header, filename, "exec")
        code = next(c for c in module.co_consts if isinstance(c, types.CodeType))
        defaults = tuple(self.real(constant(d, scope)) for d in definition.args.defaults)
        function = types.FunctionType(code, {"__name__": "autoselect.advised"}, None, defaults)
        annotated = {p.arg: p.annotation for p in parameters if p.annotation}
        function.__annotations__ = {name: ast.unparse(a) for name, a in annotated.items()}
        return function

    def _in_annotations(self, definition: ast.FunctionDef, scope: FileScope) -> dict[str, Any]:
        """Triton looks these up, and needs nothing of such as `torch.Tensor`."""
        annotations = [p.annotation for p in parameters_of(definition) if p.annotation]
        meanings = {name: scope.lookup(name) for name in names_in(annotations)}
        return {
            name: tritons_own(meaning) if isinstance(meaning, TritonName) else _unread("unread")
            for name, meaning in meanings.items()
            if scope.meanings(name)
        }

    def jit(self, source: JitSource) -> Any:
        if source not in self._built:
            scope = source.scope
            assert isinstance(scope, FileScope)
            function = self._function(source.definition, scope)
            self._built[source] = triton.jit(function)
            names = function.__globals__
            names.update(self._in_annotations(source.definition, scope))
            for name, parent in _free_names(source.definition):
                is_builtin = not scope.meanings(name.id) and scope.lookup(name.id) is not UNKNOWN
                if name.id in self._extra:
                    names[name.id] = self._extra[name.id]
                elif not is_builtin:
                    names[name.id] = self._global(name, parent, scope, names.get(name.id))
        return self._built[source]
