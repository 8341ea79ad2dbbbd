"""Draws what the batch cases left in their folder: `python -m benchmarks.plot FOLDER docs/batch.svg`."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter


def main(folder: Path, target: Path) -> None:
    files = sorted(folder.glob("frontier-*.json"))
    figure = Figure(figsize=(1.5 + 4 * len(files), 3.9), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        prompt, reply = map(int, file.stem.split("-")[1:])
        for system, points in sorted(json.loads(file.read_text()).items()):
            rates = [int(count) * reply / seconds for count, seconds in points.items()]
            axes.plot(list(points.values()), rates, "o-", label=system)
            for (count, seconds), rate in zip(points.items(), rates, strict=True):
                axes.annotate(count, (seconds, rate), (-4, 5), textcoords="offset points", ha="right", size=8)
        axes.set(title=f"{prompt} tokens in, {reply} out", xlabel="Latency of a batch, s", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Generated tokens/s")
    lines, systems = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, systems, loc="outside lower center", ncols=len(systems), frameon=False)
    save(figure, target)


def save(figure: Figure, target: Path) -> None:
    """With text as text, and the same bytes for the same figure."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "offload"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
