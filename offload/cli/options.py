"""The arguments that commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from offload.errors import UsageError


def option(help: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A Hugging Face id, id:QUANT for a GGUF repository, a folder or a .gguf file."
    ),
]
Ram = Annotated[
    str | None,
    option("Ceiling on the whole process, such as 8G. Default: what is free, less a margin.", "SIZE"),
]
Vram = Annotated[str | None, option("The same for its memory on the GPU.", "SIZE")]
Context = Annotated[
    int | None, option("Tokens in prompt and reply. Default: the model's limit, or what fits.", "N")
]
Dtype = Annotated[str, option("auto, float32 (exact), bfloat16 or float16.", "TYPE")]
Device = Annotated[str, option("auto, cpu, cuda or cuda:N.", "NAME")]
Threads = Annotated[int | None, option("Compute threads. Default: the physical cores.", "N")]
Policy = Annotated[
    str | None, option("latency (the default), throughput, low-memory or a TOML file.", "NAME|FILE")
]
Percent = Annotated[
    tuple[float, float, float, float, float, float] | None,
    option(
        "GPU and CPU percentages of weights, KV cache and activations; the rest goes to disk.",
        "WG WC KG KC AG AC",
    ),
]
OffloadDir = Annotated[
    Path | None, option("For KV cache and activations on disk. Default: the cache folder.", "DIR")
]
Compress = Annotated[
    str | None, option("The weights: none, zstd (lossless), q8, q6 or q4. Packed once, in the cache.", "HOW")
]
CompressKv = Annotated[str | None, option("The KV cache: none, q8 or q4.", "HOW")]
CompressWeight = Annotated[bool, typer.Option("--compress-weight", help="FlexGen's name for --compress q4.")]
CompressCache = Annotated[bool, typer.Option("--compress-cache", help="FlexGen's name for --compress-kv q4.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the text.")]


def with_flexgen_flags(
    compress: str | None, compress_kv: str | None, compress_weight: bool, compress_cache: bool
) -> tuple[str | None, str | None]:
    """The compression of the weights and of the KV cache."""
    for flag, is_set, own, value in (
        ("--compress-weight", compress_weight, "--compress", compress),
        ("--compress-cache", compress_cache, "--compress-kv", compress_kv),
    ):
        if is_set and value not in (None, "q4"):
            raise UsageError(f"{flag} means {own} q4, but {own} is {value!r:.80}. Leave one of them out.")
    return "q4" if compress_weight else compress, "q4" if compress_cache else compress_kv
