"""One launch of a user's kernel, as the selector sees it."""

import functools
import itertools
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from autoselect.backends.layout import power_of_two
from autoselect.backends.protocol import LaunchSettings
from autoselect.catalogue.definition import gate_of
from autoselect.core import settings
from autoselect.core.digest import digest
from autoselect.core.dtypes import NUMBER, dtype_name
from autoselect.core.errors import UnsupportedError
from autoselect.core.keys import Key
from autoselect.core.tolerance import Tolerance
from autoselect.core.triton_internals import compiler_flags, is_jit
from autoselect.formula.fingerprint import jit_digest
from autoselect.formula.scope import TritonName, meaning
from autoselect.kernel import chain_forms, integer_forms, live, replacement, signatures
from autoselect.kernel.alternatives import Alternatives
from autoselect.kernel.chains import Chain, find_chains
from autoselect.kernel.devices import Accelerator, Interpreter
from autoselect.kernel.flow import find_demands
from autoselect.kernel.functions import Function
from autoselect.kernel.launch_guard import BEYOND_LIMITS, LaunchGuard
from autoselect.kernel.magnitudes import Limit
from autoselect.kernel.passages import Passage
from autoselect.kernel.reach import find_reach
from autoselect.kernel.replacement import substitution_for
from autoselect.kernel.rewrites import Substitution
from autoselect.kernel.sandbox import Sandbox
from autoselect.kernel.signatures import Signature
from autoselect.kernel.sites import Site, Spot, find_sites
from autoselect.precision.chains import is_ordinary
from autoselect.precision.demands import ABSENT, Typed
from autoselect.precision.verdict import Verdict, worst_of
from autoselect.selection.recipe import Candidate, Pick
from autoselect.selection.search import SearchSpace
from autoselect.selection.store.decision import Outcome
from autoselect.selection.subject import Built, Runner, Subject

AnySite = Site | Passage | Chain


def _typed(value: object) -> Typed:
    """An argument's. That of a dtype is the dtype itself."""
    if isinstance(value, torch.Tensor):
        return Typed(dtype_name(value.dtype))
    if value is None:
        return Typed(ABSENT)
    found = meaning(value)
    return Typed(found.leaf if isinstance(found, TritonName) else NUMBER, is_scalar=True)


def _labelled(sites: Sequence[AnySite]) -> dict[str, AnySite]:
    """By number and not by line, so that an edit elsewhere in the file changes no name."""
    counts: Counter[str] = Counter()
    labels = {}
    for site in sites:
        name = "".join(c if c.isalnum() else "_" for c in site.name)
        counts[name] += 1
        labels[f"{name}#{counts[name]}"] = site
    return labels


@dataclass(frozen=True, eq=False)
class Rewritten(Built):
    #: A copy of the jit function, with some of its sites replaced.
    kernel: Any
    #: It may be launched only within these.
    limits: tuple[Limit, ...]


