"""All that we would like to know of an NPU or a GPU, in under 15 minutes and in one file.

Each step is a process of its own, so a crash or a hang costs only that step.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autoselect.core.errors import InputError
from autoselect.core.files import check_replaceable, write_atomically
from autoselect.selection.store.privacy import with_relative_paths

ROOT = Path(__file__).parents[1]
TITLE = "autoselect device check"
LIMIT_S, _GRACE_S = 840.0, 10.0
_MOST_CHARACTERS = 2**20
_DEVICE_TESTS = [
    *("tests/backends/test_contract.py", "tests/op/test_precision.py"),
    *("tests/backends/test_cuda_values.py", "tests/model/test_stacking.py"),
    *("tests/differential", "tests/test_benchmarks.py"),
]
_PRINT_DEVICE = (
    "from autoselect.backends import backend_for, best_device\n"
    "print('device:', backend_for(best_device()).kind)"
)


class Step(NamedTuple):
    title: str
    arguments: Sequence[str]
    #: Its share of the time that is left, against the shares of the steps after it.
    share: int


def steps(kind: str, is_short: bool) -> list[Step]:
    tests = ["-m", kind, "-v", "--tb=short", "-r", "fE", "-p", "no:cacheprovider", *_DEVICE_TESTS]
    tests += ["-k", "races_an_op or keeps_nan"] if is_short else []
    rows = ["--power", "12", "--rounds", "3"] if is_short else ["--rounds", "31"]
    names = ["--power", "13", "--dtypes", "bf16", "--names", "rms_norm"] if is_short else []
    return [
        Step("Installation", ["-m", "autoselect", "doctor"], 1),
        Step("Published replacements", ["-m", "benchmarks.a3_table", *rows], 4),
        Step("Tests on the device", ["-m", "pytest", *tests], 5),
        Step("Ops against torch and the vendor", ["-m", "benchmarks.vendor", *names], 5),
    ]


def run(command: Sequence[str], seconds: float) -> tuple[str, str]:
    """How it ended, and what it printed. It is interrupted first, so that it can sum up."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryDirectory() as cache:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("AUTOSELECT_")}
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=inherited | {"AUTOSELECT_CACHE_DIR": cache, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(max(seconds - _GRACE_S, seconds / 2))
            ending = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            ending = "ran out of time"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(_GRACE_S, seconds / 2))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return ending, output.read(_MOST_CHARACTERS).decode(errors="replace")


def check(python: Sequence[str], plan: Sequence[Step], path: Path, seconds: float) -> bool:
    """Whether every step has passed. The file is written again after each."""
    deadline, endings, sections = time.monotonic() + seconds, [], []
    for number, step in enumerate(plan):
        started, shares = time.monotonic(), sum(later.share for later in plan[number:])
        print(f"{step.title}...", end=" ", flush=True)
        ending, output = run([*python, *step.arguments], (deadline - started) * step.share / shares)
        if "pytest" in step.arguments and ending == "passed" and " PASSED" not in output:
            ending = "ran no test"
        print(told := f"{ending}, in {time.monotonic() - started:.0f} s")
        endings.append(f"{step.title}: {told}")
        sections.append(f"== {step.title}\n\n{with_relative_paths(output)}")
        write_atomically(path, "\n".join([TITLE, "", *endings, "", *sections]).encode())
    return all(": passed" in ending for ending in endings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("device-check.txt"))
    parser.add_argument(
        "--python", type=shlex.split, default=[sys.executable], help="for the steps"
    )
    parser.add_argument("--short", action="store_true", help="small sizes and few tests")
    arguments, started = parser.parse_args(), time.monotonic()
    try:
        check_replaceable(arguments.output, "a device check", TITLE)
    except InputError as error:
        parser.error(str(error))
    found = re.search(r"^device: (\w+)", run([*arguments.python, "-c", _PRINT_DEVICE], 90)[1], re.M)
    if found and found[1] == "cpu":
        parser.error("torch sees no NPU or GPU here; `autoselect doctor` may say why")
    # Where the backend cannot even be made, the steps show why.
    plan = steps(found[1] if found else "npu or cuda", arguments.short)
    seconds = LIMIT_S - (time.monotonic() - started)
    has_passed = check(arguments.python, plan, arguments.output, seconds)
    print(f"Wrote {arguments.output}. Please send it to us, whether or not every step has passed.")
    raise SystemExit(not has_passed)


if __name__ == "__main__":
    main()
