"""The models that a server offers, and the thread that loads, steps and unloads one of them at a time.

A request takes a `Turn` with its model, and holds it until its response has been sent. Turns are granted in
order: once a request waits for another model, later ones for the loaded model wait behind it. A load then
grants every turn that waits for that model.
"""

import contextlib
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from offload import system
from offload.engine.engine import EngineStatus
from offload.engine.input_processor import InputProcessor
from offload.entrypoints.protocols.errors import APIError, without_folders
from offload.entrypoints.reply_defaults import ReplyDefaults
from offload.entrypoints.request_memory import RequestMemory
from offload.entrypoints.server.transport import log_and_convert, log_error
from offload.errors import UsageError
from offload.runtime import QueuedRequest, RequestQueue, Runtime

logger = logging.getLogger(__name__)

State = Literal["ready", "loading", "unloading", "unloaded"]

COUNTERS = (
    "num_sweeps",
    "computed_tokens",
    "cached_tokens",
    "generated_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "nbytes_read",
)
_TRIM_AFTER_IDLE_S = 1.0


class ModelFacts(NamedTuple):
    """What clients ask about a model. It is kept after an unload, so that asking again loads nothing."""

    context: int
    max_running: int
    chat_template: str | None
    named_tokens: dict[str, str]


@dataclass(eq=False)
class OfferedModel:
    name: str
    open: Callable[[], contextlib.AbstractContextManager[Runtime]]
    defaults: ReplyDefaults = field(default_factory=ReplyDefaults)
    facts: ModelFacts | None = None  # It is None until the first load.


class LoadedModel:
    def __init__(self, offered: OfferedModel) -> None:
        self.offered = offered
        with contextlib.ExitStack() as resources:
            self.runtime = runtime = resources.enter_context(offered.open())
            self.defaults = _defaults_to_follow(offered, runtime.input_processor)
            self._resources = resources.pop_all()
        self.tokenizer = tokenizer = runtime.input_processor.tokenizer
        self.queue = RequestQueue[None](runtime, many_clients=True)
        offered.facts = ModelFacts(
            runtime.context, runtime.engine.max_running, tokenizer.chat_template, dict(tokenizer.named_tokens)
        )

    def close(self) -> None:
        self._resources.close()


class Turn:
    """A request's claim on a model. The future holds no model, so that it cannot keep one in memory."""

    def __init__(self, offered: OfferedModel) -> None:
        self.offered = offered
        self.decided = Future[APIError | None]()  # Its result is the refusal, if there is one.
        self.model: LoadedModel | None = None  # It is set while the turn lasts.


class Snapshot(NamedTuple):
    state: State
    name: str | None  # of the model in that state
    runtime: Runtime | None  # if it is ready


