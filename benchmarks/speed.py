"""Every op and fused region against eager torch, Inductor, a copy, NumPy and ONNX Runtime.

Each figure is the median of per-round ratios, with their quartiles. On an accelerator, "graph"
is the speed over eager torch with both captured, so that neither pays for a launch.
"""

import argparse
import functools
import json
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from autoselect import Decision, autoselect, decisions, ops
from autoselect.backends import best_device
from benchmarks import peers
from benchmarks.harness import DTYPES, empty_cache, hardware, interleaved, ratio, seconds

TRANSCENDENTAL = ("exp", "exp2", "sigmoid", "tanh", "silu", "gelu", "log", "log2")
POSITIVE = ("log", "log1p", "log2", "sqrt", "rsqrt")
# Copies into a new tensor, as every op must, and into one that is used again.
LIMITS = ("copy", "reuse")
COLUMNS = ("eager", "inductor", "autotune", "graph")
LOSS = 0.95
PEERS_POWER = 20
CALLS_IN_A_GRAPH = 16


def gpt2_gelu(x: torch.Tensor) -> torch.Tensor:
    inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
    return 0.5 * x * (1.0 + torch.tanh(inner))


def swiglu(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return F.silu(a) * b


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


REGIONS: dict[str, Any] = {"gpt2_gelu": gpt2_gelu, "swiglu": swiglu, "rms_norm": rms_norm}


def _along_rows(function: Any) -> Callable[..., torch.Tensor]:
    return lambda x: function(x, -1)


def _of_rows(function: Any) -> Callable[..., torch.Tensor]:
    return lambda x, *weights: function(x, x.shape[-1:], *weights)


def _row_ops(library: Any) -> dict[str, Any]:
    """As functions of their tensors. `rms_norm` is the region, which is written out."""
    return {
        "softmax": _along_rows(library.softmax),
        "log_softmax": _along_rows(library.log_softmax),
        "layer_norm": _of_rows(library.layer_norm),
        "rms_norm_op": _of_rows(library.rms_norm),
    }


_NAMES = [name for name in ops.__all__ if name not in REGIONS]
OPS: dict[str, Any] = {name: getattr(ops, name) for name in _NAMES} | _row_ops(ops)
EAGER: dict[str, Any] = {
    **{name: getattr(torch, name, None) or getattr(F, name, None) for name in _NAMES},
    **_row_ops(F),
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "normalise": lambda acc, total: acc / total[..., None],
    **REGIONS,
}


def operands(name: str, dtype: torch.dtype, power: int, device: torch.device) -> list[torch.Tensor]:
    columns = 2 ** min(10, power - 2)
    x = torch.randn(2**power // columns, columns, device=device).to(dtype)
    if name in ("div", "minimum", "maximum", "swiglu"):
        return [x, x.flip(1)]
    others = {"normalise": [x[:, 0].abs() + 1], "layer_norm": [x[0].clone(), x[1].clone()]}
    others |= dict.fromkeys(("rms_norm", "rms_norm_op"), others["layer_norm"][:1])
    return [x.abs() + 0.01 if name in POSITIVE else x, *others.get(name, [])]


def contenders(
    name: str, given: list[torch.Tensor], inductor: bool
) -> dict[str, Callable[[], Any]]:
    eager = EAGER[name]
    functions = {
        "autoselect": autoselect(eager) if name in REGIONS else OPS[name],
        "eager": eager,
    }
    if inductor:
        functions["inductor"] = torch.compile(lambda *xs: eager(*xs), dynamic=False)
    if (
        given[0].device.type != "cpu"
        and name in ops.__all__
        and name not in (*REGIONS, *_row_ops(ops))
    ):
        from benchmarks.plain_triton import autotuned

        functions["autotune"] = autotuned(name, given)
    bound = {label: functools.partial(function, *given) for label, function in functions.items()}
    if len(given) == 2 and given[1].shape == given[0].shape:  # Three streams, as in the op.
        copy = functools.partial(torch.bitwise_or, *(x.view(torch.int16) for x in given))
        reuse = functools.partial(copy, out=copy())
    else:
        copy, reuse = given[0].clone, functools.partial(given[0].clone().copy_, given[0])
    return {**bound, "copy": copy, "reuse": reuse}


def captured(function: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    api = getattr(torch, device.type)
    graph = api.NPUGraph() if device.type == "npu" else api.CUDAGraph()
    with api.graph(graph):
        for _ in range(CALLS_IN_A_GRAPH):
            function()
    return graph.replay


def choice(new: list[Decision]) -> str:
    if not new:
        return "no decision"
    decision = new[-1]
    settings = ", ".join(f"{name} {value}" for name, value in decision.settings.items())
    in_graphs = f", in a graph {decision.captured_winner}" if decision.captured_winner else ""
    return decision.winner + in_graphs + (f" ({settings})" if settings else "")


def measure(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    for name in arguments.names:
        for dtype in arguments.dtypes:
            for power in arguments.powers:
                torch.compiler.reset()
                given = operands(name, DTYPES[dtype], power, device)
                functions = contenders(name, given, not arguments.no_inductor)
                known = len(decisions())
                first_call_s = seconds(functions["autoselect"], device=device.type)
                # A device waits for a batch's first launch, which only a long batch makes up for.
                batch_s = 5e-3 if power > 22 and device.type != "cpu" else 1e-3
                times = interleaved(functions, 15 if power > 22 else 151, batch_s, device.type)
                row = {c: ratio(times, c, "autoselect") for c in COLUMNS if c in times}
                if device.type != "cpu":
                    graphs = {c: captured(functions[c], device) for c in ("autoselect", "eager")}
                    replays = interleaved(graphs, 15, device=device.type)
                    row["graph"] = ratio(replays, "eager", "autoselect")
                yield {
                    "name": name,
                    "dtype": dtype,
                    "power": power,
                    **row,
                    **{c: ratio(times, "autoselect", c) for c in LIMITS},
                    "time_us": statistics.median(times["autoselect"]) * 1e6,
                    "first_call_s": first_call_s,
                    "choice": choice(decisions()[known:]),
                }


def against_peers(names: list[str]) -> None:
    """Each has threads of its own that spin for a while, so a pause parts one from the next."""
    speeds = []
    for name in (name for name in peers.NAMES if name in names):
        [x] = operands(name, torch.float32, PEERS_POWER, torch.device("cpu"))
        rivals = {"eager": functools.partial(EAGER[name], x)}
        rivals |= peers.peers(name, x, rivals["eager"]())
        ours = {"autoselect": functools.partial(OPS[name], x)}
        times = interleaved(ours | rivals, rounds=15, batch_s=0.02, pause_s=0.1)
        over = {rival: ratio(times, rival, "autoselect") for rival in rivals}
        speeds.append(min(speed.median for speed in over.values()))
        print(
            f"{name:<12}fp32 2^{PEERS_POWER}", *(f"over {r} {s}" for r, s in over.items()), sep="  "
        )
    if speeds:
        mean = statistics.geometric_mean(speeds)
        print(f"speed over the fastest peer: {mean:.2f} in the mean, lowest {min(speeds):.2f}")


def summarise(rows: list[dict[str, Any]]) -> None:
    for power in sorted({row["power"] for row in rows}):
        chosen = [r for r in rows if r["power"] == power and r["name"] in TRANSCENDENTAL]
        for column in (c for c in (*COLUMNS, *LIMITS) if chosen and c in chosen[0]):
            values = [row[column].median for row in chosen]
            what = f"time over {column}" if column in LIMITS else f"speed over {column}"
            mean = statistics.geometric_mean(values)
            print(
                f"transcendental, 2^{power}, {what}: {mean:.2f} "
                f"({min(values):.2f} to {max(values):.2f})"
            )
    of_ops = [row for row in rows if row["name"] not in REGIONS]
    for power in sorted({row["power"] for row in of_ops}):
        chosen = [row for row in of_ops if row["power"] == power]
        for rival in COLUMNS:
            met = [row for row in chosen if rival in row]  # Row ops have no autotuned rival.
            if not met:
                continue
            losses = [
                f"{row['name']} {row['dtype']} {row[rival]}"
                for row in met
                if row[rival].median < LOSS
            ]
            lowest = min(row[rival].median for row in met)
            print(
                f"ops, 2^{power}, speed over {rival}: lowest {lowest:.2f}; "
                f"{len(losses)} of {len(met)} below {LOSS}",
                *losses,
                sep="\n    ",
            )
        shares = [1 / row["reuse"].median for row in chosen]
        print(
            f"ops, 2^{power}, share of the copy's bandwidth: "
            f"median {statistics.median(shares):.0%}, lowest {min(shares):.0%}"
        )


def main() -> None:
    device = best_device()
    # An accelerator needs a larger tensor to reach its bandwidth.
    powers = [10, 16, 20, 24] if device.type == "cpu" else [10, 16, 20, 24, 26]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", default=list(EAGER), choices=list(EAGER))
    parser.add_argument("--dtypes", nargs="+", default=list(DTYPES), choices=list(DTYPES))
    parser.add_argument("--powers", nargs="+", type=int, default=powers, help="sizes, as 2^n")
    parser.add_argument(
        "--no-inductor", action="store_true", help="its compiling is most of the time"
    )
    parser.add_argument("--json", type=Path, help="also write the figures here, for the chart")
    arguments = parser.parse_args()
    print(hardware(device))
    rows = []
    with empty_cache():
        for row in measure(arguments, device):
            rows.append(row)
            speeds = "  ".join(
                f"over {column} {row[column]}" for column in COLUMNS if column in row
            )
            print(
                f"{row['name']:<12}{row['dtype']} 2^{row['power']}  {speeds}  "
                f"time over copy {row['copy']}, over reuse {row['reuse']}  "
                f"{row['time_us']:.1f} us, first call {row['first_call_s']:.1f} s: {row['choice']}",
                flush=True,
            )
        if device.type == "cpu" and "fp32" in arguments.dtypes and PEERS_POWER in arguments.powers:
            against_peers(arguments.names)
    summarise(rows)
    if arguments.json:
        arguments.json.write_text(json.dumps({"hardware": hardware(device), "rows": rows}))


if __name__ == "__main__":
    main()
