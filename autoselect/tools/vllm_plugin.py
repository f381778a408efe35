"""vLLM calls `register` in each of its processes, as one of its `vllm.general_plugins`."""

import sys
import traceback

from autoselect.core import package_names
from autoselect.core.errors import ToolchainError, warn_once

# Every platform's worker and model runner has these, so no class needs a patch.
_PROFILING = ("determine_available_memory", "profile_run")
PROFILING = "vLLM is measuring its memory, and would take tuning's share from the KV cache"


def _reason_to_wait() -> str | None:
    frames = traceback.walk_stack(sys._getframe())
    return PROFILING if any(frame.f_code.co_name in _PROFILING for frame, _ in frames) else None


def register() -> None:
    """It imports none of the packages, since vLLM's plugins depend on the order of imports."""
    if not (names := package_names.from_environment()):
        return
    from autoselect.backends import require_triton

    try:
        require_triton()
    except ToolchainError as error:
        warn_once("toolchain", f"{package_names.VARIABLE} has no effect: {error}")
        return
    from autoselect.kernel.decorating import select_packages_named
    from autoselect.runtime.dispatcher import reasons_to_wait

    select_packages_named(names)
    if _reason_to_wait not in reasons_to_wait:
        reasons_to_wait.append(_reason_to_wait)
