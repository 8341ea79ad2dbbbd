"""A loaded model: its engine and its input processor. Every front end builds on it."""

import os
import threading
import weakref
from collections.abc import Callable, Generator

from offload.config import EngineConfig
from offload.engine.engine import Engine
from offload.engine.input_processor import Prompt, new_sequence
from offload.engine.sequence import Sequence
from offload.errors import UsageError
from offload.loader.loader import PolicyTuner, load
from offload.outputs import Event, Finished
from offload.sampling_params import InternalParams, SamplingParams, validate_params


class Runtime:
    """Either one thread steps `engine`, or any number of threads each follow `events` or call `step`."""

    def __init__(
        self, model: str | os.PathLike[str], settings: EngineConfig, tune: PolicyTuner | None = None
    ) -> None:
        loaded = load(model, settings, tune)
        self._release_resources = weakref.finalize(self, loaded.resources.close)
        self._engine: Engine | None = loaded.engine
        self.input_processor = loaded.input_processor
        self.context = loaded.plan.context
        self.backlog_nbytes = loaded.plan.backlog_nbytes
        self._step_lock = threading.RLock()
        self._tokenizer_lock = threading.Lock()
        self._process_id = os.getpid()

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise UsageError("This LLM is closed. Create another.")
        if os.getpid() != self._process_id:
            raise UsageError("An LLM's threads do not survive a fork. Create it in the process that uses it.")
        return engine

    def new_sequences(
        self, prompt: Prompt, options: SamplingParams, extras: InternalParams | None = None, count: int = 1
    ) -> list[Sequence]:
        """Return `count` sequences for one prompt, ready to submit, with consecutive seeds."""
        options = validate_params(options)
        extras = extras or InternalParams()
        engine = self.engine
        known = engine.transcripts if options.get("cache_prompt", True) and not extras.verbatim else []
        with self._tokenizer_lock:  # The plan has memory for tokenizing one prompt at a time.
            encoded = self.input_processor.encode(prompt, self.context, options, known)
            seeded = (_offset_seed(options, index) for index in range(count))
            return [new_sequence(self.input_processor, encoded, self.context, own, extras) for own in seeded]

    def events(self, sequence: Sequence) -> Generator[Event, None, None]:
        """Submit a sequence and yield its events. Closing the generator cancels the sequence."""
        self.engine.submit(sequence)
        try:
            while True:
                while not sequence.outbox:
                    self.step(unless=lambda: bool(sequence.outbox))
                event = sequence.outbox.popleft()
                if isinstance(event, Exception):
                    raise event
                yield event
                if isinstance(event, Finished):
                    return
        finally:
            if engine := self._engine:
                engine.cancel(sequence)

    def step(self, unless: Callable[[], bool]) -> None:
        """Step the engine, unless another thread is stepping it, or `unless()` holds once it has stopped."""
        if self._step_lock.acquire(timeout=0.01):
            try:
                if not unless():
                    self.engine.step()
            finally:
                self._step_lock.release()

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.cancel_all()
        with self._step_lock:
            try:
                if engine and os.getpid() == self._process_id:
                    engine.step()  # This removes the cancelled sequences and caches their state.
            finally:
                del engine  # The GPU can free the arenas only once nothing refers to them.
                self._release_resources()


def _offset_seed(options: SamplingParams, index: int) -> SamplingParams:
    seed = options.get("seed")
    return options if seed is None else options | SamplingParams(seed=seed + index)
