"""Which requests run, and which of their tokens go into the next sweep."""

from offload.engine.prefix_cache import MIN_SHARED_TOKENS, PrefixCache
from offload.engine.sequence import Sequence
from offload.engine.speculative.speculator import Speculator
from offload.executor.runner import Runner
from offload.ops.batch import Segment
from offload.sizes import ceil_div
from offload.tokenizer.token_reuse import num_shared

MAX_TAIL_TOKENS = 12  # of a reply, that may stay uncommitted and be computed again in each sweep

_PATIENCE_SWEEPS = 64  # for so long, later requests may go ahead of one in the background
_HEADROOM_TOKENS = 256  # of a reply, promised at a time. Most end long before their limit


class Scheduler:
    """The earliest due goes first. If the cache runs out, the latest gives way, and later resumes from it."""

    def __init__(self, runner: Runner, prefixes: PrefixCache, speculator: Speculator | None) -> None:
        self.waiting: list[Sequence] = []  # any thread may add to it
        self.running: list[Sequence] = []
        self.num_sweeps = 0
        self._runner, self._tables, self._prefixes = runner, runner.state.tables, prefixes
        self._speculator = speculator

    def add(self, sequence: Sequence) -> None:
        sequence.due = self.num_sweeps + _PATIENCE_SWEEPS * sequence.extras.background
        self.waiting.append(sequence)

    def admit(self) -> None:
        """Drop the cancelled, start those that fit, and take the pages for every token known so far."""
        for sequence in [each for each in (*self.waiting, *self.running) if each.cancelled]:
            self.remove(sequence, keep=True)
        if not self._runner.state.intact:
            self._prefixes.clear()
        for sequence in list(self.running):
            self._follow(sequence)
        for sequence in sorted(self.waiting[:], key=_due):
            if not self._start(sequence):
                break
        self.running.sort(key=_due)
        if self._speculator and self.running and not self.waiting:  # whose room that would take
            self._promise_guesses(self._speculator.most_nodes(len(self.running)))
        for sequence in self.running:
            self._runner.copy_on_write(sequence)
        for sequence in self.running:
            self._tables.grow(sequence, sequence.num_tokens)
        self._prefixes.trim()
        self._runner.compact()

    def remove(self, sequence: Sequence, *, keep: bool) -> None:
        try:
            if keep and sequence in self.running:
                self._prefixes.keep(sequence, self._tables[sequence].resumable(sequence.num_settled))
        finally:
            for queue in (self.running, self.waiting):
                if sequence in queue:
                    queue.remove(sequence)
            self._tables.release(sequence)
            if self._speculator:
                self._speculator.release(sequence)

    def segments(self) -> dict[Sequence, Segment]:
        """The next token of each reply under way, then chunks of prompts."""
        plan = self._runner.plan
        replying = [each for each in self.running if self._is_replying(each)]
        reading = [each for each in self.running if not self._is_replying(each)]
        if not _all_background(reading):  # which would only delay a first token
            reading = [each for each in reading if each.due <= self.num_sweeps]
        chunk_tokens = self._chunk_tokens(replying, reading) if reading else 0
        segments: dict[Sequence, Segment] = {}
        room, rows = plan.tuning.sweep_tokens, plan.max_outputs
        for index, sequence in enumerate((*replying, *reading)):
            if index == len(replying):  # however many replies are under way, prompts go on too
                room = min(room, max(chunk_tokens - (plan.tuning.sweep_tokens - room), len(self.running)))
            if room and rows:
                segment = segments[sequence] = self._segment(sequence, room, rows)
                room, rows = room - len(segment.token_ids), rows - len(segment.outputs)
        return segments

    def _chunk_tokens(self, replying: list[Sequence], reading: list[Sequence]) -> int:
        """In a sweep that has prompts to read, with the replies' tokens."""
        costs = self._runner.costs
        if self.waiting and self._runner.plan.request.policy.goal == "throughput":
            # More prompts will come. Spread over many sweeps, they leave none waiting for its transfers.
            served = [*replying, reading[0]]
            num_past = sum(self._tables[each].num_tokens for each in served) / len(served)
            return costs.hiding_tokens(len(served), num_past)
        watched = any(not each.extras.background or _all_background(reading) for each in replying)
        return costs.shared_chunk_tokens if watched else costs.chunk_tokens

    def _segment(self, sequence: Sequence, room: int, rows: int) -> Segment:
        table = self._tables[sequence]
        done, stop = table.num_tokens, min(sequence.num_tokens, sequence.first_output + rows)
        if "state" in table.pages:  # which exists only at the end of a segment
            stop = min([stop, *(mark for mark in sequence.marks if mark > done)])
        if sequence.num_tokens - done > MAX_TAIL_TOKENS and done < sequence.num_settled - 1 < stop - 1:
            stop = sequence.num_settled - 1  # so that the tail may stay uncommitted
        count = ceil_div(stop - done, ceil_div(stop - done, room))  # even chunks leave no short last one
        outputs = range(max(sequence.first_output - done, 0), count)
        return Segment(sequence, done, sequence.token_ids(done, done + count), outputs)

    def _is_replying(self, sequence: Sequence) -> bool:
        left = sequence.num_tokens - self._tables[sequence].num_tokens
        return sequence.first_token_at is not None and left <= MAX_TAIL_TOKENS + 1

    def _follow(self, sequence: Sequence) -> None:
        """Keep its table in step with its tokens, which the gate may have added to or taken back."""
        if sequence not in self.running:
            return
        table = self._tables[sequence]
        if table.num_tokens >= sequence.num_tokens:
            count = table.resumable(sequence.num_tokens - 1)
            if not (count and self._tables.rewind(sequence, count)):
                self._preempt(sequence)
        elif sequence.num_tokens > table.max_tokens:
            while sequence in self.running and not self._tables.reserve(sequence, _wanted_tokens(sequence)):
                self._preempt(self.running[-1])

    def _promise_guesses(self, num_nodes: int) -> None:
        for sequence in self.running:
            wanted = min(sequence.num_tokens + num_nodes, self._runner.plan.context)
            short = self._is_replying(sequence) and wanted > self._tables[sequence].max_tokens
            if short and not self._tables.reserve(sequence, wanted):
                return

    def _start(self, sequence: Sequence) -> bool:
        """Returns whether those after it may start too."""
        if sequence.awaited:
            other, num_tokens = sequence.awaited
            if other in self.running and self._tables[other].num_tokens < num_tokens:
                return True
            sequence.awaited = None
        while True:
            has_place = len(self.running) < self._runner.plan.max_running
            if not has_place and sequence.extras.background:
                return False
            hit = self._prefixes.find(sequence, self.running)
            if self._awaits_prefix(sequence, hit.num_tokens):
                return True
            if has_place and self._prefixes.start(sequence, hit, _wanted_tokens(sequence)):
                self.running.append(sequence)
                self.waiting.remove(sequence)
                return True
            later = [each for each in self.running if each.extras.background and each.due > sequence.due]
            if sequence.extras.background or not later:
                return False
            self._preempt(max(later, key=_due))

    def _awaits_prefix(self, sequence: Sequence, num_cached: int) -> bool:
        """Whether another is about to compute the start of its prompt."""
        wanted = sequence.prompt.token_ids[: sequence.first_output]
        for other in self.running if sequence.cached else ():
            if other.cached and other.first_token_at is None and other.due <= sequence.due:
                shared = min(num_shared(wanted, other.prompt.token_ids), other.num_lasting)
                if shared >= num_cached + MIN_SHARED_TOKENS and shared > self._tables[other].num_tokens:
                    self._prefixes.mark(other, shared)
                    sequence.awaited = other, shared
                    return True
        return False

    def _preempt(self, sequence: Sequence) -> None:
        try:
            self.remove(sequence, keep=True)
        finally:
            self.waiting.append(sequence)


def _due(sequence: Sequence) -> int:
    return sequence.due


def _wanted_tokens(sequence: Sequence) -> int:
    return min(sequence.num_tokens + _HEADROOM_TOKENS, sequence.max_total_tokens)


def _all_background(sequences: list[Sequence]) -> bool:
    return all(each.extras.background for each in sequences)
