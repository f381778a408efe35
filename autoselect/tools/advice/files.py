"""The jit functions of files and the names that they use, found without running them."""

import ast
import builtins
import functools
import io
import math
import os
import tokenize
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autoselect.core.errors import InputError, UnsupportedError
from autoselect.core.files import read_limited
from autoselect.formula.reader import Reader
from autoselect.formula.scope import UNKNOWN, JitSource, TritonName, resolve
from autoselect.kernel.document import Document
from autoselect.kernel.functions import Function, assigned, helper_calls
from autoselect.kernel.rewrites import Rewrite
from autoselect.tools.advice.aliases import Module, agreed, choices, members

MAX_BYTES = 2**21
MAX_FILES = 50_000
# Libraries often re-export Triton from a module of their own, under these names.
_RE_EXPORTS = {
    "tl": "triton.language",
    "triton": "triton",
    "libdevice": "triton.language.extra.libdevice",
    "tldevice": "triton.language.extra.libdevice",
}
_OF_CONSTANTS = (math.sqrt, math.log, math.log2, math.exp)


def python_files(path: Path) -> Iterator[Path]:
    """A folder's, without those in hidden folders and virtual environments."""
    if not path.is_dir():
        yield path
        return
    count = 0
    for folder, inner, names in os.walk(path):
        inner[:] = sorted(
            name
            for name in inner
            if not name.startswith(".") and not Path(folder, name, "pyvenv.cfg").exists()
        )
        found = [Path(folder, n) for n in sorted(names) if n.endswith(".py") and n[0] != "."]
        if (count := count + len(found)) > MAX_FILES:
            raise InputError(f"{path}: more than the limit of {MAX_FILES:,} Python files")
        yield from found


@functools.lru_cache(maxsize=256)
def _parsed(path: Path, content: bytes) -> tuple[Document, str]:
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        return Document(str(path), content.decode(encoding)), encoding
    except SyntaxError as error:
        cause = f", line {error.lineno or 1}: not Python source: {error.msg}"
    except (ValueError, RecursionError, MemoryError, tokenize.TokenError) as error:
        cause = f": not Python source: {error}"
    raise InputError(f"{shown(path)}{cause}")


