"""Draws what the batch cases left in their folder: `python -m benchmarks.plot FOLDER docs/batch.svg`."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

_WORKLOADS = (512, 32), (32, 128)


def main(folder: Path, target: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (prompt, reply) in zip(figure.subplots(1, len(_WORKLOADS)), _WORKLOADS, strict=True):
        for system, points in sorted(
            json.loads((folder / f"frontier-{prompt}-{reply}.json").read_text()).items()
        ):
            rates = [int(count) * reply / seconds for count, seconds in points.items()]
            axes.plot(list(points.values()), rates, "o-", label=system)
            for (count, seconds), rate in zip(points.items(), rates, strict=True):
                axes.annotate(count, (seconds, rate), (-4, 5), textcoords="offset points", ha="right", size=8)
        axes.set(title=f"{prompt} tokens in, {reply} out", xlabel="Latency of a batch, s", xscale="log")
        axes.set_xticks(ticks := [25, 50, 100, 200, 400, 800], map(str, ticks))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Generated tokens/s")
    figure.axes[0].legend()
    save(figure, target)


def save(figure: Figure, target: Path) -> None:
    """With text as text, and the same bytes for the same figure."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "offload"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
