"""Moving the layers of the KV cache to new homes, which may overlap the old ones."""

import graphlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from offload.spec.placement import Home
from offload.store.buffers import Buffer
from offload.store.tiers import Tiers

_NAME = "move KV cache"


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
    """Move so many bytes of each.

    Layers keep their order through the tiers, so there is always one whose new home is vacant.
    """
    moves = [move for move in map(_Move, old, new, sizes) if move.nbytes and move.source != move.target]
    in_the_way = {move: [other for other in moves if other.blocks(move)] for move in moves}
    for move in graphlib.TopologicalSorter(in_the_way).static_order():
        copy(tiers, *move, bounce)


def copy(tiers: Tiers, source: Home, target: Home, nbytes: int, bounce: Buffer) -> None:
    """Between tiers with no link, and from disk to disk, the bytes pass through `bounce`, which is in RAM."""
    origin, destination = tiers.buffer(source, nbytes), tiers.buffer(target, nbytes)
    if (source.tier, target.tier) in tiers.links:
        # Within a tier, in pieces that do not overlap their own copies.
        shift = target.offset - source.offset if source.tier is target.tier else nbytes
        parts = [slice(start, start + abs(shift)) for start in range(0, nbytes, abs(shift))]
        tiers.transfer(destination, origin, parts[::-1] if shift > 0 else parts, _NAME)
        tiers.finish(destination)
        return
    for origin, destination in zip(
        *(pieces(tiers, home, nbytes, len(bounce.data)) for home in (source, target)), strict=True
    ):
        tiers.transfer(bounce, origin, [slice(len(origin.data))], _NAME)
        tiers.transfer(destination, bounce, [slice(len(origin.data))], _NAME)
    tiers.finish(bounce)


def pieces(tiers: Tiers, home: Home, nbytes: int, most: int) -> Iterator[Buffer]:
    for start in range(0, nbytes, most):
        yield tiers.buffer(Home(home.tier, home.offset + start), min(most, nbytes - start))
