"""The advice on several files and folders, as one list."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autoselect.core.errors import InputError
from autoselect.core.files import read_limited
from autoselect.kernel import promises
from autoselect.kernel.functions import Function, reachable
from autoselect.precision.demands import Unstated
from autoselect.tools.advice import callers, stated
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.files import MAX_BYTES, Files, FileScope, python_files, shown
from autoselect.tools.advice.findings import KINDS, Address, Advice, Finding, Use
from autoselect.tools.advice.workers import Task


def _returns_a_value(function: Function) -> bool:
    returns = (node for node in ast.walk(function.definition) if isinstance(node, ast.Return))
    return any(node.value and ast.unparse(node.value) != "None" for node in returns)


def _may_hold_kernels(path: Path) -> bool:
    """In a folder, the others are not even parsed."""
    content = read_limited(path, 16 * MAX_BYTES) if path.is_file() else b""
    return b"jit" in content and (b"triton" in content or b"tl." in content)


class Survey:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.files = Files()
        #: The files that were asked for, each with the folder that it was found in.
        self.folders: dict[str, Path] = {}
        self.errors: list[str] = []
        self.functions: list[Function] = []
        self._without_kernels: list[Path] = []
        for given in paths:
            for path in python_files(given):
                try:
                    self._add(path, given)
                except InputError as error:
                    self.errors.append(str(error))
                except RecursionError:
                    self.errors.append(f"{path}: its expressions or imports nest too deeply")

    def _add(self, path: Path, given: Path) -> None:
        if path != given and not _may_hold_kernels(path):
            self._without_kernels.append(path)
            return
        scope = self.files.open(path)
        if scope.document.path not in self.folders:
            self.functions += self.files.functions(path)
            self.folders[scope.document.path] = (
                scope.path.parent if path == given else given.resolve()
            )

    def _scopes(self) -> Iterator[FileScope]:
        """With the files that hold no kernel, but the name of one."""
        yield from (self.files.open(Path(path)) for path in self.folders)
        names = {function.definition.name.encode() for function in self.functions}
        for path in filter(Path.is_file, self._without_kernels if names else ()):
            with suppress(InputError, RecursionError):
                if names.intersection(
                    re.findall(rb"[\w\x80-\xff]+", read_limited(path, MAX_BYTES))
                ):
                    yield self.files.open(path)

    def tasks(self) -> list[Task]:
        """The longest first, so that the cores finish together."""
        called = {helper for function in self.functions for helper in function.calls.values()}
        kernels = [
            function
            for function in self.functions
            if any(stated.launch_calls(function))
            or not (function in called or _returns_a_value(function))
        ]
        reached = {function for kernel in kernels for function in reachable(kernel)}
        unread = callers.unread(self.functions, self._scopes())
        alone = [
            f for f in self.functions if f not in reached or (f in unread and f not in kernels)
        ]
        ordered = sorted(
            [*kernels, *alone], key=lambda f: f.definition.lineno - (f.definition.end_lineno or 0)
        )
        return [
            Task(
                f.document.path,
                f.definition.lineno,
                f.definition.name,
                f in kernels,
                unread.get(f, Unread.NONE),
            )
            for f in ordered
        ]

    def misspelt_promises(self) -> Iterator[str]:
        known = ("keep", *promises.CONDITIONS)
        for path in self.folders:
            for line, comment in self.files.open(Path(path)).document.comments.items():
                for word in sorted(promises.words_in(comment).difference(known)):
                    yield f"{shown(path)}, line {line}: `{word}` is none of {', '.join(known)}"


def _order(finding: Finding) -> tuple[object, ...]:
    place = (finding.file, finding.line, finding.message, finding.kernel)
    return KINDS.index(finding.kind), -finding.size, not finding.is_proven, *place


def _for_every_use(
    finding: Finding, own: Mapping[Address, Use], uses: Mapping[Address, list[Use]]
) -> Finding | None:
    """A helper's line serves other kernels too, which may ask more of it, or guess more."""
    guesses: set[Unstated] = set()
    for address, pick in finding.picks.items():
        assumes = pick.form and (pick.form.ordinary or pick.form.finest != "float32")
        if assumes and len(uses[address]) > 1:  # Its kernel is also another's helper.
            return None
        for use in uses[address]:
            meets_rules = finding.is_exact or own[address].rules.covers(use.rules)
            if not (use.suits_other_forms and meets_rules):
                return None if finding.kind == "faster" else replace(finding, is_proven=False)
            guesses |= use.guessed_operands
            guesses |= set() if finding.is_exact else use.guessed_destinations
    return replace(finding, guesses=frozenset(guesses))


def merged(parts: Sequence[Advice], lists_all: bool) -> Advice:
    """A helper's line is told once, and is changed only if no kernel objects."""
    whole, uses = Advice(), defaultdict(list)
    for part in parts:
        for address, use in part.uses.items():
            uses[address].append(use)
    for part in parts:
        whole.kernels += part.kernels
        whole.findings += filter(None, (_for_every_use(f, part.uses, uses) for f in part.findings))
        whole.sites += part.sites
        whole.vetoes |= part.vetoes
        whole.errors += part.errors
    certain = (finding for finding in whole.findings if not (finding.condition or finding.unstated))
    wanted = {pair for finding in certain for pair in finding.picks.items()}
    spellings = Counter((at, pick.variant) for at, pick in wanted)
    whole.vetoes |= {pair for pair, count in spellings.items() if count > 1}
    kept: dict[object, Finding] = {}
    for finding in sorted(whole.findings, key=_order):
        objections = {(at, v) for at, pick in finding.picks.items() for v in (None, pick.variant)}
        is_vetoed = bool(objections & whole.vetoes)
        if (is_vetoed and finding.kind == "faster") or (finding.is_minor and not lists_all):
            continue
        what = {"buffer": finding.message, "faster": min(finding.picks, default=[0, 0])[1]}
        identity: tuple[object, ...] = (
            finding.kind,
            finding.file,
            finding.line,
            what.get(finding.kind),
        )
        identity += (finding.kind == "faster" and bool(finding.condition or finding.unstated),)
        kept.setdefault(
            identity,
            replace(finding, is_proven=False, guesses=frozenset()) if is_vetoed else finding,
        )
    sites = {(site.file, site.line, site.op, site.text): site for site in whole.sites}
    return Advice(
        kernels=sorted(whole.kernels, key=lambda kernel: (kernel.file, kernel.line)),
        findings=list(kept.values()),
        sites=[sites[place] for place in sorted(sites)],
        errors=sorted(whole.errors),
    )
