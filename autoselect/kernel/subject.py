"""One launch of a user's kernel, as the selector sees it."""

import functools
import itertools
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from autoselect import settings
from autoselect.backends.layout import power_of_two
from autoselect.backends.protocol import LaunchSpace
from autoselect.catalogue import published
from autoselect.catalogue.definition import gate_of
from autoselect.catalogue.subject import IN_HALF
from autoselect.digest import digest
from autoselect.dtypes import HALVES, dtype_name
from autoselect.errors import UnsupportedError
from autoselect.formula import text
from autoselect.formula.fingerprint import jit_digest
from autoselect.formula.program import Program
from autoselect.formula.scope import TritonName, meaning
from autoselect.kernel import integers, live, promises, replacement, signatures
from autoselect.kernel.demands import ABSENT, Typed
from autoselect.kernel.devices import Device, Interpreter
from autoselect.kernel.flow import find_demands
from autoselect.kernel.functions import Function
from autoselect.kernel.integers import IntegerSite
from autoselect.kernel.reach import find_reach
from autoselect.kernel.rewritten import Rewritten
from autoselect.kernel.sandbox import Sandbox
from autoselect.kernel.signatures import Signature
from autoselect.kernel.site_gate import SiteGate, is_exact
from autoselect.kernel.sites import Site, Spot, find_sites
from autoselect.kernel.values import NUMBER
from autoselect.selection import storage
from autoselect.selection.candidates import Field
from autoselect.selection.subject import Formulations, Runner, picks_of
from autoselect.store.decision import Key, Outcome, Verdict
from autoselect.store.miss import Miss
from autoselect.tolerance import Tolerance
from autoselect.triton_internals import compiler_flags, is_jit

AS_WRITTEN = "as_written"


def _typed(value: object) -> Typed:
    """An argument's. That of a dtype is the dtype itself."""
    if isinstance(value, torch.Tensor):
        return Typed(dtype_name(value.dtype))
    if value is None:
        return Typed(ABSENT)
    found = meaning(value)
    return Typed(found.leaf if isinstance(found, TritonName) else NUMBER, is_scalar=True)


def _admitted_integer_sites(functions: Sequence[Function]) -> list[IntegerSite]:
    """Those whose other form may be right. Their dtypes are not known yet."""
    return [
        site
        for site in integers.find_integer_sites(functions)
        if promises.FITS_INT32 in site.promises
        or (site.has_another_form(["int32"], "int32") and site.divides_only_lanes)
    ]


def _labelled(sites: Sequence[Site | IntegerSite]) -> dict[str, Site | IntegerSite]:
    """By number and not by line, so that an edit elsewhere in the file changes no name."""
    counts: Counter[str] = Counter()
    labels = {}
    for site in sites:
        name = "".join(c if c.isalnum() else "_" for c in site.name)
        counts[name] += 1
        labels[f"{name}#{counts[name]}"] = site
    return labels


def _has_integer_form(site: IntegerSite, signature: Signature) -> bool:
    operands = signature.operands
    return site.has_another_form(operands, signature.result) and not site.unpromised(operands)


