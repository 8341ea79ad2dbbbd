"""The tokens of one sweep: packed, unpadded, each with the index of its parent."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int32]


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a sweep: a chain for prefill, a chain of one for decoding, or a tree."""

    sequence: Hashable
    num_past: int  # committed tokens, which every token here follows
    token_ids: Sequence[int]
    outputs: Sequence[int] = ()  # the tokens whose logits are wanted
    parents: Sequence[int] | None = None  # each an earlier token, or -1 for the past. None is a chain


@dataclass(frozen=True)
class Batch:
    """Segments end to end. A token sees its sequence's past, its ancestors and itself."""

    segments: tuple[Segment, ...]
    token_ids: Indices
    parents: Indices  # index in the batch, or -1
    positions: Indices  # how many tokens it follows
    slots: Indices  # where in its sequence's state it is written; on a chain, its position
    owners: Indices  # its segment
    outputs: Indices

    def __len__(self) -> int:
        return len(self.token_ids)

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
        token_ids, parents_, positions, slots, owners = np.array(tokens, np.int32).T.copy()
        return cls(
            tuple(segments), token_ids, parents_, positions, slots, owners, np.array(outputs, np.int32)
        )
