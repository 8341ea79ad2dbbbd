"""Moving the layers of the KV cache to new homes, which may overlap the old ones."""

import graphlib
from collections.abc import Sequence
from typing import NamedTuple

from offload.spec.placement import Home, Tier
from offload.store.buffers import Buffer
from offload.store.tiers import Tiers


class _Move(NamedTuple):
    source: Home
    target: Home
    nbytes: int

    def blocks(self, other: "_Move") -> bool:
        shift = other.target.offset - self.source.offset
        return self != other and self.source.tier is other.target.tier and -other.nbytes < shift < self.nbytes


def relocate(
    tiers: Tiers, old: Sequence[Home], new: Sequence[Home], sizes: Sequence[int], bounce: Buffer
) -> None:
    """Move so many bytes of each. Between GPU and disk they pass through `bounce`, which is in RAM.

    Layers keep their order through the tiers, so there is always one whose new home is vacant.
    """
    moves = [move for move in map(_Move, old, new, sizes) if move.nbytes and move.source != move.target]
    in_the_way = {move: [other for other in moves if other.blocks(move)] for move in moves}
    for source, target, nbytes in graphlib.TopologicalSorter(in_the_way).static_order():
        origin, destination = tiers.buffer(source, nbytes), tiers.buffer(target, nbytes)
        if (source.tier, target.tier) in tiers.links:
            # Within a tier, in pieces that do not overlap their own copies.
            shift = target.offset - source.offset if source.tier is target.tier else nbytes
            parts = [slice(start, start + abs(shift)) for start in range(0, nbytes, abs(shift))]
            tiers.transfer(destination, origin, parts[::-1] if shift > 0 else parts, "move KV cache")
            tiers.finish(destination)
            continue
        assert Tier.CPU not in (source.tier, target.tier)
        for start in range(0, nbytes, len(bounce.data)):
            size = min(len(bounce.data), nbytes - start)
            origin, destination = (tiers.buffer(Home(t, at + start), size) for t, at in (source, target))
            tiers.transfer(bounce, origin, [slice(size)], "move KV cache")
            tiers.transfer(destination, bounce, [slice(size)], "move KV cache")
        tiers.finish(bounce)