class ModelSwitcher:
    """Any thread may call its methods, except that `load_now` comes before `start`."""

    def __init__(
        self, offered: Sequence[OfferedModel], memory: RequestMemory, idle_unload_s: float | None = None
    ) -> None:
        self.offered = offered
        self._memory = memory
        self._idle_unload_s = idle_unload_s
        self._lock = threading.RLock()
        self._state: State = "unloaded"
        self._current = offered[0]  # the model that the state is about
        self._latest = offered[0]  # the last one that did load
        self._loaded: LoadedModel | None = None
        self._waiting: list[Turn] = []
        self._num_granted = 0
        self._used_at = time.monotonic()
        self._past_counts = dict.fromkeys(COUNTERS, 0)  # of the engines that are gone
        self._stop_reason: str | None = None
        self._has_work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def load_now(self, offered: OfferedModel) -> None:
        """Load a model on the calling thread, where Ctrl-C and errors reach the command."""
        self._make_ready(LoadedModel(offered))

    def start(self) -> None:
        self._thread.start()

    def find(self, name: object) -> OfferedModel:
        """Return the model that a request names. One that names none gets the last that was loaded."""
        if len(self.offered) == 1 or name in (None, ""):
            return self._latest
        for offered in self.offered:
            if offered.name == name:
                return offered
        names = ", ".join(offered.name for offered in self.offered)
        message = f"There is no model {name!r:.200}. This server has: {names}."
        raise APIError(404, message, "model_not_found", "model")

    def take_free_turn(self, offered: OfferedModel) -> Turn | None:
        """Take a turn only if it is granted at once."""
        with self._lock:
            is_free = self._loaded and self._current is offered and not self._waiting
            return self.take_turn(offered) if is_free else None

    def take_turn(self, offered: OfferedModel) -> Turn:
        turn = Turn(offered)
        with self._lock:
            if self._stop_reason:
                raise APIError(503, self._stop_reason)
            self._waiting.append(turn)
            self._grant_turns()
            if self._waiting:
                self._has_work.set()
        return turn

    def end_turn(self, turn: Turn) -> None:
        """End a turn, or give up waiting for it."""
        with self._lock:
            if turn.model:
                turn.model = None
                self._num_granted -= 1
                self._used_at = time.monotonic()
            elif turn in self._waiting:
                self._waiting.remove(turn)
                self._grant_turns()
        self._has_work.set()

    def submit(self, model: LoadedModel, request: QueuedRequest[None]) -> None:
        with self._lock:
            if self._stop_reason:
                raise APIError(503, self._stop_reason)
            model.queue.add(request)
        self._has_work.set()

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        """Yield the present state, which lasts until the block ends. This does not count as activity."""
        with self._lock:
            name = None if self._state == "unloaded" else self._current.name
            yield Snapshot(self._state, name, self._loaded.runtime if self._loaded else None)

    @property
    def engine_status(self) -> EngineStatus | None:
        with self._lock:
            return self._loaded.runtime.engine.status if self._loaded else None

    @property
    def counts(self) -> dict[str, int]:
        """The totals of the engines' `COUNTERS` since the server started."""
        with self._lock:
            status = self.engine_status
            return {name: past + getattr(status, name, 0) for name, past in self._past_counts.items()}

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def health_error(self) -> str | None:
        status = self.engine_status
        failure = status.failure if status else None
        return self._stop_reason or (failure and without_folders(failure))

    def stop(self, reason: str = "The server is shutting down.") -> None:
        """Fail every request, and accept no more. A running sweep stops within about a layer."""
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            for turn in self._waiting:
                turn.decided.set_result(APIError(503, self._stop_reason))
            self._waiting.clear()
            if self._loaded:
                for request in self._loaded.queue:
                    request.fail(APIError(503, self._stop_reason))
                self._loaded.queue.close()
        self._has_work.set()

    def close(self) -> None:
        """Close the loaded model, which saves its prompt cache. A load that is under way is abandoned."""
        self.stop()
        if self._thread.is_alive() and self._state != "loading":  # No load begins after `stop`.
            self._thread.join()
        with self._lock:
            model = self._withdraw()
        if model:
            model.close()

    def _grant_turns(self) -> None:
        if self._loaded and self._waiting and self._waiting[0].offered is self._current:
            self._grant_turns_for(self._loaded)

    def _grant_turns_for(self, model: LoadedModel) -> None:
        for turn in self._remove_turns_for(model.offered):
            turn.model = model
            self._num_granted += 1
            turn.decided.set_result(None)

    def _remove_turns_for(self, offered: OfferedModel) -> list[Turn]:
        turns = [turn for turn in self._waiting if turn.offered is offered]
        self._waiting = [turn for turn in self._waiting if turn.offered is not offered]
        return turns

    def _run(self) -> None:
        try:
            while not self._stop_reason:
                if not self._step():
                    self._has_work.clear()
                    self._unload_if_due()
                    self._load_if_asked()
                    self._wait_for_work()
        except BaseException as error:  # A panic in a Rust library is not an `Exception`.
            self.stop(f"The engine has stopped, and the server must be restarted: {log_and_convert(error)}")

    def _step(self) -> bool:
        """Step the engine if it has work, and return whether it had."""
        if not self._loaded or self._loaded.runtime.engine.idle:
            return False
        self._loaded.queue.step()
        return True

    def _wait_for_work(self) -> None:
        """Preload, and then sleep until something changes or it is time to unload."""
        if self._stop_reason or (self._loaded and not self._loaded.runtime.engine.idle):
            return
        while not self._has_work.is_set() and self._loaded and self._loaded.runtime.preload():
            if self._seconds_until_unload() <= 0:
                return
        if not self._has_work.wait(min(_TRIM_AFTER_IDLE_S, self._seconds_until_unload())):
            system.trim_heap()  # Each thread has a malloc arena, which would otherwise stay at its peak.
            self._has_work.wait(self._seconds_until_unload())

    def _seconds_until_unload(self) -> float:
        with self._lock:
            if not self._loaded or self._num_granted:
                return threading.TIMEOUT_MAX
            if self._waiting:
                return 0
            if self._idle_unload_s is None:
                return threading.TIMEOUT_MAX
            return min(self._used_at + self._idle_unload_s - time.monotonic(), threading.TIMEOUT_MAX)

    def _unload_if_due(self) -> None:
        with self._lock:
            if self._seconds_until_unload() > 0 or self._stop_reason:
                return
            is_idle = not self._waiting
            model = self._withdraw()
        assert model
        try:
            model.close()
        except Exception as error:  # Its resources are released all the same, so another can be loaded.
            log_error(error, f"{self._current.name} did not close cleanly. ")
        del model
        _release_heap()
        self._state = "unloaded"
        if is_idle:
            logger.info("Unloaded %s, which was idle.", self._current.name)

    def _withdraw(self) -> LoadedModel | None:
        """Take the loaded model out of service, and return it for closing."""
        model = self._loaded
        if model:
            self._past_counts = self.counts
            self._loaded = None
            self._state = "unloading"
        return model

    def _load_if_asked(self) -> None:
        with self._lock:
            if self._loaded or not self._waiting:
                return
            offered = self._current = self._waiting[0].offered
            self._state = "loading"
        logger.info("Loading %s.", offered.name)
        try:
            self._make_ready(LoadedModel(offered))
            return
        except BaseException as error:
            preface = f"{offered.name} cannot be loaded. "
            log_error(error, preface)
            message = preface + without_folders(str(APIError.from_exception(error)))
        _release_heap()
        with self._lock:
            self._state = "unloaded"
            for turn in self._remove_turns_for(offered):
                turn.decided.set_result(APIError(500, message, "model_load_failed"))
        self._has_work.set()  # Turns may be waiting for other models.

    def _make_ready(self, model: LoadedModel) -> None:
        with self._lock:
            self._loaded = model
            self._current = self._latest = model.offered
            self._state = "ready"
            self._used_at = time.monotonic()
            self._memory.context = model.runtime.context
            self._grant_turns_for(model)  # Even if the one that asked has left, the load is not wasted.


def _defaults_to_follow(offered: OfferedModel, processor: InputProcessor) -> ReplyDefaults:
    """Return the server's defaults, without those about reasoning that this model cannot follow."""
    defaults = offered.defaults
    for name, flag in (("think", "--think"), ("think_budget", "--think-budget")):
        try:
            ReplyDefaults(**{name: getattr(defaults, name)}).check(processor)
        except UsageError:
            logger.warning("%s cannot follow %s, and answers without it.", offered.name, flag)
            defaults = replace(defaults, **{name: None})
    defaults.check(processor)
    return defaults


def _release_heap() -> None:
    gc.collect()
    system.trim_heap()
