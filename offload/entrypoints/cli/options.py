"""The arguments that commands share. A dataclass is a group of options, which `expand_groups` unpacks."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from offload.errors import UsageError

if TYPE_CHECKING:
    from offload.config import EngineConfig
    from offload.sampling_params import SamplingParams

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def option(help: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def check_raw(raw: bool, system: str | None) -> None:
    if raw and system is not None:
        raise UsageError("--system needs the chat template, which --raw turns off. Leave one of them out.")


def local_path(model: str) -> Path | None:
    """Return the model's absolute path, or None if it is a hub id."""
    from offload.system import expand_path

    path = os.path.normpath(expand_path(model))
    return Path(path) if model and os.path.exists(path) else None  # noqa: PTH110 (pathlib's can raise)


def model_name(model: str) -> str:
    """Return the model's name in responses, which leaves out a local model's folder."""
    path = local_path(model)
    return path.name.removesuffix(".gguf") if path else model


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
Dtype = Annotated[str, option("auto, float32 (exact), bfloat16 or float16.", "TYPE")]
CompressKv = Annotated[str | None, option("The KV cache: none, q8 or q4.", "HOW")]
OffloadDir = Annotated[
    Path | None, option("For KV cache and activations on disk. Default: the cache folder.", "DIR")
]
Device = Annotated[str, option("auto, cpu, cuda or cuda:N.", "NAME")]
Threads = Annotated[int | None, option("Compute threads. Default: the physical cores.", "N")]
Json = Annotated[bool, flag("--json", "Print one JSON object instead of the text.")]
System = Annotated[str | None, option("A system message.", "TEXT")]


@dataclass(frozen=True)
class PlanFlags:
    """The flags that decide a plan."""

    ram: Ram = None
    vram: Annotated[str | None, option("The same for its memory on the GPU.", "SIZE")] = None
    context: Annotated[
        int | None, option("Tokens in prompt and reply. Default: the model's limit, or what fits.", "N")
    ] = None
    dtype: Dtype = "auto"
    device: Device = "auto"
    threads: Threads = None
    policy: Annotated[
        str | None,
        option("latency, throughput (the default of batch), low-memory or a TOML file.", "NAME|FILE"),
    ] = None
    percent: Annotated[
        tuple[float, float, float, float, float, float] | None,
        option(
            "GPU and CPU percentages of weights, KV cache and activations; the rest goes to disk.",
            "WG WC KG KC AG AC",
        ),
    ] = None
    gpu_batch_size: Annotated[int | None, option("FlexGen's: the sequences in a micro-batch.", "N")] = None
    num_gpu_batches: Annotated[int | None, option("FlexGen's: the micro-batches in flight.", "N")] = None
    offload_dir: OffloadDir = None
    compress: Annotated[
        str | None,
        option("The weights: none, zstd (lossless), q8, q6 or q4. Packed once, in the cache.", "HOW"),
    ] = None
    compress_kv: CompressKv = None
    draft: Annotated[
        str, option("What guesses tokens ahead: auto, none, ngram, mtp, self or a model.", "HOW|MODEL")
    ] = "auto"
    compress_weight: Annotated[bool, flag("--compress-weight", "FlexGen's name for --compress q4.")] = False
    compress_cache: Annotated[bool, flag("--compress-cache", "FlexGen's name for --compress-kv q4.")] = False

    def to_config(self, goal: str = "latency") -> "EngineConfig":
        from offload.config import EngineConfig

        keywords = asdict(self)
        for alias, target in (("compress_weight", "compress"), ("compress_cache", "compress_kv")):
            if keywords.pop(alias):
                if keywords[target] not in (None, "q4"):
                    alias_flag, target_flag = (f"--{name.replace('_', '-')}" for name in (alias, target))
                    conflict = f"means {target_flag} q4, but {target_flag} is {keywords[target]!r:.80}"
                    raise UsageError(f"{alias_flag} {conflict}. Leave one of them out.")
                keywords[target] = "q4"
        return EngineConfig.from_keywords(**keywords, goal=goal)


@dataclass(frozen=True)
class RunFlags(PlanFlags):
    prompt_cache: Annotated[Path | None, option("Keep cached prefixes there across restarts.", "DIR")] = None
    prompt_cache_size: Annotated[str | None, option("The most that folder may hold.", "SIZE")] = None
    trace: Annotated[
        Path | None, option("Write a Perfetto timeline of reads, copies and compute.", "FILE")
    ] = None


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[int | None, option("Longest reply. Default: the rest of the context.", "N")] = None
    stop: Annotated[
        list[str] | None, option(r"End before this text. Repeatable; \n is a newline.", "TEXT")
    ] = None
    ignore_eos: Annotated[bool, flag("--ignore-eos", "Go on past the model's end tokens.")] = False
    temperature: Annotated[
        float | None, option("0 is greedy. Sampling defaults are the model's own.", "T")
    ] = None
    top_k: Annotated[int | None, option("Sample among the K likeliest tokens. 0 is off.", "K")] = None
    top_p: Annotated[float | None, option("Sample among the likeliest tokens that add up to P.", "P")] = None
    min_p: Annotated[float | None, option("Drop tokens under P times as likely as the best.", "P")] = None
    seed: Annotated[int | None, option("Makes sampling repeatable.", "N")] = None

    def to_params(self) -> "SamplingParams":
        from offload.sampling_params import validate_params

        stop = [re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], text) for text in self.stop or []]
        return validate_params(cast("SamplingParams", asdict(self) | {"stop": stop}))


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees the fields of each dataclass parameter as separate options."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    wrapper.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
