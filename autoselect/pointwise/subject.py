"""A pointwise computation on given operands, as the selector sees it."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autoselect import settings
from autoselect.backends.layout import Argument, Layout, analyse, power_of_two
from autoselect.backends.protocol import Backend, LaunchSettings
from autoselect.digest import digest
from autoselect.dtypes import HALVES, dtype_name
from autoselect.errors import PostponedError, UnsupportedError
from autoselect.formula import text, tree
from autoselect.formula.program import Input, Program
from autoselect.formula.tree import Node
from autoselect.native import extension
from autoselect.pointwise import trial_data
from autoselect.pointwise.built import Built, Strides
from autoselect.pointwise.recognition import Function
from autoselect.pointwise.rehearsal import Conduct, as_results
from autoselect.selection.subject import Formulations, Runner
from autoselect.store.decision import Key, Kind, Verdict
from autoselect.store.miss import Miss
from autoselect.tolerance import Tolerance

LOOKUP = "lookup_table"
# Tuning holds trial operands, a few outputs, and the gate's probes.
_OUTPUTS_HELD = 4
_PROBE_BYTES = 2**27
_MAX_TRIAL_BYTES = 2**31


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


class PointwiseSubject(ABC):
    """Subclasses say what the formulations are, and what makes a result right."""

    kind: Kind
    location: str | None = None
    untimed: str | None = None
    results = 1
    #: Those of an op's parameters that are not at their defaults, in words.
    parameters: tuple[str, ...] = ()
    #: The operand that receives the result, for an in-place computation.
    destination: int | None = None
    #: What fills a lookup table, in words.
    table_source: str
    incumbent: Function

    def __init__(
        self,
        name: str,
        source: str,
        gate: Mapping[str, str],
        dtype: str,
        backend: Backend,
        operands: Sequence[Argument],
        layout: Layout,
        tolerance: str | Tolerance,
    ) -> None:
        self.backend, self.operands, self.layout = backend, operands, layout
        self.dtype, self.tolerance = dtype, tolerance
        # The caller's data at the size that is timed, and noise of the same layout.
        self.timed_part: Sequence[Argument] = ()
        self.trial_operands: Sequence[Argument] = ()
        self.scratch: dict[str, Any] = {}
        self.inputs = tuple(
            Input(dtype_name(getattr(operand, "dtype", "float32")), access)
            for operand, access in zip(operands, layout.accesses, strict=True)
        )
        self.launch_space = backend.launch_space(layout)
        self.device_identity, self.stopwatch = backend.identity(), backend.stopwatch
        size = ", ".join([_size(layout, settings.current().shape_key), *self.parameters])
        if self.destination is None and not layout.is_ordered_as(
            self.result_strides(operands, layout)[-1]
        ):
            size += ", reordered"
        self.key = Key(
            name,
            self.kind,
            backend.model(),
            dtype,
            size,
            str(tolerance),
            source,
            {**backend.toolchain(), **gate},
        )

    @abstractmethod
    def conduct(self, operands: Sequence[Argument], layout: Layout) -> Conduct | None:
        """Of the incumbent."""

    @abstractmethod
    def formulations(self) -> Formulations: ...

    @abstractmethod
    def formula(self, name: str) -> Node:
        """Raises UnsupportedError for a name that is not one of ours."""

    @abstractmethod
    def reference(self, *operands: Any) -> Any:
        """On float64 CPU tensors."""

    @abstractmethod
    def table(self, every_value: torch.Tensor) -> torch.Tensor:
        """The results to look up."""

    @abstractmethod
    def gate(self, built: Built, launch_settings: LaunchSettings) -> Verdict: ...

    @abstractmethod
    def judge(self, operands: Sequence[Argument], results: Sequence[torch.Tensor]) -> Verdict:
        """Of results on operands that are few enough for float64."""

    @abstractmethod
    def incumbent_error(self) -> float | None: ...

    def incumbent_runner(self) -> Runner:
        return self.on_trial_operands(self.incumbent)

    def where_safe(self, run: Function, operands: Sequence[Argument]) -> Function:
        """`run`, with any check that each call must pass first."""
        return run

    def vouch(self, built: Built, launch_settings: LaunchSettings) -> Verdict:
        return Verdict(0.0)

    def result_strides(self, operands: Sequence[Argument], layout: Layout) -> list[Strides]:
        conduct = self.conduct(operands, layout)
        if conduct is None:
            raise UnsupportedError("the original raises on these operands")
        return [result.strides_for(layout.shape) for result in conduct.results]

    def describe(self, name: str, formula: Node) -> str:
        return text.one_line(formula, [f"x{k}" for k in range(len(self.inputs))])

    @property
    def can_look_up(self) -> bool:
        only = self.inputs == (Input(self.dtype),) and self.results == 1
        return self.backend.has_lookup and self.dtype in HALVES and only and not self.layout.reduces

    def prepare(self) -> tuple[int, ...]:
        extension.load()  # The race times the path that will serve the winner.
        part = trial_data.part_to_time(self.operands, self.layout, self.backend.timed_elements)
        layout = analyse(part, self.layout.reduces, like=self.layout.strides)
        if layout is None or layout.accesses != self.layout.accesses:
            part, layout = list(self.operands), self.layout
        tensors = [x for x in part if isinstance(x, torch.Tensor)]
        trial_bytes = sum(trial_data.span(x) * x.element_size() for x in tensors)
        outputs = (_OUTPUTS_HELD * layout.elements + self.layout.elements) * 4
        if trial_bytes > _MAX_TRIAL_BYTES or (
            trial_bytes + outputs + _PROBE_BYTES > self.backend.free_bytes()
        ):
            raise PostponedError("there is not enough free memory")
        self.timed_part, self.trial_layout = part, layout
        positive = not self._takes_negatives(part)
        self.trial_operands = [
            trial_data.noise_like(x, seed, positive) for seed, x in enumerate(part)
        ]
        return layout.shape

    def _takes_negatives(self, operands: Sequence[Any]) -> bool:
        """They would time the NaN path of a logarithm, or cancel in a sum."""
        if self.layout.reduces:
            return False
        negative = [
            trial_data.widened(torch.full((1, 2), -0.5).to(x.dtype)) if torch.is_tensor(x) else x
            for x in operands
        ]
        return all(result.isfinite().all() for result in as_results(self.reference(*negative)))

    def program(self, name: str) -> Program:
        if name == LOOKUP and self.can_look_up:
            formula = tree.node("lookup", self.dtype, [tree.argument(0, self.dtype)])
        else:
            formula = tree.convert(self.formula(name), self.dtype)
        return Program(formula, self.inputs)

    def build(self, names: Sequence[str]) -> Sequence[Built | Exception]:
        results: dict[str, Built | Exception] = {}
        programs: dict[str, tuple[Program, str]] = {}
        for name in names:
            try:
                program = self.program(name)
                programs[name] = program, self.backend.source(program)
            except UnsupportedError as error:
                results[name] = error
        kernels = self.backend.compile([program for program, _ in programs.values()])
        for (name, (program, source)), kernel in zip(programs.items(), kernels, strict=True):
            if isinstance(kernel, Exception):
                results[name] = kernel
            else:
                results[name] = Built(self, name, program, source, kernel)
        return [results[name] for name in names]

    def on_trial_operands(self, function: Function) -> Runner:
        if self.destination is None:
            return functools.partial(function, *self.trial_operands)
        operands: list[Any] = list(self.trial_operands)
        fresh = operands[self.destination]
        target = operands[self.destination] = trial_data.copy_with_strides(fresh)

        def run() -> object:
            target.copy_(fresh)  # Fed its own results, it would soon time zeros or subnormals.
            return function(*operands)

        return run

    def verdict_name(self, code: str, launch_settings: LaunchSettings | None = None) -> str:
        key, compiled = self.key, launch_settings and self.backend.compile_settings(launch_settings)
        circumstances = [key.subject, key.source, key.device, key.tolerance, self.inputs]
        row = self.layout.reduces and power_of_two(self.layout.columns)
        return digest(circumstances, key.toolchain, code, compiled, row, self.parameters)

    def release(self) -> None:
        self.operands = self.timed_part = self.trial_operands = ()
        self.scratch.clear()

    def dispatched_incumbent(self) -> Runner | None:
        return None

    def incumbent_code(self) -> str | None:
        return None

    def synchronise(self) -> None:
        self.backend.synchronise()

    def miss(self) -> Miss:
        tensors = [x for x in self.operands if isinstance(x, torch.Tensor)]
        return Miss(
            *(self.key.id, self.key.subject, self.kind, self.dtype, self.backend.device.type),
            *(self.key.tolerance, settings.current().shape_key, torch.get_num_threads()),
            shapes=tuple(tuple(x.shape) for x in tensors),
            strides=tuple(x.stride() for x in tensors),
        )
