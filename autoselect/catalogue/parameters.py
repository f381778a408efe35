"""An op's arguments that are numbers. They are compiled in, so each set of them is gated anew."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# For each argument its number, or None where it is an operand.
Constants = tuple[int | float | None, ...]


def is_number(value: object) -> bool:
    # Dynamo in torch 2.7 cannot trace `int | float`.
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def merged(constants: Constants, operands: Sequence[Any]) -> list[Any]:
    """All the arguments, in order. No constants means that all are operands."""
    remaining = iter(operands)
    return [next(remaining) if c is None else c for c in constants] or list(operands)


def key_for(constants: Constants) -> object:
    """0.0 equals -0.0, and an op may tell them apart."""
    return repr(constants) if 0 in constants else constants


def to_text(constants: Constants) -> tuple[str, ...]:
    """JSON has no inf."""
    return tuple("" if constant is None else repr(constant) for constant in constants)


def from_text(texts: Sequence[str]) -> Constants:
    return tuple(int(t) if t.lstrip("-").isdecimal() else float(t) if t else None for t in texts)


@dataclass(frozen=True)
class Parameters:
    """A reference's positional arguments, up to the first with a default that is not a number."""

    names: tuple[str, ...]
    defaults: Mapping[str, int | float]

    @classmethod
    def of(cls, reference: Callable[..., Any]) -> "Parameters":
        try:
            listed = list(inspect.signature(reference).parameters.values())
        except ValueError:  # torch's own functions have no signature.
            listed = []
        taken = []
        for p in listed:
            is_positional = p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
            if not is_positional or not (p.default is p.empty or is_number(p.default)):
                break
            taken.append(p)
        defaults = {p.name: p.default for p in taken if p.default is not p.empty}
        return cls(tuple(p.name for p in taken), defaults)

    def completed(
        self, given: tuple[Any, ...], keywords: Mapping[str, Any], count: int | None
    ) -> tuple[Any, ...] | None:
        """A call's first `count` arguments by position. None if it has others, or lacks one."""
        rest, named = self.names[len(given) : count], {**self.defaults, **keywords}
        if any(name not in rest for name in keywords) or any(name not in named for name in rest):
            return None
        arguments = (*given, *(named[name] for name in rest))
        return arguments if count in (None, len(arguments)) else None

    def unusual(self, constants: Constants) -> list[str]:
        """In words, the arguments that are not as a call with only the required ones has them."""
        names = [*self.names, *(f"x{k}" for k in range(len(self.names), len(constants)))]
        return [
            name if constant is None else f"{name}={constant!r}"
            for name, constant in zip(names, constants, strict=False)
            if repr(constant) != repr(self.defaults.get(name))
        ]
