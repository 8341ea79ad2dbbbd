"""Turns a sweep's logits into a sequence's tokens and logprobs, and commits the state behind them."""

import time
from collections import Counter
from collections.abc import Sequence as SequenceOf

import numpy as np
from numpy.typing import NDArray

from offload.engine.prefix_cache import PrefixCache
from offload.engine.scheduler import MAX_UNCOMMITTED_TOKENS
from offload.engine.sequence import Sequence
from offload.engine.speculative.tree import DraftTree
from offload.errors import OffloadError
from offload.executor.runner import Runner
from offload.ops.batch import Segment
from offload.outputs import Logprob, Logprobs, Progress

LogitRows = SequenceOf[np.ndarray]


class OutputProcessor:
    """Windows and recurrent state cannot be rewound, so a short unsettled tail is left uncommitted."""

    def __init__(
        self, runner: Runner, prefix_cache: PrefixCache, vocab_size: int, counts: Counter[str]
    ) -> None:
        self._runner = runner
        self._prefix_cache = prefix_cache
        self._vocab_size = vocab_size  # This is the tokenizer's; ids beyond it only pad the head.
        self._counts = counts
        self._can_rewind = not runner.plan.layout.counts_sequences

    def process_chain(
        self, sequence: Sequence, segment: Segment, logits: LogitRows, tree: DraftTree | None
    ) -> None:
        """Process a segment without draft tokens. A `tree` is only told which token was sampled."""
        stop = segment.num_past + len(segment.token_ids)
        self._counts["computed"] += max(min(stop, len(sequence.prompt_ids)) - segment.num_past, 0)
        if sequence.first_token_at is None:
            self._report_prompt_logprobs(sequence, logits, stop)
        reached_end = stop == sequence.num_tokens
        if reached_end:
            token_id = self._sample(sequence, logits[-1])
            if tree:
                tree.follow(0, token_id)

        for length in sorted(sequence.snapshot_lengths):
            if segment.num_past < length < stop:
                self._prefix_cache.insert(sequence, length)
        is_tail = reached_end and len(segment.token_ids) <= MAX_UNCOMMITTED_TOKENS
        if self._can_rewind or not is_tail or stop <= _num_final_tokens(sequence):
            self._runner.commit(sequence, range(len(segment.token_ids)))
            if stop in sequence.snapshot_lengths:
                self._prefix_cache.insert(sequence, stop)
        sequence.snapshot_lengths = {length for length in sequence.snapshot_lengths if length > stop}

    def verify_tree(self, sequence: Sequence, segment: Segment, logits: LogitRows, tree: DraftTree) -> None:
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
            self._counts["accepted"] += 1
            if sequence.stop_checker.finish_reason:
                break
            node = child
            path.append(root + node)
        sequence.drafted_tokens += len(tree.nodes) - 1
        self._counts["drafted"] += len(tree.nodes) - 1
        stop = sequence.num_tokens - 1 if self._can_rewind else _num_final_tokens(sequence)
        self._runner.commit(sequence, path[: max(stop - segment.num_past, 0)])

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
            sequence.expert_lookups_before = self._runner.experts.num_needed
            sequence.expert_hits_before = self._runner.experts.num_held
        stop_checker = sequence.stop_checker
        token_id = sequence.sampler(logits, stop_checker)
        self._counts["generated"] += 1
        num_top = sequence.extras.num_top_logprobs
        logprob = None if num_top is None else _logprob(logits, token_id, num_top)
        events = stop_checker.add_token(token_id, logprob)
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
