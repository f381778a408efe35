"""The one module that a saved model's pickle names, so that all others are free to move."""

import pkgutil
import sys
from typing import Any

# Pickles hold the keys, and call each value with the arguments that it had then.
_MAKERS = {
    "forward": "autoselect.model.capture:CapturedForward",
    "part": "autoselect.model.submodules:Part",
    "region label": "autoselect.model.pins:RegionLabel",
    "built-in op": "autoselect.saved:_built_in_op",
    "user's op": "autoselect.catalogue.registry:users_op",
}


def load(kind: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(_MAKERS[kind])(*arguments)


def _built_in_op(name: str) -> Any:
    return pkgutil.resolve_name(f"autoselect.ops:{name}")


def __getattr__(name: str) -> Any:
    if name != "Tolerance":
        raise AttributeError(name)
    return pkgutil.resolve_name("autoselect.core.tolerance:Tolerance")


# Earlier releases named the makers themselves. This module stands in for those that have moved.
sys.modules |= dict.fromkeys(
    ("autoselect.tolerance", "autoselect.op", "autoselect.op.callable"), sys.modules[__name__]
)


def op_named(name: str) -> Any:
    """The first release saved any op by its name alone. These were its built-in ones."""
    built_in = (
        *("abs", "div", "exp", "exp2", "gelu", "gelu_tanh", "log", "log2", "maximum", "minimum"),
        *("normalise", "relu", "rsqrt", "sigmoid", "silu", "sqrt", "tanh"),
    )
    return load("built-in op" if name in built_in else "user's op", name)
