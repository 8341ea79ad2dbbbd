"""Keeping an engine full, from any number of requests, while holding few of them."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from offload.engine.sequence import Sequence
from offload.errors import UsageError
from offload.outputs import Event, Finished, Logprobs, Progress
from offload.runtime import Runtime

T = TypeVar("T")


@dataclass(eq=False)
class QueuedRequest(Generic[T]):
    """The sequences of one request, which end together."""

    tag: T  # the caller's
    sequences: list[Sequence]
    nbytes: int  # that it holds on the heap
    max_scores: float = math.inf  # of its replies, that those bytes have room for
    events: list[tuple[int, Logprobs | Finished]] = field(default_factory=list)  # with a sequence's index
    error: Exception | None = None
    num_finished: int = 0
    num_scores: int = 0

    @property
    def over(self) -> bool:
        return self.error is not None or self.num_finished == len(self.sequences)


class RequestQueue(Generic[T]):
    """Call `add` while it `has_room`, then `step`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._orders = runtime, list[QueuedRequest[T]]()
        self.loading: Progress | None = None  # if that is all that the last step did

    @property
    def idle(self) -> bool:
        return not self._orders

    @property
    def has_room(self) -> bool:
        """For one more sequence than can run, which tells the scheduler that this is not the end."""
        count = sum(len(order.sequences) - order.num_finished for order in self._orders)
        nbytes = sum(order.nbytes for order in self._orders)
        return count <= self._runtime.engine.max_running and nbytes < self._runtime.backlog_nbytes

    def add(self, order: QueuedRequest[T]) -> None:
        self._orders.append(order)
        for sequence in order.sequences:
            self._runtime.engine.submit(sequence)

    def step(self) -> list[QueuedRequest[T]]:
        """Those that ended in it."""
        self._runtime.step(
            unless=lambda: any(each.outbox for order in self._orders for each in order.sequences)
        )
        self.loading = None
        for order in self._orders:
            for index, sequence in enumerate(order.sequences):
                while sequence.outbox:
                    self._note(order, index, sequence.outbox.popleft())
        ended = [order for order in self._orders if order.over]
        self._orders = [order for order in self._orders if not order.over]
        self._cancel([order for order in ended if order.error])
        return ended

    def close(self) -> None:
        with contextlib.suppress(UsageError):  # the runtime has closed first
            self._cancel(self._orders)

    def _note(self, order: QueuedRequest[T], index: int, event: Event | Exception) -> None:
        if isinstance(event, Exception):
            order.error = order.error or event
        elif isinstance(event, Finished):
            order.events.append((index, event))
            order.num_finished += 1
        elif isinstance(event, Logprobs):
            order.events.append((index, event))
            order.num_scores += 0 if event.of_prompt else len(event.scores)
            if order.num_scores > order.max_scores:
                order.error = UsageError(
                    "Its logprobs take too much memory. Ask for fewer, or lower its max_tokens."
                )
        elif isinstance(event, Progress) and event.stage == "load":
            self.loading = event

    def _cancel(self, orders: list[QueuedRequest[T]]) -> None:
        for order in orders:
            for sequence in order.sequences:
                self._runtime.engine.cancel(sequence)
