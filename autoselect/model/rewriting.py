"""Puts one call in the place of each region of a graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autoselect.core.tolerance import Tolerance
from autoselect.formula.program import TOTALS
from autoselect.model import partition, places
from autoselect.model.call_site import region_function
from autoselect.model.chain import Chain
from autoselect.region import graph
from autoselect.region.names import common_name
from autoselect.region.original import TracedCode, as_module
from autoselect.region.region import Region
from autoselect.runtime.call_counts import Place


class Call(NamedTuple):
    """With `is_listed` it returns a sequence of results even if there is only one."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_listed: bool = False


def region_in(chain: Chain) -> Region:
    reducing = [number for number, step in enumerate(chain.steps) if step in chain.reducing]
    module = as_module(chain.operands, chain.steps, chain.results)
    code = TracedCode(module, reducing, ends_in_total=chain.extent in TOTALS)
    calls = tuple(
        graph.name(step) + ("_" if graph.writes_in_place(step) else "") for step in chain.steps
    )
    place = graph.location(chain.first_site)
    more = chain.extent, chain.destinations, chain.private, chain.keeps_bits
    return Region(chain.formula, len(chain.operands), code, calls, place, *more)


def place_of(chain: Chain, region: Region) -> Place:
    place = places.of_node(chain.first_site, common_name(region.recognised), region.name)
    return place._replace(ending=chain.ending)


def put_in_place(chain: Chain, call: Call) -> None:
    """Chains must be replaced from the last to the first, so that their operands still exist."""
    *inner, last = chain.steps
    dynamo_graph = last.graph
    if len(chain.results) == 1 and not call.is_listed:
        last.op, last.target = "call_function", call.function
        last.args, last.kwargs = call.arguments, {}
    else:
        with dynamo_graph.inserting_before(last):
            several = dynamo_graph.call_function(call.function, call.arguments)
            several.meta = {**last.meta, "example_value": list(map(graph.value, chain.results))}
            for position, result in enumerate(chain.results):
                taken = dynamo_graph.call_function(operator.getitem, (several, position))
                taken.meta = dict(result.meta)
                result.replace_all_uses_with(taken, lambda user: user not in chain.steps)
        dynamo_graph.erase_node(last)
    for step in reversed(inner):
        dynamo_graph.erase_node(step)


def _in_parts(chain: Chain, tolerance: str | Tolerance | None) -> Callable[..., Any] | None:
    """A region of several results as regions of one, for where its own kernel cannot run."""
    if len(chain.results) == 1:
        return None
    module = as_module(chain.operands, chain.steps, chain.results)
    fuse(partition.find_chains(module.graph, most_results=1), tolerance)
    module.recompile()
    return module.forward


def _selected(chain: Chain, tolerance: str | Tolerance | None) -> Call:
    region = region_in(chain)
    parts = _in_parts(chain, tolerance)
    function = region_function(region, tolerance, place_of(chain, region), parts)
    return Call(function, tuple(chain.operands))


def fuse(chains: Sequence[Chain], tolerance: str | Tolerance | None) -> None:
    calls = [_selected(chain, tolerance) for chain in chains]
    for chain, call in zip(chains, calls, strict=True):
        put_in_place(chain, call)
