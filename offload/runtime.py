"""A loaded model, and the loop that steps its engine. Every front end builds on them.

The engine has no thread of its own. Each caller puts its requests in a `RequestQueue` and steps that,
so no work is done while nobody asks for it, and Ctrl-C lands in the caller. A step serves every queue.
Only memory is given back without being asked for, when other programs need it. An idle server also preloads.
"""

import contextlib
import functools
import gc
import os
import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from typing import Generic, TypeVar

from offload.config import EngineConfig
from offload.engine.engine import Engine
from offload.engine.input_processor import TOKEN_NBYTES, Prompt
from offload.engine.sequence import Sequence
from offload.errors import OffloadError, UsageError
from offload.loader.loader import BuiltEngine, LoadHistory, PolicyTuner, load
from offload.outputs import Event, Finished, Logprobs, Progress
from offload.sampling_params import InternalParams, SamplingParams, validate_params
from offload.sizes import MIB, format_size

T = TypeVar("T")

_STEP_LOCK_TIMEOUT_S = 0.01  # How often a thread looks for its events while another thread steps.
_STRINGS_NBYTES = 8 * MIB  # The fixed part of the plan's heap has room for one request's.


class Runtime:
    """A model's engine and input processor. Threads may share one."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        config: EngineConfig,
        tune: PolicyTuner | None = None,
        history: LoadHistory | None = None,
    ) -> None:
        loaded = load(model, config, tune, history)
        self._release_resources = weakref.finalize(self, loaded.resources.close)
        self._engine: Engine | None = None
        self.input_processor = loaded.input_processor
        self.step_lock = threading.RLock()
        self._tokenizer_lock = threading.Lock()
        self._process_id = os.getpid()
        self._adopt(loaded.built)

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise UsageError("This LLM is closed. Create another.")
        if os.getpid() != self._process_id:
            raise UsageError("An LLM's threads do not survive a fork. Create it in the process that uses it.")
        return engine

    def new_sequences(
        self, prompt: Prompt, params: SamplingParams, extras: InternalParams | None = None, count: int = 1
    ) -> list[Sequence]:
        """Return `count` sequences for one prompt, ready to submit, with consecutive seeds."""
        params = validate_params(params)
        max_nbytes = _STRINGS_NBYTES + self._spare_nbytes
        if (nbytes := _strings_nbytes(params)) > max_nbytes:
            raise UsageError(
                f"The stop strings, banned strings and DRY's breakers would take {format_size(nbytes)}, and "
                f"the budget has room for {format_size(max_nbytes)}. Give fewer."
            )
        extras = extras or InternalParams()
        engine = self.engine
        known = engine.transcripts if params.get("cache_prompt", True) and not extras.verbatim else []
        with self._tokenizer_lock:  # The plan has memory for tokenizing one prompt at a time.
            encoded = self.input_processor.encode(prompt, self.context, params, known, extras.add_bos)
            seeded = (_offset_seed(params, index) for index in range(count))
            return [self.input_processor.new_sequence(encoded, self.context, own, extras) for own in seeded]

    def submit(self, sequence: Sequence) -> None:
        self.engine.submit(sequence)

    def events(self, sequence: Sequence) -> Generator[Event, None, None]:
        """Submit a sequence and yield its events. Closing the generator cancels the sequence."""
        request = QueuedRequest(None, [sequence], stream=True)
        with contextlib.closing(RequestQueue[None](self)) as queue:
            queue.add(request)
            while not request.is_done:
                queue.step()
                while request.events:
                    _, event = request.events.popleft()
                    yield event
        if request.error:
            raise request.error

    def preload(self) -> bool:
        """Use a moment of idle time to load weights or experts. Return whether there may be more."""
        with self.step_lock, contextlib.suppress(OffloadError):  # A request that meets the error reports it.
            return self.engine.preload()
        return False

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.cancel_all()
        is_forked = os.getpid() != self._process_id  # Then the lock's holder may not exist here.
        with contextlib.nullcontext() if is_forked else self.step_lock:
            try:
                if engine and not is_forked:
                    engine.step()  # This removes the cancelled sequences and caches their state.
            finally:
                self._engine = None  # Another may have been built while this waited for the lock.
                del engine  # The GPU can free the arenas only once nothing refers to them.
                gc.collect()  # Draft trees leave cycles that do.
                self._release_resources()

    def _adopt(self, built: BuiltEngine) -> None:
        plan = built.blueprint.plan
        self._engine = built.engine
        self.context = plan.context
        self.max_running = plan.max_running
        self.backlog_nbytes = plan.backlog_nbytes
        self._spare_nbytes = built.spare_nbytes
        if built.ram_watcher:
            built.ram_watcher.start(functools.partial(Runtime._follow_free_ram, weakref.ref(self)))

    @staticmethod
    def _follow_free_ram(reference: "weakref.ref[Runtime]") -> None:
        """Meet the watcher's limit on its own thread, unless a step is under way, which will."""
        if (runtime := reference()) and runtime.step_lock.acquire(blocking=False):
            try:
                with contextlib.suppress(Exception):  # The next step meets the same error, and reports it.
                    runtime.engine.follow_free_ram()
            finally:
                runtime.step_lock.release()


