"""Pick the fastest precise formulation of an op, by measuring it."""

import importlib
from typing import TYPE_CHECKING, Any

from autoselect import saved  # noqa: F401  (Older pickles need the module names that it adds.)

if TYPE_CHECKING:
    from autoselect import ops
    from autoselect.core.notices import AutoselectWarning
    from autoselect.core.settings import configure
    from autoselect.core.tolerance import Tolerance
    from autoselect.decorator import autoselect
    from autoselect.model.verification import verify
    from autoselect.runtime.op import Op
    from autoselect.selection.resolution import decisions
    from autoselect.selection.store.decision import Decision
    from autoselect.tools.explaining import explain
    from autoselect.tools.report import export_report
    from autoselect.tools.warming import warm

__version__ = "0.1.0"

__all__ = [
    "AutoselectWarning",
    "Decision",
    "Op",
    "Tolerance",
    "autoselect",
    "configure",
    "decisions",
    "explain",
    "export_report",
    "ops",
    "verify",
    "warm",
]

# Names load on first use, because `autoselect doctor` must start where `import torch` fails.
_HOMES = {
    "AutoselectWarning": "core.notices",
    "Decision": "selection.store.decision",
    "Op": "runtime.op",
    "Tolerance": "core.tolerance",
    "autoselect": "decorator",
    "configure": "core.settings",
    "decisions": "selection.resolution",
    "explain": "tools.explaining",
    "export_report": "tools.report",
    "verify": "model.verification",
    "warm": "tools.warming",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "ops":
            return importlib.import_module("autoselect.ops")
        if name not in _HOMES:
            raise AttributeError(f"module 'autoselect' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"autoselect.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
