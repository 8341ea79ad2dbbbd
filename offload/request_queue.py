"""Keeps an engine busy with any number of requests, while holding only a few of them in memory."""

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
    """A request ends when all of its sequences have finished, or one has failed."""

    tag: T  # identifies the request to the caller
    sequences: list[Sequence]
    nbytes: int  # heap memory reserved for it
    max_logprobs: float = math.inf  # how many of the replies' logprobs fit in `nbytes`
    events: list[tuple[int, Logprobs | Finished]] = field(default_factory=list)  # by sequence index
    error: Exception | None = None
    num_finished: int = 0
    num_logprobs: int = 0

    @property
    def is_done(self) -> bool:
        return self.error is not None or self.num_finished == len(self.sequences)


class RequestQueue(Generic[T]):
    """Call `add` while it `has_room`, then `step`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._requests: list[QueuedRequest[T]] = []
        self.loading: Progress | None = None  # set if the last step only loaded weights

    @property
    def has_room(self) -> bool:
        """Whether to add a request. One sequence is kept waiting, so the scheduler knows that more come."""
        count = sum(len(request.sequences) - request.num_finished for request in self._requests)
        nbytes = sum(request.nbytes for request in self._requests)
        return count <= self._runtime.engine.max_running and nbytes < self._runtime.backlog_nbytes

    def add(self, request: QueuedRequest[T]) -> None:
        self._requests.append(request)
        for sequence in request.sequences:
            self._runtime.engine.submit(sequence)

    def step(self) -> list[QueuedRequest[T]]:
        """Step the engine, and return the requests that have ended."""
        sequences = (sequence for request in self._requests for sequence in request.sequences)
        self._runtime.step(unless=lambda: any(sequence.outbox for sequence in sequences))
        self.loading = None
        for request in self._requests:
            for index, sequence in enumerate(request.sequences):
                while sequence.outbox:
                    self._record(request, index, sequence.outbox.popleft())
        ended = [request for request in self._requests if request.is_done]
        self._requests = [request for request in self._requests if not request.is_done]
        self._cancel([request for request in ended if request.error])
        return ended

    def close(self) -> None:
        with contextlib.suppress(UsageError):  # The runtime may have closed first.
            self._cancel(self._requests)

    def _record(self, request: QueuedRequest[T], index: int, event: Event | Exception) -> None:
        if isinstance(event, Exception):
            request.error = request.error or event
        elif isinstance(event, Finished):
            request.events.append((index, event))
            request.num_finished += 1
        elif isinstance(event, Logprobs):
            request.events.append((index, event))
            if not event.is_prompt:
                request.num_logprobs += len(event.logprobs)
            if request.num_logprobs > request.max_logprobs:
                request.error = UsageError(
                    "Its logprobs take too much memory. Ask for fewer, or lower its max_tokens."
                )
        elif isinstance(event, Progress) and event.stage == "load":
            self.loading = event

    def _cancel(self, requests: list[QueuedRequest[T]]) -> None:
        for request in requests:
            for sequence in request.sequences:
                self._runtime.engine.cancel(sequence)
