"""What the engine asks of a drafter. One can change the speed of a reply, and never the reply."""

from collections.abc import Sequence as SequenceOf
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from offload.engine.drafting.tree import Node
from offload.engine.sequence import Sequence

_NUM_LIKELIEST = 64


class Guess(NamedTuple):
    """The likeliest next tokens, as ids of the model's tokenizer. There may be none."""

    token_ids: NDArray[np.intp]
    logits: NDArray[np.float32]

    @classmethod
    def of(cls, logits: NDArray[np.float32]) -> "Guess":
        count = min(_NUM_LIKELIEST, len(logits))
        token_ids = np.argpartition(logits, -count)[-count:]
        token_ids = token_ids[np.isfinite(logits[token_ids])]
        return cls(token_ids, logits[token_ids])


NO_GUESS = Guess(np.empty(0, np.intp), np.empty(0, np.float32))


class Drafter(Protocol):
    """It is asked about one tree at a time: first the root alone, then nodes whose parents it has seen.

    Between two trees, a sequence may have grown by any number of tokens, or have been cut back.
    """

    usual_hit_rate: float  # how often its first choice is right, for all that is known before it is tried

    def most_nodes(self, sequence: Sequence) -> int:
        """That it can be asked about in the next tree, the root included. With 0 it is not asked."""

    def start_s(self, sequence: Sequence) -> float:
        """The predicted time of `guess` for the root, with all that it must catch up on."""

    def usual_start_s(self, sequence: Sequence) -> float:
        """The same, if it was asked in the sweep before."""

    def step_s(self, sequence: Sequence, num_nodes: int) -> float:
        """And for so many other nodes. Infinite if that is too many at once."""

    def guess(self, sequence: Sequence, nodes: SequenceOf[Node]) -> list[Guess]:
        """At what follows each."""

    def release(self, sequence: Sequence) -> None:
        """It has left the engine, whether it was ever asked about or not."""
