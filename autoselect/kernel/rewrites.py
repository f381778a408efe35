"""What is to be written in a site's place, and the edits to a file that this makes."""

import ast
import keyword
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

from autoselect.formula.scope import Scope, TritonName
from autoselect.kernel.document import Document, Edit
from autoselect.selection.recipe import Form

#: A name, perhaps with a subscript. It may be written twice, and needs no brackets.
SIMPLE = re.compile(r"[\w.]+(\[[\w:, ]*\])?")
NOT_FLOAT64 = "not float64"


@dataclass(frozen=True)
class Substitution:
    """How a variant is written in a site's place.

    `casts` says which operands are cast to float32.
    `result` is the dtype to cast to: a name, "like" for that of the operands, or None for no cast.
    """

    variant: str
    casts: tuple[bool, ...]
    result: str | None
    #: For operands whose dtype is not known.
    spares_float64: bool = False
    #: For a chain: its form, the outputs that this assumes to be 16-bit, and for each operand the
    #: dtype that it must have, if it must have one, or NOT_FLOAT64.
    form: Form | None = None
    outputs: tuple[str, ...] = ()
    pinned: tuple[str | None, ...] = ()
    #: For a passage, all that takes its place.
    text: str = ""


@dataclass
class Rewrite:
    """Edits to one file, with the definitions that they need: as text, and imports as objects."""

    document: Document
    edits: list[Edit] = field(default_factory=list)
    helpers: dict[str, str] = field(default_factory=dict)
    imports: dict[str, Any] = field(default_factory=dict)
    #: The modules that the helpers name. The file may import them too late, or in a function.
    modules: dict[str, str] = field(default_factory=dict)
    edited: list[ast.AST] = field(default_factory=list)

    def insert_before(self, statement: ast.stmt, line: str) -> None:
        """After the lines that are there already, unless it is one of them."""
        start = self.document.offset(statement.lineno)
        indentation = self.document.text[start : self.document.span(statement)[0]]
        added = "".join(f"{indentation}{x}{self.document.newline}" for x in line.split("\n"))
        earlier = next((e.text for e in reversed(self.edits) if e.span == (start, start)), "")
        if added not in earlier:
            self.edits.append(Edit((start, start), earlier + added))

    def remove(self, statement: ast.stmt) -> None:
        document, last = self.document, statement.end_lineno or 0
        end = document.offset(last) + len(document.lines[last - 1])
        self.edits.append(Edit((document.offset(statement.lineno), end), ""))

    def language(self, scope: Scope) -> str:
        """The file's name for `triton.language`. If it has none, it gets one."""
        names = {n.id for n in ast.walk(self.document.module) if isinstance(n, ast.Name)}
        for name in ("tl", *sorted(names)):
            if scope.lookup(name) == TritonName("triton.language"):
                return name
        self.imports["triton_language"] = "triton.language"
        return "triton_language"

    def helper(self, name: str, rest: str, scope: Scope) -> str:
        """Defines a jit function, under a name like this that is free. `rest` starts at its `(`."""
        if f"\n@triton.jit\ndef {name}{rest}" in self.document.text.replace("\r\n", "\n"):
            return name  # An earlier patch has defined it.
        words = set(re.findall(r"\w+", self.document.text))
        while (
            name in words
            or keyword.iskeyword(name)
            or self.helpers.get(name, f"def {name}{rest}") != f"def {name}{rest}"
        ):
            name += "_"
        self.helpers[name] = f"def {name}{rest}"
        self.modules |= {"triton": "triton", self.language(scope): "triton.language"}
        if scope.lookup("triton") != TritonName("triton"):
            self.imports["triton"] = "triton"
        return name

    def with_definitions(self) -> list[Edit]:
        place, indentation = self.document.above(self.edited)
        present = self.document.imported_before(place)
        imports = {name: module for name, module in self.modules.items() if name not in present}
        lines = [_import_line(name, value) for name, value in (imports | self.imports).items()]
        blocks = ["\n".join(lines) + "\n"] if lines else []
        blocks += [f"@triton.jit\n{source}" for source in self.helpers.values()]
        added = textwrap.indent("".join(f"{block}\n\n" for block in blocks), indentation)
        return [Edit((place, place), added.replace("\n", self.document.newline)), *self.edits]


def _import_line(name: str, value: Any) -> str:
    if isinstance(value, str):
        return f"import {value}" if name == value else f"import {value} as {name}"
    function = getattr(value, "fn", value)
    return f"from {function.__module__} import {function.__name__} as {name}"


def bracketed(source: str) -> str:
    is_atom = SIMPLE.fullmatch(source) and not source[0].isdigit()
    return (
        source
        if is_atom or isinstance(ast.parse(f"({source})", mode="eval").body, ast.Call)
        else f"({source})"
    )
