"""The slots that experts are cached in."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from offload.layers.moe import MoE


@dataclass(frozen=True)
class ExpertSlots:
    """The first `count` slots of a `SlotOrder`, lying downward from `stop` in an arena."""

    stop: int
    count: int


class SlotOrder:
    """A slot for each expert. A tier has some first part of them, so shrinking moves none that stays.

    Layers may be stored in different formats. Any first part has each size in proportion, and the first
    `least` have enough of each for one token and one read ahead.
    """

    def __init__(self, moe_layers: Sequence[MoE]) -> None:
        largest: dict[int, int] = {}
        for experts in (mixture.experts for mixture in moe_layers):
            largest[experts.nbytes] = max(largest.get(experts.nbytes, 0), experts.slot_nbytes)
        self.size_of = {mixture: largest[mixture.experts.nbytes] for mixture in moe_layers}
        totals: Counter[int] = Counter()
        for mixture, size in self.size_of.items():
            totals[size] += mixture.routing.num_experts
        few = max((mixture.routing.top_k + 1 for mixture in moe_layers), default=0)
        ranked = sorted((n >= few, n / total, size) for size, total in totals.items() for n in range(total))
        self.sizes = [size for *_, size in ranked]
        self.least = sum(min(few, total) for total in totals.values())
        self._depths = list(itertools.accumulate(self.sizes, initial=0))

    def __len__(self) -> int:
        return len(self.sizes)

    def nbytes(self, count: int) -> int:
        return self._depths[count]

    def count_within(self, nbytes: int) -> int:
        return bisect.bisect(self._depths, nbytes) - 1