class QueuedRequest(Generic[T]):
    """A request is done when all of its sequences have finished, or one has failed."""

    def __init__(self, tag: T, sequences: list[Sequence], nbytes: int = 0, *, stream: bool = False) -> None:
        self.tag = tag  # identifies the request to the caller
        self.sequences = sequences
        self.nbytes = nbytes  # heap memory that counts against the queue's room
        self.stream = stream  # If not, it gets only `Logprobs` and `Finished`.
        self.events: deque[tuple[int, Event]] = deque()  # each with its sequence's index
        self.error: Exception | None = None
        self.num_unfinished = len(sequences)

    @property
    def is_done(self) -> bool:
        return self.error is not None or not self.num_unfinished

    def deliver(self, events: list[tuple[int, Event]]) -> None:
        """Take one step's events. A subclass may raise an `OffloadError`, which fails the request."""
        self.events += events
        for _, event in events:
            if isinstance(event, Finished):
                self.num_unfinished -= 1

    def fail(self, error: Exception) -> None:
        if not self.is_done:
            self.error = error


class RequestQueue(Generic[T]):
    """One caller's open requests. One thread calls `step`, and any thread may add or remove a request."""

    def __init__(self, runtime: Runtime, *, many_clients: bool = False) -> None:
        """Requests run in order, unless they come from `many_clients`, who take turns if not all fit."""
        self._runtime = runtime
        self._client = None if many_clients else object()
        self._requests: dict[QueuedRequest[T], None] = {}  # an ordered set
        self.loading: Progress | None = None  # set if the last step only loaded weights

    def __iter__(self) -> Iterator[QueuedRequest[T]]:
        return iter(self._requests.copy())

    @property
    def has_room(self) -> bool:
        """Whether to add a request. One sequence is kept waiting, so the scheduler knows that more come."""
        count = sum(request.num_unfinished for request in self)
        nbytes = sum(request.nbytes for request in self)
        return count <= self._runtime.max_running and nbytes < self._runtime.backlog_nbytes

    def add(self, request: QueuedRequest[T]) -> None:
        self._requests[request] = None
        client = self._client or object()
        for sequence in request.sequences:
            sequence.client = client
            self._runtime.submit(sequence)

    def remove(self, request: QueuedRequest[T]) -> None:
        """Forget the request, and cancel what is left of it."""
        self._requests.pop(request, None)
        with contextlib.suppress(UsageError):  # The runtime may have closed first.
            for sequence in request.sequences:
                self._runtime.engine.cancel(sequence)

    def step(self) -> list[QueuedRequest[T]]:
        """Step the engine and deliver the events. Remove and return the requests that are done."""
        if self._runtime.step_lock.acquire(timeout=_STEP_LOCK_TIMEOUT_S):
            try:
                # Events from another queue's step must not wait for a further sweep.
                if not any(sequence.outbox for request in self for sequence in request.sequences):
                    self._runtime.engine.step()
            finally:
                self._runtime.step_lock.release()
        self.loading = None
        done = []
        for request in self:
            self._collect_events(request)
            if request.is_done:
                self.remove(request)
                done.append(request)
        return done

    def close(self) -> None:
        for request in self:
            self.remove(request)

    def _collect_events(self, request: QueuedRequest[T]) -> None:
        events: list[tuple[int, Event]] = []
        failure = None
        for index, sequence in enumerate(request.sequences):
            while sequence.outbox:
                event = sequence.outbox.popleft()
                if isinstance(event, Exception):
                    failure = failure or event
                elif request.stream or isinstance(event, Logprobs | Finished):
                    events.append((index, event))
                elif isinstance(event, Progress) and event.stage == "load":
                    self.loading = event
        try:
            if events and not request.error:
                request.deliver(events)
        except OffloadError as error:
            failure = failure or error
        if failure:
            request.fail(failure)


def options_nbytes(params: SamplingParams) -> int:
    """Return how much a sequence holds for the lists among its validated options."""
    token_ids = [*(params.get("logit_bias") or ()), *(params.get("stop_token_ids") or ())]
    return _strings_nbytes(params) + TOKEN_NBYTES * len(token_ids)


def _strings_nbytes(params: SamplingParams) -> int:
    lists = params.get("stop"), params.get("banned_strings"), params.get("dry_sequence_breakers")
    return sum(TOKEN_NBYTES + 4 * len(text) for strings in lists for text in strings or ())


def _offset_seed(params: SamplingParams, index: int) -> SamplingParams:
    seed = params.get("seed")
    return params if seed is None else params | SamplingParams(seed=seed + index)
