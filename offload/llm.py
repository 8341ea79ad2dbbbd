"""The public API: requests over one engine."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Self, Unpack

from offload.checkpoint.manifest import Manifest
from offload.engine.engine import Engine
from offload.engine.options import Options
from offload.engine.request import Conventions, Prompt
from offload.engine.sequence import Sequence
from offload.errors import UsageError
from offload.events import Event, Finished, Reply
from offload.spec.families import build_spec
from offload.spec.model import ModelSpec
from offload.startup.launch import launch
from offload.startup.packing import open_compressed
from offload.startup.settings import Settings
from offload.text import load_tokenizer
from offload.trace import Trace


class LLM:
    """A model, ready to generate within a memory budget.

    Threads may share one. Requests that overlap share its sweeps, as far as the KV cache has room.

    Args:
        model: A Hugging Face id, `id:QUANT` for a GGUF repository, a folder or a `.gguf` file.
        ram: A ceiling on the whole process's memory, such as "8G". Default: what is free, less a margin.
        vram: The same for its memory on the GPU.
        context: The most tokens in a prompt and its reply. Default: the model's limit, or what fits.
        dtype: "float32" rounds no activation and no cache. The others are faster, and name the cache's type.
        threads: Compute threads. Default: the physical cores that the process may use.
        device: "auto", "cpu", "cuda" or "cuda:N".
        policy: "latency" (the default), "throughput", "low-memory" or a TOML file.
        percent: Six numbers: the GPU's and RAM's percentages of weights, KV cache and activations.
        offload_dir: Where KV cache and activations go that are on disk. Default: the cache folder.
        compress: "zstd" (lossless), "q8", "q6" or "q4": run a pack, which is made once in the cache folder.
        compress_kv: "q8" or "q4": quantize the KV cache.
        trace: A file for a Perfetto timeline of reads, copies and compute, complete once closed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        ram: str | None = None,
        vram: str | None = None,
        context: int | None = None,
        dtype: str = "auto",
        threads: int | None = None,
        device: str = "auto",
        policy: str | os.PathLike[str] | None = None,
        percent: Iterable[float] | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
        compress: str | None = None,
        compress_kv: str | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        start = time.perf_counter()
        settings = Settings.checked(
            ram=ram, vram=vram, context=context, dtype=dtype, threads=threads, device=device,
            policy=policy, percent=percent, offload_dir=offload_dir,
            compress=compress, compress_kv=compress_kv,
        )  # fmt: skip
        spec, manifest, self._conventions = _open(model, settings)
        with contextlib.ExitStack() as resources:
            timeline = resources.enter_context(contextlib.closing(Trace(Path(trace) if trace else None)))
            runner = launch(spec, manifest, settings, timeline, resources)
            self._release = weakref.finalize(self, resources.pop_all().close)
        self._context = runner.plan.context
        self._lock, self._tokenizing, self._process_id = threading.RLock(), threading.Lock(), os.getpid()
        vocab_size = self._conventions.tokenizer.vocab_size
        self._engine: Engine | None = Engine(runner, vocab_size, load_s=time.perf_counter() - start)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._context

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be a list of messages."""
        return self._conventions.tokenizer.has_chat_template

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """The whole reply to a raw string, a list of token ids or a list of messages."""
        return next(event.reply for event in self.stream(prompt, **options) if isinstance(event, Finished))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Event, None, None]:
        """The reply as `Text` and `Progress` events, then one `Finished`. Leaving the loop cancels it."""
        self._open_engine()
        with self._tokenizing:  # the plan has room for one prompt's worth
            return self._events(self._conventions.new_sequence(prompt, self._context, options))

    def close(self) -> None:
        """Give back memory, threads and files. A request still under way raises `UsageError`."""
        engine, self._engine = self._engine, None
        if engine:
            engine.cancel_all()
        del engine  # and with it the arenas, which the GPU can only then give back
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _events(self, sequence: Sequence) -> Generator[Event, None, None]:
        self._open_engine().submit(sequence)
        try:
            while True:
                while not sequence.outbox:
                    self._step(sequence)
                event = sequence.outbox.popleft()
                if isinstance(event, Exception):
                    raise event
                yield event
                if isinstance(event, Finished):
                    return
        finally:
            if engine := self._engine:
                engine.cancel(sequence)

    def _step(self, sequence: Sequence) -> None:
        """Step the engine, unless another thread is doing that, for this sequence too."""
        if self._lock.acquire(timeout=0.01):
            try:
                if not sequence.outbox:
                    self._open_engine().step()
            finally:
                self._lock.release()

    def _open_engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise UsageError("This LLM is closed. Create another.")
        if os.getpid() != self._process_id:
            raise UsageError("An LLM's threads do not survive a fork. Create it in the process that uses it.")
        return engine


def _open(
    model: str | os.PathLike[str], settings: Settings
) -> tuple[ModelSpec, Manifest | None, Conventions]:
    """The checkpoint does not outlive this, since a GGUF file's metadata holds the whole vocabulary."""
    checkpoint = open_compressed(model, settings)
    spec = build_spec(checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf)
    tokenizer = load_tokenizer(checkpoint.path, checkpoint.config if checkpoint.is_gguf else None)
    return spec, checkpoint.manifest, Conventions.of(checkpoint, tokenizer, spec.vocab_size)
