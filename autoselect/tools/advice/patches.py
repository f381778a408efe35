"""Findings as changes to the text of their files."""

import os
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

from autoselect.backends.npu import ascend_library_function
from autoselect.kernel import replacement
from autoselect.kernel.chains import find_chains
from autoselect.kernel.integer_forms import INTEGERS, WINDOW
from autoselect.kernel.passages import passage_at
from autoselect.kernel.rewrites import Rewrite, Substitution
from autoselect.kernel.sites import Spot, find_sites
from autoselect.tools.advice.findings import Address, Finding
from autoselect.tools.advice.survey import Survey


class Patches:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._sites: dict[str, dict[Address, Spot]] = {}

    def _site(self, address: Address) -> Spot:
        if address.file not in self._sites:
            functions = self._survey.files.functions(Path(address.file))
            sites = [*find_sites(functions), *find_chains(functions)]
            self._sites[address.file] = {Address.of(site): site for site in sites}
        if address.name in (INTEGERS, WINDOW) and address not in self._sites[address.file]:
            document = self._survey.files.open(Path(address.file)).document
            self._sites[address.file][address] = passage_at(document, address.span, address.name)
        return self._sites[address.file][address]

    def _rewrite(self, file: str, picks: Mapping[Address, Substitution]) -> Rewrite:
        functions = self._survey.files.functions(Path(file))
        chosen = {self._site(address): pick for address, pick in picks.items()}
        [rewrite] = replacement.rewrite(functions, chosen, ascend_library_function).values()
        return rewrite

    def _text(self, file: str, picks: Mapping[Address, Substitution]) -> str:
        rewrite, encoding = self._rewrite(file, picks), self._encoding(file)
        mark = "\ufeff" if encoding.endswith("-sig") else ""
        folders = self._survey.folders
        root = Path(os.path.commonpath(list(folders.values()))) if file in folders else None
        return rewrite.document.patch(rewrite.with_definitions(), mark, root)

    def _bytes(self, file: str, picks: Mapping[Address, Substitution]) -> bytes:
        old, new, hunks = self._text(file, picks).split("\n", 2)
        encoding = self._encoding(file).removesuffix("-sig")
        return os.fsencode(f"{old}\n{new}\n") + hunks.encode(encoding)

    def _encoding(self, file: str) -> str:
        return self._survey.files.open(Path(file)).encoding

    def before_and_after(self, finding: Finding) -> tuple[str, str | None]:
        document = self._survey.files.open(Path(finding.file)).document
        sites = list(map(self._site, finding.picks))
        syntax = [n for s in sites for n in (s.syntax, *getattr(s, "statements", ()))]
        first = min([finding.line, *(node.lineno for node in syntax)])
        last = max([finding.line, *(node.end_lineno or 0 for node in syntax)])
        span = document.offset(first), document.offset(last) + len(document.lines[last - 1])
        edits = self._rewrite(finding.file, finding.picks).edits if finding.picks else []
        before, after = (
            textwrap.dedent("\n".join(document.edited(made, span).splitlines()))
            for made in ([], edits)
        )
        return before, after if edits else None

    def of(self, finding: Finding) -> str | None:
        return self._text(finding.file, finding.picks) if finding.has_patch else None

    def whole(self, findings: Iterable[Finding]) -> bytes:
        """For the files that were asked for. A helper elsewhere may have other callers."""
        picks: dict[str, dict[Address, Substitution]] = {file: {} for file in self._survey.folders}
        for finding in findings:
            if finding.has_patch and finding.file in picks:
                taken, new = picks[finding.file], list(map(self._site, finding.picks))
                if not any(site.excludes(self._site(other)) for site in new for other in taken):
                    taken.update(finding.picks)
        return b"".join(self._bytes(file, own) for file, own in picks.items() if own)
