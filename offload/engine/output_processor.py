"""What a sweep's logits give one sequence: scores, tokens through its gate, and what of it is committed."""

import time
from collections import Counter
from collections.abc import Sequence as SequenceOf

import numpy as np
from numpy.typing import NDArray

from offload.engine.prefix_cache import PrefixCache
from offload.engine.scheduler import MAX_TAIL_TOKENS
from offload.engine.sequence import Sequence
from offload.engine.speculative.tree import DraftTree
from offload.errors import OffloadError
from offload.executor.runner import Runner
from offload.ops.batch import Segment
from offload.outputs import Logprob, Logprobs, Progress

# Log-probabilities, as the model gives them: before any penalty, filter or temperature.


def score(logits: NDArray[np.float32], token_id: int, num_top: int) -> Logprob:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum(dtype=np.float64))
    count = min(num_top, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((each, float(logprobs[each])) for each in best), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(token_id, float(logprobs[token_id]), tuple(top))


LogitRows = SequenceOf[np.ndarray]


class OutputProcessor:
    """Windows and recurrent state cannot go back, so a short tail waits until the gate has settled it."""

    def __init__(self, runner: Runner, prefixes: PrefixCache, vocab_size: int, counts: Counter[str]) -> None:
        self._runner, self._prefixes, self._counts = runner, prefixes, counts
        self._vocab_size = vocab_size  # the tokenizer's: ids beyond it only pad the head
        self._irreversible = runner.plan.layout.counts_sequences

    def chain(self, sequence: Sequence, segment: Segment, logits: LogitRows, root: DraftTree | None) -> None:
        """`root` is a tree whose guesses were not worth checking."""
        prompt_ids, stop = sequence.prompt_ids, segment.num_past + len(segment.token_ids)
        self._counts["computed"] += max(min(stop, len(prompt_ids)) - segment.num_past, 0)
        if sequence.first_token_at is None and (scored := prompt_ids[stop + 1 - len(logits) : stop + 1]):
            count = sequence.extras.num_top_logprobs or 0
            scores = (score(self._checked(logits[row]), each, count) for row, each in enumerate(scored))
            sequence.outbox.append(Logprobs(True, tuple(scores)))
            sequence.num_scored += len(scored)
        chooses = stop == sequence.num_tokens
        if chooses:
            token_id = self._choose(sequence, logits[-1])
            if root:
                root.follow(0, token_id)

        for mark in sorted(sequence.marks):
            if segment.num_past < mark < stop:
                self._prefixes.keep(sequence, mark)
        may_wait = self._irreversible and chooses and len(segment.token_ids) <= MAX_TAIL_TOKENS
        if stop <= _num_safe(sequence) or not may_wait:
            self._runner.commit(sequence, range(len(segment.token_ids)))
            if stop in sequence.marks:
                self._prefixes.keep(sequence, stop)
        sequence.marks = {mark for mark in sequence.marks if mark > stop}

    def tree(self, sequence: Sequence, segment: Segment, logits: LogitRows, tree: DraftTree) -> None:
        """Sample the model at each node, and go on while a child has that token."""
        root = segment.outputs[0]
        path, index = list(range(root + 1)), 0
        while True:
            num_before, token_id = sequence.num_tokens, self._choose(sequence, logits[index])
            child = tree.follow(index, token_id)
            if child is None or sequence.num_tokens <= num_before:
                break
            sequence.accepted_tokens += 1
            self._counts["accepted"] += 1
            if sequence.stop_checker.finish_reason:
                break
            path.append(root + (index := child))
        sequence.drafted_tokens += len(tree.nodes) - 1
        self._counts["drafted"] += len(tree.nodes) - 1
        stop = _num_safe(sequence) if self._irreversible else sequence.num_tokens - 1
        self._runner.commit(sequence, path[: max(stop - segment.num_past, 0)])

    def _choose(self, sequence: Sequence, logits: np.ndarray) -> int:
        stop_checker, num_top, logits = (
            sequence.stop_checker,
            sequence.extras.num_top_logprobs,
            self._checked(logits),
        )
        if sequence.first_token_at is None:
            sequence.first_token_at = time.perf_counter()
            sequence.experts_before = self._runner.experts.num_needed, self._runner.experts.num_held
        token_id = sequence.sampler(logits, stop_checker)
        self._counts["generated"] += 1
        events = stop_checker.admit(token_id, None if num_top is None else score(logits, token_id, num_top))
        sequence.outbox += events
        if not stop_checker.finish_reason and all(isinstance(event, Logprobs) for event in events):
            sequence.outbox.append(
                Progress(
                    "decode",
                    len(stop_checker.token_ids),
                    stop_checker.stopping.max_tokens,
                    stop_checker.why_silent,
                )
            )
        return token_id

    def _checked(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits := logits[: self._vocab_size]).all():
            raise OffloadError(
                "The model produced logits that are not finite. Its weights may be damaged; "
                "if they are not, try --dtype float32."
            )
        return logits


def _num_safe(sequence: Sequence) -> int:
    """Of its tokens, those that will never have to be computed again."""
    return sequence.num_settled - (not sequence.stop_checker.finish_reason)
