"""A region's kernel against the host's own code for it. The host compiles both sides."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autoselect import budget, settings, torch_internals
from autoselect.backends import backend_for
from autoselect.backends.protocol import LaunchSettings, LaunchSpace
from autoselect.errors import UnsupportedError
from autoselect.model.stacking import opaque
from autoselect.model.stacking.host import Host
from autoselect.model.stacking.opaque import Form
from autoselect.pointwise import trial_data
from autoselect.pointwise.rehearsal import as_results, own_autograd
from autoselect.selection.subject import Formulations, Runner
from autoselect.store.decision import Decision, Key, Verdict
from autoselect.store.miss import Miss


def _on_tensors(
    form: Form, operands: Sequence[Any], body: Callable[[fx.Graph, list[Any]], Sequence[fx.Node]]
) -> fx.GraphModule:
    """A graph as Dynamo would hand it over, with the numbers written in."""
    own = fx.Graph()
    given = [own.placeholder(f"x{k}") if form.is_tensor[k] else x for k, x in enumerate(operands)]
    own.output(tuple(body(own, given)))
    return fx.GraphModule(torch.nn.Module(), own)


class _InGraph:
    """The one formulation: the winner of eager calls, reached through the opaque op."""

    patch: str | None = None

    def __init__(self, contest: "Contest", eager: Decision) -> None:
        self._contest, self._eager = contest, eager
        self.code, self.formula = eager.code or "", eager.formula or ""

    def machine_code(self, settings: LaunchSettings) -> str:
        return self.code

    def gate(self, settings: LaunchSettings) -> Verdict:
        """It could not have won eager calls without passing, so this is that verdict."""
        outcome = self._eager.outcome(self._eager.winner)
        return Verdict(outcome.error if outcome else None)

    vouch = gate

    def confirm(self, settings: LaunchSettings) -> Verdict:
        return self._contest.confirm()

    def runner(self, settings: LaunchSettings) -> Runner:
        return self._contest.our_runner


class Contest:
    """A subject. `steps` is the site's code, and `function` is what the opaque op runs."""

    untimed: str | None = None

    def __init__(
        self,
        host: Host,
        eager: Decision,
        steps: fx.GraphModule,
        form: Form,
        function: Callable[..., Any],
        operands: Sequence[Any],
    ) -> None:
        self._host, self._eager, self._steps, self._form = host, eager, steps, form
        self._function, self._operands = function, operands
        self._tensors = form.split(operands)[0]
        self._backend = backend_for(self._tensors[0].device)
        self.location, self.stopwatch = eager.location, self._backend.stopwatch
        self.launch_space: LaunchSpace = {}
        self.device_identity = self._backend.identity()
        # A lone op has one decision for inference and training, and here they differ.
        trains = ", in training" if form.wanted and eager.kind == "op" else ""
        key = Key(**{name: getattr(eager, name) for name in Key.__dataclass_fields__})
        size = f"{key.size}{trains}, against {host.description}"
        self.key = replace(key, kind="region", size=size, compiler=host.name)

    def _as_runner(self, function: Callable[..., Any]) -> Runner:
        tensors, wanted = self._tensors, [self._tensors[k] for k in self._form.wanted]
        if not wanted:
            return functools.partial(function, *tensors)
        like = tensors[self._form.shaped_like]
        empty = like.new_empty(like.shape, dtype=self._form.dtypes[-1])
        grad: Any = trial_data.noise_like(empty, 99, positive=False)

        def round_trip() -> object:
            # A device's own thread would wait for ever for the compile lock that this one holds.
            with own_autograd(), torch.autograd.set_multithreading_enabled(False):
                results = as_results(function(*tensors))
                gradients = torch.autograd.grad(results[0], wanted, grad, materialize_grads=True)
            return (*results, *gradients)

        return round_trip

    def _compiled(self, body: Callable[[fx.Graph, list[Any]], Sequence[fx.Node]]) -> Runner:
        module = _on_tensors(self._form, self._operands, body)
        with budget.compiling(), torch_internals.own_compile_metrics():
            with torch.set_grad_enabled(bool(self._form.wanted)):
                compiled = self._host.compile(module, self._tensors)
            run = self._as_runner(lambda *tensors: tuple(compiled(*tensors)))
            run()  # A backward pass is compiled when it first runs.
        return run

    @functools.cached_property
    def our_runner(self) -> Runner:
        token = opaque.register(["trial", self.key.id], self._form, self._function)

        def body(own: fx.Graph, given: list[Any]) -> list[fx.Node]:
            call = own.call_function(opaque.op_for(self._form), (token, *self._form.split(given)))
            positions = range(len(self._form.dtypes))
            return [own.call_function(operator.getitem, (call, k)) for k in positions]

        return self._compiled(body)

    def incumbent_runner(self) -> Runner:
        def body(own: fx.Graph, given: list[Any]) -> Sequence[fx.Node]:
            inputs = [node for node in self._steps.graph.nodes if node.op == "placeholder"]
            results = own.graph_copy(self._steps.graph, dict(zip(inputs, given, strict=True)))
            for node in own.nodes:  # Their sizes belong to the trace of the user's code.
                node.meta = {}
            return as_results(results)

        return self._compiled(body)

    def confirm(self) -> Verdict:
        """Through the host, the kernel must give what it gives when it is called directly."""
        direct: Any = self._as_runner(lambda *_: self._function(*self._operands))()
        hosted: Any = self.our_runner()
        for got, expected in zip(hosted, as_results(direct), strict=True):
            # Loose, since a device may sum a gradient in another order each time.
            slack = 0.02 * float(expected.detach().nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(got, expected, rtol=0, atol=slack, equal_nan=True):
                return Verdict(None, f"through {self._host.name}, it gives other results")
        return Verdict(0.0)

    def prepare(self) -> tuple[int, ...]:
        return tuple(self._tensors[self._form.shaped_like].shape)

    def formulations(self) -> Formulations:
        return Formulations({}, [self._eager.winner])

    def build(self, names: Sequence[str]) -> list[_InGraph | Exception]:
        refusal = UnsupportedError("it is not the winner of eager calls")
        return [_InGraph(self, self._eager) if n == self._eager.winner else refusal for n in names]

    def dispatched_incumbent(self) -> Runner | None:
        return None

    def incumbent_error(self) -> float | None:
        return None

    def incumbent_code(self) -> str | None:
        return None

    def synchronise(self) -> None:
        self._backend.synchronise()

    def miss(self) -> Miss:
        key = self.key
        return Miss(
            *(key.id, key.subject, key.kind, key.dtype, self._backend.device.type, key.tolerance),
            *(settings.current().shape_key, torch.get_num_threads()),
            shapes=tuple(tuple(x.shape) for x in self._tensors),
            strides=tuple(x.stride() for x in self._tensors),
        )

    def release(self) -> None:
        self._operands, self._tensors = (), []
        vars(self).pop("our_runner", None)
