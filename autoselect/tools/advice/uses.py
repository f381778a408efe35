"""How one kernel uses each site, and the flags that would confirm the types guessed for that."""

import functools
import itertools
import operator
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from autoselect.core.dtypes import FLOATS, NUMBER, short_name
from autoselect.formula.scope import UNKNOWN, TritonName
from autoselect.kernel.chains import Chain
from autoselect.kernel.flow import find_demands
from autoselect.kernel.functions import Function, parameters_of, reachable
from autoselect.kernel.sites import Site, Spot
from autoselect.precision.chains import is_ordinary
from autoselect.precision.demands import ABSENT, Demand, Typed, Unstated, guesses_in
from autoselect.tools.advice import launch_calls, stated
from autoselect.tools.advice.arguments import Guess, complete
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.findings import Request, Use
from autoselect.tools.advice.launches import Launch
from autoselect.tools.advice.stated import Stated, Type
from autoselect.tools.advice.usage import Usage, names_in

_GUESSED_SIZE = 64
_MAX_CONFIGURATIONS = 4096
_SAMPLES = {"i32": 1, "i1": True, "fp32": 1.0}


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


def _launches(
    kernel: Function, request: Request, unread: Unread, configurations: list[Stated]
) -> Iterator[tuple[Launch, Collection[str]]]:
    """With `--arg` and each configuration, and the arguments that `--dtype` does not speak for."""
    found: list[tuple[Launch, Collection[str]]]
    if recorded := launch_calls.recorded(kernel, request):
        # A launch in the source that the recorded run did not make may give other types.
        read = (each for call in launch_calls.calls_of(kernel, request) for each in call.launches)
        others = [replace(recorded[0], stated=recorded[0].stated | each.stated) for each in read]
        found, configurations = [(launch, ()) for launch in (*recorded, *others)], [{}]
    else:
        calls = launch_calls.calls_of(kernel, request)
        found = [(launch, call.doubted) for call in calls for launch in call.launches]
        if unread or not calls:
            every = [parameter.arg for parameter in parameters_of(kernel.definition)]
            found.append((Launch({}), every if unread is Unread.DOUBTFUL else ()))
    for (launch, doubted), configuration in itertools.product(found, configurations):
        yield replace(launch, stated=launch.stated | configuration | request.given), doubted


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
    for launch, doubted in _launches(kernel, request, unread, _configurations(kernel)):
        known, guess = usage.annotated | launch.stated, Guess(_GUESSED_SIZE, request.dtype)
        found = complete(usage, known, guess, launch.unvalued)
        # The type of a number can be certain where its value is a guess.
        numbers = {name for name, number in launch.unvalued.items() if number} - usage.pointers
        certain = ({*usage.parameters} - found.guessed) | usage.lane_counts
        own = {
            name: _Argument(value, None)
            if name in certain
            else _Argument(_SAMPLES[str(launch.unvalued[name])], None)
            if name in numbers
            else _guessed(name, value, request, name in doubted)
            for name, value in {**found.types, **found.constants}.items()
        }
        yield {name: argument.typed() for name, argument in (outside | own).items()}


def ordinary_arguments(
    kernel: Function, usage: Usage, request: Request, unread: Unread
) -> dict[str, bool]:
    """For those whose value every launch states, whether all of those values are ordinary."""
    configurations = stated.from_autotune(kernel, _MAX_CONFIGURATIONS) or [{}]
    knowns = [launch.stated for launch, _ in _launches(kernel, request, unread, configurations)]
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
    cases = {frozenset(t.items()): t for t in typings(kernel, usage, request, unread)}
    found = [find_demands(kernel, sites, types) for types in cases.values()]
    return {
        site: _use(site, functools.reduce(operator.or_, (demands[site] for demands in found)))
        for site in sites
    }
