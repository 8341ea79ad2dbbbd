"""Decides which sequences run, and which of their tokens go into the next sweep. It moves no bytes."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from offload.engine.prefix_cache import MIN_SHARED_TOKENS, CostQueries, PrefixCache
from offload.engine.sequence import Sequence
from offload.engine.turns import Turns
from offload.memory.kv_layout import KVCapacity
from offload.memory.kv_manager import RECURRENT, KVCacheManager
from offload.ops.batch import Segment
from offload.ops.pages import pages_for
from offload.sizes import ceil_div
from offload.tokenizer.token_reuse import common_prefix_len

MAX_UNCOMMITTED_TOKENS = 12  # A reply's unsettled tail of up to this length is recomputed in each sweep.

_BACKGROUND_DELAY_SWEEPS = 64  # For this long, later requests may overtake one in the background.
_PASSING_RATIO = 4  # A request may pass one that waits for at least this many times its room.
_HEADROOM_TOKENS = 256  # Room for a reply is reserved in such steps, as most end long before their limit.

_deadline = attrgetter("deadline")


class SchedulerConfig(NamedTuple):
    max_running: int
    sweep_tokens: int  # the most in one sweep
    max_outputs: int  # rows of logits in one sweep
    goal: str  # "latency" or "throughput"


class PrefixLoad(NamedTuple):
    """The sequence starts from this many tokens of the prompt cache, which are still on disk."""

    sequence: Sequence
    num_tokens: int


class Scheduler:
    """Runs the earliest deadline first. If the KV cache runs out, the latest is preempted.

    If that leaves a client waiting while the queue stalls, `Turns` has it take the place of another.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        kv_manager: KVCacheManager,
        prefix_cache: PrefixCache,
        queries: CostQueries,
        on_remove: Callable[[Sequence], None] | None = None,
    ) -> None:
        self.waiting: list[Sequence] = []  # Any thread may append to this.
        self.running: list[Sequence] = []
        self.num_sweeps = 0
        self._config = config
        self._kv_manager = kv_manager
        self._prefix_cache = prefix_cache
        self._queries = queries
        self._on_remove = on_remove
        self._turns = Turns(kv_manager, queries)
        self._load: PrefixLoad | None = None

    def add(self, sequence: Sequence) -> None:
        sequence.deadline = self.num_sweeps + (_BACKGROUND_DELAY_SWEEPS if sequence.extras.background else 0)
        sequence.served_at = self.num_sweeps
        self.waiting.append(sequence)

    def admit(self) -> PrefixLoad | None:
        """Drop cancelled sequences, renew reservations, and start the waiting sequences that fit.

        Stop at one whose prefix is on disk, and return that load. Admit again once it is done or has failed.
        """
        if self._load:
            sequence = self._load.sequence
            if sequence in self.running and not self._kv_manager[sequence].num_tokens:
                self._preempt(sequence)  # The load failed or was interrupted, so it starts afresh.
            self._load = None
        for sequence in (*self.waiting, *self.running):
            if sequence.cancelled:
                self.remove(sequence, cache_state=True)
        if not self._kv_manager.is_intact:
            self._kv_manager.release_prefixes()
        for sequence in list(self.running):
            if sequence in self.running:  # An earlier one may have preempted it.
                self._update_block_table(sequence)
        if self.waiting:
            self._start_waiting()
        self.running.sort(key=_deadline)
        return self._load

    def schedule(self) -> dict[Sequence, Segment]:
        """Allocate pages, and return the next sweep's segments: decode tokens first, then prefill chunks."""
        self._allocate_pages()
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in self.running:
            (decoding if self._is_decoding(sequence) else prefilling).append(sequence)
        segments: dict[Sequence, Segment] = {}
        token_budget = self._config.sweep_tokens
        output_budget = self._config.max_outputs
        for index, sequence in enumerate(decoding):
            num_later = len(self.running) - index - 1  # Uncommitted tails must leave each of them a token.
            if token_budget and output_budget:
                segment = self._next_segment(sequence, max(token_budget - num_later, 1), output_budget)
                segments[sequence] = segment
                token_budget -= len(segment.token_ids)
                output_budget -= len(segment.outputs)
        if prefilling:
            segments |= self._prefill_segments(decoding, prefilling, token_budget, output_budget)
        return segments

    def remove(self, sequence: Sequence, *, cache_state: bool) -> None:
        if sequence in self.running:
            self._turns.note_finished(self.num_sweeps)
        self._prefix_cache.drop_paused(sequence)
        self._detach(sequence, cache_state=cache_state)

    def _detach(self, sequence: Sequence, *, cache_state: bool) -> None:
        try:
            if cache_state and sequence in self.running:
                num_tokens = self._kv_manager[sequence].resumable_length(sequence.num_settled)
                self._prefix_cache.insert(sequence, num_tokens)
        finally:
            for queue in (self.running, self.waiting):
                if sequence in queue:
                    queue.remove(sequence)
            self._turns.end(sequence)
            self._kv_manager.release(sequence)
            if self._on_remove:
                self._on_remove(sequence)

    def _prefill_segments(
        self, decoding: list[Sequence], prefilling: list[Sequence], token_budget: int, output_budget: int
    ) -> dict[Sequence, Segment]:
        """Fill the sweep with prompts in order, but let other clients' shorter ones have half of it."""
        due = prefilling
        if not _all_background(prefilling):  # Background prompts would only delay someone's first token.
            due = [sequence for sequence in prefilling if sequence.deadline <= self.num_sweeps]
        # Prefill gets the rest of the chunk, and a few tokens even if decoding has taken it all.
        decode_tokens = self._config.sweep_tokens - token_budget
        chunk_tokens = self._chunk_tokens(decoding, due) - decode_tokens
        token_budget = min(token_budget, max(chunk_tokens, len(self.running)))
        needs = self._prefill_needs(prefilling)
        first = due[0]
        shorter = [
            sequence
            for sequence in sorted(prefilling, key=needs.__getitem__)
            if sequence.client is not first.client
            and needs[sequence] < needs[first]
            and (sequence in due or 2 * needs[sequence] <= token_budget < needs[first])
        ]
        segments: dict[Sequence, Segment] = {}
        # The first is sure of half the tokens and outputs, however many shorter prompts come.
        kept_tokens = min(ceil_div(token_budget, 2), needs[first])
        kept_outputs = ceil_div(output_budget, 2)
        for sequence in (*shorter, *due):
            if sequence is first:
                kept_tokens = kept_outputs = 0
            max_tokens = token_budget - kept_tokens
            max_outputs = output_budget - kept_outputs
            if max_tokens and max_outputs and sequence not in segments:
                segment = segments[sequence] = self._next_segment(sequence, max_tokens, max_outputs)
                token_budget -= len(segment.token_ids)
                output_budget -= len(segment.outputs)
        return segments

    def _prefill_needs(self, prefilling: list[Sequence]) -> dict[Sequence, int]:
        """Return how many tokens each has to go until its reply, or a sequence that awaits it, can start."""
        stops = {sequence: sequence.num_tokens for sequence in prefilling}
        for other, num_tokens in filter(None, (sequence.awaited_prefix for sequence in self.waiting[:])):
            if other in stops and num_tokens > self._kv_manager[other].num_tokens:
                stops[other] = min(stops[other], num_tokens)
        return {sequence: stop - self._kv_manager[sequence].num_tokens for sequence, stop in stops.items()}

    def _allocate_pages(self) -> None:
        """Allocate for every token known so far, and give up the memory that weights would use better."""
        kv_manager = self._kv_manager
        for sequence in self.running:
            kv_manager.copy_on_write(sequence)
        for sequence in self.running:
            kv_manager.allocate(sequence, sequence.num_tokens)
        self._prefix_cache.trim()
        _, capacity, compacted = kv_manager.usage
        round_up = self._queries.round_up_capacity
        if kv_manager.is_intact and capacity != compacted and round_up(capacity) != round_up(compacted):
            kv_manager.compact()

    def _chunk_tokens(self, decoding: list[Sequence], prefilling: list[Sequence]) -> int:
        """Return how many tokens a sweep that prefills should have, including its decode tokens."""
        costs = self._queries.costs
        if self.waiting and self._config.goal == "throughput":
            # More prompts will come. Spread them thin, so that every sweep has compute to hide its transfers.
            # Spreading the last ones too would lengthen the job's end, where few replies share each sweep.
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
        if RECURRENT in table.pages or self._kv_manager.layout.ring_pages:
            # Recurrent state, and a window that reuses its pages, last only at the end of a segment.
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
                unprotected = [other for other in self.running if not self._turns.is_protected(other)]
                self._preempt((unprotected or self.running)[-1])

    def _start_waiting(self) -> None:
        waiting = sorted(self.waiting[:], key=_deadline)
        for sequence in waiting:
            if sequence.awaited_prefix:
                other, num_tokens = sequence.awaited_prefix
                if other not in self.running or self._kv_manager[other].num_tokens >= num_tokens:
                    sequence.awaited_prefix = None
        if starved := self._turns.starved(waiting, self.running, self.num_sweeps):
            waiting.remove(starved)
            waiting.insert(0, starved)
        for sequence in waiting:
            if sequence.awaited_prefix:
                continue
            if not self._try_start(sequence, is_starved=sequence is starved):
                self._pass(sequence)
                break
            if self._load:
                break

    def _pass(self, blocked: Sequence) -> None:
        """Start another client's much smaller new sequence, if that fits where `blocked` does not."""
        if len(self.running) == self._config.max_running or not self._turns.may_pass(self.running):
            return
        new = [
            sequence
            for sequence in self.waiting[:]
            if sequence.client is not blocked.client
            and not (sequence.num_computed or sequence.awaited_prefix)
        ]
        smallest = min(new, key=_tokens_to_reserve, default=blocked)
        if _PASSING_RATIO * _tokens_to_reserve(smallest) <= _tokens_to_reserve(blocked):
            self._try_start(smallest, is_starved=False)
            self._turns.note_passed(smallest)

    def _try_start(self, sequence: Sequence, *, is_starved: bool) -> bool:
        """Start a waiting sequence if possible. Return False if it blocks the rest of the queue."""
        while True:
            has_room = self._has_room_for(sequence)
            if not has_room and sequence.extras.background and not is_starved:
                return False
            hit = self._prefix_cache.lookup(sequence, self.running)
            if self._await_shared_prefix(sequence, hit.num_tokens):
                return True
            if has_room and self._prefix_cache.admit(sequence, hit, _tokens_to_reserve(sequence)):
                if hit.num_tokens and not hit.table:
                    self._load = PrefixLoad(sequence, hit.num_tokens)
                self._turns.begin(sequence, hit.num_tokens, self.num_sweeps, is_granted=is_starved)
                self.running.append(sequence)
                self.waiting.remove(sequence)
                return True
            victim = self._background_victim(sequence)
            if not victim and is_starved:
                served = {other.client for other in self.running}
                wanted = sum(
                    _tokens_to_reserve(each) for each in self.waiting[:] if each.client not in served
                )
                victim = self._turns.victim(self.running, wanted)
                if victim:
                    victim.deadline = self.num_sweeps  # It goes to the end of the queue.
            if not victim:
                return False
            self._preempt(victim)

    def _has_room_for(self, sequence: Sequence) -> bool:
        """Return whether a sequence may run beside the others. One by itself always may."""
        if not self.running:
            return True
        together = [*self.running, sequence]
        if len(together) > self._config.max_running:
            return False
        num_pages = sum(pages_for(_tokens_to_reserve(each)) for each in together)
        return self._queries.has_ram_for(KVCapacity(num_pages, len(together)))

    def _background_victim(self, sequence: Sequence) -> Sequence | None:
        """Return the latest sequence in the background that has to give way to this one, if there is any."""
        if sequence.extras.background:
            return None
        later = [other for other in self.running if other.deadline > max(sequence.deadline, self.num_sweeps)]
        return max(later, key=_deadline, default=None)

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
        sequence.num_computed = max(sequence.num_computed, self._kv_manager[sequence].num_tokens)
        sequence.served_at = self.num_sweeps
        try:
            self._prefix_cache.pause(sequence)
            self._detach(sequence, cache_state=True)
        finally:
            if sequence not in self.running:
                self.waiting.append(sequence)


def _tokens_to_reserve(sequence: Sequence) -> int:
    return min(sequence.num_tokens + _HEADROOM_TOKENS, sequence.max_total_tokens)


def _all_background(sequences: list[Sequence]) -> bool:
    return all(sequence.extras.background for sequence in sequences)
