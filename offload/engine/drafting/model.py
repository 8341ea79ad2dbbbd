"""Drafting with a smaller model, which has its own runner."""

import functools
import math
from collections.abc import Callable
from collections.abc import Sequence as SequenceOf
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from offload.engine.drafting.drafter import NO_GUESS, Guess
from offload.engine.drafting.reading import Path, Reading, Text
from offload.engine.drafting.tree import Node
from offload.engine.runner import Runner
from offload.engine.sequence import Sequence
from offload.plan import Shape
from offload.plan.draft import SAME_HIT_RATE
from offload.plan.speculation import roughly

MAX_UNSETTLED = 4  # tokens that are kept out of the draft's state, in case they are taken back

_USUAL_UNREAD = 2  # the model's own token, and a last guess that the draft was not asked about

Ask = Callable[[SequenceOf[Path]], list[NDArray[np.float32] | None]]


class Vocabulary(Protocol):
    """Stands between the model's tokens and the draft's."""

    usual_hit_rate: float
    rows_per_node: int  # of the draft's logits, at most

    def text(self, sequence: Sequence) -> Text | None:
        """None if its end is nothing that the draft can read."""

    def guess(self, sequence: Sequence, nodes: SequenceOf[Node], ask: Ask) -> list[Guess]:
        """After `text`."""

    def release(self, sequence: Sequence) -> None: ...


class SameVocabulary:
    """Only the padding and a few added tokens may differ."""

    usual_hit_rate, rows_per_node = SAME_HIT_RATE, 1

    def __init__(self, vocab_size: int, num_embeddings: int) -> None:
        """Of the model's tokenizer, and of the draft."""
        self._vocab_size, self._last_id = vocab_size, num_embeddings - 1

    def text(self, sequence: Sequence) -> Text:
        token_ids = np.minimum(sequence.transcript.token_ids, self._last_id)
        num_lasting = min(sequence.num_lasting, len(sequence.prompt_ids))
        return Text(token_ids, num_stable(sequence), num_lasting)

    def guess(self, sequence: Sequence, nodes: SequenceOf[Node], ask: Ask) -> list[Guess]:
        tail = sequence.token_ids(num_stable(sequence), sequence.num_tokens)
        rows = ask([[min(each, self._last_id) for each in tail + node.path] for node in nodes])
        return [NO_GUESS if row is None else Guess.of(row[: self._vocab_size]) for row in rows]

    def release(self, sequence: Sequence) -> None:
        pass


def num_stable(sequence: Sequence) -> int:
    return min(max(sequence.num_settled, sequence.num_tokens - MAX_UNSETTLED), sequence.num_tokens - 1)


class ModelDrafter:
    def __init__(self, runner: Runner, vocabulary: Vocabulary) -> None:
        self.usual_hit_rate = vocabulary.usual_hit_rate
        self._plan, self._vocabulary, self._reading = runner.plan, vocabulary, Reading(runner)
        self._cost = functools.lru_cache(maxsize=1024)(runner.costs.cost)

    def most_nodes(self, sequence: Sequence) -> int:
        text = self._vocabulary.text(sequence)
        if not text or not self._reading.follow(sequence, text):
            return 0
        return max(1 + self._reading.room(sequence), 0)

    def start_s(self, sequence: Sequence) -> float:
        num_apart, num_together = self._reading.num_unread(sequence)
        num_past = self._reading.num_read(sequence)
        num_chunks, rest = divmod(num_apart, size := self._plan.tuning.sweep_tokens)
        return (
            num_chunks * self._pass_s(size, num_past + num_apart // 2, 0)
            + self._pass_s(rest, num_past + num_apart, 0)
            + self._pass_s(num_together, num_past + num_apart, 1)
        )

    def usual_start_s(self, sequence: Sequence) -> float:
        return self._pass_s(_USUAL_UNREAD, min(sequence.num_tokens, self._plan.context), 1)

    def step_s(self, sequence: Sequence, num_nodes: int) -> float:
        if num_nodes * self._vocabulary.rows_per_node > self._plan.max_outputs:
            return math.inf
        return self._pass_s(num_nodes, min(sequence.num_tokens, self._plan.context), num_nodes)

    def guess(self, sequence: Sequence, nodes: SequenceOf[Node]) -> list[Guess]:
        if not nodes[0].parent:
            self._reading.catch_up(sequence)
        return self._vocabulary.guess(sequence, nodes, self._reading.logits)

    def release(self, sequence: Sequence) -> None:
        self._reading.release(sequence)
        self._vocabulary.release(sequence)

    def _pass_s(self, num_tokens: int, num_past: int, num_outputs: int) -> float:
        return self._cost(Shape(1, num_tokens, roughly(num_past), num_outputs)).seconds if num_tokens else 0.0