class KernelSubject(Subject[Rewritten]):
    def __init__(
        self,
        jit: Any,
        functions: Sequence[Function],
        target: Accelerator | Interpreter,
        given: Mapping[str, Any],
        traits: Mapping[str, object],
        grid: Any,
        tolerance: str | Tolerance,
    ) -> None:
        """`given` holds arguments and options by name; `traits` is what the key takes of each."""
        self.jit, self.functions = jit, functions
        self.given, self.grid, self.tolerance = given, grid, tolerance
        self.target, self.device, self.untimed = target, target.device, target.untimed
        self.location = f"{functions[0].document.path}:{functions[0].definition.lineno}"
        of_ops = find_sites(functions)
        types = {name: _typed(value) for name, value in given.items()}
        chains = find_chains(functions)
        self._demands = find_demands(functions[0], [*of_ops, *chains], types)
        # An integer's size is not in the key, unless it is a constexpr.
        ordinary = {
            name
            for name, value in given.items()
            if (isinstance(value, float) or type(traits.get(name)) is int) and is_ordinary(value)
        }
        fuses = target.fuses(given)
        self._alternatives = Alternatives(
            self, functions, target, tolerance, self._demands, ordinary, fuses
        )
        self._integer_forms = {
            form.passage(): form for form in integer_forms.for_launch(jit, functions[0], given)
        }
        self.sites = _labelled([*of_ops, *chains, *self._integer_forms])
        self.sandbox: Sandbox | None = None
        self._space = SearchSpace()
        tensors = [x for x in given.values() if isinstance(x, torch.Tensor)]
        largest = max(tensors, key=lambda x: (x.is_floating_point(), x.numel()))
        self.operands = [largest]
        exact = settings.current().shape_key == "exact"
        size = (
            "x".join(map(str, largest.shape)) if exact else f"up to {power_of_two(largest.numel())}"
        )
        source = digest(
            jit_digest(jit),
            [[name, *self._identity(site)] for name, site in self.sites.items()],
            {
                name: jit_digest(given[name]) if is_jit(given[name]) else repr(trait)
                for name, trait in traits.items()
            },
            [repr(demand.rules) for demand in self._demands.values()],
            fuses,
            *map(repr, compiler_flags(jit).values()),
        )
        dtype = dtype_name(largest.dtype)
        self.key = Key(
            jit.fn.__name__,
            "kernel",
            self.device.model(),
            dtype,
            size,
            str(tolerance),
            source,
            {**self.device.toolchain(), **gate_of(site.op for site in of_ops)},
        )

    def _identity(self, site: AnySite) -> list[object]:
        return [self._integer_forms[site].edit.text] if isinstance(site, Passage) else site.identity

    def launch(self, kernel: Any, warmup: bool = False) -> Any:
        assert self.sandbox is not None
        with np.errstate(all="ignore"):
            return kernel.run(grid=self.grid, warmup=warmup, **self.sandbox.arguments)

    def observe(self) -> dict[Spot, set[Signature]]:
        # A name never used before, because a kernel from Triton's cache would report nothing.
        suffix = f"probe_{secrets.token_hex(6)}"
        sites = [site for site in self.sites.values() if not isinstance(site, Passage)]
        if not sites:
            return {}
        return signatures.observe(
            sites,
            lambda edits: self.target.trace(live.build(self.functions, edits, suffix), self.launch),
        )

    def prepare(self) -> tuple[int, ...]:
        try:
            if not self.sites:
                raise UnsupportedError("no expression in it has another form")
            if not all(
                self.device.can_read(x) for x in self.given.values() if isinstance(x, torch.Tensor)
            ):
                raise UnsupportedError("a tensor is stored in a private format")
            reach = functools.partial(find_reach, self.functions[0], self.given, self.grid)
            self.sandbox = Sandbox(self.given, self.device.free_bytes(), reach)
            self._space = self._choices(self.observe())
            if self._space.axes:
                self.sandbox.learn(functools.partial(self.launch, self.jit))
        except UnsupportedError as error:
            self._space = SearchSpace(
                excluded=[Outcome("rewrites", "unsupported", reason=str(error))]
            )
        return tuple(self.operands[0].shape)

    def gate_invented(self, built: Rewritten, settings: LaunchSettings) -> Verdict:
        chains = [(self.sites[pick.site], pick) for pick in built.candidate.invented]
        judge = self._alternatives.judge_stored
        return worst_of([judge(chain, pick) for chain, pick in chains if isinstance(chain, Chain)])

    def _is_within_limits(self, passage: Passage) -> bool:
        limits = self._integer_forms[passage].limits_at_launch
        return LaunchGuard(self.jit, limits).check((), self.given, self.grid)[0]

    def _choices(self, seen: Mapping[Spot, set[Signature]]) -> SearchSpace:
        axes: list[list[Pick | None]] = []
        excluded: list[Outcome] = []
        cheapest: list[Pick] = []
        for label, site in self.sites.items():
            found = seen.get(site, set())
            if isinstance(site, Passage):  # It is exact, and needs no gate of its own.
                if self._is_within_limits(site):
                    axes.append([None, Pick(integer_forms.VARIANT, site=label)])
                    cheapest.append(Pick(integer_forms.VARIANT, site=label))
                else:
                    excluded.append(Outcome(label, "unsupported", reason=BEYOND_LIMITS))
            if isinstance(site, Chain) and len(found) == 1 and chain_forms.takes(*found):
                admitted, refused = self._alternatives.of_chain(label, site, *found)
                axes += [[None, *admitted]] if admitted else []
                excluded, cheapest = excluded + refused, cheapest + admitted[:1]
            if not isinstance(site, Site) or not any(signature.is_float for signature in found):
                continue
            step = self._demands[site].discontinuity
            if step or len(found) > 1:
                why = f"it feeds {step}" if step else "it is reached with several dtypes"
                reason = f"line {site.syntax.lineno}: {why}"
                excluded.append(Outcome(label, "unsupported", reason=reason))
            if len(found) > 1:
                continue
            admitted, refused = self._alternatives.of_site(label, site, *found)
            excluded += refused
            if admitted:
                axes.append([None, *admitted])
        pairs = itertools.combinations(self.sites.items(), 2)
        overlaps = {frozenset([a, b]) for (a, one), (b, other) in pairs if one.excludes(other)}
        space = SearchSpace(axes, excluded=excluded, overlaps=overlaps)
        return replace(space, listed=[space.combined(cheapest)]) if cheapest else space

    def search_space(self) -> SearchSpace:
        return self._space

    def _substitutions(self, candidate: Candidate) -> dict[Spot, Substitution]:
        found: dict[Spot, Substitution] = {}
        for pick in candidate.picks:
            if (site := self.sites.get(pick.site)) is None:
                raise UnsupportedError(f"the kernel has no site {pick.site}")
            if isinstance(site, Passage):
                found[site] = self._integer_forms[site].substitution()
                continue
            signature = Signature.of(pick, len(site.operands))
            if not self._alternatives.admits(site, signature, pick):
                raise UnsupportedError(f"{pick.name} is not a change that may be made")
            if pick.form:
                outputs = tuple(sorted(self._demands[site].outputs))
                found[site] = Substitution(pick.variant, (), None, form=pick.form, outputs=outputs)
            else:
                found[site] = substitution_for(pick, signature.operands, signature.result)
        if any(one.excludes(other) for one, other in itertools.combinations(found, 2)):
            raise UnsupportedError("it changes one expression twice")
        return found

    def _rewritten(self, candidate: Candidate) -> Rewritten:
        functions, substitutions = self.functions, self._substitutions(candidate)
        library = self.target.library_function
        # A patch checks its limits in the kernel. Here most are checked before the launch.
        patched = replacement.rewrite(functions, substitutions, library)
        forms = {site: form for site, form in self._integer_forms.items() if site in substitutions}
        substitutions |= {
            site: form.substitution(is_checked_at_launch=True) for site, form in forms.items()
        }
        rewrites = replacement.rewrite(functions, substitutions, library)
        edits = {(file, edit.span): edit.text for file, r in rewrites.items() for edit in r.edits}
        code = digest(list(edits.values()), [r.helpers for r in rewrites.values()])
        identity = (functions[0], self.key.source, code, *edits.items())
        return Rewritten(
            candidate,
            code,
            "\n".join(
                f"line {s.syntax.lineno}: {edits[s.document, s.span]}" for s in substitutions
            ),
            self.target.kept(identity, lambda: live.build(functions, rewrites)),
            tuple(limit for form in forms.values() for limit in form.limits_at_launch),
            patch="".join(file.patch(r.with_definitions()) for file, r in patched.items()),
        )

    def build(self, candidates: Sequence[Candidate]) -> list[Rewritten | Exception]:
        built: list[Rewritten | Exception] = []
        for candidate in candidates:
            try:
                built.append(self._rewritten(candidate))
            except Exception as error:
                built.append(error)
        return built

    def machine_code(self, built: Rewritten, settings: LaunchSettings) -> str:
        return self.target.machine_code(built.kernel, self.launch, built.code)

    def gate(self, built: Rewritten, settings: LaunchSettings) -> Verdict:
        assert self.sandbox is not None
        return self.sandbox.judge(functools.partial(self.launch, built.kernel), self.tolerance)

    def confirm(self, built: Rewritten, settings: LaunchSettings) -> Verdict:
        """The gate already runs at the real shape. A second run catches a result that varies."""
        return self.gate(built, settings)

    def runner(self, built: Rewritten, settings: LaunchSettings) -> Runner:
        assert self.sandbox is not None
        return self.sandbox.runner(functools.partial(self.launch, built.kernel))

    def incumbent_runner(self) -> Runner:
        launch = functools.partial(self.launch, self.jit)
        return self.sandbox.runner(launch) if self.sandbox else launch

    def incumbent_error(self) -> float | None:
        return 0.0

    def incumbent_code(self) -> str | None:
        return self.target.machine_code(self.jit, self.launch, "") if self._space.axes else None

    def release(self) -> None:
        self.operands, self.given, self.grid, self.sandbox = (), {}, None, None
