"""The Dynamo backend.

It rewrites Dynamo's own graph, because AOTAutograd is slower and refuses double backward. With
a `compiler`, the rewritten graph then goes on to that.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from autoselect.backends import require_triton
from autoselect.core import modes, torch_internals
from autoselect.core.errors import InputError, summary
from autoselect.core.tolerance import Tolerance
from autoselect.model import constants, losses, pins, places, raising, rewriting, skipped
from autoselect.model.normalising import make_printable, normalise
from autoselect.model.options import parse_options
from autoselect.model.partition import Partition
from autoselect.model.places import Note
from autoselect.model.stacking.choice import take_what_pays
from autoselect.model.stacking.inner_compiler import InnerCompiler
from autoselect.runtime import forks
from autoselect.runtime.call_counts import Place
from autoselect.runtime.dispatcher import report_fallback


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
    module: fx.GraphModule, tolerance: str | Tolerance | None, inner: InnerCompiler | None
) -> list[Note]:
    """Returns what it has left unaccelerated."""
    notes: list[Note] = []
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            node.target = node.target if inner else checkpointed
            notes += _rewrite(getattr(module, node.args[0].target), tolerance, inner)
        else:
            notes += skipped.notes_inside(module, node)
    try:
        # The graph changes only in ways that keep its meaning, so a failure leaves it runnable.
        with torch_internals.real_tensors():
            require_triton()
            constants.write_in(module.graph)
            normalise(module.graph)
            losses.split(module.graph)
            partition = Partition(module.graph)
            chains = partition.chains()
            notes += skipped.notes_on(module, partition, chains, is_told=bool(notes))
            if inner:
                notes += take_what_pays(module.graph, chains, tolerance, inner)
            else:
                rewriting.fuse(chains, tolerance)
    except Exception as error:
        report_fallback("a captured graph", error)
        notes.append((Place("a captured graph"), f"autoselect failed: {summary(error)}"))
    torch_internals.regenerate(module)
    return notes


def _compiled(
    module: fx.GraphModule, inputs: Sequence[Any], inner: InnerCompiler
) -> Callable[..., Any]:
    as_traced, compiled = module.forward, inner.compile(module, inputs)
    return lambda *given: (as_traced if modes.wants_originals.get() else compiled)(*given)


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
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            make_printable(part)
    inner = None if ours.compiler is None else InnerCompiler(ours.compiler, others)
    # The graph outlives this call, so it gets its regions even while `verify` runs the original.
    with forks.preparing(), modes.originals_only(False):
        may_repeat = raising.is_repeatable(module)
        notes = _rewrite(module, ours.tolerance, inner)
        run = _compiled(module, example_inputs, inner) if inner else module.forward
    return places.with_notes(raising.cleaning_up(run, module, may_repeat), notes)
