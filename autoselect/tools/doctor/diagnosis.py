"""Gathers every check into one record."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

from autoselect import __version__
from autoselect.core import settings
from autoselect.core.errors import InputError
from autoselect.selection.store import bundle
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision
from autoselect.tools.doctor import installation
from autoselect.tools.doctor.installation import Problem

PROBE_TIMEOUT_S = 1800
_SOURCE_CANN = (
    "install CANN and `source /usr/local/Ascend/ascend-toolkit/set_env.sh`; on a machine with no "
    "Ascend device, `pip uninstall torch-npu` or set TORCH_DEVICE_BACKEND_AUTOLOAD=0"
)


@dataclass
class Diagnosis:
    facts: dict[str, str]
    problems: list[Problem]
    findings: dict[str, Any] = field(default_factory=dict)


def _probe(selftest: bool) -> dict[str, Any]:
    command = [
        sys.executable,
        "-m",
        "autoselect.tools.doctor.probe",
        *(["--selftest"] if selftest else []),
    ]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AUTOSELECT_")}
    environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    try:
        done = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            timeout=PROBE_TIMEOUT_S,
            check=False,
        )
        findings: dict[str, Any] = json.loads(done.stdout.strip().rpartition("\n")[2])
    except subprocess.TimeoutExpired as expired:
        return {"crash": f"no answer in {PROBE_TIMEOUT_S} s", "log": repr(expired.stderr)[-4000:]}
    except ValueError:
        last = done.stderr.strip().rpartition("\n")[2]
        return {"crash": f"exit status {done.returncode} after: {last}", "log": done.stderr[-4000:]}
    return findings


def _check_devices(diagnosis: Diagnosis, found: dict[str, str]) -> None:
    findings, problems = diagnosis.findings, diagnosis.problems
    if "crash" in findings:
        what = f"checking the devices failed: {findings['crash']}"
        problems.append(Problem(what, "fix any problem above, or reinstall torch"))
    if error := findings.get("torch_npu_error"):
        has_cann = "ASCEND_HOME_PATH" in os.environ and ".so" not in error
        cause = (
            "does not load"
            if has_cann
            else "is installed without CANN, which breaks `import torch`"
        )
        problems.append(Problem(f"torch_npu {cause} ({error})", _SOURCE_CANN))
    if reason := findings.get("no_extension"):  # Everything works without it, so it is no problem.
        diagnosis.facts["warm calls"] = (
            f"in Python, which adds some microseconds to each ({reason}). "
            "Native ones need a C compiler and Python's headers (python3-dev)"
        )
    for kind, device in findings.get("devices", {}).items():
        shown = {
            k: v for k, v in device.items() if k not in ("error", "build", "instructions", "torch")
        }
        diagnosis.facts[kind] = ", ".join(
            v if k == "model" else f"{k} {v}" for k, v in shown.items()
        )
        if "error" in device and found.keys() & {"triton", "triton-ascend"}:
            what, _, fix = device["error"].partition(". ")
            problems.append(Problem(f"{kind}: {what}", fix or "run `autoselect doctor --selftest`"))
        problems += installation.cann_problems(found, device.get("cann"))
    for check in findings.get("selftest", {}).get("checks", []):
        if not check["passed"]:
            problems.append(
                Problem(f"self-test {check['check']} failed", "report it, with the file")
            )


def _check_storage(diagnosis: Diagnosis) -> None:
    try:
        current = settings.current()
        diagnosis.facts["settings"] = f"mode {current.mode}, tolerance {current.tolerance}"
        for path in bundle.files(current.bundles):
            diagnosis.facts[f"bundle {path}"] = f"{len(bundle.read(path))} decisions"
        cache = DiskCache(current.cache_dir)
        diagnosis.facts["cache"] = f"{cache.folder}, {len(cache.all(Decision))} decisions"
        if current.mode == "tune":
            cache.put({})
    except InputError as error:
        diagnosis.problems.append(Problem(str(error), "correct or unset that setting"))
    except OSError as error:
        diagnosis.problems.append(
            Problem(str(error), "set AUTOSELECT_CACHE_DIR to a writable folder")
        )


def diagnose(selftest: bool) -> Diagnosis:
    found = installation.versions()
    facts = {"autoselect": __version__, "python": platform.python_version()}
    facts |= {"platform": platform.platform(), **found}
    diagnosis = Diagnosis(facts, installation.package_problems(found))
    if "torch" in found:
        diagnosis.findings = _probe(selftest)
    _check_devices(diagnosis, found)
    _check_storage(diagnosis)
    return diagnosis
