"""How one kernel uses each site, and the flags that would confirm the types guessed for that."""

import functools
import operator
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autoselect.advice import stated
from autoselect.advice.arguments import Guess, complete
from autoselect.advice.findings import Request, Use
from autoselect.advice.stated import Type
from autoselect.advice.usage import Usage, names_in
from autoselect.dtypes import FLOATS, short_name
from autoselect.formula.scope import UNKNOWN, TritonName
from autoselect.kernel.demands import ABSENT, Demand, Typed
from autoselect.kernel.flow import find_demands
from autoselect.kernel.functions import Function, reachable
from autoselect.kernel.sites import Site, Spot
from autoselect.kernel.values import NUMBER

_GUESSED_SIZE = 64


class _Argument(NamedTuple):
    """`value` is a Type or a constant. `flag` would state it, and is None if something has."""

    value: object
    flag: str | None

    def typed(self) -> Typed:
        value = self.value
        if isinstance(value, Type):
            return Typed(value.dtype, self.flag, is_scalar=not value.is_pointer)
        if value is None:
            return Typed(ABSENT, self.flag)
        plain = "float32" if isinstance(value, float) else NUMBER
        return Typed(value.leaf if isinstance(value, TritonName) else plain, self.flag, True)


def _guessed(name: str, value: object, request: Request) -> _Argument:
    short = short_name(request.dtype)
    if value in (Type(f"*{short}"), TritonName(f"triton.language.{request.dtype}")):
        return _Argument(value, None if request.states_dtype else f"--dtype {short}")
    text = getattr(value, "leaf", value if isinstance(value, Type) else repr(value))
    return _Argument(value, f"--arg {shlex.quote(f'{name}={text}')}")


def _typings(kernel: Function, usage: Usage, request: Request) -> Iterator[dict[str, Typed]]:
    """One for each launch. A default states nothing, since a caller may give anything else."""
    outside = {
        name: _Argument(request.given[name], None)
        if name in request.given
        else _guessed(name, 1, request)
        for function in reachable(kernel)
        for name in names_in(function.definition.body)
        if function.scope.lookup(name) is UNKNOWN
    }
    configuration = next(iter(stated.from_autotune(kernel)), {})
    for launch in stated.from_launches(kernel) or [{}]:
        known = stated.from_annotations(kernel) | launch | configuration | request.given
        guess = Guess(_GUESSED_SIZE, request.dtype)
        found = complete(usage, stated.from_signature(kernel) | known, guess)
        certain = (known.keys() - found.guessed) | usage.lane_counts
        own = {
            name: _Argument(value, None) if name in certain else _guessed(name, value, request)
            for name, value in {**found.types, **found.constants}.items()
        }
        yield {name: argument.typed() for name, argument in (outside | own).items()}


def _use(site: Spot, demand: Demand) -> Use:
    operands = [t for types in demand.operands for t in types if t.dtype != ABSENT]
    if isinstance(site, Site):
        # Beside a float, it does not matter whether a constant is an integer.
        operands = [typed for typed in operands if typed.dtype != NUMBER]
        suits = all(t.dtype in FLOATS or (t.is_integer and site.is_quotient) for t in operands)
    else:
        suits = all(typed.is_integer or typed.dtype == NUMBER for typed in operands)
    flags = frozenset(typed.guess for typed in operands if typed.guess)
    return Use(demand.rules, suits, flags, demand.guessed_destinations)


def find_uses(
    kernel: Function, sites: Sequence[Spot], usage: Usage, request: Request
) -> dict[Spot, Use]:
    found = [find_demands(kernel, sites, types) for types in _typings(kernel, usage, request)]
    return {
        site: _use(site, functools.reduce(operator.or_, (demands[site] for demands in found)))
        for site in sites
    }
