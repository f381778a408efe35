"""The advice on one kernel and its helpers."""

import ast
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from autoselect.advice import replacements
from autoselect.advice.arguments import Arguments, Guess, complete
from autoselect.advice.files import reread
from autoselect.advice.findings import Address, Advice, Finding, KernelReport, Kind, Request
from autoselect.advice.hazards import Hazard, find_hazards
from autoselect.advice.replacements import Dtypes, Replacement
from autoselect.advice.trials import Trial, Trials
from autoselect.backends.npu import UNIFIED_BUFFER_KIB, ascend_library_function
from autoselect.dtypes import FLOATS, short_name
from autoselect.errors import CompileError
from autoselect.kernel import integers, promises, replacement
from autoselect.kernel.functions import Function, reachable
from autoselect.kernel.replacement import Pick, pick_for
from autoselect.kernel.signatures import Signature
from autoselect.kernel.sites import Site, Spot, find_sites
from autoselect.targets import a3
from autoselect.targets.work import LOAD, SPREAD, STORE, ScalarLoop

NO_COMPILER = "the A3 compiler is not installed"
# Below these, a finding is listed only with `--all`.
_LEAST_ELEMENTS = 8
_LEAST_SHARE = 0.02
_REMEDIES = {
    SPREAD: "Its values lie apart in the buffer, as after or before a strided load or store",
    LOAD: "Its addresses are not a regular range: load such a range, and pick from that",
    STORE: "Its addresses are not a regular range: order the values, and store such a range",
}

Picks = Mapping[Spot, Pick]


class _Effect(NamedTuple):
    """Of a change, on each trial that reaches it."""

    before: list[Trial]
    after: list[Trial]

    def _costs(self) -> Iterator[tuple[tuple[int, int], ...]]:
        for pair in zip(self.before, self.after, strict=True):
            yield tuple((trial.work.scalar_steps, trial.work.vector) for trial in pair)

    @property
    def is_a_gain(self) -> bool:
        pairs = zip(self.before, self.after, strict=True)
        if any(b.compiled.lost_multibuffering < a.compiled.lost_multibuffering for b, a in pairs):
            return False
        costs = list(self._costs())
        return all(new <= old for old, new in costs) and any(new < old for old, new in costs)

    @property
    def largest(self) -> tuple[tuple[int, int], ...]:
        """The scalar steps and the vector work, before and after, where most is saved."""
        return max(self._costs(), key=lambda c: (c[0][0] - c[1][0], c[0][1] - c[1][1]))

    @property
    def share(self) -> float:
        (_, old), (_, new) = self.largest
        return (old - new) / max(old, 1)

    def __str__(self) -> str:
        (old_steps, old), (new_steps, new) = self.largest
        steps = f"scalar steps {old_steps:,} -> {new_steps:,}, " if old_steps != new_steps else ""
        return f"{steps}vector work {old:,} -> {new:,}"


