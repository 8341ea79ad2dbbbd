"""Which tokens go into the next sweep."""

from collections import deque

from offload.engine.sequence import Sequence
from offload.sizes import ceil_div
from offload.spec.batch import Segment
from offload.store.pages import PageTables


class Scheduler:
    """First come, first served. A sequence starts once its longest reply is sure to have room."""

    def __init__(self, tables: PageTables, max_running: int) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._tables, self._max_running = tables, max_running

    def admit(self) -> None:
        """Drop the cancelled, start those that fit, and take the pages for every token known so far."""
        for sequence in [each for each in (*self.waiting, *self.running) if each.cancelled]:
            self.remove(sequence)
        while self.waiting and len(self.running) < self._max_running:
            if not self._tables.admit(self.waiting[0], self.waiting[0].max_total_tokens):
                break
            # First, so that an interrupt cannot lose it with its promise.
            self.running.append(self.waiting[0])
            self.waiting.popleft()
        for sequence in self.running:
            self._tables.grow(sequence, sequence.num_tokens)

    def remove(self, sequence: Sequence) -> None:
        self._tables.release(sequence)
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)

    def segments(self, chunk_tokens: int) -> dict[Sequence, Segment]:
        """A token of each reply under way, then chunks of prompts up to `chunk_tokens` in all."""
        segments = {
            sequence: Segment(sequence, sequence.num_tokens - 1, sequence.gate.token_ids[-1:], outputs=[0])
            for sequence in self.running
            if sequence.gate.token_ids
        }
        room = chunk_tokens - len(segments)
        for sequence in self.running:
            if sequence not in segments and room > 0:
                done = self._tables[sequence].num_tokens
                left = len(sequence.prompt_ids) - done
                count = ceil_div(left, ceil_div(left, room))  # even chunks leave no short last one
                outputs = [count - 1] if count == left else []
                segments[sequence] = Segment(
                    sequence, done, sequence.prompt_ids[done : done + count], outputs
                )
                room -= count
        return segments
