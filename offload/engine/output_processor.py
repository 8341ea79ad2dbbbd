"""Turns a sweep's logits into a sequence's tokens and logprobs, and decides which state to commit."""

import time
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offload.engine.scheduler import MAX_UNCOMMITTED_TOKENS
from offload.engine.sequence import Sequence
from offload.engine.speculative.tree import DraftTree
from offload.errors import OffloadError
from offload.ops.batch import Segment
from offload.outputs import Logprob, Logprobs, Progress

LogitRows = SequenceOf[np.ndarray]


@dataclass
class TokenCounts:
    """Totals since the engine started."""

    computed_tokens: int = 0  # prompt tokens that were prefilled
    cached_tokens: int = 0  # prompt tokens that the prefix cache supplied
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class OutputProcessor:
    """Windows and recurrent state cannot be rewound, so a short unsettled tail is left uncommitted."""

    def __init__(self, vocab_size: int, counts: TokenCounts, *, can_rewind: bool) -> None:
        self._vocab_size = vocab_size  # This is the tokenizer's; ids beyond it only pad the head.
        self._counts = counts
        self._can_rewind = can_rewind

    def process(
        self, sequence: Sequence, segment: Segment, logits: LogitRows, tree: DraftTree | None
    ) -> SequenceOf[int]:
        """Sample and report the sequence's next tokens. Return which of the segment's tokens to commit."""
        if sequence.first_token_at is not None:
            sequence.decode_sweeps += 1
        if tree and segment.parents:
            return self._verify_tree(sequence, segment, logits, tree)
        count = len(segment.token_ids)
        stop = segment.num_past + count
        self._counts.computed_tokens += max(min(stop, len(sequence.prompt_ids)) - segment.num_past, 0)
        if sequence.first_token_at is None:
            self._report_prompt_logprobs(sequence, logits, stop)
        if stop < sequence.num_tokens:
            return range(count)
        token_id = self._sample(sequence, logits[-1])
        if tree:
            tree.follow(0, token_id)  # Even a bare root teaches the acceptance model.
        commits = self._can_rewind or count > MAX_UNCOMMITTED_TOKENS or stop <= _num_final_tokens(sequence)
        return range(count) if commits else ()

    def _verify_tree(
        self, sequence: Sequence, segment: Segment, logits: LogitRows, tree: DraftTree
    ) -> list[int]:
        """Sample at the root, and accept draft tokens for as long as a child matches the sampled token."""
        root = segment.outputs[0]
        path = list(range(root + 1))
        node = 0
        while True:
            num_before = sequence.num_tokens
            child = tree.follow(node, self._sample(sequence, logits[node]))
            if child is None or sequence.num_tokens <= num_before:  # The stop checker may have rolled back.
                break
            sequence.accepted_tokens += 1
            self._counts.accepted_tokens += 1
            if sequence.stop_checker.finish_reason:
                break
            node = child
            path.append(root + node)
        sequence.drafted_tokens += len(tree.nodes) - 1
        self._counts.drafted_tokens += len(tree.nodes) - 1
        stop = sequence.num_tokens - 1 if self._can_rewind else _num_final_tokens(sequence)
        return path[: max(stop - segment.num_past, 0)]

    def _report_prompt_logprobs(self, sequence: Sequence, logits: LogitRows, stop: int) -> None:
        """Report the logprobs of the prompt tokens that these rows predict. The last row predicts `stop`."""
        if token_ids := sequence.prompt_ids[stop + 1 - len(logits) : stop + 1]:
            num_top = sequence.extras.num_top_logprobs or 0
            logprobs = (_logprob(self._checked(logits[row]), t, num_top) for row, t in enumerate(token_ids))
            sequence.outbox.append(Logprobs(True, tuple(logprobs)))
            sequence.num_prompt_logprobs += len(token_ids)

    def _sample(self, sequence: Sequence, logits: np.ndarray) -> int:
        """Sample a token, pass it to the stop checker, and report the events that it releases."""
        logits = self._checked(logits)
        if sequence.first_token_at is None:
            sequence.first_token_at = time.perf_counter()
        stop_checker = sequence.stop_checker
        token_id = sequence.sampler(logits, stop_checker)
        self._counts.generated_tokens += 1
        num_top = sequence.extras.num_top_logprobs
        logprob = None if num_top is None else _logprob(logits, token_id, num_top)
        events = sequence.add_token(token_id, logprob)
        sequence.outbox += events
        if not stop_checker.finish_reason and all(isinstance(event, Logprobs) for event in events):
            done, total = len(stop_checker.token_ids), stop_checker.conditions.max_tokens
            sequence.outbox.append(Progress("decode", done, total, stop_checker.holdback_reason))
        return token_id

    def _checked(self, logits: np.ndarray) -> np.ndarray:
        logits = logits[: self._vocab_size]
        if not np.isfinite(logits).all():
            raise OffloadError(
                "The model produced logits that are not finite. Its weights may be damaged; "
                "if they are not, try --dtype float32."
            )
        return logits


def _logprob(logits: NDArray[np.float32], token_id: int, num_top: int) -> Logprob:
    """Return a token's logprob and the top alternatives, before any penalty, filter or temperature."""
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum(dtype=np.float64))
    count = min(num_top, len(logits))
    top_ids = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((t, float(logprobs[t])) for t in top_ids), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(token_id, float(logprobs[token_id]), tuple(top))


def _num_final_tokens(sequence: Sequence) -> int:
    """Return how many of the sequence's tokens will never have to be computed again."""
    # After a rollback, the last settled token is run again for its logits.
    return sequence.num_settled if sequence.stop_checker.finish_reason else sequence.num_settled - 1
