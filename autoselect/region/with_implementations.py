"""An op or a region whose candidates include implementations, beside its kernels.

We cannot read an implementation's code. So no verdict on it is stored: each process gates it again,
and checks it at each new shape and stride.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import LaunchSettings
from autoselect.core.autograd import own_autograd
from autoselect.core.calls import Function, as_results
from autoselect.core.errors import UnsupportedError, warn_once
from autoselect.formula.fingerprint import callable_digest
from autoselect.precision.gate import Oracle, gate
from autoselect.precision.op_rule import OpRule
from autoselect.precision.verdict import Verdict, without_values, worst_of
from autoselect.region.differentiable import with_second_derivative
from autoselect.region.dry_run import DryRuns, OutputSpec
from autoselect.region.implementation_checks import verdict_at
from autoselect.region.implementations import Applied, applicable
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection.recipe import Candidate, Pick
from autoselect.selection.search import SearchSpace
from autoselect.selection.store.decision import Miss
from autoselect.selection.subject import Built, Runner, Subject

# Once for each, so that state which it keeps between calls does not change the key.
_digest_of = functools.lru_cache(maxsize=None)(lambda each: callable_digest(each.function))


@dataclass(frozen=True, eq=False)
class BuiltImplementation(Built):
    applied: Applied


def _share_memory(operands: Sequence[Any]) -> bool:
    starts = {x.data_ptr(): x.untyped_storage().data_ptr() for x in operands if torch.is_tensor(x)}
    return len(set(starts.values())) < len(starts)


def _difference(own: OutputSpec | None, wanted: OutputSpec) -> str | None:
    if own is None:
        return "it raises, gives another shape, or has no gradient"
    if own.written or own.aliased:
        return "it writes into an argument, or returns one"
    if [(x.dtype, x.dims) for x in own.results] != [(x.dtype, x.dims) for x in wanted.results]:
        return "it gives another dtype or shape than the original"
    return None


def _with_strides(run: Function, wanted: OutputSpec, layout: Layout) -> Function:
    forms = [result.form(layout) for result in wanted.results]

    def copied(*operands: Any) -> Any:
        results = [
            x.new_empty_strided(shape, strides).copy_(x)
            for x, (shape, strides, _) in zip(as_results(run(*operands)), forms, strict=True)
        ]
        return tuple(results) if results[1:] else results[0]

    return copied


def _detached(run: Function) -> Function:
    """Eager's result is no view, and needs no gradient for a weight that the function holds."""

    def detached(*operands: Any) -> Any:
        results: Any = run(*operands)
        return tuple(map(Tensor.detach, results)) if type(results) is tuple else results.detach()

    return detached


