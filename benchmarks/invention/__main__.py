"""python -m benchmarks.invention PART. Only `fitted`, `cold` and a GPU's `sm_90` measure a time."""

import argparse
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from autoselect import Op, decisions
from benchmarks.harness import DTYPES, empty_cache, hardware, interleaved, ratio
from benchmarks.invention.values import CAP, KINDS, SCALE, TILE

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CPU = torch.device("cpu")
ATTENTION_TARGETS = (0.80, 0.45, 0.55)


def command(*arguments: str, folder: Path = ROOT, **environment: str) -> str:
    """What autoselect prints. `compile` exits with 1 if any one variant does not compile."""
    whole = [sys.executable, "-m", "autoselect", *arguments]
    options: Any = {"cwd": folder, "env": os.environ | environment, "stdout": subprocess.PIPE}
    return str(subprocess.run(whole, text=True, check=False, **options).stdout)


def advise(file: Path, *flags: str, **stated: object) -> str:
    given = [f"--arg={name}={value}" for name, value in stated.items()]
    options = ["--target", "sm_90", "--dtype", "bf16", *given, *flags]
    return command("advise", file.name, *options, folder=file.parent)


def counts(file: Path, **stated: object) -> dict[str, int]:
    """Of each kernel as it stands in the file."""
    kernels = json.loads(advise(file, "--format", "json", **stated))["kernels"]
    return {kernel["name"]: kernel["counts"][0]["before"] for kernel in kernels}


def sm_90(source: Path) -> None:
    """The file's `attention` takes the arguments of the one in kernels.py."""
    stated: dict[str, object] = {**TILE, "scale": SCALE, "cap": CAP, "num_warps": 8}
    others = {"BLOCK": 8192, "temperature": 0.7} if source == HERE / "kernels.py" else {}
    with tempfile.TemporaryDirectory() as scratch:
        before, after = (Path(shutil.copy(source, Path(scratch, n))) for n in ("a.py", "b.py"))
        patch = advise(after, "--diff", **stated, **others)
        subprocess.run(["git", "apply", "-"], input=patch, text=True, cwd=scratch, check=True)
        print(f"{patch}\nInstructions for sm_90, in the main loop if there is one:")
        for kind, (name, target) in enumerate(zip(KINDS, ATTENTION_TARGETS, strict=True)):
            old, new = (counts(file, **stated, **others, KIND=kind) for file in (before, after))
            was, now = old.pop("attention"), new.pop("attention")
            print(f"attention, {name}: {was} -> {now}, {now / was:.2f} (target {target:.2f})")
        for name in old:
            print(f"{name}: {old[name]} -> {new[name]}, {new[name] / old[name]:.2f}")
        sys.stdout.flush()
        interprets = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
        check = [sys.executable, "-m", "benchmarks.invention.values", before, after]
        subprocess.run(check, cwd=ROOT, env=os.environ | interprets, check=True)


def a3() -> None:
    print("Vector instructions on the A3, of the shortest form that is precise as compiled:")
    for op, dtype, tolerance in [
        *[("silu", "fp32", "default"), ("tanh", "fp32", "loose"), ("gelu", "bf16", "default")],
        *[("tanh", "bf16", "default"), ("erf", "bf16", "default"), ("gelu", "fp32", "default")],
        ("quick_gelu", "fp32", "default"),
    ]:
        options = ["--ops", op, "--dtypes", dtype, "--import", "benchmarks.invention.own_op"]
        arguments = ["compile", "--target", "a3", "--format", "json", *options]
        rows = json.loads(command(*arguments, AUTOSELECT_TOLERANCE=tolerance))["variants"]
        precise = sorted((r for r in rows if r["precise"]), key=lambda r: len(r["instructions"]))
        best, written = precise[0], next(row for row in precise if row["origin"] == "written")
        lengths = f"{len(written['instructions'])} written, {len(best['instructions'])}"
        print(f"{op} {dtype} {tolerance}: {lengths} {best['origin']}: {best['formula']}")


def fitted() -> None:
    print(f"{hardware(CPU)}\nSpeed over torch at 2^20, with the check of the domain:")
    functions = {"lgamma": (3, 40), "digamma": (2, 100), "i0e": (0, 50)}
    with empty_cache():
        for name, (low, high) in functions.items():
            reference = getattr(torch.special, name, None) or getattr(torch, name)
            op = Op(name, reference, domain=(low, high))
            x = (torch.rand(2**20) * (high - low) + low).to(DTYPES["fp32"])
            calls = {"ours": functools.partial(op, x), "torch": functools.partial(reference, x)}
            gain = ratio(interleaved(calls), "torch", "ours")
            print(f"{name} on ({low}, {high}): {gain}, {decisions()[-1].winner}")


def cold(earlier: Path, rounds: int = 3) -> None:
    """Each checkout runs its own package and benchmarks, in turn, in new processes."""
    runs: dict[Path, list[dict[str, float]]] = {earlier.resolve(): [], ROOT: []}
    for checkout in list(runs) * rounds:
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        script = [sys.executable, HERE / "cold_keys.py"]
        runs[checkout].append(json.loads(subprocess.check_output(script, env=environment)))
    old, new = (
        {key: statistics.median(r[key] for r in rs) for key in rs[0]} for rs in runs.values()
    )
    ratios = {key: new[key] / old[key] for key in old}
    print(hardware(CPU))
    print(f"A cold key at 2^20: {statistics.median(new.values()):.2f} s in the median")
    print(f"Over {earlier}: {statistics.geometric_mean(ratios.values()):.2f} in the geometric mean")
    for key in sorted(ratios, key=ratios.__getitem__)[-6:]:
        print(f"  {key}: {old[key]:.2f} -> {new[key]:.2f} s, {ratios[key]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("sm_90").add_argument(
        "file", type=Path, nargs="?", default=HERE / "kernels.py"
    )
    parts.add_parser("cold").add_argument("file", type=Path, metavar="EARLIER_CHECKOUT")
    parts.add_parser("a3")
    parts.add_parser("fitted")
    arguments = vars(parser.parse_args())
    {"sm_90": sm_90, "cold": cold, "a3": a3, "fitted": fitted}[arguments.pop("part")](
        *arguments.values()
    )
