"""What an op and a region have in common as subjects: one formula over a call's tensors."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Argument, Layout, analyse, layout_of, power_of_two
from autoselect.backends.native import extension
from autoselect.backends.outputs import copied_into, into_new_output, into_outputs
from autoselect.backends.protocol import LaunchSettings
from autoselect.catalogue.definition import Definition, gate_of
from autoselect.core import settings
from autoselect.core.calls import Function, as_results
from autoselect.core.digest import digest
from autoselect.core.dtypes import HALVES, dtype_name
from autoselect.core.errors import PostponedError, UnsupportedError
from autoselect.core.keys import Key, Kind
from autoselect.formula import text, tree
from autoselect.formula.program import TOTALS, Input, Program
from autoselect.formula.tree import Node
from autoselect.precision import probes, trial_data
from autoselect.precision.agreement import is_sum_of
from autoselect.precision.gate import Oracle, Rule, gate
from autoselect.precision.verdict import UNWRITTEN, Verdict, without_values, worst_of
from autoselect.region import refusals
from autoselect.region.built import BuiltKernel
from autoselect.region.call import Call
from autoselect.region.dry_run import OutputSpec
from autoselect.region.region import Region
from autoselect.selection import storage
from autoselect.selection.recipe import LOOKUP, Candidate, Form
from autoselect.selection.subject import Runner, Subject

# Tuning holds trial operands, a few outputs, and the gate's probes.
_OUTPUTS_HELD = 4
_PROBE_BYTES = 2**27
_MAX_TRIAL_BYTES = 2**31

_tables: dict[str, Tensor] = {}


def _size(layout: Layout, shape_key: str) -> str:
    if shape_key == "exact":
        size, row = "x".join(map(str, layout.shape)) or "1", str(layout.columns)
    else:
        size, row = (f"up to {power_of_two(n)}" for n in (layout.elements, layout.columns))
    if not layout.is_flat:
        size += f" in rows of {row}"
    if layout.stacks:
        size += f" on {len(layout.levels)} levels"
    return size if set(layout.accesses) == {"full"} else f"{size} ({', '.join(layout.accesses)})"


def whole_form(candidate: Candidate) -> Form | None:
    """If it was invented for the whole subject, and not for one of its sites."""
    [pick, *others] = candidate.picks or [None]
    return pick.form if pick and not pick.site and not others else None


class TensorSubject(Subject[BuiltKernel]):
    """Subclasses say what the candidates are, and give the rule that they are gated by."""

    kind: Kind
    rule: Rule
    #: The operands whose gradient is part of the race.
    wanted: Sequence[int] = ()
    #: The range that the operands are promised to lie in.
    domain: tuple[float, float] | None = None

    def __init__(self, region: Region, call: Call, name: str, source: str, *more_size: str) -> None:
        """`name`, `source` and any words to add to the size are for the key."""
        self.region, self.call, self.location = region, call, region.location
        self.backend = self.device = call.backend
        self.operands, self.layout = operands, layout = call.operands, call.layout
        self.incumbent, self.dtype = region.original, region.written.dtype
        # The caller's data at the size that is timed, and noise of the same layout.
        self.timed_part: Sequence[Argument] = ()
        self.trial_operands: Sequence[Argument] = ()
        self._oracles: dict[str, list[Oracle]] = {}
        self.inputs = tuple(
            Input(dtype_name(getattr(operand, "dtype", "float32")), access)
            for operand, access in zip(operands, layout.accesses, strict=True)
        )
        self.launch_space = self.backend.launch_space(layout)
        size = ", ".join([_size(layout, settings.current().shape_key), *more_size])
        strides = self.output_spec(operands, layout).strides_for(layout)
        if not region.destinations and not layout.is_ordered_as(strides):
            size += ", reordered"
        what = (
            name,
            self.kind,
            self.backend.model(),
            self.dtype,
            size,
            str(call.tolerance),
            source,
        )
        self.key = Key(*what, self.backend.toolchain() | gate_of(self.gated_ops()))

    def gated_ops(self) -> list[Definition]:
        return self.region.ops

    def output_spec(self, operands: Sequence[Any], layout: Layout) -> OutputSpec:
        spec = self.region.output_spec(operands, layout.shape, bool(self.wanted))
        if spec is None:
            raise UnsupportedError("the original raises on these operands")
        return spec

    @abstractmethod
    def formula(self, candidate: Candidate) -> Node:
        """Raises UnsupportedError for a recipe that does not fit."""

    def leaves(self, operands: Sequence[Any]) -> list[Any]:
        wanted = self.wanted
        return [x.detach().requires_grad_() if k in wanted else x for k, x in enumerate(operands)]

    def as_served(self, run: Function) -> Function:
        return self.call.as_served(run, self.incumbent, self.backend)

    def incumbent_runner(self) -> Runner:
        return self.on_trial_operands(self.incumbent)

    @property
    def can_look_up(self) -> bool:
        only = self.inputs == (Input(self.dtype),) and self.region.written.op != "results"
        is_pointwise = not self.layout.reduces and self.region.extent == "elements"
        return self.backend.has_lookup and self.dtype in HALVES and only and is_pointwise

    def prepare(self) -> tuple[int, ...]:
        extension.load()  # The race times the path that will serve the winner.
        part = trial_data.part_to_time(self.operands, self.layout, self.backend.timed_elements)
        layout = analyse(part, self.layout.reduces, like=self.layout.strides)
        if layout is None or layout.accesses != self.layout.accesses:
            part, layout = list(self.operands), self.layout
        tensors = [x for x in part if isinstance(x, Tensor)]
        trial_bytes = sum(trial_data.span(x) * x.element_size() for x in tensors)
        outputs = (_OUTPUTS_HELD * layout.elements + self.layout.elements) * 4
        if trial_bytes > _MAX_TRIAL_BYTES or (
            trial_bytes + outputs + _PROBE_BYTES > self.backend.free_bytes()
        ):
            raise PostponedError("there is not enough free memory")
        self.timed_part, self.trial_layout = part, layout
        self.trial_operands = self.noise_like(part)
        return layout.shape

    def noise_like(self, operands: Sequence[Any]) -> list[Argument]:
        positive = not self._takes_negatives(operands)
        return [trial_data.noise_like(x, k, positive, self.domain) for k, x in enumerate(operands)]

    def _takes_negatives(self, operands: Sequence[Any]) -> bool:
        """They would time the NaN path of a logarithm, or cancel in a sum."""
        if self.layout.reduces:
            return False
        negative = [
            trial_data.widened(torch.full((1, 2), -0.5).to(x.dtype)) if torch.is_tensor(x) else x
            for x in operands
        ]
        return all(x.isfinite().all() for x in as_results(self.region.code.in_float64(negative)))

    def program(self, candidate: Candidate) -> Program:
        if candidate == LOOKUP and self.can_look_up:
            formula = tree.node("lookup", self.dtype, [tree.argument(0, self.dtype)])
        else:
            formula = tree.convert(self.formula(candidate), self.dtype)
        extent = self.region.extent
        return Program(formula, self.inputs, () if extent == "elements" else (extent,))

    def _lookup_table(self) -> Tensor:
        if (name := self.verdict_name("table")) not in _tables:
            every = probes.every_half(self.dtype)
            _tables[name] = self.rule.table(every).to(every.dtype).contiguous()
        return _tables[name]

    def describe(self, candidate: Candidate, program: Program) -> str:
        if candidate == LOOKUP:
            return f"table[x], of all 65,536 results of {self.rule.table_source}"
        return text.one_line(program.formula, [f"x{k}" for k in range(len(self.inputs))])

    def build(self, candidates: Sequence[Candidate]) -> Sequence[BuiltKernel | Exception]:
        results: dict[Candidate, BuiltKernel | Exception] = {}
        programs, codes, table = {}, {}, None
        for candidate in candidates:
            try:
                program = self.program(candidate)
                codes[candidate] = digest(self.backend.source(program))
                # It runs the user's reference on every value, even outside the op's domain.
                table = self._lookup_table() if candidate == LOOKUP else table
                programs[candidate] = program
            except Exception as error:
                results[candidate] = error
        kernels = self.backend.compile(list(programs.values()))
        for (each, program), kernel in zip(programs.items(), kernels, strict=True):
            if isinstance(kernel, Exception):
                results[each] = kernel
            else:
                domain = self.domain if whole_form(each) else None
                parts = (program, kernel, table if each == LOOKUP else None, None, domain)
                results[each] = BuiltKernel(each, codes[each], self.describe(each, program), *parts)
        return [results[candidate] for candidate in candidates]

    def machine_code(self, built: BuiltKernel, settings: LaunchSettings) -> str:
        return built.kernel.machine_code(self.layout, settings)

    def oracles_on_probes(self) -> list[Oracle]:
        if "probes" not in self._oracles:
            self._oracles["probes"] = list(self.rule.on_probes(self.operands, self.layout))
        return self._oracles["probes"]

    def oracles_on_callers_data(self) -> list[Oracle]:
        if "caller" not in self._oracles and self.timed_part:
            oracles = self.rule.on_callers_data(self.timed_part, self.trial_layout)
            self._oracles["caller"] = list(oracles)
        return self._oracles.get("caller", [])

    def results_for(
        self, built: BuiltKernel, settings: LaunchSettings, oracle: Oracle
    ) -> list[Tensor] | None:
        return built.run(oracle.operands, layout_of(oracle.operands, self.layout.reduces), settings)

    def gate_on_probes(self, built: BuiltKernel, settings: LaunchSettings) -> Verdict:
        scalars = self.rule.scalars_used(self.operands, self.layout)

        def judge() -> Verdict:
            verdict = gate(
                functools.partial(self.results_for, built, settings), self.oracles_on_probes()
            )
            return without_values(verdict) if scalars else verdict

        return storage.verdict(self.verdict_name(built.code, settings, scalars), judge)

    def gate(self, built: BuiltKernel, settings: LaunchSettings) -> Verdict:
        if not (verdict := self.gate_on_probes(built, settings)).passed:
            return verdict
        theirs = gate(
            functools.partial(self.results_for, built, settings), self.oracles_on_callers_data()
        )
        return worst_of([verdict, without_values(theirs)])

    def judge_sample(
        self, operands: Sequence[Argument], layout: Layout, results: Sequence[Tensor] | None
    ) -> Verdict:
        if results is None:
            return UNWRITTEN
        sample = trial_data.Sample(layout, results[0].device)
        oracle = self.rule.on_sample(sample.of_operands(operands))
        # Even among the trial operands are the caller's numbers.
        extent = layout.with_terms.stored(self.region.extent)
        return without_values(oracle.judge([sample.of_output(x, extent) for x in results]))

    def confirm(self, built: BuiltKernel, settings: LaunchSettings) -> Verdict:
        trial = self.trial_operands, self.trial_layout
        if not (verdict := self.judge_sample(*trial, built.run(*trial, settings))).passed:
            return verdict
        # A served output may be memory that a rival has just filled with the right values.
        if (written := built.run(self.operands, self.layout, settings)) is None:
            return UNWRITTEN
        terms = written[0] if self.region.extent in TOTALS else None
        del written
        given = self._with_copied_destinations(self.operands)
        served = self.as_served(self.function(built, settings, given, self.layout))(*given)
        if terms is None:
            return self.judge_sample(self.operands, self.layout, as_results(served))
        divisor = self.layout.elements if self.region.extent == "mean" else 1
        if not is_sum_of(served.reshape(()), terms, divisor):
            return Verdict(None, "its total is not the sum of its terms")
        return self.judge_sample(self.operands, self.layout, [terms])

    def _with_copied_destinations(self, operands: Sequence[Any]) -> list[Any]:
        written = self.region.destinations.values()
        return [
            trial_data.copy_with_strides(x) if k in written else x for k, x in enumerate(operands)
        ]

    def function(
        self, built: BuiltKernel, settings: LaunchSettings, operands: Sequence[Any], layout: Layout
    ) -> Function:
        """What calls like this one run."""
        run = self._allocating(built, settings, operands, layout)
        if built.domain is None:
            return run
        return refusals.unless_outside(built.domain, run, self.incumbent, self.backend.is_capturing)

    def _allocating(
        self, built: BuiltKernel, settings: LaunchSettings, operands: Sequence[Any], layout: Layout
    ) -> Function:
        """It allocates as the original does, and launches."""
        launch, region = built.launch(layout, settings), self.region
        spec = self.output_spec(operands, layout)
        forms = [result.form(layout) for result in spec.results]
        if spec.earlier or region.destinations:
            targets = [region.destinations.get(k, form) for k, form in enumerate(forms)]
            return into_outputs(launch, targets, self.backend.device)
        own = layout.form(spec.dtype, region.extent)
        if layout.is_ordered_as(spec.strides_for(layout)) and own[-1] == spec.dtype:
            return into_new_output(launch, forms[0], operands)
        return copied_into(forms[0], into_new_output(launch, own, operands))

    def runner(self, built: BuiltKernel, settings: LaunchSettings) -> Runner:
        run = self.function(built, settings, self.trial_operands, self.trial_layout)
        return self.on_trial_operands(self.as_served(run))

    def on_trial_operands(self, function: Function) -> Runner:
        if not self.region.destinations:
            return functools.partial(function, *self.trial_operands)
        fresh, operands = self.trial_operands, self._with_copied_destinations(self.trial_operands)

        def run() -> object:
            # Fed its own results, it would soon time zeros or subnormals.
            for k in self.region.destinations.values():
                operands[k].copy_(fresh[k])
            return function(*operands)

        return run

    def verdict_name(
        self, code: str, launch_settings: LaunchSettings | None = None, scalars: Sequence[str] = ()
    ) -> str:
        key, compiled = self.key, launch_settings and self.backend.compile_settings(launch_settings)
        circumstances = [key.subject, key.source, key.device, key.tolerance, self.inputs]
        row = self.layout.reduces and power_of_two(self.layout.columns)
        return digest(
            circumstances, key.toolchain, code, compiled, row, self.rule.identity, scalars
        )

    def release(self) -> None:
        self.operands = self.timed_part = self.trial_operands = ()
        self.call = replace(self.call, operands=())
        self._oracles.clear()
