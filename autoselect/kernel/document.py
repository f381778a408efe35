"""A source file, edits to it by position, and the patch that they make."""

import ast
import difflib
import functools
import io
import os
import tokenize
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoselect.formula.scope import KEEP_COMMENT

Span = tuple[int, int]


@dataclass(frozen=True)
class Edit:
    span: Span
    text: str


def _lines(text: str) -> list[str]:
    """As Python counts them: `str.splitlines` would also break at a form feed."""
    return io.StringIO(text, newline="").readlines()


def _spans(block: Sequence[ast.stmt], first: int, last: int) -> bool:
    return bool(block) and block[0].lineno <= first and last <= (block[-1].end_lineno or 0)


class Document:
    def __init__(self, path: str, text: str) -> None:
        self.path, self.text = path, text
        self.module = ast.parse(text, path)
        self.lines = _lines(text)
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self._starts = [0]
        for line in self.lines:
            self._starts.append(self._starts[-1] + len(line))
        tokens = tokenize.generate_tokens(io.StringIO(text, newline=None).readline)
        self.comments = {t.start[0]: t.string for t in tokens if t.type == tokenize.COMMENT}
        self.functions = [n for n in ast.walk(self.module) if isinstance(n, ast.FunctionDef)]

    def offset(self, line: int, utf8_column: int = 0) -> int:
        return self._starts[line - 1] + len(self.lines[line - 1].encode()[:utf8_column].decode())

    def span(self, node: Any) -> Span:
        return self.offset(node.lineno, node.col_offset), self.offset(
            node.end_lineno, node.end_col_offset
        )

    def is_kept(self, node: Any) -> bool:
        lines = range(node.lineno, node.end_lineno + 1)
        is_marked = any(KEEP_COMMENT.search(self.comments.get(line, "")) for line in lines)
        return is_marked or node.lineno in self.fallback_lines

    @functools.cached_property
    def fallback_lines(self) -> set[int]:
        """Those under an `else` that is marked to be kept: the rare case of a fast path."""
        marked = {n for n, comment in self.comments.items() if KEEP_COMMENT.search(comment)}
        marked = {n for n in marked if self.lines[n - 1].lstrip().startswith("else:")}
        branches = (n for n in ast.walk(self.module) if isinstance(n, ast.If) and n.orelse)
        return {
            line
            for branch in (branches if marked else ())
            if marked.intersection(range(branch.body[-1].end_lineno or 0, branch.orelse[0].lineno))
            for line in range(branch.orelse[0].lineno, (branch.end_lineno or 0) + 1)
        }

    def has_comment_inside(self, node: Any) -> bool:
        return any(line in self.comments for line in range(node.lineno, node.end_lineno))

    def above(self, nodes: Sequence[Any]) -> tuple[int, str]:
        """Where a global definition can go so that the nodes see it, and its indentation.

        It stays inside an `if` or a `try` that holds them all, since Triton may be optional.
        """
        first, last = min(node.lineno for node in nodes), max(node.lineno for node in nodes)
        top: ast.stmt = next(s for s in self.module.body if _spans([s], first, first))
        while isinstance(top, ast.If | ast.Try):
            blocks = [block for block in (top.body, top.orelse) if _spans(block, first, last)]
            if not blocks:
                break
            top = next(s for s in blocks[0] if _spans([s], first, first))
        line = min([top.lineno, *(d.lineno for d in getattr(top, "decorator_list", []))])
        indentation = self.lines[top.lineno - 1][: top.col_offset]
        while line > 1 and self.lines[line - 2].startswith(f"{indentation}#"):
            line -= 1
        return self.offset(line), indentation

    def imported_before(self, offset: int) -> set[str]:
        """The global names."""
        local = {node for function in self.functions for node in ast.walk(function)}
        aliases = (node for node in ast.walk(self.module) if isinstance(node, ast.alias))
        earlier = (a for a in aliases if a not in local and self.span(a)[0] < offset)
        return {alias.asname or alias.name.partition(".")[0] for alias in earlier}

    def edited(self, edits: Iterable[Edit], within: Span | None = None) -> str:
        """Of edits that nest, the outer or later one is applied: its text holds the other."""
        position, end = within or (0, len(self.text))
        parts = []
        latest = {edit.span: edit for edit in edits}.values()
        for edit in sorted(latest, key=lambda e: (e.span[0], e.span[0] != e.span[1], -e.span[1])):
            if position <= edit.span[0] and edit.span[1] <= end:
                parts += [self.text[position : edit.span[0]], edit.text]
                position = edit.span[1]
        return "".join([*parts, self.text[position:end]])

    def patch(self, edits: Iterable[Edit], prefix: str = "", folder: Path | None = None) -> str:
        """For `git apply` in the current folder, or for a file outside that, in `folder`.

        `prefix` is the file's byte order mark.
        """
        name = os.path.relpath(self.path)
        if name.startswith(".."):
            name = os.path.relpath(self.path, folder or Path(self.path).parent)
        ending = "\t" if " " in name else ""
        before, after = (
            io.StringIO(prefix + t, newline="\n").readlines()
            for t in (self.text, self.edited(edits))
        )
        diff = difflib.unified_diff(before, after, f"a/{name}{ending}", f"b/{name}{ending}")
        return "".join(
            line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
            for line in diff
        )
