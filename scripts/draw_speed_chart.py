"""Draws docs/speed.png from the benchmark's figures. Needs `pip install matplotlib`.

python -m benchmarks.speed --json speed.json && python scripts/draw_speed_chart.py speed.json
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

POWER = 20
COLOURS = {"fp32": "#2f66c4", "fp16": "#14855a", "bf16": "#d9822b"}

if __name__ == "__main__":
    figures = json.loads(Path(sys.argv[1]).read_text())
    rows = [row for row in figures["rows"] if row["power"] == POWER]
    names = [r["name"] for r in sorted(rows, key=lambda r: r["eager"][1]) if r["dtype"] == "fp32"]
    figure, axes = plt.subplots(1, 2, figsize=(10, 6.5), sharex=True, sharey=True, layout="tight")
    for plot, (rival, title) in zip(
        axes, [("eager", "eager torch"), ("inductor", "Inductor")], strict=True
    ):
        for offset, (dtype, colour) in enumerate(COLOURS.items()):
            chosen = [row for row in rows if row["dtype"] == dtype]
            low, median, high = zip(*(row[rival] for row in chosen), strict=True)
            places = [names.index(row["name"]) + 0.27 * (1 - offset) for row in chosen]
            plot.barh(places, median, 0.26, color=colour, label=dtype)
            plot.hlines(places, low, high, color="black", linewidth=0.8)
        plot.axvline(1, color="black", linewidth=0.8, linestyle=":")
        plot.set(xlabel=f"speed over {title}", yticks=range(len(names)), yticklabels=names)
        plot.spines[["top", "right"]].set_visible(False)
    axes[1].legend(loc="lower right", frameon=False)
    figure.suptitle(
        f"2^{POWER} elements, median and quartiles, {figures['hardware'].split(';')[0]}"
    )
    figure.savefig(Path(__file__).parents[1] / "docs" / "speed.png", dpi=90)
