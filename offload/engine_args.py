"""The engine's options, declared once for `LLM` and the command line. `--help` imports this module."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, TypedDict

from offload.inputs import COUNT, Option, Validator, count_up_to, declared_options, one_of
from offload.sizes import is_size

PathArg = str | os.PathLike[str]

DRAFTS = ("auto", "none", "ngram", "mtp", "self")

_SIZE = Validator("a size with a unit, such as 8G, 512MiB or 7.5GB", is_size)
_PATH = Validator("a path", lambda value: isinstance(value, str | os.PathLike))
_DTYPE = one_of("auto", "float32", "bfloat16", "float16")
_DEVICE = Validator(
    "auto, cpu, cuda or cuda:N",
    lambda value: isinstance(value, str) and bool(re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", value)),
)
_COMPRESSION = one_of("none", "zstd", "q8", "q6", "q4")
_DRAFT = Validator(f"{', '.join(DRAFTS)} or a model", lambda value: _PATH.allows(value) and value != "")
_CHECKED_BY_POLICY = Validator("anything", lambda _: True)


class PlanArgs(TypedDict, total=False):
    """The options that decide a plan."""

    ram: Annotated[
        str | None,
        Option(
            _SIZE, "SIZE", "Ceiling on the whole process, such as 8G. Default: what is free, less a margin."
        ),
    ]
    vram: Annotated[str | None, Option(_SIZE, "SIZE", "The most memory to use on the GPU.")]
    context: Annotated[
        int | None,
        Option(COUNT, "N", "Tokens in prompt and reply. Default: the model's limit, or what fits."),
    ]
    dtype: Annotated[str, Option(_DTYPE, "TYPE", "auto, float32 (exact), bfloat16 or float16.", "auto")]
    threads: Annotated[
        int | None, Option(count_up_to(256), "N", "Compute threads. Default: the physical cores.")
    ]
    device: Annotated[str, Option(_DEVICE, "NAME", "auto, cpu, cuda or cuda:N.", "auto")]
    policy: Annotated[
        PathArg | None,
        Option(
            _CHECKED_BY_POLICY,
            "NAME|FILE",
            "latency, throughput (the default of batch), low-memory or a TOML file.",
        ),
    ]
    percent: Annotated[
        Iterable[float] | None,
        Option(
            _CHECKED_BY_POLICY,
            "WG WC KG KC AG AC",
            "GPU and CPU percentages of weights, KV cache and activations; the rest goes to disk.",
        ),
    ]
    gpu_batch_size: Annotated[int | None, Option(COUNT, "N", "FlexGen's: the sequences in a micro-batch.")]
    num_gpu_batches: Annotated[int | None, Option(COUNT, "N", "FlexGen's: the micro-batches in flight.")]
    offload_dir: Annotated[
        PathArg | None,
        Option(_PATH, "DIR", "For KV cache and activations on disk. Default: the cache folder."),
    ]
    compress: Annotated[
        str | None,
        Option(
            _COMPRESSION,
            "HOW",
            "The weights: none, zstd (lossless), q8, q6 or q4. Packed once, in the cache.",
        ),
    ]
    compress_kv: Annotated[
        str | None, Option(one_of("none", "q8", "q4"), "HOW", "The KV cache: none, q8 or q4.")
    ]
    draft: Annotated[
        PathArg,
        Option(_DRAFT, "HOW|MODEL", "What drafts tokens: auto, none, ngram, mtp, self or a model.", "auto"),
    ]


class EngineArgs(PlanArgs, total=False):
    """The keywords of `LLM`, and the flags of the commands that run a model."""

    prompt_cache: Annotated[
        PathArg | None, Option(_PATH, "DIR", "Keep cached prefixes there across restarts.")
    ]
    prompt_cache_size: Annotated[str | None, Option(_SIZE, "SIZE", "The most that folder may hold.")]
    trace: Annotated[
        PathArg | None, Option(_PATH, "FILE", "Write a Perfetto timeline of reads, copies and compute.")
    ]
    chat_template: Annotated[
        PathArg | None, Option(_PATH, "FILE", "A Jinja chat template, in place of the model's.")
    ]


ENGINE_OPTIONS = declared_options(EngineArgs)
