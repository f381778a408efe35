"""A region's kernel against the inner compiler's own code. That compiler builds both sides."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autoselect.backends import backend_for
from autoselect.backends.protocol import LaunchSettings
from autoselect.core import budget, torch_internals
from autoselect.core.autograd import own_autograd
from autoselect.core.calls import as_results
from autoselect.core.errors import Declined, UnsupportedError, warn_once
from autoselect.core.keys import Key
from autoselect.model.stacking import opaque
from autoselect.model.stacking.inner_compiler import InnerCompiler
from autoselect.model.stacking.opaque import Form
from autoselect.precision import trial_data
from autoselect.precision.agreement import agree_despite_order
from autoselect.precision.verdict import Verdict
from autoselect.selection.recipe import Candidate
from autoselect.selection.search import SearchSpace
from autoselect.selection.store.decision import Decision
from autoselect.selection.subject import Built, Runner, Subject

# What torchair raises in its default mode. A converter can only name an op that CANN has built.
_NO_CONVERTER = "converter is not implemented"


def _on_tensors(
    form: Form, operands: Sequence[Any], body: Callable[[fx.Graph, list[Any]], Sequence[fx.Node]]
) -> fx.GraphModule:
    """A graph as Dynamo would hand it over, with the numbers written in."""
    own = fx.Graph()
    given = [own.placeholder(f"x{k}") if form.is_tensor[k] else x for k, x in enumerate(operands)]
    own.output(tuple(body(own, given)))
    return fx.GraphModule(torch.nn.Module(), own)


class StackedSubject(Subject[Built]):
    """Its one candidate is the winner of eager calls, reached through the opaque op."""

    def __init__(
        self,
        inner: InnerCompiler,
        eager: Decision,
        steps: fx.GraphModule,
        form: Form,
        function: Callable[..., Any],
        operands: Sequence[Any],
    ) -> None:
        """`steps` is the user's code, and `function` is what the opaque op runs."""
        self._inner, self._eager, self._steps, self._form = inner, eager, steps, form
        self._function, self.operands = function, operands
        self._tensors = form.split(operands)[0]
        self.device = backend_for(self._tensors[0].device)
        self.location = eager.location
        # A lone op has one decision for inference and training, and here they differ.
        trains = ", in training" if form.wanted and eager.kind == "op" else ""
        key = Key(**{name: getattr(eager, name) for name in Key.__dataclass_fields__})
        size = f"{key.size}{trains}, against {inner.description}"
        self.key = replace(key, kind="region", size=size, compiler=inner.name)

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
        module = _on_tensors(self._form, self.operands, body)
        with budget.compiling(), torch_internals.own_compile_metrics():
            with torch.set_grad_enabled(bool(self._form.wanted)):
                compiled = self._inner.compile(module, self._tensors)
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

    def prepare(self) -> tuple[int, ...]:
        try:
            self.our_runner  # noqa: B018
        except Exception as error:
            if _NO_CONVERTER not in str(error):
                raise
            reason = "it turns every op into one of CANN's, so it cannot call a kernel of ours"
            advice = "Leave out `compiler`, or try one that replays a graph, such as npugraph_ex"
            warn_once(reason, f"{self._inner.name} keeps every region: {reason}. {advice}")
            raise Declined(reason) from None
        return tuple(self._tensors[self._form.shaped_like].shape)

    def search_space(self) -> SearchSpace:
        return SearchSpace(listed=list(filter(None, [self._eager.replacement_recipe])))

    def build(self, candidates: Sequence[Candidate]) -> list[Built | Exception]:
        eager, refusal = self._eager, UnsupportedError("it is not the winner of eager calls")
        built = (Built(each, eager.code or "", eager.formula or "") for each in candidates)
        return [b if b.candidate == eager.replacement_recipe else refusal for b in built]

    def gate(self, built: Built, settings: LaunchSettings) -> Verdict:
        """It could not have won eager calls without passing, so this is that verdict."""
        outcome = self._eager.outcome(self._eager.winner)
        return Verdict(outcome.error if outcome else None)

    def confirm(self, built: Built, settings: LaunchSettings) -> Verdict:
        """Through the inner compiler, the kernel must give what it gives when called directly."""
        direct: Any = self._as_runner(lambda *_: self._function(*self.operands))()
        compiled: Any = self.our_runner()
        if all(
            itertools.starmap(agree_despite_order, zip(compiled, as_results(direct), strict=True))
        ):
            return Verdict(0.0)
        return Verdict(None, f"through {self._inner.name}, it gives other results")

    def runner(self, built: Built, settings: LaunchSettings) -> Runner:
        return self.our_runner

    def release(self) -> None:
        self.operands, self._tensors = (), []
        vars(self).pop("our_runner", None)
