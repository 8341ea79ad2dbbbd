"""Giving text that the model generated the ids that it had, when a client sends it back."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from offload.text.tokenizer import Tokenizer

Meaning = Callable[[Sequence[int], Sequence[int]], object]  # of a reply, after a prompt


@dataclass(frozen=True, eq=False)
class Transcript:
    token_ids: NDArray[np.int32]
    replies: tuple[range, ...] = ()  # the runs that the model generated, in order

    @classmethod
    def of(cls, token_ids: Sequence[int]) -> Self:
        return cls(np.array(token_ids, np.int32))

    def continued(self, reply_ids: Sequence[int]) -> "Transcript":
        if not reply_ids:
            return self
        token_ids = np.append(self.token_ids, np.array(reply_ids, np.int32))
        return Transcript(token_ids, (*self.replies, range(len(self.token_ids), len(token_ids))))


def num_shared(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """How many tokens both start with."""
    count = min(len(first), len(second))
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if len(differing) else count


def adopt(
    token_ids: Sequence[int],
    known: Iterable[Transcript],
    tokenizer: Tokenizer,
    end_ids: Collection[int],
    meaning: Meaning | None,
) -> Transcript:
    """`meaning` is None for a raw prompt."""
    return Transcript.of(token_ids)
