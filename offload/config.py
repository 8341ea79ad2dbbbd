"""The engine's configuration: the keywords of `LLM`, checked before anything is downloaded."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from offload import system
from offload.errors import UsageError
from offload.inputs import COUNT, Validator, count_up_to, one_of
from offload.memory.disk import spill_room
from offload.pack.contents import COMPRESSIONS
from offload.planner.policy import Policy
from offload.quant.formats import BF16, F16, F32, Format
from offload.sizes import parse_size

DRAFTS = ("auto", "none", "ngram", "mtp", "self")

_CACHE_FORMATS = {"auto": F16, "float32": F32, "bfloat16": BF16, "float16": F16}
_CACHE_BITS = {"none": None, "q8": 8, "q4": 4}
_MAX_THREADS = 256
_DRAFT = Validator(
    f"{', '.join(DRAFTS)} or a model", lambda value: isinstance(value, str | os.PathLike) and value != ""
)
_DEVICE = Validator(
    "auto, cpu, cuda or cuda:N",
    lambda value: isinstance(value, str) and bool(re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", value)),
)


@dataclass(frozen=True)
class EngineConfig:
    ram_nbytes: int | None
    vram_nbytes: int | None
    context: int | None
    dtype: str
    threads: int | None
    device: str
    policy: Policy
    spill_folder: Path
    spill_nbytes: int
    compression: str | None = None  # the weights' format in a pack
    cache_bits: int | None = None  # set if the KV cache is quantized
    draft: str = "none"  # one of `DRAFTS`, or a model
    prompt_folder: Path | None = None
    prompt_folder_nbytes: int | None = None
    trace: Path | None = None
    with_extras: bool = False  # whether requests may have `Extras`, which take memory
    reserved_nbytes: int = 0  # RAM that a front end will hold

    @classmethod
    def from_keywords(
        cls,
        *,
        ram: str | None = None,
        vram: str | None = None,
        context: int | None = None,
        dtype: str = "auto",
        threads: int | None = None,
        device: str = "auto",
        policy: str | os.PathLike[str] | None = None,
        percent: Iterable[float] | None = None,
        goal: str = "latency",  # unless the policy names one
        gpu_batch_size: int | None = None,
        num_gpu_batches: int | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
        compress: str | None = None,
        compress_kv: str | None = None,
        draft: str | os.PathLike[str] = "auto",
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_size: str | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Build a config from the user's keywords, or raise a `UsageError` that names the bad one."""
        ram_nbytes, vram_nbytes, prompt_folder_nbytes = (
            None if size is None else parse_size(size) for size in (ram, vram, prompt_cache_size)
        )
        if prompt_cache_size is not None and prompt_cache is None:
            raise UsageError("--prompt-cache-size limits the folder of --prompt-cache. Give that too.")
        if context is not None:
            COUNT.check("context", context)
        if threads is not None:
            count_up_to(_MAX_THREADS).check("threads", threads)
        one_of(*_CACHE_FORMATS).check("dtype", dtype)
        if compress is not None:
            one_of("none", *COMPRESSIONS).check("compress", compress)
        if compress_kv is not None:
            one_of(*_CACHE_BITS).check("compress_kv", compress_kv)
        _DEVICE.check("device", device)
        _DRAFT.check("draft", draft)
        loaded = Policy(goal) if policy is None else Policy.load(policy, goal)
        if percent is not None:
            loaded = loaded.with_percent(percent)
        loaded = loaded.with_batches(gpu_batch_size, num_gpu_batches)
        spill_folder, spill_nbytes = spill_location(_path("offload_dir", offload_dir))
        return cls(
            ram_nbytes=ram_nbytes,
            vram_nbytes=vram_nbytes,
            context=context,
            dtype=dtype,
            threads=threads,
            device=device,
            policy=loaded,
            spill_folder=spill_folder,
            spill_nbytes=spill_nbytes,
            compression=None if compress == "none" else compress,
            cache_bits=_CACHE_BITS[compress_kv or "none"],
            draft=os.fspath(draft),
            prompt_folder=_path("prompt_cache", prompt_cache),
            prompt_folder_nbytes=prompt_folder_nbytes,
            trace=_path("trace", trace),
        )

    @property
    def cache_format(self) -> Format:
        return _CACHE_FORMATS[self.dtype]

    @property
    def exact(self) -> bool:
        return self.cache_format == F32

    def gpu_precision(self, has_bfloat16: bool) -> Format:
        if self.exact or self.dtype == "float16":
            return self.cache_format
        return BF16 if has_bfloat16 else F16


def spill_location(offload_dir: Path | None) -> tuple[Path, int]:
    """Return the folder for this machine's spill file, and the bytes that it may take there."""
    folder = offload_dir or system.cache_folder()
    return folder, spill_room(folder, chosen=bool(offload_dir))


def _path(name: str, given: object) -> Path | None:
    if not isinstance(given, str | os.PathLike | None):
        raise UsageError(f"{name} must be a path, not {given!r:.80}.")
    return system.expand_path(given) if given else None