class WithImplementations(Subject[Any]):
    """Kernels are left to the subject in `kernels`."""

    def __init__(self, kernels: TensorSubject, applied: dict[str, Applied]) -> None:
        self.kernels, self.operands, self.location = kernels, kernels.operands, kernels.location
        self.device, self.launch_space = kernels.device, kernels.launch_space
        self._built: dict[Candidate, BuiltImplementation] = {}
        for name, each in applied.items():
            candidate = Candidate((Pick(name, is_implementation=True),))
            code = _digest_of(each.implementation)
            self._built[candidate] = BuiltImplementation(candidate, code, f"{name}(...)", each)
        # A shape that one of them refuses has a key of its own, so that a kernel can serve it.
        beside = [f"{built.candidate.name} {built.code[:8]}" for built in self._built.values()]
        self.key = replace(kernels.key, size=f"{kernels.key.size}, beside {' and '.join(beside)}")
        self._verdicts: dict[Built, Verdict] = {}

    def prepare(self) -> tuple[int, ...]:
        shape = self.kernels.prepare()
        if _share_memory(part := self.kernels.timed_part):  # An implementation may gain by that.
            self.kernels.trial_operands = part
        return shape

    def search_space(self) -> SearchSpace:
        space = self.kernels.search_space()
        return replace(space, listed=[*space.listed, *self._built])

    def build(self, candidates: Sequence[Candidate]) -> list[Any]:
        ours = [candidate for candidate in candidates if not candidate.is_implementation]
        built: dict[Candidate, Any] = dict(zip(ours, self.kernels.build(ours), strict=True))
        unknown = UnsupportedError("no such implementation is registered")
        return [(self._built | built).get(candidate, unknown) for candidate in candidates]

    def machine_code(self, built: Any, settings: LaunchSettings) -> str:
        if isinstance(built, BuiltImplementation):
            return built.candidate.name
        return self.kernels.machine_code(built, settings)

    def _results_for(self, applied: Applied, oracle: Oracle) -> list[Tensor]:
        """With the gradients, if they are part of the race."""
        kernels, grad = self.kernels, getattr(oracle, "grad", None)
        leaves = kernels.leaves(oracle.operands)
        with own_autograd():
            results = applied.on_probes(leaves, kernels.operands, kernels.layout)
        if grad is None:
            return [x.detach() for x in results]
        if not results[0].requires_grad:
            raise UnsupportedError("it has no gradient")
        wanted = [leaves[k] for k in kernels.wanted]
        incoming = grad.to(results[0], copy=True)
        found = torch.autograd.grad(results[0], wanted, incoming, materialize_grads=True)
        return [results[0].detach(), *found]

    def _oracles_on_probes(self) -> Iterable[Oracle]:
        kernels = self.kernels
        if isinstance(kernels.rule, OpRule):
            rule = replace(kernels.rule, is_for_implementation=True)
            return rule.on_probes(kernels.operands, kernels.layout)
        return kernels.oracles_on_probes()

    def _gate_implementation(self, built: BuiltImplementation) -> Verdict:
        kernels, run = self.kernels, functools.partial(self._results_for, built.applied)
        if flaw := built.applied.flaw(kernels.operands):
            return Verdict(None, flaw)
        verdict = gate(run, self._oracles_on_probes())
        if kernels.rule.scalars_used(kernels.operands, kernels.layout):
            verdict = without_values(verdict)
        if not verdict.passed:
            return verdict
        return worst_of([verdict, without_values(gate(run, kernels.oracles_on_callers_data()))])

    def gate(self, built: Any, settings: LaunchSettings) -> Verdict:
        if not isinstance(built, BuiltImplementation):
            return self.kernels.gate(built, settings)
        if built not in self._verdicts:
            self._verdicts[built] = self._gate_implementation(built)
        return self._verdicts[built]

    def gate_invented(self, built: Any, settings: LaunchSettings) -> Verdict:
        return self.kernels.gate_invented(built, settings)

    def gate_for_caller(self, built: Any, settings: LaunchSettings) -> Verdict:
        if isinstance(built, BuiltImplementation):
            return self.gate(built, settings)
        return self.kernels.gate_for_caller(built, settings)

    def confirm(self, built: Any, settings: LaunchSettings) -> Verdict:
        kernels = self.kernels
        if not isinstance(built, BuiltImplementation):
            return kernels.confirm(built, settings)
        return verdict_at(built.applied, kernels, kernels.trial_operands, kernels.trial_layout)

    def _as_the_original(
        self, applied: Applied, operands: Sequence[Any], layout: Layout
    ) -> Function:
        """With the original's strides, and as free as it is to have its operands overwritten."""
        if not applied.accepts(operands):
            raise UnsupportedError("its `when` refuses the shape that is timed")
        kernels, trains = self.kernels, bool(self.kernels.wanted)
        wanted, region = kernels.output_spec(operands, layout), kernels.region
        own = DryRuns(applied, True, region.extent).output_spec(operands, layout.shape, trains)
        if (difference := _difference(own, wanted)) or own is None:
            raise UnsupportedError(difference)
        run: Function = applied
        is_reordered = [x.strides for x in own.results] != [x.strides for x in wanted.results]
        if is_reordered or (own.saves_result and not wanted.saves_result):
            run = _with_strides(run, wanted, layout)
        return with_second_derivative(run, region, wanted, operands) if trains else _detached(run)

    def function(self, built: BuiltImplementation) -> Function:
        """What calls like this one run. Raises UnsupportedError if they must not."""
        name, (operands, layout) = built.candidate.name, (self.operands, self.kernels.layout)
        try:
            run = self._as_the_original(built.applied, operands, layout)
            if reason := verdict_at(built.applied, self.kernels, operands, layout).reason:
                raise UnsupportedError(reason)
        except UnsupportedError as error:
            message = f"{name} is not used for some shapes or strides, where {error}"
            warn_once(message, message)
            raise UnsupportedError(message) from None
        return run

    def runner(self, built: Any, settings: LaunchSettings) -> Runner:
        kernels = self.kernels
        if not isinstance(built, BuiltImplementation):
            return kernels.runner(built, settings)
        trial = kernels.leaves(kernels.trial_operands), kernels.trial_layout
        run = self._as_the_original(built.applied, *trial)
        return kernels.on_trial_operands(kernels.as_served(run))

    def baselines(self, admitted: Collection[str]) -> dict[str, Runner]:
        return {
            candidate.name: self.kernels.on_trial_operands(built.applied)
            for candidate, built in self._built.items()
            if candidate.name in admitted or built.applied.implementation.is_vendors
        }

    def incumbent_runner(self) -> Runner:
        return self.kernels.incumbent_runner()

    def dispatched_incumbent(self) -> Runner | None:
        return self.kernels.dispatched_incumbent()

    def incumbent_error(self) -> float | None:
        return self.kernels.incumbent_error()

    def miss(self) -> Miss:
        return replace(self.kernels.miss(), key_id=self.key.id)

    def release(self) -> None:
        super().release()
        self.kernels.release()


def with_implementations(subject: TensorSubject) -> TensorSubject | WithImplementations:
    """An op whose gradient cannot be raced has none in training."""
    is_unraced = subject.call.training and not subject.wanted
    applied = {} if is_unraced else applicable(subject.region, subject.call)
    return WithImplementations(subject, applied) if applied else subject
