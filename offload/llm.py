"""The public Python API."""

import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Self, Unpack

from offload.config import EngineConfig
from offload.engine.input_processor import Prompt
from offload.engine.sequence import Sequence
from offload.entrypoints.protocols.intake import plain_sequence_nbytes
from offload.errors import ModelError, UsageError
from offload.outputs import Event, Finished, Reply
from offload.request_queue import QueuedRequest, RequestQueue
from offload.runtime import Runtime
from offload.sampling_params import InternalParams, SamplingParams, validate_params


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
        gpu_batch_size: The number of sequences in a micro-batch, as in FlexGen.
        num_gpu_batches: The number of micro-batches in flight, as in FlexGen.
        offload_dir: The folder for KV cache and activations on disk. Default: the cache folder.
        compress: "zstd" (lossless), "q8", "q6" or "q4": run a pack, which is made once in the cache folder.
        compress_kv: "q8" or "q4": quantize the KV cache.
        draft: The drafter for speculative decoding: "auto", "none", "ngram", "mtp", "self" or a small model.
        prompt_cache: A folder in which cached prefixes outlive the process.
        prompt_cache_size: The most that it may hold, such as "20G".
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
        gpu_batch_size: int | None = None,
        num_gpu_batches: int | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
        compress: str | None = None,
        compress_kv: str | None = None,
        draft: str | os.PathLike[str] = "auto",
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_size: str | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = EngineConfig.from_keywords(
            ram=ram, vram=vram, context=context, dtype=dtype, threads=threads, device=device,
            policy=policy, percent=percent, gpu_batch_size=gpu_batch_size, num_gpu_batches=num_gpu_batches,
            offload_dir=offload_dir, compress=compress, compress_kv=compress_kv, draft=draft,
            prompt_cache=prompt_cache, prompt_cache_size=prompt_cache_size, trace=trace,
        )  # fmt: skip
        self._runtime = Runtime(model, settings)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._runtime.context

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be a list of messages."""
        return self._runtime.input_processor.tokenizer.has_chat_template

    def generate(self, prompt: Prompt, **options: Unpack[SamplingParams]) -> Reply:
        """Return the whole reply to a raw string, a list of token ids or a list of messages."""
        return next(event.reply for event in self.stream(prompt, **options) if isinstance(event, Finished))

    def generate_many(self, prompts: Iterable[Prompt], **options: Unpack[SamplingParams]) -> list[Reply]:
        """Return a reply to each prompt, in order. The policy decides how many share a sweep."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise UsageError("generate_many takes a list of prompts. For one, use generate.")
        prompts = list(prompts)
        options = validate_params(options)
        for index, prompt in enumerate(prompts):  # Validate them all first, so that a bad one wastes no work.
            self._background_sequence(index, prompt, options)
        pending = enumerate(prompts)
        replies: dict[int, Reply] = {}
        with closing(RequestQueue[int](self._runtime)) as queue:
            while len(replies) < len(prompts):
                while queue.has_room and (item := next(pending, None)):
                    index, prompt = item
                    sequence = self._background_sequence(index, prompt, options)
                    queue.add(
                        QueuedRequest(index, [sequence], plain_sequence_nbytes(len(sequence.prompt_ids)))
                    )
                for request in queue.step():
                    if request.error:
                        raise request.error
                    ((_, finished),) = request.events
                    assert isinstance(finished, Finished)
                    replies[request.tag] = finished.reply
        return [replies[index] for index in range(len(prompts))]

    def stream(self, prompt: Prompt, **options: Unpack[SamplingParams]) -> Generator[Event, None, None]:
        """Yield the reply as it is generated, then one `Finished`. Leaving the loop cancels it."""
        (sequence,) = self._runtime.new_sequences(prompt, options)
        return self._runtime.events(sequence)

    def close(self) -> None:
        """Give back memory, threads and files. A request still under way raises `UsageError`."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _background_sequence(self, index: int, prompt: Prompt, options: SamplingParams) -> Sequence:
        try:
            return self._runtime.new_sequences(
                prompt, options, InternalParams(background=True, verbatim=True)
            )[0]
        except (UsageError, ModelError) as error:
            error.args = (f"Prompt {index}: {error}",)
            raise
