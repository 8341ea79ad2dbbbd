"""A request under way: where the engine's thread leaves its events, and the event loop takes them."""

import asyncio
import logging
import threading
import traceback
from collections import deque

from offload import system
from offload.engine.engine import Engine
from offload.engine.sequence import Sequence
from offload.entrypoints.protocols.errors import APIError, without_folders
from offload.entrypoints.protocols.intake import event_nbytes
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.entrypoints.server.memory import MemoryShare
from offload.errors import OffloadError
from offload.outputs import Event, Finished, Logprobs, Progress
from offload.sizes import MIB

logger = logging.getLogger(__name__)

MAX_BACKLOG_NBYTES = 4 * MIB  # of a stream's events that its client has not read
# Each write takes the GIL and a core from the engine, so a fast model's tokens go out a few at a time.
_GATHERING_S = 0.04


class ActiveRequest:
    def __init__(self, request: ParsedRequest, sequences: list[Sequence], share: MemoryShare) -> None:
        self.sequences = sequences
        self.failure: APIError | None = None
        self._request, self._share = request, share
        self._inbox: deque[tuple[int, Event]] = deque()
        self._num_open = len(sequences)
        self._delivered_nbytes = self._sent_nbytes = 0  # each has one thread that writes it
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._listening, self._taken_at = False, 0.0

    @property
    def over(self) -> bool:
        return self.failure is not None or not self._num_open

    def collect(self) -> None:
        """On the engine's thread, after a step. Never waits for the client."""
        events: list[tuple[int, Event]] = []
        failure = None
        for index, sequence in enumerate(self.sequences):
            while sequence.outbox:
                event = sequence.outbox.popleft()
                if isinstance(event, Exception):
                    failure = event
                elif self._wants(event):
                    events.append((index, event))
        try:
            if events and not self.failure:
                self._deliver(events)
        except APIError as refusal:
            failure = refusal
        if failure:
            self.fail(reported(failure))

    def fail(self, failure: APIError) -> None:
        """From any thread. The first cause stands."""
        if not self.over:
            self.failure = failure
            self._wake()

    async def next_events(self, timeout_s: float) -> list[tuple[int, Event]]:
        """Those since the last call. There are none if time ran out, or the job is over."""
        await self._sleep(self._taken_at + _GATHERING_S)
        self._listening = True
        await self._sleep(self._loop.time() + timeout_s)
        self._listening, self._taken_at = False, self._loop.time()
        return self._take()

    async def all_events(self) -> list[tuple[int, Event]]:
        while not self.over:
            await self._woken.wait()
            self._woken.clear()
        if self.failure:
            raise self.failure
        return self._take()

    def sent(self, events: list[tuple[int, Event]]) -> None:
        nbytes = self._nbytes(events)
        self._sent_nbytes += nbytes
        self._share.give_back(nbytes)

    def _wants(self, event: Event) -> bool:
        if not self._request.stream:
            return isinstance(event, Logprobs | Finished)
        return not isinstance(event, Progress) or event.stage == "prefill"

    def _deliver(self, events: list[tuple[int, Event]]) -> None:
        if self._request.stream and self._delivered_nbytes - self._sent_nbytes > MAX_BACKLOG_NBYTES:
            raise APIError(408, "The stream was not read as fast as it was written, and has been ended.")
        nbytes = self._nbytes(events)
        self._share.take(nbytes, under_way=True)
        self._delivered_nbytes += nbytes
        self._inbox += events
        self._num_open -= sum(isinstance(event, Finished) for _, event in events)
        if self._listening or self.over:
            self._wake()

    def _nbytes(self, events: list[tuple[int, Event]]) -> int:
        return sum(event_nbytes(self._request, event) for _, event in events)

    def _take(self) -> list[tuple[int, Event]]:
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def _wake(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._woken.set)

    async def _sleep(self, deadline: float) -> None:
        while not (self.over or (self._listening and self._inbox)) and self._loop.time() < deadline:
            timer = self._loop.call_at(deadline, self._woken.set)
            await self._woken.wait()
            self._woken.clear()
            timer.cancel()


def reported(error: Exception) -> APIError:
    """What the client is told. If the fault is the server's, its log gets the whole story."""
    refusal = APIError.of(error)
    if refusal is not error and refusal.status >= 500:
        story = str(error) if isinstance(error, OffloadError) else "".join(traceback.format_exception(error))
        logger.error("error: %s", story.rstrip())
    return refusal


# The thread that steps the engine.


_TRIM_AFTER_S = 1.0  # of idleness


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: set[ActiveRequest] = set()
        self._called = threading.Event()
        self._ended: str | None = None  # why no more jobs are taken
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def trouble(self) -> str | None:
        failure = self._engine.status.failure
        return self._ended or (failure and without_folders(failure))

    def submit(self, job: ActiveRequest) -> None:
        self._jobs.add(job)  # first, so that an end at this very moment cannot miss it
        if self._ended:
            raise APIError(503, self._ended)
        for sequence in job.sequences:
            self._engine.submit(sequence)
        self._called.set()

    def withdraw(self, job: ActiveRequest) -> None:
        """The one way out, whether the job is finished or not."""
        self._jobs.discard(job)
        self._cancel(job)

    def stop(self, reason: str = "The server is shutting down.") -> None:
        """End every job. A sweep stops at its next unit."""
        self._ended = self._ended or reason
        for job in self._jobs.copy():
            job.fail(APIError(503, self._ended))
            self._cancel(job)
        self._called.set()

    def join(self) -> None:
        self._thread.join()

    def _cancel(self, job: ActiveRequest) -> None:
        for sequence in job.sequences:
            self._engine.cancel(sequence)

    def _run(self) -> None:
        try:
            while not self._ended:
                if self._engine.idle:
                    self._rest()
                else:
                    self._step()
        except Exception as error:
            self.stop(f"The engine has stopped, and the server must be restarted: {reported(error)}")

    def _step(self) -> None:
        self._engine.step()
        for job in self._jobs.copy():
            job.collect()
            if job.failure:  # its own task may be stuck behind a client that does not read
                self.withdraw(job)

    def _rest(self) -> None:
        if not self._called.wait(_TRIM_AFTER_S):
            system.trim_heap()  # each thread has a malloc arena, which would keep its own peak
            self._called.wait()
        self._called.clear()
