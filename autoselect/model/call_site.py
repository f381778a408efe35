"""What stands in a rewritten graph in the place of a region."""

from collections.abc import Callable
from typing import Any

from torch.profiler import record_function

from autoselect.core.calls import Function
from autoselect.core.tolerance import Tolerance
from autoselect.core.torch_internals import is_profiling
from autoselect.model import pins, places
from autoselect.region.region import Region
from autoselect.runtime import call_counts
from autoselect.runtime.call_counts import Place
from autoselect.runtime.plan import Plan
from autoselect.runtime.region_calls import dispatcher_for
from autoselect.selection.store.decision import Decision

_PINNED = "`verify` sent it back to the original"


def region_function(
    region: Region,
    tolerance: str | Tolerance | None,
    place: Place,
    in_parts: Function | None = None,
    credit: Decision | None = None,
) -> Callable[..., Any]:
    """`in_parts` runs where no kernel does. It is the same code, as several smaller regions.

    `credit` is the decision that `explain` shows, if the kernel replaces another compiler's code.
    """
    dispatcher, original = dispatcher_for(region, tolerance), region.original
    find, no_kernel, otherwise = dispatcher.find, dispatcher.incumbent, in_parts or original
    label, pinning = pins.RegionLabel(region.name, region.location), pins.in_force.get

    credited = credit and Plan(None, decision=credit)

    def find_and_count(operands: tuple[Any, ...]) -> Any:
        plan = dispatcher.plan_for(operands)
        shown = plan if plan.reason else credited or plan
        call_counts.record(places.in_model(place), shown, operands)
        return plan.run

    def selected_region(*operands: Any) -> Any:
        if (active := pinning()) is not None and active.keeps_original(label):
            if call_counts.active:
                call_counts.skip(places.in_model(place), _PINNED)
            return original(*operands)
        is_counted = call_counts.active and call_counts.is_listening()
        run = find_and_count(operands) if is_counted else find(operands)
        if run is no_kernel:
            return otherwise(*operands)
        if is_profiling():
            with record_function(region.label):
                return run(*operands)
        return run(*operands)

    return selected_region
