"""The jit functions of a file and the names that they use, found without running it."""

import ast
import builtins
import io
import tokenize
from pathlib import Path

from autoselect.errors import InputError, UnsupportedError
from autoselect.formula.reader import Reader
from autoselect.formula.scope import UNKNOWN, JitSource, TritonName, resolve
from autoselect.kernel.document import Document
from autoselect.kernel.sites import Function, helper_calls
from autoselect.store.files import read_limited

MAX_BYTES = 2**21
# Libraries often re-export Triton from a module of their own, under these names.
_RE_EXPORTS = {
    "tl": "triton.language",
    "triton": "triton",
    "libdevice": "triton.language.extra.libdevice",
    "tldevice": "triton.language.extra.libdevice",
}


def _imported(path: str) -> object:
    if path.partition(".")[0] == "triton":
        return TritonName(path)
    known = _RE_EXPORTS.get(path.rpartition(".")[2])
    return TritonName(known) if known else UNKNOWN


class FileScope:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._names: dict[str, object] = {}
        self.jit_functions: list[ast.FunctionDef] = []
        self._read(document.module.body, top_level=True)

    def lookup(self, name: str) -> object:
        return self._names.get(name, getattr(builtins, name, UNKNOWN))

    def _bind(self, name: str, value: object) -> None:
        """A name bound twice, as in `try` and `except`, means something only if both agree."""
        old = self._names.get(name, value)
        agree = old == value or (
            isinstance(old, TritonName) and old.leaf == getattr(value, "leaf", None)
        )
        self._names[name] = old if agree else UNKNOWN

    def _is_jit(self, decorator: ast.expr) -> bool:
        named = resolve(decorator.func if isinstance(decorator, ast.Call) else decorator, self)
        return isinstance(named, TritonName) and named.leaf == "jit"

    def _constant(self, expression: ast.expr) -> object:
        try:
            return Reader(self).evaluate(expression)
        except UnsupportedError:
            return UNKNOWN

    def _read(self, statements: list[ast.stmt], top_level: bool) -> None:
        for statement in statements:
            match statement:
                case ast.Import(names=names):
                    for alias in names:
                        path = alias.name if alias.asname else alias.name.partition(".")[0]
                        self._bind(alias.asname or path, _imported(path))
                case ast.ImportFrom(module=module, names=names, level=level):
                    for alias in names:
                        self._bind(
                            alias.asname or alias.name,
                            _imported(f"{'.' * level}{module}.{alias.name}"),
                        )
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ) if top_level:
                    self._bind(name, self._constant(value))
                case ast.FunctionDef() if any(map(self._is_jit, statement.decorator_list)):
                    self.jit_functions.append(statement)
                    self._bind(
                        statement.name,
                        JitSource(statement, self, self._document.is_kept(statement)),
                    )
                case _:
                    is_scope = isinstance(statement, ast.FunctionDef | ast.ClassDef)
                    if is_scope and top_level:
                        self._bind(statement.name, UNKNOWN)  # type: ignore[attr-defined]
                    for part in (statement, *getattr(statement, "handlers", [])):
                        for block in ("body", "orelse", "finalbody"):
                            self._read(getattr(part, block, []), top_level and not is_scope)


def read_file(path: Path) -> tuple[Document, str, list[Function]]:
    """The file, its encoding, and its jit functions."""
    content = read_limited(path, MAX_BYTES)
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        document = Document(str(path), content.decode(encoding))
    except SyntaxError as error:
        raise InputError(
            f"{path}, line {error.lineno or 1}: not Python source: {error.msg}"
        ) from None
    except (ValueError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise InputError(f"{path}: not Python source: {error}") from None
    scope = FileScope(document)
    functions = {found: Function(document, found, scope) for found in scope.jit_functions}
    for function in functions.values():
        function.calls.update(
            {call: functions[helper.definition] for call, helper in helper_calls(function)}
        )
    return document, encoding, list(functions.values())
