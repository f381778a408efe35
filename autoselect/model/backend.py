"""The Dynamo backend.

It rewrites Dynamo's own graph, because AOTAutograd is slower and refuses double backward.
"""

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
from autoselect.region.site_code import SiteCode
from autoselect.selection.dispatch import report_fallback
from autoselect.tolerance import Tolerance, parse_tolerance


def _region(chain: Chain) -> Region:
    code = SiteCode(chain.operands, chain.steps)
    spelling = tuple(
        graph.name(step) + ("_" if graph.writes_in_place(step) else "") for step in chain.steps
    )
    return Region(
        chain.formula, len(chain.operands), code, spelling, chain.destination, chain.location
    )


def checkpointed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo only tags a checkpointed call, for AOTAutograd to act on. This makes it real."""
    outer = pins.overseer.get()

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


def _fuse(dynamo_graph: fx.Graph, tolerance: str | Tolerance | None) -> None:
    require_triton()
    partition.normalise(dynamo_graph)
    chains = partition.find_chains(dynamo_graph)
    functions = [region_function(_region(chain), tolerance) for chain in chains]
    for chain, function in zip(chains, functions, strict=True):
        *inner, last = chain.steps
        last.op, last.target = "call_function", function
        last.args, last.kwargs = tuple(chain.operands), {}
        for step in reversed(inner):
            dynamo_graph.erase_node(step)


def _rewrite(module: fx.GraphModule, tolerance: str | Tolerance | None) -> None:
    _restore_checkpoints(module, tolerance)
    try:
        # The graph changes only in ways that keep its meaning, so a failure leaves it runnable.
        with torch_internals.real_tensors():
            _fuse(module.graph, tolerance)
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
