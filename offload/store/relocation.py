"""Moving the layers of the KV cache to new homes, which may overlap the old ones."""

import graphlib
from collections.abc import Sequence

from offload.spec.placement import Home, Tier
from offload.store.buffers import Buffer
from offload.store.tiers import Tiers


def relocate(tiers: Tiers, old: Sequence[Home], new: Sequence[Home], nbytes: int, bounce: Buffer) -> None:
    """Move the first `nbytes` of each. Between GPU and disk they pass through `bounce`, which is in RAM.

    Layers keep their order through the tiers, so there is always one whose new home is vacant.
    """
    moves = [(source, target) for source, target in zip(old, new, strict=True) if source != target]

    def in_the_way(move: tuple[Home, Home]) -> list[tuple[Home, Home]]:
        tier, offset = move[1]
        return [m for m in moves if m != move and m[0].tier is tier and abs(m[0].offset - offset) < nbytes]

    for source, target in graphlib.TopologicalSorter({m: in_the_way(m) for m in moves}).static_order():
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
