"""`advise` on a real library: how much compiles, how long it takes, and what its patch does.

`make bench-advise` runs it on vllm-ascend's kernels. It needs the A3 compiler.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from autoselect.backends.targets import a3
from autoselect.tools.advice.files import Files
from autoselect.tools.advice.findings import Request
from autoselect.tools.advice.trials import Trials


def advise(root: Path, *arguments: str) -> bytes:
    command = [sys.executable, "-m", "autoselect", "advise", *arguments]
    return subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout


def programs(path: Path, name: str) -> list[str]:
    """A digest for each set of arguments that the kernel compiles with."""
    kernel = next(f for f in Files().functions(path) if f.definition.name == name)
    trials, _ = Trials(kernel, Request("float32", "default", {}, True, False)).run()
    return [trial.compiled.digest for trial in trials]


def check_patches(
    root: Path, folder: str, flags: list[str], findings: list[dict[str, str]]
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(root, Path(scratch, "copy")))
        patch = advise(copy, folder, "--diff", *flags)
        subprocess.run(["git", "apply", "--allow-empty", "-"], input=patch, cwd=copy, check=True)
        for file, name in sorted({(f["file"], f["kernel"]) for f in findings if f["patch"]}):
            before, after = programs(root / file, name), programs(copy / file, name)
            verdict = "another program" if after != before else "THE SAME PROGRAM"
            print(f"  {name}: {verdict if len(after) == len(before) else 'DOES NOT COMPILE'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder that holds the package")
    parser.add_argument("folder", help="the kernels, below it")
    parser.add_argument("--all", action="store_true", help="with the small findings too")
    arguments = parser.parse_args()
    a3.require()
    flags = ["--dtype", "fp32", *(["--all"] if arguments.all else [])]
    start = time.perf_counter()
    report = json.loads(advise(arguments.root, arguments.folder, "--format", "json", *flags))
    kernels, findings = report["kernels"], report["findings"]
    related = [each for finding in findings for each in finding["related"]]
    compiled = sum(kernel["compiled"] for kernel in kernels)
    print(f"{compiled} of {len(kernels)} kernels compile; {time.perf_counter() - start:.0f} s")
    print(f"findings: {dict(Counter(finding['kind'] for finding in findings))}. Patched:")
    check_patches(arguments.root, arguments.folder, flags, [*findings, *related])


if __name__ == "__main__":
    main()
