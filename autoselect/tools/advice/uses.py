"""How one kernel uses each site, and the flags that would confirm the types guessed for that."""

import functools
import itertools
import operator
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autoselect.core.dtypes import FLOATS, NUMBER, short_name
from autoselect.formula.scope import UNKNOWN, TritonName
from autoselect.kernel.chains import Chain
from autoselect.kernel.flow import find_demands
from autoselect.kernel.functions import Function, reachable
from autoselect.kernel.sites import Site, Spot
from autoselect.precision.chains import is_ordinary
from autoselect.precision.demands import ABSENT, Demand, Typed, Unstated, guesses_in
from autoselect.tools.advice import callers, stated
from autoselect.tools.advice.arguments import Guess, complete
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.findings import Request, Use
from autoselect.tools.advice.stated import Stated, Type
from autoselect.tools.advice.usage import Usage, names_in

_GUESSED_SIZE = 64
_MAX_CONFIGURATIONS = 4096


class _Argument(NamedTuple):
    """`value` is a Type or a constant. `guess` is None if something has stated it."""

    value: object
    guess: Unstated | None

    def typed(self) -> Typed:
        value = self.value
        if isinstance(value, Type):
            return Typed(value.dtype, self.guess, is_scalar=not value.is_pointer)
        if value is None:
            return Typed(ABSENT, self.guess)
        plain = "float32" if isinstance(value, float) else NUMBER
        return Typed(value.leaf if isinstance(value, TritonName) else plain, self.guess, True)


def _is_the_usual_float(value: object, request: Request) -> bool:
    usual = Type(f"*{short_name(request.dtype)}"), TritonName(f"triton.language.{request.dtype}")
    return value in usual


def _guessed(name: str, value: object, request: Request, is_doubted: bool = False) -> _Argument:
    if _is_the_usual_float(value, request) and not is_doubted:
        guess = Unstated(name, f"--dtype {short_name(request.dtype)}")
        return _Argument(value, None if request.states_dtype else guess)
    text = getattr(value, "leaf", value if isinstance(value, Type) else repr(value))
    return _Argument(value, Unstated(name, f"--arg {shlex.quote(f'{name}={text}')}"))


def _launches(kernel: Function, usage: Usage, unread: Unread) -> Iterator[tuple[Stated, set[str]]]:
    """What each states, and the arguments that `--dtype` is not to speak for."""
    launches = list(stated.launch_calls(kernel))
    for call, inside in launches:
        known = stated.from_launch(kernel, call, inside)
        yield known, callers.doubted(kernel, call, {*usage.pointers, *usage.dtypes} - known.keys())
    if unread or not launches:
        yield {}, set(usage.parameters if unread is Unread.DOUBTFUL else ())


def _configurations(kernel: Function) -> list[Stated]:
    """One for each set of types. Those past the limit state nothing."""
    found = stated.from_autotune(kernel, _MAX_CONFIGURATIONS)
    found += [] if 0 < len(found) < _MAX_CONFIGURATIONS else [{}]
    by_types = {
        frozenset((name, _Argument(value, None).typed()) for name, value in each.items()): each
        for each in found
    }
    return list(by_types.values())


def typings(
    kernel: Function, usage: Usage, request: Request, unread: Unread
) -> Iterator[dict[str, Typed]]:
    """For each launch and configuration. A default states nothing: a caller may give another."""
    outside = {
        name: _Argument(request.given[name], None)
        if name in request.given
        else _guessed(name, 1, request)
        for function in reachable(kernel)
        for name in names_in(function.definition.body)
        if function.scope.lookup(name) is UNKNOWN
    }
    cases = itertools.product(_launches(kernel, usage, unread), _configurations(kernel))
    for (launch, doubted), configuration in cases:
        known = stated.from_annotations(kernel) | launch | configuration | request.given
        guess = Guess(_GUESSED_SIZE, request.dtype)
        found = complete(usage, stated.from_signature(kernel) | known, guess)
        certain = (known.keys() - found.guessed) | usage.lane_counts
        own = {
            name: _Argument(value, None)
            if name in certain
            else _guessed(name, value, request, name in doubted)
            for name, value in {**found.types, **found.constants}.items()
        }
        yield {name: argument.typed() for name, argument in (outside | own).items()}


def ordinary_arguments(
    kernel: Function, usage: Usage, request: Request, unread: Unread
) -> dict[str, bool]:
    """For those whose value every launch states, whether all of those values are ordinary."""
    configurations = stated.from_autotune(kernel, _MAX_CONFIGURATIONS) or [{}]
    cases = itertools.product(_launches(kernel, usage, unread), configurations)
    knowns = [launch | configuration | request.given for (launch, _), configuration in cases]
    values = {name: [known.get(name) for known in knowns] for name in usage.parameters}
    return {
        name: all(map(is_ordinary, numbers))
        for name, each in values.items()
        if len(numbers := [value for value in each if isinstance(value, int | float)]) == len(each)
    }


def _use(site: Spot, demand: Demand) -> Use:
    operands = [t for types in demand.operands for t in types if t.dtype != ABSENT]
    if isinstance(site, Chain):
        operands = [typed for typed in operands if typed.dtype != NUMBER]
        suits = all(typed.dtype in (*FLOATS, "int32", "int64") for typed in operands)
    else:
        assert isinstance(site, Site)
        # Beside a float, it does not matter whether a constant is an integer.
        operands = [typed for typed in operands if typed.dtype != NUMBER]
        suits = all(t.dtype in FLOATS or (t.is_integer and site.is_quotient) for t in operands)
    guesses = guesses_in(frozenset(operands)), demand.guessed_destinations
    return Use(demand.rules, suits, *guesses, demand.outputs)


def find_uses(
    kernel: Function, sites: Sequence[Spot], usage: Usage, request: Request, unread: Unread
) -> dict[Spot, Use]:
    distinct = {frozenset(t.items()): t for t in typings(kernel, usage, request, unread)}
    found = [find_demands(kernel, sites, types) for types in distinct.values()]
    return {
        site: _use(site, functools.reduce(operator.or_, (demands[site] for demands in found)))
        for site in sites
    }
