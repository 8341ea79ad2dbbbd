"""The engine's configuration, which is resolved from `EngineArgs` before anything is downloaded."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, Unpack

from offload import system
from offload.engine_args import ENGINE_OPTIONS, EngineArgs, PathArg
from offload.errors import UsageError
from offload.memory.disk import spill_room
from offload.planner.policy import Policy
from offload.quant.formats import BF16, F16, F32, Format
from offload.sampling_params import GRAMMARS_NBYTES
from offload.sizes import parse_size

_CACHE_FORMATS = {"auto": F16, "float32": F32, "bfloat16": BF16, "float16": F16}
_CACHE_BITS = {"q8": 8, "q4": 4}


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
    chat_template: str | None = None  # the source of one that replaces the model's
    with_extras: bool = False  # whether requests may use logprobs and grammars, which take memory
    reserved_nbytes: int = 0  # RAM that a front end will hold
    grown_nbytes: int = 0  # how much of the allowance for compiling kernels earlier loads have used

    @classmethod
    def from_keywords(cls, *, goal: str = "latency", **keywords: Unpack[EngineArgs]) -> Self:
        """Validate the user's keywords and build a config. `goal` applies unless the policy names one."""
        args: dict[str, Any] = {name: option.default for name, option in ENGINE_OPTIONS.items()}
        for name, value in keywords.items():
            if value is not args[name]:
                ENGINE_OPTIONS[name].validator.check(name, value)
                args[name] = value
        if args["prompt_cache_size"] is not None and args["prompt_cache"] is None:
            raise UsageError("--prompt-cache-size limits the folder of --prompt-cache. Give that too.")
        policy = Policy(goal) if args["policy"] is None else Policy.load(args["policy"], goal)
        if args["percent"] is not None:
            policy = policy.with_percent(args["percent"])
        spill_folder, spill_nbytes = spill_location(_path(args["offload_dir"]))
        return cls(
            ram_nbytes=_nbytes(args["ram"]),
            vram_nbytes=_nbytes(args["vram"]),
            context=args["context"],
            dtype=args["dtype"],
            threads=args["threads"],
            device=args["device"],
            policy=policy.with_batches(args["gpu_batch_size"], args["num_gpu_batches"]),
            spill_folder=spill_folder,
            spill_nbytes=spill_nbytes,
            compression=None if args["compress"] == "none" else args["compress"],
            cache_bits=_CACHE_BITS.get(args["compress_kv"]),
            draft=os.fspath(args["draft"]),
            prompt_folder=_path(args["prompt_cache"]),
            prompt_folder_nbytes=_nbytes(args["prompt_cache_size"]),
            trace=_path(args["trace"]),
            chat_template=_template_source(args["chat_template"]),
        )

    def with_grammars(self) -> Self:
        return replace(self, with_extras=True, reserved_nbytes=self.reserved_nbytes + GRAMMARS_NBYTES)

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


def _path(given: PathArg | None) -> Path | None:
    return system.expand_path(given) if given else None


def _template_source(given: PathArg | None) -> str | None:
    if given is None:
        return None
    from offload.chat.template_file import read_template_file  # It imports Jinja.

    return read_template_file(system.expand_path(given))


def _nbytes(size: str | None) -> int | None:
    return None if size is None else parse_size(size)
