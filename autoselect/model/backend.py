"""The Dynamo backend.

It rewrites Dynamo's own graph, because AOTAutograd is slower and refuses double backward.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from autoselect import torch_internals
from autoselect.backends import require_triton
from autoselect.errors import InputError
from autoselect.model import partition, pins
from autoselect.model.dispatcher import region_function
from autoselect.model.partition import Chain
from autoselect.region import graph
from autoselect.region.region import Region
from autoselect.region.site_code import SiteCode, as_module
from autoselect.selection.dispatch import report_fallback
from autoselect.tolerance import Tolerance, parse_tolerance


def _region(chain: Chain) -> Region:
    code = SiteCode(as_module(chain.operands, chain.steps, chain.results))
    spelling = tuple(
        graph.name(step) + ("_" if graph.writes_in_place(step) else "") for step in chain.steps
    )
    return Region(
        chain.formula, len(chain.operands), code, spelling, chain.destination, chain.location
    )


def checkpointed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo only tags a checkpointed call, for AOTAutograd to act on. This makes it real."""
    outer = pins.in_force.get()

    def run(*inputs: Any) -> Any:
        # The backward pass must recompute with the regions that the forward pass used.
        with pins.pinning(outer.pinned if outer else frozenset()):
            return body.forward(*inputs)

    return checkpoint(
        run,
        *args,
        use_reentrant=False,
        preserve_rng_state=options.get("preserve_rng_state", True),
        context_fn=body.meta.get("_checkpoint_context_fn", noop_context_fn),
    )


def _restore_checkpoints(module: fx.GraphModule, tolerance: str | Tolerance | None) -> None:
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            node.target = checkpointed
            _rewrite(getattr(module, node.args[0].target), tolerance)


def _in_parts(chain: Chain, tolerance: str | Tolerance | None) -> Callable[..., Any] | None:
    """A region of several results as regions of one, for where its own kernel cannot run."""
    if len(chain.results) == 1:
        return None
    module = as_module(chain.operands, chain.steps, chain.results)
    _fuse(module.graph, partition.find_chains(module.graph, most_results=1), tolerance)
    module.recompile()
    return module.forward


def _put_in_place(dynamo_graph: fx.Graph, chain: Chain, function: Callable[..., Any]) -> None:
    *inner, last = chain.steps
    if len(chain.results) == 1:
        last.op, last.target = "call_function", function
        last.args, last.kwargs = tuple(chain.operands), {}
    else:
        with dynamo_graph.inserting_before(last):
            call = dynamo_graph.call_function(function, tuple(chain.operands))
            for position, result in enumerate(chain.results):
                taken = dynamo_graph.call_function(operator.getitem, (call, position))
                result.replace_all_uses_with(taken, lambda user: user not in chain.steps)
        dynamo_graph.erase_node(last)
    for step in reversed(inner):
        dynamo_graph.erase_node(step)


def _fuse(dynamo_graph: fx.Graph, chains: list[Chain], tolerance: str | Tolerance | None) -> None:
    """From the last chain to the first, so each one's operands are still in the graph."""
    functions = [region_function(_region(c), tolerance, _in_parts(c, tolerance)) for c in chains]
    for chain, function in zip(chains, functions, strict=True):
        _put_in_place(dynamo_graph, chain, function)


def _rewrite(module: fx.GraphModule, tolerance: str | Tolerance | None) -> None:
    _restore_checkpoints(module, tolerance)
    try:
        # The graph changes only in ways that keep its meaning, so a failure leaves it runnable.
        with torch_internals.real_tensors():
            require_triton()
            partition.normalise(module.graph)
            _fuse(module.graph, partition.find_chains(module.graph), tolerance)
    except Exception as error:
        report_fallback("a captured graph", error)
    module.recompile()


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="autoselect", options={"tolerance": "strict"})`."""
    if mode is not None:
        raise InputError(f"the autoselect backend has no modes; leave out mode={mode!r}")
    options = dict(options or {})
    tolerance = options.pop("tolerance", None)
    if options:
        raise InputError(f"the autoselect backend has one option, tolerance, not {min(options)!r}")
    _rewrite(module, None if tolerance is None else parse_tolerance(tolerance))
    return module.forward
