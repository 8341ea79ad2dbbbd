"""The tokens of one sweep: packed, unpadded, each with the index of its parent."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from offload.sizes import ceil_div

Indices = NDArray[np.int32]

MAX_CPU_TOKENS = 128  # in one product: their sums fill a thread's workspace


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a sweep: a chain for prefill, a chain of one for decoding, or a tree."""

    sequence: Hashable
    num_past: int  # committed tokens, which every token here follows
    token_ids: Sequence[int]
    outputs: Sequence[int] = ()  # the tokens whose logits are wanted
    # Each an earlier token, or -1 for the past. None is a chain, which is committed whole or not at all.
    parents: Sequence[int] | None = None


@dataclass(frozen=True)
class Batch:
    """Segments end to end. A token sees its sequence's past, its ancestors and itself."""

    segments: tuple[Segment, ...]
    token_ids: Indices
    parents: Indices  # index in the batch, or -1
    positions: Indices  # how many tokens it follows
    slots: Indices  # where in its sequence's state it is written; on a chain, its position
    seq_ids: Indices  # its segment
    outputs: Indices

    def __len__(self) -> int:
        return len(self.token_ids)

    @cached_property
    def context_lens(self) -> Indices:
        """For each token, its sequence's committed tokens."""
        return np.array([segment.num_past for segment in self.segments], np.int32)[self.seq_ids]

    @cached_property
    def tour(self) -> tuple[Indices, Indices]:
        """When a depth-first walk enters and leaves each token, for kernels that cannot follow parents.

        Token `a` is `b` or an ancestor of it exactly if `entries[a] <= entries[b] < exits[a]`.
        """
        parents = self.parents.tolist()
        sizes = [1] * len(parents) + [0]  # the last is the past's, which -1 indexes
        for token in reversed(range(len(parents))):
            sizes[parents[token]] += sizes[token]
        entries, next_child = [0] * len(parents), [0] * len(sizes)
        for token, parent in enumerate(parents):
            entries[token], next_child[token] = next_child[parent], next_child[parent] + 1
            next_child[parent] += sizes[token]
        return np.array(entries, np.int32), np.add(entries, sizes[:-1]).astype(np.int32)

    def after(self, count: int) -> "Batch":
        """Without its first tokens, for work that needs only the ids, positions and outputs of the rest."""
        if not count:
            return self
        rest, outputs = slice(count, None), self.outputs[self.outputs >= count] - count
        by_token = self.token_ids[rest], self.parents[rest] - count, self.positions[rest], self.slots[rest]
        return Batch(self.segments, *by_token, self.seq_ids[rest], outputs)

    @classmethod
    def pack(cls, segments: Sequence[Segment]) -> "Batch":
        tokens: list[tuple[int, int, int, int, int]] = []
        outputs: list[int] = []
        for owner, segment in enumerate(segments):
            first = len(tokens)
            parents = range(-1, len(segment.token_ids) - 1) if segment.parents is None else segment.parents
            for index, (token_id, parent) in enumerate(zip(segment.token_ids, parents, strict=True)):
                if not -1 <= parent < index:
                    raise ValueError(f"Token {index} has parent {parent}, which does not precede it.")
                position = segment.num_past if parent < 0 else tokens[first + parent][2] + 1
                slot = segment.num_past + index
                tokens.append((token_id, parent if parent < 0 else first + parent, position, slot, owner))
            outputs += [first + index for index in segment.outputs]
        token_ids, parents_, positions, slots, seq_ids = np.array(tokens, np.int32).T.copy()
        return cls(
            tuple(segments), token_ids, parents_, positions, slots, seq_ids, np.array(outputs, np.int32)
        )


def micro_batches(num_tokens: int, most: int) -> list[range]:
    """Of even sizes: a remainder of a few tokens would cost a whole pass over the unit."""
    count = ceil_div(num_tokens, most)
    return [range(num_tokens * index // count, num_tokens * (index + 1) // count) for index in range(count)]
