"""Which experts a run needed, from its trace, and how a plain LRU cache would have fared."""

import bisect
import json
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Demand(NamedTuple):
    """What one MoE layer needed in one sweep."""

    layer: str
    decoding: bool
    needed: list[int]
    num_held: int  # by the cache alone
    num_requested: int  # the others that were being prefetched
    num_slots: int


def read_demands(trace: Path) -> list[Demand]:
    """Return the demands of a trace, in the order of time."""
    events = json.loads(trace.read_text("utf-8"))["traceEvents"]
    sweeps, moe_layers = (
        sorted((event for event in events if event.get("cat") == category), key=lambda event: event["ts"])
        for category in ("sweep", "experts")
    )
    demands = []
    for event in moe_layers:
        sweep = sweeps[bisect.bisect(sweeps, event["ts"], key=lambda each: each["ts"]) - 1]
        counts = (event["args"][key] for key in ("needed", "held", "requested", "slots"))
        demands.append(Demand(event["name"], sweep["args"]["tokens"] == 1, *counts))
    return demands


def lru_hits(demands: Iterable[Demand], *, by_layer: bool) -> int:
    """Count the decode hits of one LRU cache for all layers, with as many slots, warmed by the prompt.

    Plain LRU takes one expert at a time. With `by_layer`, a miss cannot evict what the same layer needs.
    """
    cache, num_hits = OrderedDict[tuple[str, int], None](), 0
    for demand in demands:
        experts = [(demand.layer, index) for index in demand.needed]
        for group in [experts] if by_layer else [[expert] for expert in experts]:
            num_hits += demand.decoding * sum(expert in cache for expert in group)
            for expert in group:
                cache[expert] = None
                cache.move_to_end(expert)
            while len(cache) > demand.num_slots:
                cache.popitem(last=False)
    return num_hits
