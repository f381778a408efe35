"""Which regions are taken from the inner compiler. That is settled when the graph is compiled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from autoselect.core import torch_internals
from autoselect.core.autograd import own_autograd
from autoselect.core.errors import Declined
from autoselect.core.tolerance import Tolerance
from autoselect.model import rewriting, steps
from autoselect.model.call_site import region_function
from autoselect.model.chain import Chain
from autoselect.model.places import Note
from autoselect.model.rewriting import Call
from autoselect.model.stacking import neighbours, opaque
from autoselect.model.stacking.inner_compiler import InnerCompiler
from autoselect.model.stacking.opaque import Form
from autoselect.model.stacking.subject import StackedSubject
from autoselect.precision import trial_data
from autoselect.region import graph
from autoselect.region.original import as_module
from autoselect.region.region import Region
from autoselect.runtime.call_counts import Place
from autoselect.runtime.dispatcher import Dispatcher
from autoselect.runtime.region_calls import dispatcher_for
from autoselect.selection.store.decision import Decision

# Calling an opaque op costs about as much as torch's whole work on fewer elements.
LEAST_ELEMENTS = 2**14
# A compiler also saves by writing over a tensor that is done with, which a race cannot see.
LEAST_SPEEDUP = 1.15


def _size(symbol: Any) -> Any:
    if (hint := torch_internals.value_when_traced(symbol)) is None:
        raise Declined("its size depends on the data")
    return hint


def _form(chain: Chain) -> Form:
    tensors = [node for node in chain.operands if not graph.is_number(node)]
    results = list(map(graph.value, chain.results))
    shapes = list(map(graph.shape, tensors))
    if chain.destinations:
        raise Declined("it works in place")
    if chain.extent != "elements":
        raise Declined("it ends in a reduction")
    if (whole := graph.shape(chain.results[-1])) not in shapes:
        raise Declined("unsupported layout: no operand has the result's shape")
    trains = results[-1].requires_grad
    return Form(
        tuple(node in tensors for node in chain.operands),
        shapes.index(whole),
        tuple(result.dtype for result in results),
        tuple(k for k, node in enumerate(tensors) if trains and graph.value(node).requires_grad),
    )


def _noise_for(node: fx.Node, seed: int, trains: bool) -> Any:
    """No data has reached the region yet, so it is tuned on noise."""
    fake = graph.value(node)
    if graph.is_number(node):
        return _size(fake)
    shape, strides = list(map(_size, fake.shape)), list(map(_size, fake.stride()))
    empty = torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
    noise: Any = trial_data.noise_like(empty, seed, positive=False) if empty.numel() else empty
    return noise.detach().requires_grad_(trains and fake.requires_grad)


class _TypedAsTraced(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        result, traced = super().run_node(n), graph.value(n)
        if isinstance(traced, torch.Tensor) and result.dtype != traced.dtype:
            raise Declined("autocast widens one of its steps")
        return result


class _Chooser:
    def __init__(self, tolerance: str | Tolerance | None, inner: InnerCompiler) -> None:
        self._tolerance, self._inner = tolerance, inner
        #: A decision, or why there is none, for each kind of call site. Equal layers ask only once.
        self._known: dict[object, Decision | str] = {}

    def _check_output_spec(self, region: Region, form: Form, operands: Sequence[Any]) -> None:
        like = form.split(operands)[0][form.shaped_like]
        spec = region.output_spec(operands, like.shape, bool(form.wanted))
        if spec is None:
            raise Declined("its own code raises, or gives another shape, without autocast")
        if any(result.strides is not None for result in spec.results):
            raise Declined("unsupported layout: its result is not row-major")
        if spec.saves_result:
            raise Declined("its backward pass would keep more in memory than torch does")

    def _race(self, chain: Chain, region: Region, form: Form) -> Decision:
        trains = bool(form.wanted)
        operands = tuple(_noise_for(node, k, trains) for k, node in enumerate(chain.operands))
        module = as_module(chain.operands, chain.steps, chain.results)
        self._check_output_spec(region, form, operands)
        with torch.no_grad():
            _TypedAsTraced(module).run(*operands)
        dispatcher = dispatcher_for(region, self._tolerance)
        with own_autograd(), torch.set_grad_enabled(trains):
            eager = dispatcher.plan_for(operands)
        if eager.reason or eager.decision is None:
            raise Declined(f"in eager calls, {eager.reason}")
        function = region_function(region, self._tolerance, Place(region.name))
        subject = StackedSubject(self._inner, eager.decision, module, form, function, operands)
        outcome = Dispatcher(region.name, None, lambda: subject, lambda *_: None).new_plan(None)
        if outcome.reason or outcome.decision is None:
            raise Declined(outcome.reason)
        if outcome.decision.disturbed:
            raise Declined("its race met a busy machine; warm it again on a quiet one")
        if outcome.decision.captured_winner:
            raise Declined("it is not clearly faster on the device")
        return outcome.decision

    def _decision(self, chain: Chain, region: Region, form: Form) -> Decision:
        fakes = [graph.value(node) for node in chain.operands]
        layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in form.split(fakes)[0]]
        kind = (region.code.digest, region.written, form, repr(layouts))
        if kind not in self._known:
            try:
                with torch_internals.outside_the_trace(fakes[form.is_tensor.index(True)].device):
                    self._known[kind] = self._race(chain, region, form)
            except Declined as reason:
                self._known[kind] = str(reason)
        if isinstance(known := self._known[kind], str):
            raise Declined(known)
        return known

    def call_for(self, chain: Chain, region: Region, place: Place) -> Call:
        """Raises Declined if the inner compiler is to keep the region."""
        form = _form(chain)
        if _size(graph.value(chain.results[-1]).numel()) < LEAST_ELEMENTS:
            raise Declined("it is too small to pay for a call")
        decision, passes = self._decision(chain, region, form), neighbours.extra_passes(chain)
        # A pass through memory takes at most as long as our kernel, which makes one too.
        if (decision.speedup or 0) < LEAST_SPEEDUP + passes:
            fused = ", where it would be fused with its neighbours" if passes else ""
            raise Declined(f"{decision.speedup:.2f}x as fast alone is too little here{fused}")
        function = region_function(region, self._tolerance, place, credit=decision)
        identity = [region.code.digest, region.source_digest, str(self._tolerance), place]
        token = opaque.register([*identity, decision.id], form, function)
        return Call(opaque.op_for(form), (token, *form.split(chain.operands)), is_listed=True)


def take_what_pays(
    dynamo_graph: fx.Graph,
    chains: Sequence[Chain],
    tolerance: str | Tolerance | None,
    inner: InnerCompiler,
) -> list[Note]:
    """Returns a note on each region that the inner compiler keeps."""
    chooser, has_images = _Chooser(tolerance, inner), neighbours.has_convolutions(dynamo_graph)
    taken, notes = [], []
    # In plain arithmetic there is no formulation to choose, and that compiler fuses it as well.
    for chain in (chain for chain in chains if steps.is_costly(chain.formula)):
        region = rewriting.region_in(chain)
        place = rewriting.place_of(chain, region)
        try:
            if has_images and len(graph.shape(chain.results[-1])) >= 4:
                raise Declined("it chooses the layout around convolutions")
            taken.append((chain, chooser.call_for(chain, region, place)))
        except Declined as reason:
            notes.append((place, f"left to {inner.name}: {reason}"))
    for chain, call in taken:
        rewriting.put_in_place(chain, call)
    return notes
