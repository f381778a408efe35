"""The Dynamo backend.

It rewrites Dynamo's own graph, because AOTAutograd is slower and refuses double backward. With
a `compiler`, the rewritten graph then goes on to that.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from autoselect import torch_internals
from autoselect.backends import require_triton
from autoselect.errors import InputError, summary
from autoselect.model import (
    constants,
    leftovers,
    losses,
    partition,
    pins,
    places,
    raising,
    rewriting,
)
from autoselect.model.options import parse_options
from autoselect.model.places import Note
from autoselect.model.stacking import Host, take_what_pays
from autoselect.selection import forks, usage
from autoselect.selection.dispatch import report_fallback
from autoselect.selection.tally import Account, Place
from autoselect.tolerance import Tolerance


def checkpointed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo only tags a checkpointed call, for AOTAutograd to act on. This makes it real."""
    outer = pins.in_force.get()

    def run(*inputs: Any) -> Any:
        # The backward pass must recompute with the regions that the forward pass used.
        with pins.pinning(outer.pinned if outer else frozenset()):
            return body.forward(*inputs)

    return checkpoint(
        places.in_the_same_module(run),
        *args,
        use_reentrant=False,
        preserve_rng_state=options.get("preserve_rng_state", True),
        context_fn=body.meta.get("_checkpoint_context_fn", noop_context_fn),
    )


def _rewrite(
    module: fx.GraphModule, tolerance: str | Tolerance | None, host: Host | None
) -> list[Note]:
    """Returns what it has left unaccelerated."""
    notes: list[Note] = []
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            node.target = node.target if host else checkpointed
            notes += _rewrite(getattr(module, node.args[0].target), tolerance, host)
        else:
            notes += leftovers.notes_inside(module, node)
    try:
        # The graph changes only in ways that keep its meaning, so a failure leaves it runnable.
        with torch_internals.real_tensors():
            require_triton()
            constants.write_in(module.graph)
            partition.normalise(module.graph)
            losses.split_cross_entropy(module.graph)
            chains = partition.find_chains(module.graph)
            notes += leftovers.notes_on(module, chains)
            if host:
                notes += take_what_pays(module.graph, chains, tolerance, host)
            else:
                rewriting.fuse(chains, tolerance)
    except Exception as error:
        report_fallback("a captured graph", error)
        notes.append((Place("a captured graph"), Account(f"autoselect failed: {summary(error)}")))
    torch_internals.regenerate(module)
    return notes


def _compiled(module: fx.GraphModule, inputs: Sequence[Any], host: Host) -> Callable[..., Any]:
    as_traced, compiled = module.forward, host.compile(module, inputs)
    return lambda *given: (as_traced if usage.wants_originals.get() else compiled)(*given)


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="autoselect", options={"compiler": "inductor"})`.

    Beside `compiler` and `tolerance`, any options are that compiler's own.
    """
    if mode is not None:
        raise InputError(f"the autoselect backend has no modes; leave out mode={mode!r}")
    others = dict(options or {})
    ours = parse_options(others.pop("tolerance", None), others.pop("compiler", None))
    if others and ours.compiler is None:
        raise InputError(
            f"the autoselect backend has the options tolerance and compiler, not {min(others)!r}"
        )
    host = None if ours.compiler is None else Host(ours.compiler, others)
    # The graph outlives this call, so it gets its regions even while `verify` runs the original.
    with forks.preparing(), usage.originals_only(False):
        may_repeat = raising.is_repeatable(module)
        notes = _rewrite(module, ours.tolerance, host)
        run = _compiled(module, example_inputs, host) if host else module.forward
    return places.with_notes(raising.cleaning_up(run, module, may_repeat), notes)