def shown(path: Path | str) -> str:
    """From the current folder, if it lies in that."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


class _Constants(Reader):
    def evaluate(self, expression: ast.expr) -> object:
        if isinstance(expression, ast.Call) and self.evaluate(expression.func) in _OF_CONSTANTS:
            with suppress(ArithmeticError, TypeError, ValueError):
                function = self.evaluate(expression.func)
                return function(*map(self.evaluate, expression.args))  # type: ignore[operator]
        return super().evaluate(expression)


def constant(expression: ast.expr, scope: "FileScope") -> object:
    try:
        return _Constants(scope).evaluate(expression)
    except UnsupportedError:
        return UNKNOWN


def _only_declares(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.AnnAssign) and statement.value is None


class FileScope:
    def __init__(self, document: Document, encoding: str, files: "Files") -> None:
        self.document, self.encoding, self._files = document, encoding, files
        self.path = Path(document.path)
        #: Worked out when they are asked for, so that only the imports which matter are read.
        self._bindings: dict[str, list[Callable[[], list[object]]]] = defaultdict(list)
        self._meanings: dict[str, list[object]] = {}
        self._starred: list[Callable[[], object]] = []
        self._decorated: list[ast.FunctionDef] = []
        self._read(document.module.body, top_level=True)
        for node in ast.walk(document.module):
            for name in node.names if isinstance(node, ast.Global) else ():
                self._bind(name, lambda: UNKNOWN)

    @functools.cached_property
    def jit_functions(self) -> list[JitSource]:
        return [source for d in self._decorated if isinstance(source := self._jit(d), JitSource)]

    def meanings(self, name: str) -> list[object]:
        """Each that a statement may bind it to."""
        if name not in self._meanings:
            self._meanings[name] = [UNKNOWN]  # For a name that is defined by itself.
            own = [found for binding in self._bindings.get(name, []) for found in binding()]
            starred = (f for module in self._starred if not own for f in members(module(), name))
            self._meanings[name] = own or [found for found in starred if found is not UNKNOWN]
        return self._meanings[name]

    def lookup(self, name: str) -> object:
        return agreed(self.meanings(name) or [getattr(builtins, name, UNKNOWN)])

    def _jit(self, definition: ast.FunctionDef) -> object:
        for decorator in definition.decorator_list:
            named = resolve(decorator.func if isinstance(decorator, ast.Call) else decorator, self)
            if isinstance(named, TritonName) and named.leaf == "jit":
                return self._files.source(definition, self)
        return UNKNOWN

    def _module(self, dotted: str, level: int) -> object:
        """Beside this file, or in a folder above it."""
        if not level and dotted.partition(".")[0] == "triton":
            return TritonName(dotted)
        if not level and dotted == "math":
            return math
        for folder in list(self.path.parents)[level - 1 : level] if level else self.path.parents:
            stem = folder.joinpath(*filter(None, dotted.split(".")))
            for path in (Path(f"{stem}.py"), stem / "__init__.py"):
                if path.is_file() and (level or path != self.path):
                    return Module(functools.partial(self._member, path, dotted, level))
            if stem.is_dir():
                return Module(functools.partial(self._member, None, dotted, level))
        return UNKNOWN

    def _member(self, path: Path | None, dotted: str, level: int, name: str) -> list[object]:
        found: list[object] = []
        with suppress(InputError):
            found = self._files.open(path).meanings(name) if path else []
        is_found = any(meaning is not UNKNOWN for meaning in found)
        return found if is_found else [self._module(f"{dotted}.{name}".strip("."), level)]

    def _imported(self, dotted: str, level: int, name: str) -> list[object]:
        module = self._module(dotted, level)
        if name in _RE_EXPORTS and not isinstance(module, TritonName):
            return [TritonName(_RE_EXPORTS[name])]
        return members(module, name)

    def _bind(self, name: str, meaning: Callable[..., object], *arguments: object) -> None:
        self._bindings[name].append(lambda: [meaning(*arguments)])

    def _read(self, statements: list[ast.stmt], top_level: bool) -> None:
        for statement in statements:
            match statement:
                case ast.Import(names=names):
                    for alias in names:
                        path = alias.name if alias.asname else alias.name.partition(".")[0]
                        self._bind(alias.asname or path, self._module, path, 0)
                case ast.ImportFrom(module=module, names=[ast.alias(name="*")], level=level):
                    self._starred.append(functools.partial(self._module, module or "", level))
                case ast.ImportFrom(module=module, names=names, level=level):
                    for alias in names:
                        found = functools.partial(self._imported, module or "", level, alias.name)
                        self._bindings[alias.asname or alias.name].append(found)
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ) if top_level:
                    plain = functools.partial(constant, scope=self)
                    self._bindings[name].append(functools.partial(choices, value, self, plain))
                case _:
                    self._read_inside(statement, top_level)

    def _read_inside(self, statement: ast.stmt, top_level: bool) -> None:
        is_scope = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        if isinstance(statement, ast.FunctionDef) and statement.decorator_list:
            self._decorated.append(statement)
            self._bind(statement.name, self._jit, statement)
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef) and top_level:
            self._bind(statement.name, lambda: UNKNOWN)
        targets = getattr(statement, "targets", [getattr(statement, "target", ast.Pass())])
        for name in assigned(targets) if top_level and not _only_declares(statement) else ():
            self._bind(name, lambda: UNKNOWN)
        for part in (statement, *getattr(statement, "handlers", [])):
            for block in ("body", "orelse", "finalbody"):
                self._read(getattr(part, block, []), top_level and not is_scope)


class Files:
    """The files that have been read. `edited` gives other texts for some."""

    def __init__(self, edited: Mapping[str, str] | None = None) -> None:
        self._edited = edited or {}
        self._scopes: dict[Path, FileScope] = {}
        self._sources: dict[ast.FunctionDef, JitSource] = {}
        self._functions: dict[JitSource, Function] = {}

    def open(self, path: Path) -> FileScope:
        real = Path(os.path.realpath(path))
        if real not in self._scopes:
            if str(real) in self._edited:
                found = Document(str(real), self._edited[str(real)]), "utf-8"
            else:
                found = _parsed(real, read_limited(path, MAX_BYTES))
            self._scopes[real] = FileScope(*found, self)
        return self._scopes[real]

    def source(self, definition: ast.FunctionDef, scope: FileScope) -> JitSource:
        is_kept = scope.document.is_kept(definition)
        return self._sources.setdefault(definition, JitSource(definition, scope, is_kept))

    def function(self, source: JitSource) -> Function:
        if source not in self._functions:
            assert isinstance(source.scope, FileScope)
            function = Function(source.scope.document, source.definition, source.scope)
            self._functions[source] = function
            function.calls.update({c: self.function(found) for c, found in helper_calls(function)})
        return self._functions[source]

    def functions(self, path: Path) -> list[Function]:
        return list(map(self.function, self.open(path).jit_functions))


def scope_of(function: Function) -> FileScope:
    assert isinstance(function.scope, FileScope)
    return function.scope


def reread(function: Function, rewrites: Mapping[Document, Rewrite]) -> JitSource:
    """From the very text that a patch would leave. Objects that it imports are left undefined."""
    texts = {}
    for document, rewrite in rewrites.items():
        modules = {name: x for name, x in rewrite.imports.items() if isinstance(x, str)}
        texts[document.path] = document.edited(replace(rewrite, imports=modules).with_definitions())
    files, name = Files(texts), function.definition.name
    scope = files.open(Path(function.document.path))
    old, new = (
        [f for f in d.functions if f.name == name] for d in (function.document, scope.document)
    )
    return files.source(new[old.index(function.definition)], scope)
