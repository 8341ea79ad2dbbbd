"""Which experts a run needed, from its trace, and how a plain LRU cache would have fared."""

import bisect
import json
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Demand(NamedTuple):
    """What one mixture needed in one sweep."""

    mixture: str
    decoding: bool
    needed: list[int]
    num_held: int  # by the cache alone
    num_requested: int  # of the others, on a guess
    num_slots: int


def read_demands(trace: Path) -> list[Demand]:
    """In the order of time."""
    events = json.loads(trace.read_text("utf-8"))["traceEvents"]
    sweeps, mixtures = (
        sorted((event for event in events if event.get("cat") == category), key=lambda event: event["ts"])
        for category in ("sweep", "experts")
    )
    demands = []
    for event in mixtures:
        sweep = sweeps[bisect.bisect(sweeps, event["ts"], key=lambda each: each["ts"]) - 1]
        counts = (event["args"][key] for key in ("needed", "held", "requested", "slots"))
        demands.append(Demand(event["name"], sweep["args"]["tokens"] == 1, *counts))
    return demands


def lru_hits(demands: Iterable[Demand]) -> int:
    """While decoding, of one cache for all mixtures that has as many slots and is warmed by the prompt."""
    cache, num_hits = OrderedDict[tuple[str, int], None](), 0
    for demand in demands:
        experts = [(demand.mixture, index) for index in demand.needed]
        if demand.decoding:  # counted first, so that a miss cannot evict what the same token needs
            num_hits += sum(expert in cache for expert in experts)
        for expert in experts:
            cache[expert] = None
            cache.move_to_end(expert)
        while len(cache) > demand.num_slots:
            cache.popitem(last=False)
    return num_hits