class _Examination:
    def __init__(self, kernel: Function, request: Request) -> None:
        self._kernel, self._request, self._functions = kernel, request, reachable(kernel)
        self._compiler, self.advice = Trials(kernel, request), Advice()
        usage = self._compiler.usage
        self._arguments = complete(usage, request.given, Guess(0, request.dtype))
        pointers = [n for n, t in self._arguments.types.items() if t.name[:2] in ("*i", "*u")]
        self._sites = find_sites(self._functions, pointers)
        #: The changes that are in the patch so far, and the trials with those made.
        self._accepted: dict[Spot, Pick] = {}
        self._trials: list[Trial] = []

    def _add(self, kind: Kind, file: str, line: int, message: str, **more: object) -> None:
        kernel = self._kernel.definition.name
        self.advice.findings.append(Finding(kind, file, line, message, kernel=kernel, **more))  # type: ignore[arg-type]

    def _effect(self, picks: Picks) -> _Effect | None:
        """None if it does not compile, or if it would undo an earlier change."""
        if any(site.excludes(other) for site in picks for other in self._accepted):
            return None
        before = [trial for trial in self._trials if trial.seen.keys() & picks.keys()]
        try:
            both = {**self._accepted, **picks}
            after = [
                replace(self._compiler.compile(t.arguments, both), seen=t.seen) for t in before
            ]
        except CompileError:
            return None
        return _Effect(before, after)

    def _accept(self, picks: Picks, effect: _Effect) -> None:
        self._accepted.update(picks)
        for old, new in zip(effect.before, effect.after, strict=True):
            self._trials[self._trials.index(old)] = new

    def _signatures(self, site: Spot) -> set[Signature]:
        return {found for trial in self._trials for found in trial.seen.get(site, ())}

    def _dtypes(self, site: Site) -> Dtypes | None:
        """None if the compiler found integers there."""
        seen = sorted(self._signatures(site), key=str)
        if not all(signature.is_float for signature in seen):
            return None
        return tuple(seen[0].probed) if seen else replacements.dtypes_of(site, self._request.dtype)

    def _dtype_of_load(self, load: ast.expr | None) -> str:
        address = load.args[0] if isinstance(load, ast.Call) and load.args else None
        is_own = address is not None and address in ast.walk(self._kernel.definition)
        bases = self._compiler.usage.bases(address) if address and is_own else set()
        types = [
            self._arguments.types[name] for name in sorted(bases & self._arguments.types.keys())
        ]
        return types[0].dtype if types else self._request.dtype

    def _hazards_with(self, hazard: Hazard, picks: Picks) -> int:
        rewrites = replacement.rewrite([hazard.function], picks, ascend_library_function)
        files, source = reread(hazard.function, rewrites)
        functions = reachable(files.function(source))
        return sum(len(find_hazards(f, lambda load: hazard.dtype)) for f in functions)

    def _mend(self, hazard: Hazard) -> Picks:
        document = hazard.function.document
        here = (s for s in self._sites if s.document is document and s.syntax is hazard.syntax)
        for site in here:
            for found in self._replacements(site, replacements.others(site)):
                picks: Picks = {site: found.pick}
                left, before = self._hazards_with(hazard, picks), self._hazards_with(hazard, {})
                if found.condition or left >= before or not (effect := self._effect(picks)):
                    continue
                pairs = zip(effect.before, effect.after, strict=True)
                if all(old.compiled.digest != new.compiled.digest for old, new in pairs):
                    self._accept(picks, effect)
                    return picks
        return {}

    def find_unsafe_lines(self) -> None:
        for function in self._functions:
            for hazard in find_hazards(function, self._dtype_of_load):
                picks = self._mend(hazard)
                is_assumed = hazard.follows_a_load and hazard.dtype == self._request.dtype
                dtype = short_name(hazard.dtype) + (", assumed" if is_assumed else "")
                self._add(
                    *("unsafe", function.document.path, hazard.syntax.lineno),
                    f"it gives {hazard.example} ({dtype})",
                    picks=_addressed(picks),
                    is_proven=bool(picks),
                )

    def _tile(self, arguments: Arguments) -> str:
        sizes = arguments.shown(self._compiler.usage.sizes)
        floats = {t.dtype for n, t in arguments.types.items() if n in arguments.guessed}
        told = [f"{name}={value}" for name, value in sizes.items()]
        told += [f"{short_name(dtype)} assumed" for dtype in sorted(floats & FLOATS.keys())]
        return f" ({', '.join(told)})" if told else ""

    def _find_full_buffers(self, trials: list[Trial]) -> None:
        found = [(arguments, reason, 1) for arguments, reason in self._compiler.overflows()]
        lost = (
            f"it fits the {UNIFIED_BUFFER_KIB} KiB Unified Buffer only without multi-buffering, so "
            "its loads cannot overlap its arithmetic"
        )
        for trial in trials:
            is_real = not self._compiler.has_guessed_sizes(trial.arguments)
            found += (
                [(trial.arguments, lost, 0)]
                if is_real and trial.compiled.lost_multibuffering
                else []
            )
        place, told = (self._kernel.document.path, self._kernel.definition.lineno), []
        for arguments, reason, size in found:
            if (tile := arguments.shown(self._compiler.usage.sizes)) not in told:
                told.append(tile)
                message = f"{reason}{self._tile(arguments)}. Use a smaller tile"
                self._add("buffer", *place, message, size=size)

    def _integer_picks(self, file: str, line: int) -> tuple[Picks, str | None]:
        """Those that need no further promise if there are any, and otherwise all on the line."""
        taken: dict[Spot, tuple[Pick, str | None]] = {}
        for site in self._integer_sites_on(file, line):
            found = self._signatures(site)
            if len(found) != 1 or site.document.has_comment_inside(site.syntax):
                continue
            [signature] = found
            is_new = not any(map(site.excludes, taken))
            if is_new and site.has_another_form(signature.operands, signature.result):
                pick = pick_for(integers.VARIANT, signature.operands, signature.result)
                taken[site] = pick, site.unpromised(signature.operands)
        if admitted := {site: pick for site, (pick, needed) in taken.items() if not needed}:
            return admitted, None
        needed = {needed for _, needed in taken.values()}
        condition = (
            promises.FITS_24_BITS if promises.FITS_24_BITS in needed else promises.FITS_INT32
        )
        return {site: pick for site, (pick, _) in taken.items()}, condition

    @functools.cached_property
    def _integer_sites(self) -> list[integers.IntegerSite]:
        return integers.find_integer_sites(self._functions)

    def _integer_sites_on(self, file: str, line: int) -> list[integers.IntegerSite]:
        in_file = (site for site in self._integer_sites if site.document.path == file)
        return [s for s in in_file if s.syntax.lineno <= line <= (s.syntax.end_lineno or 0)]

    def _scalar_lines(self) -> dict[tuple[str, int], list[ScalarLoop]]:
        """Each line's loops, in the trial where it has most steps."""
        own = (self._kernel.document.path, self._kernel.definition.lineno)
        worst: dict[tuple[str, int], list[ScalarLoop]] = {}
        for trial in self._trials:
            lines = defaultdict(list)
            for loop in trial.work.loops:
                lines[(loop.file, loop.line) if loop.file else own].append(loop)
            for place, loops in lines.items():
                worst[place] = max(worst.get(place, []), loops, key=_steps)
        return worst

    def find_scalar_lines(self, lines: Mapping[tuple[str, int], list[ScalarLoop]]) -> None:
        for (file, line), loops in sorted(lines.items()):
            operations = list(dict.fromkeys(loop.operation for loop in loops))
            elements = max(loop.elements for loop in loops)
            message = f"{' and '.join(operations)}, one element at a time over {elements:,}"
            picks, condition = self._integer_picks(file, line)
            effect = self._effect(picks) if picks else None
            if effect and effect.is_a_gain and effect.largest[1][0] < effect.largest[0][0]:
                message += f". Rewritten: {effect}"
                if not condition:
                    self._accept(picks, effect)
            else:
                self.advice.vetoes |= {(Address.of(site), None) for site in picks}
                picks, condition = {}, None
                message += "".join(f". {_REMEDIES[o]}" for o in operations if o in _REMEDIES)
            self._add(
                *("scalar", file, line, message),
                size=_steps(loops),
                picks=_addressed(picks),
                condition=condition,
                is_proven=bool(picks),
                is_minor=elements < _LEAST_ELEMENTS,
            )

    def _replacements(self, site: Site, variants: list[str]) -> Iterator[Replacement]:
        found = (replacements.replacement(site, v, self._request.tolerance) for v in variants)
        return filter(None, found)

    def _find_by_compiling(self, site: Site, dtypes: Dtypes) -> None:
        variants = [v for v in replacements.others(site) if replacements.may_gain(site, dtypes, v)]
        gains = []
        for found in self._replacements(site, variants):
            if (effect := self._effect({site: found.pick})) and effect.is_a_gain:
                gains.append((found, effect))
            else:
                self.advice.vetoes.add((Address.of(site), found.pick.variant))
        if not gains:
            return
        found, effect = max(gains, key=lambda pair: (not pair[0].condition, pair[1].share))
        is_minor = effect.share < _LEAST_SHARE
        if not found.condition and (self._request.lists_all or not is_minor):
            self._accept({site: found.pick}, effect)
        self._add(
            *("faster", site.document.path, site.syntax.lineno),
            f"{site.name} in another form: {effect}",
            size=effect.share,
            picks=_addressed({site: found.pick}),
            condition=found.condition,
            is_proven=True,
            is_minor=is_minor,
        )

    def _find_by_published_gains(self, site: Site, dtypes: Dtypes) -> None:
        rows = {
            v: replacements.published_row(site, dtypes[0], v) for v in replacements.others(site)
        }
        gains = {v: row.gain_percent for v, row in rows.items() if row and not row.is_one_program}
        has_compiler = self._request.has_compiler
        variants = [v for v in gains if not has_compiler or replacements.may_gain(site, dtypes, v)]
        found = min(
            self._replacements(site, variants), key=lambda r: bool(r.condition), default=None
        )
        if found and not any(map(site.excludes, self._accepted)):
            gain = gains[found.pick.variant]
            dtype = short_name(dtypes[0]) + ("" if replacements.is_known(site) else ", assumed")
            self._add(
                *("faster", site.document.path, site.syntax.lineno),
                f"{site.name} in another form: others published +{gain}% for the A3 ({dtype})",
                size=int(gain.partition("-")[0]) / 100 - 2,  # After those that were compiled.
                picks=_addressed({site: found.pick}),
                condition=found.condition,
                is_proven=not has_compiler,
            )

    def find_faster_forms(self) -> None:
        for site in self._sites:
            if site.feeds_rounding:
                self.advice.vetoes.add((Address.of(site), None))
            if (dtypes := self._dtypes(site)) is None:
                continue
            if self._request.lists_all:
                self.advice.sites.append(replacements.site_report(site, dtypes, self._request))
            if self._signatures(site):
                self._find_by_compiling(site, dtypes)
            else:
                self._find_by_published_gains(site, dtypes)

    def compile(self) -> dict[tuple[str, int], list[ScalarLoop]]:
        """Returns the lines that go scalar."""
        a3.keep_source_lines()
        self._trials, further = self._compiler.run()
        self._find_full_buffers([*self._trials, *further])
        lines = self._scalar_lines()
        on_those = itertools.chain.from_iterable(itertools.starmap(self._integer_sites_on, lines))
        sites: list[Spot] = [*self._sites, *dict.fromkeys(on_those)]
        for trial in self._trials:
            self._compiler.observe(trial, sites)
        return lines

    def report(self, reason: str | None) -> KernelReport:
        tried = [trial.arguments for trial in self._trials]
        if not tried and self._compiler.failures:
            arguments, reason = self._compiler.failures[0]
            tried = [arguments]
        values: dict[str, dict[str, None]] = defaultdict(dict)
        for arguments in tried:
            for name, value in arguments.shown(arguments.guessed).items():
                values[name][value] = None
        assumed = {name: " or ".join(each) for name, each in values.items()}
        definition = self._kernel.definition
        place = (self._kernel.document.path, definition.name, definition.lineno)
        return KernelReport(*place, bool(self._trials), reason, assumed | self._compiler.guesses)


def _steps(loops: list[ScalarLoop]) -> int:
    return sum(loop.steps for loop in loops)


def _addressed(picks: Picks) -> dict[Address, Pick]:
    return {Address.of(site): pick for site, pick in picks.items()}


def examine(function: Function, request: Request, is_kernel: bool, why_not: str | None) -> Advice:
    """`why_not` is a reason not to compile it."""
    examination = _Examination(function, request)
    scalar_lines = examination.compile() if is_kernel and not why_not else {}
    if is_kernel:
        examination.advice.kernels.append(examination.report(why_not))
    examination.find_unsafe_lines()
    examination.find_scalar_lines(scalar_lines)
    examination.find_faster_forms()
    return examination.advice
