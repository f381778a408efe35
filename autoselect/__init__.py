"""Pick the fastest precise formulation of an op, by measuring it."""

import importlib
from typing import TYPE_CHECKING, Any

from autoselect import saved  # noqa: F401  (Older pickles need the module names that it adds.)

if TYPE_CHECKING:
    from autoselect import ops as ops
    from autoselect.core.errors import AutoselectWarning as AutoselectWarning
    from autoselect.core.settings import configure as configure
    from autoselect.core.tolerance import Tolerance as Tolerance
    from autoselect.decorator import autoselect as autoselect
    from autoselect.model.restoring import restore as restore
    from autoselect.model.verification import verify as verify
    from autoselect.runtime.op import Op as Op
    from autoselect.selection.resolution import decisions as decisions
    from autoselect.selection.store.decision import Decision as Decision
    from autoselect.tools.comparing import compare as compare
    from autoselect.tools.explaining import explain as explain
    from autoselect.tools.report import export_report as export_report
    from autoselect.tools.warming import warm as warm

__version__ = "0.1.0"


# Names load on first use, because `autoselect doctor` must start where `import torch` fails.
_HOMES = {
    "AutoselectWarning": "core.errors",
    "Decision": "selection.store.decision",
    "Op": "runtime.op",
    "Tolerance": "core.tolerance",
    "autoselect": "decorator",
    "compare": "tools.comparing",
    "configure": "core.settings",
    "decisions": "selection.resolution",
    "explain": "tools.explaining",
    "export_report": "tools.report",
    "restore": "model.restoring",
    "verify": "model.verification",
    "warm": "tools.warming",
}
__all__ = [*_HOMES, "ops"]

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
