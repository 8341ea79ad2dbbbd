"""The public API, and the one place that wires the parts together."""

import contextlib
import functools
import gc
import logging
import os
import threading
import time
import weakref
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Self, Unpack

from offload import system
from offload.checkpoint import Reader, open_checkpoint
from offload.device.cpu import CpuDevice
from offload.device.limits import host_limits
from offload.engine.engine import Engine
from offload.engine.options import COUNT, Options
from offload.engine.request import Conventions, Prompt
from offload.engine.runner import Runner
from offload.engine.sequence import Sequence
from offload.errors import UsageError
from offload.events import Event, Finished, Reply
from offload.plan import Plan, Request, make_plan, ram_budget
from offload.sizes import format_size, parse_size
from offload.spec.families import build_spec
from offload.spec.model import ModelSpec
from offload.spec.pages import PageLayout
from offload.spec.placement import footprint
from offload.spec.tensors import BF16, F16, F32
from offload.text import load_tokenizer
from offload.trace import Trace

logger = logging.getLogger(__name__)

_CACHE_FORMATS = {"auto": F16, "float32": F32, "bfloat16": BF16, "float16": F16}
_MAX_THREADS = 256


class LLM:
    """A model, ready to generate within a memory budget.

    Threads may share one. Requests that overlap share its sweeps, as far as the KV cache has room.

    Args:
        model: A Hugging Face id, `id:QUANT` for a GGUF repository, a folder or a `.gguf` file.
        ram: A ceiling on the whole process's memory, such as "8G". Default: what is free, less a margin.
        context: The most tokens in a prompt and its reply. Default: the model's limit, or what fits.
        dtype: "float32" rounds no activation and no cache. The others are faster, and name the cache's type.
        threads: Compute threads. Default: the physical cores that the process may use.
        device: "auto" or "cpu".
        trace: A file for a Perfetto timeline of reads and compute, complete once closed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        ram: str | None = None,
        context: int | None = None,
        dtype: str = "auto",
        threads: int | None = None,
        device: str = "auto",
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        start = time.perf_counter()
        ram_nbytes = None if ram is None else parse_size(ram)
        _check_settings(context, dtype, threads, device)
        spec, self._conventions = _open(model)
        with contextlib.ExitStack() as resources:
            runner = _start(
                spec, ram_nbytes, context, dtype, threads, Path(trace) if trace else None, resources
            )
            self._release = weakref.finalize(self, resources.pop_all().close)
        self._context = runner.plan.context
        self._lock, self._process_id = threading.RLock(), os.getpid()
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
        return self._events(self._conventions.new_sequence(prompt, self._context, options))

    def close(self) -> None:
        """Give back memory, threads and files. A request still under way raises `UsageError`."""
        engine, self._engine = self._engine, None
        if engine:
            engine.cancel_all()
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


def _check_settings(context: int | None, dtype: str, threads: int | None, device: str) -> None:
    for name, count in (("context", context), ("threads", threads)):
        if count is not None:
            COUNT.check(name, count)
    if (threads or 0) > _MAX_THREADS:
        raise UsageError(f"threads must be at most {_MAX_THREADS}, not {threads}.")
    if dtype not in _CACHE_FORMATS:
        raise UsageError(f"dtype must be one of {', '.join(_CACHE_FORMATS)}, not {dtype!r}.")
    if device not in ("auto", "cpu"):
        raise UsageError(
            f"device must be auto or cpu, not {device!r}: this version computes on the CPU only."
        )


def _open(model: str | os.PathLike[str]) -> tuple[ModelSpec, Conventions]:
    """The checkpoint does not outlive this, since a GGUF file's metadata holds the whole vocabulary."""
    checkpoint = open_checkpoint(model)
    spec = build_spec(checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf)
    tokenizer = load_tokenizer(checkpoint.path, checkpoint.config if checkpoint.is_gguf else None)
    return spec, Conventions.of(checkpoint, tokenizer, spec.vocab_size)


def _start(
    spec: ModelSpec,
    ram_nbytes: int | None,
    context: int | None,
    dtype: str,
    threads: int | None,
    trace_path: Path | None,
    resources: contextlib.ExitStack,
) -> Runner:
    from offload.kernels.cpu import CpuKernels, jit, warm_up

    limits = host_limits()
    budget = ram_budget(ram_nbytes, limits, system.resident_nbytes())
    kernels = resources.enter_context(
        contextlib.closing(CpuKernels(threads or limits.num_cores, exact=dtype == "float32"))
    )
    layout = PageLayout.of(spec, _CACHE_FORMATS[dtype])

    # Planned twice. First with the most that compiling can take, so that a budget is accepted or refused
    # whatever the kernel cache holds; then with what it did take, so that the rest goes to weights.
    worst_nbytes = _process_nbytes() + kernels.workspace_nbytes + warm_up.worst_nbytes(spec)
    scratch_nbytes = functools.cache(functools.partial(kernels.scratch_nbytes, spec.linears))
    request = Request(budget, worst_nbytes, layout, scratch_nbytes, context)
    fitting_context = make_plan(spec, request).context
    trace = resources.enter_context(contextlib.closing(Trace(trace_path)))
    with jit.explained():
        warm_up.warm_up(kernels, spec, layout)
    process_nbytes = _process_nbytes() + kernels.workspace_nbytes
    plan = make_plan(spec, replace(request, process_nbytes=process_nbytes, context_cap=fitting_context))
    _announce(spec, plan, context)

    reader = resources.enter_context(contextlib.closing(Reader(spec.paths)))
    return resources.enter_context(
        contextlib.closing(Runner(spec, plan, CpuDevice(), kernels, reader, trace))
    )


def _process_nbytes() -> int:
    gc.collect()
    system.trim_heap()
    return system.resident_nbytes()


def _announce(spec: ModelSpec, plan: Plan, asked_context: int | None) -> None:
    if asked_context is None and plan.context < spec.max_context:
        logger.warning(
            "The context is %d tokens, lowered from %d to fit in memory.", plan.context, spec.max_context
        )
    total, resident = plan.residency.total_nbytes, footprint(*plan.place(0).homes)
    if resident == total:
        logger.info("All %s of weights stay in RAM.", format_size(total))
    else:
        logger.info(
            "%s of weights stay in RAM; %s stream from disk.",
            format_size(resident),
            format_size(total - resident),
        )
