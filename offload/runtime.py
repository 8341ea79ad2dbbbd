"""A loaded model: its engine and its input processor. Every front end builds on it."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator
from dataclasses import replace

from offload.config import EngineConfig
from offload.engine.engine import Engine
from offload.engine.input_processor import InputProcessor, Prompt, new_sequence
from offload.engine.prompt_cache.cache import WORKING_NBYTES, PromptCache
from offload.engine.prompt_cache.files import PromptFiles
from offload.engine.sequence import Sequence
from offload.errors import UsageError
from offload.layers.model import ModelSpec
from offload.loader.drafts import Drafting, check_draft, open_drafting
from offload.loader.identity import state_identity
from offload.loader.launch import launch
from offload.loader.packing import open_compressed
from offload.outputs import Event, Finished
from offload.planner.policy import Policy
from offload.sampling_params import InternalParams, SamplingParams, checked
from offload.tokenizer.loading import load_tokenizer
from offload.trace import Trace

# Fits a policy to the coming requests, once they can be tokenized. The integer is the maximum context.
PolicyTuner = Callable[[Policy, InputProcessor, int], Policy]


class Runtime:
    """Either one thread steps `engine`, or any number of threads each follow `events` or call `step`."""

    def __init__(
        self, model: str | os.PathLike[str], settings: EngineConfig, tune: PolicyTuner | None = None
    ) -> None:
        start = time.perf_counter()
        drafting, self.input_processor, prompt_caches = _open_model(model, settings)
        if tune:
            context = settings.context or drafting.bundle.spec.max_context
            settings = replace(settings, policy=tune(settings.policy, self.input_processor, context))
        if prompt_caches:
            settings = replace(settings, reserved_nbytes=settings.reserved_nbytes + WORKING_NBYTES)
        with contextlib.ExitStack() as resources:
            trace = resources.enter_context(contextlib.closing(Trace(settings.trace)))
            runner, draft_runner = launch(drafting.bundle, settings, trace, resources)
            self._release_resources = weakref.finalize(self, resources.pop_all().close)
        self.context = runner.plan.context
        self.backlog_nbytes = runner.plan.backlog_nbytes
        self._step_lock = threading.RLock()
        self._tokenizer_lock = threading.Lock()
        self._process_id = os.getpid()
        vocab_size = self.input_processor.tokenizer.vocab_size
        speculator = drafting.speculator(runner, draft_runner)
        prompt_cache = prompt_caches.get(runner.plan.spec)
        load_s = time.perf_counter() - start
        self._engine: Engine | None = Engine(runner, vocab_size, load_s, prompt_cache, speculator)

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise UsageError("This LLM is closed. Create another.")
        if os.getpid() != self._process_id:
            raise UsageError("An LLM's threads do not survive a fork. Create it in the process that uses it.")
        return engine

    def sequences(
        self, prompt: Prompt, options: SamplingParams, extras: InternalParams | None = None, count: int = 1
    ) -> list[Sequence]:
        """Return `count` sequences for one prompt, ready to submit, with consecutive seeds."""
        options = checked(options)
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


def check_early(model: str | os.PathLike[str], settings: EngineConfig) -> PromptFiles | None:
    """Reject bad settings before anything is downloaded, and return the prompt cache's files, if any."""
    files = PromptFiles(settings.prompt_folder) if settings.prompt_folder else None
    check_draft(model, settings)
    return files


def _offset_seed(options: SamplingParams, index: int) -> SamplingParams:
    seed = options.get("seed")
    return options if seed is None else options | SamplingParams(seed=seed + index)


def _open_model(
    model: str | os.PathLike[str], settings: EngineConfig
) -> tuple[Drafting, InputProcessor, dict[ModelSpec, PromptCache]]:
    """Read what is needed from the checkpoint and drop it, as GGUF metadata holds the whole vocabulary."""
    files = check_early(model, settings)
    checkpoint = open_compressed(model, settings)
    spec = checkpoint.spec()
    tokenizer = load_tokenizer(checkpoint.path, checkpoint.config if checkpoint.is_gguf else None)
    input_processor = InputProcessor.of(
        checkpoint, tokenizer, spec.vocab_size, with_grammars=settings.with_extras
    )
    drafting = open_drafting(model, checkpoint, spec, tokenizer, settings)
    prompt_caches = {}
    if files:
        max_nbytes = settings.prompt_folder_nbytes
        for candidate in drafting.bundle.candidates:  # A draft head's state is part of the identity.
            identity = state_identity(checkpoint, candidate, settings)
            prompt_caches[candidate] = PromptCache(files, identity, spec.vocab_size, max_nbytes)
    return drafting, input_processor, prompt_caches
