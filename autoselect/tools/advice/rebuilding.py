"""Real jit functions for the compiler, made from source. No statement of the file is run."""

import ast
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
from autoselect.tools.advice.aliases import Module, agreed, members
from autoselect.tools.advice.files import FileScope, constant
from autoselect.tools.advice.usage import names_in

_CANN = "triton.language.extra.cann"
# Where triton-ascend 3.2.0 has what later releases keep in `extra.cann`.
_EARLIER_HOMES = {
    f"{_CANN}.extension": ("triton.language", "triton.language.extra.ascend.libdevice"),
    _CANN: ("triton.language.extra.ascend",),
}


def _at(path: str) -> Any:
    found: Any = triton
    try:
        for part in path.split(".")[1:]:
            own = getattr(found, part, None)
            found = importlib.import_module(f"{found.__name__}.{part}") if own is None else own
    except (ImportError, AttributeError):
        return None
    return found


def _home(name: TritonName) -> str | None:
    """Its path in this release of Triton."""
    homes = _EARLIER_HOMES.items() if has_ascend_backend() else ()
    moved = (name.path.replace(new, old) for new, olds in homes for old in olds)
    return next((path for path in (name.path, *moved) if _at(path) is not None), None)


def _redirecting(path: str) -> types.ModuleType:
    """A module with `extra.cann` below it, for a release that lacks that."""

    def member(name: str) -> Any:
        inner = TritonName(f"{path}.{name}")
        if name.startswith("__") or not _home(inner):
            raise AttributeError(f"{_release()} has no {inner.path}")
        return tritons_own(inner, names_cann=True)

    module = types.ModuleType(path)
    vars(module)["__getattr__"] = member
    return module


def _release() -> str:
    return f"{'triton-ascend' if has_ascend_backend() else 'Triton'} {triton.__version__}"


def tritons_own(name: TritonName, names_cann: bool = False) -> Any:
    """Raises CompileError if this release of Triton lacks it."""
    if not (home := _home(name)):
        raise CompileError(f"{_release()} has no {name.path}")
    is_above = names_cann and _CANN.startswith(f"{name.path}.")
    if (is_above or name.path in _EARLIER_HOMES) and _at(_CANN) is None:
        return _redirecting(name.path)
    return _at(home)


def _preference(meaning: object) -> int:
    """On Ascend, the portable `libdevice` holds only empty functions."""
    if not isinstance(meaning, TritonName):
        return 2
    is_empty = has_ascend_backend() and meaning.path.startswith("triton.language.extra.libdevice")
    return 0 if not _home(meaning) else 1 if is_empty else 2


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

    def _guess(self, name: str, meanings: list[object], is_called: bool) -> object:
        """The last that works here, which is mostly the plain `else`. Or else by its name."""
        known = [found for found in meanings if found not in (UNKNOWN, None)]
        leaf = name.rpartition(".")[2]
        if not known and is_called and not hasattr(tl, leaf):
            raise CompileError(f"it calls {name}, whose definition was not found")
        by_name = TritonName(f"triton.language.{leaf}") if is_called else 1
        guess = max(reversed(known), key=_preference, default=by_name)
        if isinstance(guess, TritonName):
            self.guesses[name] = _home(guess) or guess.path
        elif not isinstance(guess, Module):
            self.guesses[name] = (
                guess.definition.name if isinstance(guess, JitSource) else str(guess)
            )
        return guess

    def _chosen(self, name: str, meanings: list[object], is_called: bool) -> object:
        meaning = agreed(meanings)
        if meaning is UNKNOWN and name in self._given:
            return self._given[name]
        has_moved = isinstance(meaning, TritonName) and _home(meaning) not in (meaning.path, None)
        if meaning is UNKNOWN or has_moved or any(other != meaning for other in meanings):
            return self._guess(name, meanings, is_called)
        return meaning

    def _global(self, name: ast.Name, parent: ast.AST, scope: FileScope, held: Any) -> Any:
        is_called = isinstance(parent, ast.Call) and parent.func is name
        meaning = self._chosen(name.id, scope.meanings(name.id), is_called)
        if isinstance(meaning, Module) and isinstance(parent, ast.Attribute):
            module = held or types.ModuleType(name.id)
            inner = members(meaning, parent.attr)
            chosen = self._chosen(ast.unparse(parent), inner, True) if inner[1:] else agreed(inner)
            setattr(module, parent.attr, self._as_global(chosen))
            return module
        if isinstance(meaning, TritonName):
            return tritons_own(meaning, names_cann=".cann." in scope.document.text)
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
