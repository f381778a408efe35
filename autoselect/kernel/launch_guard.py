"""Checks at each launch that its scalars and its grid are within a rewrite's limits."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from autoselect.kernel.magnitudes import Limit, Source

BEYOND_LIMITS = "its scalars or its grid are too large for arithmetic in int32"


def _holds(limits: Sequence[Limit], arguments: Mapping[str, Any], grid: Sequence[Any]) -> bool:
    def size(source: Source) -> float:
        if isinstance(source.at_launch, int):
            return int([*grid, 1, 1][source.at_launch]) + 1
        value = arguments[str(source.at_launch)]
        return abs(int(getattr(value, "value", value) or 0)) + 1

    return all(limit.holds(size) for limit in limits)


class LaunchGuard:
    """The limits of a rewritten kernel, which is in `kernel`."""

    def __init__(self, kernel: Any, limits: Sequence[Limit]) -> None:
        self.kernel, self._limits = kernel, limits
        parameters = inspect.signature(kernel.fn).parameters
        self._names = list(parameters)
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}

    def check(
        self, args: Sequence[Any], keywords: Mapping[str, Any], grid: Any
    ) -> tuple[bool, Any]:
        """With the grid as sizes, so that a function is called only once."""
        arguments = self._defaults | dict(zip(self._names, args, strict=False))
        arguments |= {name: keywords[name] for name in self._names if name in keywords}
        sizes = grid(arguments) if callable(grid) else grid
        return _holds(self._limits, arguments, sizes), sizes
