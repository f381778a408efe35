"""The checks that import torch. They run in a process of their own, which prints JSON."""

import importlib
import importlib.util
import json
import sys
import tempfile
import time
import traceback
from typing import TYPE_CHECKING, Any

from autoselect.core.errors import summary
from autoselect.core.settings import configure

if TYPE_CHECKING:
    from autoselect.backends.protocol import Backend


def _selftest(backend: "Backend", checks: dict[str, Any]) -> list[dict[str, Any]]:
    results = []
    for name, check in checks.items():
        started, failure = time.monotonic(), None
        print(f"{backend.device}: {name}", file=sys.stderr, flush=True)
        try:
            check(backend)
        except Exception:
            failure = traceback.format_exc()
        seconds = round(time.monotonic() - started, 2)
        results.append(
            {"check": name, "passed": not failure, "seconds": seconds, "failure": failure}
        )
    return results


def examine(selftest: bool) -> dict[str, Any]:
    import torch

    from autoselect.backends import DEVICE_TYPES, backend_for, contract, is_present
    from autoselect.backends.native import extension
    from autoselect.tools.doctor.selftest import checks_for

    findings: dict[str, Any] = {"devices": {}, "no_extension": extension.load()}
    if importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except Exception as error:
            findings["torch_npu_error"] = summary(error)
    for kind in filter(is_present, DEVICE_TYPES):
        try:
            backend = backend_for(torch.device(kind))
            findings["devices"][kind] = {"model": backend.model(), **backend.toolchain()}
            if selftest and "selftest" not in findings:
                checks = checks_for(backend)
                findings["selftest"] = {"device": kind, "checks": _selftest(backend, checks)}
            contract.keeps_nan_and_infinity(backend)
        except Exception as error:
            findings["devices"][kind] = {
                **findings["devices"].get(kind, {}),
                "error": summary(error),
            }
    return findings


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="autoselect-") as scratch:
        configure(cache_dir=scratch, bundles=[], tolerance="default")
        print(f"\n{json.dumps(examine(selftest='--selftest' in sys.argv))}")