class KernelSubject:
    launch_space: LaunchSpace = {}  # noqa: RUF012

    def __init__(
        self,
        jit: Any,
        functions: Sequence[Function],
        device: Device | Interpreter,
        given: Mapping[str, Any],
        traits: Mapping[str, object],
        grid: Any,
        tolerance: str | Tolerance,
    ) -> None:
        """`given` holds arguments and options by name; `traits` is what the key takes of each."""
        self.jit, self.functions, self.device = jit, functions, device
        self.given, self.grid, self.tolerance = given, grid, tolerance
        self.untimed, self.device_identity, self.synchronise = (
            device.untimed,
            device.identity,
            device.synchronise,
        )
        self.stopwatch = device.stopwatch
        self.location: str | None = f"{functions[0].document.path}:{functions[0].definition.lineno}"
        of_ops = find_sites(functions)
        types = {name: _typed(value) for name, value in given.items()}
        self._demands = find_demands(functions[0], of_ops, types)
        self._fuses = device.fuses(given)
        self.sites = _labelled([*of_ops, *_admitted_integer_sites(functions)])
        self.sandbox: Sandbox | None = None
        self._formulations = Formulations({})
        tensors = [x for x in given.values() if isinstance(x, torch.Tensor)]
        largest = max(tensors, key=lambda x: (x.is_floating_point(), x.numel()))
        self._shape = tuple(largest.shape)
        exact = settings.current().shape_key == "exact"
        size = (
            "x".join(map(str, largest.shape)) if exact else f"up to {power_of_two(largest.numel())}"
        )
        source = digest(
            jit_digest(jit),
            [[name, *site.identity] for name, site in self.sites.items()],
            {
                name: jit_digest(given[name]) if is_jit(given[name]) else repr(trait)
                for name, trait in traits.items()
            },
            [repr(demand.rules) for demand in self._demands.values()],
            self._fuses,
            *map(repr, compiler_flags(jit).values()),
        )
        dtype = dtype_name(largest.dtype)
        self.key = Key(
            jit.fn.__name__,
            "kernel",
            device.model,
            dtype,
            size,
            str(tolerance),
            source,
            {**device.toolchain(), **gate_of(site.op for site in of_ops)},
        )

    def launch(self, kernel: Any, warmup: bool = False) -> Any:
        assert self.sandbox is not None
        with np.errstate(all="ignore"):
            return kernel.run(grid=self.grid, warmup=warmup, **self.sandbox.arguments)

    def observe(self) -> dict[Spot, set[Signature]]:
        # A name never used before, because a kernel from Triton's cache would report nothing.
        suffix = f"probe_{secrets.token_hex(6)}"
        return signatures.observe(
            list(self.sites.values()),
            lambda edits: self.device.trace(live.build(self.functions, edits, suffix), self.launch),
        )

    def prepare(self) -> tuple[int, ...]:
        try:
            if not self.sites:
                raise UnsupportedError("no expression in it is a variant of a known op")
            if not all(
                self.device.can_read(x) for x in self.given.values() if isinstance(x, torch.Tensor)
            ):
                raise UnsupportedError("a tensor is stored in a private format")
            reach = functools.partial(find_reach, self.functions[0], self.given, self.grid)
            self.sandbox = Sandbox(self.given, self.device.free_bytes(), reach)
            self._formulations = self._choices(self.observe())
            if self._formulations.axes:
                self.sandbox.learn(functools.partial(self.launch, self.jit))
        except UnsupportedError as error:
            self._formulations = Formulations(
                {}, excluded=[Outcome("rewrites", "unsupported", reason=str(error))]
            )
        return self._shape

    def _site_verdict(
        self, site: Site, gate: SiteGate, signature: Signature, variant: str
    ) -> Verdict:
        written = text.one_line(site.written, "abcdefgh")
        circumstances = [
            self.key.device,
            self.key.toolchain,
            self.key.tolerance,
            site.op.source_digest,
            repr(self._demands[site].rules),
            self._fuses,
            *sorted(site.promises),
        ]
        return storage.verdict(
            digest(circumstances, written, str(signature), variant), lambda: gate.judge(variant)
        )

    def _admits(self, site: Site | IntegerSite, signature: Signature, variant: str) -> bool:
        if isinstance(site, IntegerSite):
            return _has_integer_form(site, signature)
        return signature.is_float and (
            not self._demands[site].discontinuity
            or is_exact(site.op, site.written, signature.probed, variant)
        )

    def _alternatives(
        self, label: str, site: Site, signature: Signature
    ) -> tuple[list[str], list[Outcome]]:
        gate = SiteGate(
            site.op,
            site.written,
            signature.probed,
            signature.result,
            self.tolerance,
            self._demands[site],
            site.promises,
            functools.partial(self.device.compute, fuses=self._fuses),
        )
        names = [name for name in site.op.variants if name != site.variant]
        if set(signature.probed) <= set(HALVES):
            in_half = [name + IN_HALF for name in names]
            names += [
                n for n in in_half if self.device.computes_in_half(Program(gate.formula(n), ()))
            ]
        names = [name for name in names if self._admits(site, signature, name)]
        gains = published.gains(site.op.name, signature.probed[0])
        field, admitted = Field(self), []
        for name in sorted(names, key=lambda name: name.removesuffix(IN_HALF) not in gains):
            field.record(f"{label}={name}", "untimed")
            judge = functools.partial(self._site_verdict, site, gate, signature, name)
            if field.check(f"{label}={name}", judge):
                admitted.append(name)
        refused = [outcome for outcome in field.outcomes.values() if outcome.reason]
        return admitted, [
            replace(o, reason=f"line {site.syntax.lineno}: {o.reason}") for o in refused
        ]

    def _integer_axes(self, seen: Mapping[Spot, set[Signature]]) -> dict[str, list[str]]:
        """They need no gate of their own: each is exact, or the line has promised that it is."""
        taken: dict[str, IntegerSite] = {}
        for name, site in self.sites.items():
            if isinstance(site, IntegerSite) and len(seen.get(site, ())) == 1:
                [signature] = seen[site]
                is_free = not any(map(site.excludes, taken.values()))
                if is_free and _has_integer_form(site, signature):
                    taken[f"{name}:{signature}"] = site
        return {axis: [AS_WRITTEN, integers.VARIANT] for axis in taken}

    def _choices(self, seen: Mapping[Spot, set[Signature]]) -> Formulations:
        axes = self._integer_axes(seen)
        excluded: list[Outcome] = []
        for name, site in self.sites.items():
            found = seen.get(site, set())
            if not isinstance(site, Site) or not any(signature.is_float for signature in found):
                continue
            step = self._demands[site].discontinuity
            if step or len(found) > 1:
                why = f"it feeds {step}" if step else "it is reached with several dtypes"
                reason = f"line {site.syntax.lineno}: {why}"
                excluded.append(Outcome(name, "unsupported", reason=reason))
            if len(found) > 1:
                continue
            [signature] = found
            admitted, refused = self._alternatives(f"{name}:{signature}", site, signature)
            excluded += refused
            if admitted:
                axes[f"{name}:{signature}"] = [AS_WRITTEN, *admitted]
        return Formulations(axes, excluded=excluded, baseline=AS_WRITTEN)

    def formulations(self) -> Formulations:
        return self._formulations

    def _picks(self, name: str) -> dict[Spot, replacement.Pick]:
        picks: dict[Spot, replacement.Pick] = {}
        for label, variant in picks_of(name).items():
            site_name, _, dtypes = label.partition(":")
            site = self.sites.get(site_name)
            variants = site.op.variants if isinstance(site, Site) else [integers.VARIANT]
            if site is None or variant.removesuffix(IN_HALF) not in variants:
                raise UnsupportedError(f"{label}={variant} is not a site and one of its variants")
            signature = Signature.parse(dtypes, len(site.operands))
            if not self._admits(site, signature, variant):
                raise UnsupportedError(f"{label} may not be changed")
            picks[site] = replacement.pick_for(variant, signature.operands, signature.result)
        if any(one.excludes(other) for one, other in itertools.combinations(picks, 2)):
            raise UnsupportedError("it changes one expression twice")
        return picks

    def build(self, names: Sequence[str]) -> "list[Rewritten | Exception]":
        built: list[Rewritten | Exception] = []
        for name in names:
            try:
                built.append(Rewritten(self, self._picks(name)))
            except Exception as error:
                built.append(error)
        return built

    def incumbent_runner(self) -> Runner:
        launch = functools.partial(self.launch, self.jit)
        return self.sandbox.runner(launch) if self.sandbox else launch

    def incumbent_error(self) -> float | None:
        return 0.0

    def dispatched_incumbent(self) -> Runner | None:
        return None

    def incumbent_code(self) -> str | None:
        return (
            self.device.machine_code(self.jit, self.launch, "") if self._formulations.axes else None
        )

    def miss(self) -> Miss:
        key, current = self.key, settings.current()
        return Miss(
            key.id,
            key.subject,
            "kernel",
            key.dtype,
            self.device.type,
            key.tolerance,
            current.shape_key,
            torch.get_num_threads(),
            (self._shape,),
            (),
        )

    def release(self) -> None:
        self.given, self.grid, self.sandbox = {}, None, None
