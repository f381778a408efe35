"""Pick the fastest precise formulation of an op, by measuring it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoselect import ops
    from autoselect.decorator import autoselect
    from autoselect.explaining import explain
    from autoselect.model.verification import verify
    from autoselect.notices import AutoselectWarning
    from autoselect.op import Op
    from autoselect.report import export_report
    from autoselect.selection.resolution import decisions
    from autoselect.settings import configure
    from autoselect.store.decision import Decision
    from autoselect.tolerance import Tolerance
    from autoselect.warming import warm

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
    "AutoselectWarning": "notices",
    "Decision": "store.decision",
    "Op": "op",
    "Tolerance": "tolerance",
    "autoselect": "decorator",
    "configure": "settings",
    "decisions": "selection.resolution",
    "explain": "explaining",
    "export_report": "report",
    "verify": "model.verification",
    "warm": "warming",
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
