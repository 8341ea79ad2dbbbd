"""Decides which sequences run, and which of their tokens go into the next sweep."""

from operator import attrgetter

from offload.engine.prefix_cache import MIN_SHARED_TOKENS, PrefixCache
from offload.engine.sequence import Sequence
from offload.engine.speculative.speculator import Speculator
from offload.executor.runner import Runner
from offload.ops.batch import Segment
from offload.sizes import ceil_div
from offload.tokenizer.token_reuse import common_prefix_len

MAX_UNCOMMITTED_TOKENS = 12  # A reply's unsettled tail of up to this length is recomputed in each sweep.

_BACKGROUND_DELAY_SWEEPS = 64  # For this long, later requests may overtake one in the background.
_HEADROOM_TOKENS = 256  # Room for a reply is reserved in such steps, as most end long before their limit.

_deadline = attrgetter("deadline")


class Scheduler:
    """Runs the earliest deadline first. If the KV cache runs out, the latest is preempted."""

    def __init__(self, runner: Runner, prefix_cache: PrefixCache, speculator: Speculator | None) -> None:
        self.waiting: list[Sequence] = []  # Any thread may append to this.
        self.running: list[Sequence] = []
        self.num_sweeps = 0
        self._runner = runner
        self._kv_manager = runner.kv_manager
        self._prefix_cache = prefix_cache
        self._speculator = speculator

    def add(self, sequence: Sequence) -> None:
        sequence.deadline = self.num_sweeps + (_BACKGROUND_DELAY_SWEEPS if sequence.extras.background else 0)
        self.waiting.append(sequence)

    def admit(self) -> None:
        """Drop cancelled sequences, start those that fit, and allocate pages for every token known so far."""
        for sequence in (*self.waiting, *self.running):
            if sequence.cancelled:
                self.remove(sequence, cache_state=True)
        if not self._runner.kv_cache.intact:
            self._prefix_cache.clear()
        for sequence in list(self.running):
            if sequence in self.running:  # An earlier one may have preempted it.
                self._update_block_table(sequence)
        for sequence in sorted(self.waiting[:], key=_deadline):
            if not self._try_start(sequence):
                break
        self.running.sort(key=_deadline)
        if self._speculator and self.running and not self.waiting:  # Waiting requests get the room first.
            self._reserve_draft_tokens(self._speculator.max_nodes(len(self.running)))
        for sequence in self.running:
            self._runner.copy_on_write(sequence)
        for sequence in self.running:
            self._kv_manager.allocate(sequence, sequence.num_tokens)
        self._prefix_cache.trim()
        self._runner.compact()

    def remove(self, sequence: Sequence, *, cache_state: bool) -> None:
        try:
            if cache_state and sequence in self.running:
                num_tokens = self._kv_manager[sequence].resumable_length(sequence.num_settled)
                self._prefix_cache.insert(sequence, num_tokens)
        finally:
            for queue in (self.running, self.waiting):
                if sequence in queue:
                    queue.remove(sequence)
            self._kv_manager.release(sequence)
            if self._speculator:
                self._speculator.release(sequence)

    def schedule(self) -> dict[Sequence, Segment]:
        """Return the next sweep's segments: the decode tokens first, then prefill chunks."""
        plan = self._runner.plan
        decoding = [sequence for sequence in self.running if self._is_decoding(sequence)]
        prefilling = [sequence for sequence in self.running if not self._is_decoding(sequence)]
        if not _all_background(prefilling):  # Background prompts would only delay someone's first token.
            prefilling = [sequence for sequence in prefilling if sequence.deadline <= self.num_sweeps]
        chunk_tokens = self._chunk_tokens(decoding, prefilling) if prefilling else 0
        segments: dict[Sequence, Segment] = {}
        token_budget = plan.tuning.sweep_tokens
        output_budget = plan.max_outputs
        for index, sequence in enumerate((*decoding, *prefilling)):
            if index == len(decoding):
                # Prefill gets the rest of the chunk, and a few tokens even if decoding has taken it all.
                decode_tokens = plan.tuning.sweep_tokens - token_budget
                token_budget = min(token_budget, max(chunk_tokens - decode_tokens, len(self.running)))
            if token_budget and output_budget:
                segment = segments[sequence] = self._next_segment(sequence, token_budget, output_budget)
                token_budget -= len(segment.token_ids)
                output_budget -= len(segment.outputs)
        return segments

    def _chunk_tokens(self, decoding: list[Sequence], prefilling: list[Sequence]) -> int:
        """Return how many tokens a sweep that prefills should have, including its decode tokens."""
        costs = self._runner.costs
        if self.waiting and self._runner.plan.request.policy.goal == "throughput":
            # More prompts will come. Spread them thin, so that every sweep has compute to hide its transfers.
            served = [*decoding, prefilling[0]]
            mean_past = sum(self._kv_manager[sequence].num_tokens for sequence in served) / len(served)
            return costs.min_chunk_tokens(len(served), mean_past)
        # A long chunk may stall the replies only if they are in the background and some prompt is not.
        if decoding and (_all_background(prefilling) or not _all_background(decoding)):
            return costs.mixed_chunk_tokens
        return costs.chunk_tokens

    def _next_segment(self, sequence: Sequence, max_tokens: int, max_outputs: int) -> Segment:
        table = self._kv_manager[sequence]
        start = table.num_tokens
        stop = min(sequence.num_tokens, sequence.first_output + max_outputs)
        if "state" in table.pages:  # Recurrent state can be snapshotted only at the end of a segment.
            stop = min([stop, *(length for length in sequence.snapshot_lengths if length > start)])
        if sequence.num_tokens - start > MAX_UNCOMMITTED_TOKENS and start + 1 < sequence.num_settled < stop:
            stop = sequence.num_settled - 1  # The tail gets its own segment, which may stay uncommitted.
        num_chunks = ceil_div(stop - start, max_tokens)
        count = ceil_div(stop - start, num_chunks)  # Equal chunks leave no short last one.
        outputs = range(max(sequence.first_output - start, 0), count)
        return Segment(sequence, start, sequence.token_ids(start, start + count), outputs)

    def _is_decoding(self, sequence: Sequence) -> bool:
        num_uncommitted = sequence.num_tokens - self._kv_manager[sequence].num_tokens
        return sequence.first_token_at is not None and num_uncommitted <= MAX_UNCOMMITTED_TOKENS + 1

    def _update_block_table(self, sequence: Sequence) -> None:
        """Rewind the table after a rollback, or reserve more room. Preempt if either is impossible."""
        table = self._kv_manager[sequence]
        if table.num_tokens >= sequence.num_tokens:
            num_tokens = table.resumable_length(sequence.num_tokens - 1)
            if not (num_tokens and self._kv_manager.rewind(sequence, num_tokens)):
                self._preempt(sequence)
        elif sequence.num_tokens > table.reserved_tokens:
            wanted = _tokens_to_reserve(sequence)
            while sequence in self.running and not self._kv_manager.reserve(sequence, wanted):
                self._preempt(self.running[-1])

    def _reserve_draft_tokens(self, num_nodes: int) -> None:
        for sequence in self.running:
            wanted = min(sequence.num_tokens + num_nodes, self._runner.plan.context)
            needs_more = self._is_decoding(sequence) and wanted > self._kv_manager[sequence].reserved_tokens
            if needs_more and not self._kv_manager.reserve(sequence, wanted):
                return

    def _try_start(self, sequence: Sequence) -> bool:
        """Start a waiting sequence if possible. Return False if it blocks the rest of the queue."""
        if sequence.awaited_prefix:
            other, num_tokens = sequence.awaited_prefix
            if other in self.running and self._kv_manager[other].num_tokens < num_tokens:
                return True
            sequence.awaited_prefix = None
        while True:
            has_room = len(self.running) < self._runner.plan.max_running
            if not has_room and sequence.extras.background:
                return False
            hit = self._prefix_cache.lookup(sequence, self.running)
            if self._await_shared_prefix(sequence, hit.num_tokens):
                return True
            if has_room and self._prefix_cache.admit(sequence, hit, _tokens_to_reserve(sequence)):
                self.running.append(sequence)
                self.waiting.remove(sequence)
                return True
            victims = [s for s in self.running if s.extras.background and s.deadline > sequence.deadline]
            if sequence.extras.background or not victims:
                return False
            self._preempt(max(victims, key=_deadline))

    def _await_shared_prefix(self, sequence: Sequence, num_cached: int) -> bool:
        """If a running sequence is about to prefill the start of this prompt, wait for it and return True."""
        if not sequence.cache_prompt:
            return False
        wanted = sequence.prompt.token_ids[: sequence.first_output]
        for other in self.running:
            if other.cache_prompt and other.first_token_at is None and other.deadline <= sequence.deadline:
                shared = min(common_prefix_len(wanted, other.prompt.token_ids), other.num_history_tokens)
                if shared >= num_cached + MIN_SHARED_TOKENS and shared > self._kv_manager[other].num_tokens:
                    self._prefix_cache.request_snapshot(other, shared)
                    sequence.awaited_prefix = other, shared
                    return True
        return False

    def _preempt(self, sequence: Sequence) -> None:
        try:
            self.remove(sequence, cache_state=True)
        finally:
            self.waiting.append(sequence)


def _tokens_to_reserve(sequence: Sequence) -> int:
    return min(sequence.num_tokens + _HEADROOM_TOKENS, sequence.max_total_tokens)


def _all_background(sequences: list[Sequence]) -> bool:
    return all(sequence.extras.background for sequence in sequences)
