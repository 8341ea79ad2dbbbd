"""A loaded model: one engine, and the conventions that make requests of it. Every front end builds on it."""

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

# Fits a policy to the requests that will come, once they can be tokenized. It is told the most context.
Tune = Callable[[Policy, InputProcessor, int], Policy]


class Runtime:
    """Either one thread steps `engine`, or any number of threads each follow `events` or call `step`."""

    def __init__(
        self, model: str | os.PathLike[str], settings: EngineConfig, tune: Tune | None = None
    ) -> None:
        start = time.perf_counter()
        drafting, self.input_processor, folders = _open(model, settings)
        if tune:
            context = settings.context or drafting.bundle.spec.max_context
            settings = replace(settings, policy=tune(settings.policy, self.input_processor, context))
        if folders:
            settings = replace(settings, reserved_nbytes=settings.reserved_nbytes + WORKING_NBYTES)
        with contextlib.ExitStack() as resources:
            trace = resources.enter_context(contextlib.closing(Trace(settings.trace)))
            runner, draft_runner = launch(drafting.bundle, settings, trace, resources)
            self._release = weakref.finalize(self, resources.pop_all().close)
        self.context, self.backlog_nbytes = runner.plan.context, runner.plan.backlog_nbytes
        self._lock, self._tokenizing, self._process_id = threading.RLock(), threading.Lock(), os.getpid()
        vocab_size = self.input_processor.tokenizer.vocab_size
        speculator = drafting.speculator(runner, draft_runner)
        self._engine: Engine | None = Engine(
            runner, vocab_size, time.perf_counter() - start, folders.get(runner.plan.spec), speculator
        )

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
        """So many replies to one prompt, ready to submit. A seed counts up from one to the next."""
        options, extras, engine = checked(options), extras or InternalParams(), self.engine
        known = engine.transcripts if options.get("cache_prompt", True) and not extras.verbatim else []
        with self._tokenizing:  # the plan has room for one prompt's worth
            encoded = self.input_processor.encode(prompt, self.context, options, known)
            return [
                new_sequence(self.input_processor, encoded, self.context, _reseeded(options, index), extras)
                for index in range(count)
            ]

    def events(self, sequence: Sequence) -> Generator[Event, None, None]:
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
        """Step the engine, unless another thread is doing that, or has just given the caller its news."""
        if self._lock.acquire(timeout=0.01):
            try:
                if not unless():
                    self.engine.step()
            finally:
                self._lock.release()

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.cancel_all()
        with self._lock:
            try:
                if engine and os.getpid() == self._process_id:
                    engine.step()  # in which what was cancelled leaves, and its state is kept
            finally:
                del engine  # and with it the arenas, which the GPU can only then give back
                self._release()


def check_early(model: str | os.PathLike[str], settings: EngineConfig) -> PromptFiles | None:
    """Refuse what can be refused before any download. Returns the prompt cache's folder, ready for use."""
    files = PromptFiles(settings.prompt_folder) if settings.prompt_folder else None
    check_draft(model, settings)
    return files


def _reseeded(options: SamplingParams, index: int) -> SamplingParams:
    seed = options.get("seed")
    return options if seed is None else options | SamplingParams(seed=seed + index)


def _open(
    model: str | os.PathLike[str], settings: EngineConfig
) -> tuple[Drafting, InputProcessor, dict[ModelSpec, PromptCache]]:
    """The checkpoint does not outlive this, since a GGUF file's metadata holds the whole vocabulary."""
    files = check_early(model, settings)
    checkpoint = open_compressed(model, settings)
    spec = checkpoint.spec()
    tokenizer = load_tokenizer(checkpoint.path, checkpoint.config if checkpoint.is_gguf else None)
    input_processor = InputProcessor.of(
        checkpoint, tokenizer, spec.vocab_size, with_grammars=settings.with_extras
    )
    drafting, folders = open_drafting(model, checkpoint, spec, tokenizer, settings), {}
    if files:
        for each in drafting.bundle.candidates:  # a prediction head's state is stored too
            identity = state_identity(checkpoint, each, settings)
            folders[each] = PromptCache(files, identity, spec.vocab_size, settings.prompt_folder_nbytes)
    return drafting, input_processor, folders
