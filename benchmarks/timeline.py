"""Draws a stretch of a `--trace` file: `python -m benchmarks.timeline TRACE FIRST STOP docs/pipeline.svg`.

`FIRST` and `STOP` count the model's sweeps.
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_LANES = {"read": "Disk: reading", "compute": "CPU: the model", "draft": "CPU: the draft"}
_COLOURS = "#d9822b", "#2f6fb3", "#3f9b57"
_UNSEEN_SHARE = 1 / 2000  # of the width. Spans with a smaller gap between them are drawn as one

Event = dict[str, Any]


def main(trace: Path, first: int, stop: int, target: Path) -> None:
    events = [each for each in json.loads(trace.read_text())["traceEvents"] if each["ph"] == "X"]
    sweeps = sorted((each for each in events if each["cat"] == "sweep"), key=_start)
    own = [each for each in sweeps if each["name"] == "sweep"]
    origin, end = _stop(own[first - 1]), _stop(own[stop - 1])
    lanes = {
        "read": [each for each in events if each["cat"] == "read"],
        "compute": [each for each in events if each["cat"] == "compute" and _within(each, own)],
        "draft": [each for each in sweeps if each["name"] == "draft"],
    }

    figure = Figure(figsize=(9, 2.1), layout="constrained")
    axes = figure.subplots()
    for row, (name, colour) in enumerate(zip(_LANES, _COLOURS, strict=True)):
        spans = _merged(lanes[name], origin, end)
        axes.broken_barh(
            [(a - origin, b - a) for a, b in spans], (row - 0.35, 0.7), color=colour, linewidth=0
        )
        print(f"{_LANES[name]}: {sum(b - a for a, b in spans) / (end - origin):.0%} of the time")
    for sweep in own[first:stop]:
        ends = _start(sweep) - origin, _stop(sweep) - origin
        axes.plot(ends, (-0.6, -0.6), "|-", color="0.3", linewidth=0.8, markersize=5)
        axes.text(
            sum(ends) / 2, -0.72, f"a sweep checks {sweep['args']['tokens']} tokens", ha="center", size=9
        )
    axes.set(xlim=(0, end - origin), ylim=(2.5, -1.2), xlabel="Seconds")
    axes.set_yticks(range(len(_LANES)), _LANES.values())
    axes.tick_params(left=False)
    axes.spines[["top", "left", "right"]].set_visible(False)
    # Text stays text, and the same figure gives the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "offload"}):
        figure.savefig(target, metadata={"Date": None})


def _start(event: Event) -> float:
    return float(event["ts"]) / 1e6


def _stop(event: Event) -> float:
    return float(event["ts"] + event["dur"]) / 1e6


def _within(event: Event, sweeps: Iterable[Event]) -> bool:
    return any(_start(each) <= _start(event) < _stop(each) for each in sweeps)


def _merged(events: Iterable[Event], origin: float, end: float) -> list[list[float]]:
    spans: list[list[float]] = []
    for start, stop in sorted((max(_start(each), origin), min(_stop(each), end)) for each in events):
        if start >= stop:
            continue
        if spans and start - spans[-1][1] < _UNSEEN_SHARE * (end - origin):
            spans[-1][1] = max(spans[-1][1], stop)
        else:
            spans.append([start, stop])
    return spans


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
