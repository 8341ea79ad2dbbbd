"""The arguments that commands share, and the flags that are made from the declared options."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast, get_args

import typer

from offload.engine_args import ENGINE_OPTIONS, EngineArgs, PathArg, PlanArgs
from offload.errors import UsageError
from offload.sampling_params import SAMPLING_OPTIONS, SamplingParams, Strings, validate_params

if TYPE_CHECKING:
    from offload.config import EngineConfig
    from offload.entrypoints.reply_defaults import ReplyDefaults

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_FLEXGEN_ALIASES = {"compress_weight": "compress", "compress_cache": "compress_kv"}  # Each means q4.
_LEADING_FLAGS = ("ram", "vram", "context", "dtype", "device")  # `--help` lists these first.
# Typer's types for the options whose Python types it cannot parse.
_FLAG_TYPES: dict[object, object] = {
    PathArg: str,
    PathArg | None: str | None,
    Strings | None: list[str] | None,
    Iterable[float] | None: tuple[float, float, float, float, float, float] | None,
}


def option(help: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_for(name: str) -> Any:
    """Return Typer's description of a declared option."""
    declared = (ENGINE_OPTIONS | SAMPLING_OPTIONS)[name]
    if declared.metavar:
        return option(declared.help, declared.metavar)
    return flag(_spelling(name), declared.help)


def unescape(text: str) -> str:
    return re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], text)


def check_raw(raw: bool, system: str | None, reply_flags: "ReplyFlags", run_flags: "RunFlags") -> None:
    flags = {"system": system} | reply_flags | run_flags
    for name in ("system", "think", "think_budget", "chat_template"):
        if raw and flags[name] is not None:
            raise UsageError(
                f"{_spelling(name)} needs the chat template, which --raw turns off. Leave one of them out."
            )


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
        metavar="MODEL",
        help="A Hugging Face id, id:QUANT for GGUF, a folder, a .gguf file, or a name from `offload list`.",
    ),
]
Ram = Annotated[str | None, flag_for("ram")]
Dtype = Annotated[str, flag_for("dtype")]
CompressKv = Annotated[str | None, flag_for("compress_kv")]
OffloadDir = Annotated[str | None, flag_for("offload_dir")]
Device = Annotated[str, flag_for("device")]
Threads = Annotated[int | None, flag_for("threads")]
Json = Annotated[bool, flag("--json", "Print one JSON object instead of the text.")]
System = Annotated[str | None, option("A system message.", "TEXT")]


def _parameter(name: str, annotation: object, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _parameters(typed_dict: type) -> dict[str, inspect.Parameter]:
    """Return a parameter, in Typer's style, for each option of a declaration that has a flag."""
    parameters = {}
    for name, annotation in typed_dict.__annotations__.items():
        value_type, declared = get_args(annotation)
        if declared.help:
            flag_type = _FLAG_TYPES.get(value_type, value_type)
            parameters[name] = _parameter(name, Annotated[flag_type, flag_for(name)], declared.default)
    return parameters


def _alias_parameter(alias: str) -> inspect.Parameter:
    help = f"FlexGen's name for {_spelling(_FLEXGEN_ALIASES[alias])} q4."
    return _parameter(alias, Annotated[bool, flag(_spelling(alias), help)], False)


class FlagGroup(dict[str, Any]):
    """The values of several flags, which a command takes as one parameter. See `expand_groups`."""

    parameters: ClassVar[dict[str, inspect.Parameter]]


class PlanFlags(FlagGroup):
    parameters = (
        {name: _parameters(PlanArgs)[name] for name in _LEADING_FLAGS}
        | _parameters(PlanArgs)
        | {alias: _alias_parameter(alias) for alias in _FLEXGEN_ALIASES}
    )

    def to_config(self, goal: str = "latency") -> "EngineConfig":
        from offload.config import EngineConfig

        keywords = dict(self)
        for alias, target in _FLEXGEN_ALIASES.items():
            if keywords.pop(alias):
                if keywords[target] not in (None, "q4"):
                    conflict = f"{_spelling(target)} q4, but {_spelling(target)} is {keywords[target]!r:.80}"
                    raise UsageError(f"{_spelling(alias)} means {conflict}. Leave one of them out.")
                keywords[target] = "q4"
        return EngineConfig.from_keywords(**keywords, goal=goal)


class RunFlags(PlanFlags):
    parameters = PlanFlags.parameters | _parameters(EngineArgs)


class SamplingFlags(FlagGroup):
    parameters = _parameters(SamplingParams)

    def to_params(self) -> SamplingParams:
        stop = [unescape(text) for text in self["stop"] or ()]
        return validate_params(cast(SamplingParams, self | {"stop": stop}))


class ReplyFlags(FlagGroup):
    parameters = {  # noqa: RUF012
        name: _parameter(name, Annotated[flag_type, option(help, metavar)], None)
        for name, flag_type, metavar, help in [
            ("think", str | None, "HOW", "Reasoning: on, off, low, medium or high. Default: the model's."),
            ("think_budget", int | None, "N", "End the reasoning after N tokens."),
            ("schema", str | None, "FILE", "A JSON schema, which the answer must follow."),
        ]
    }

    def to_defaults(self) -> "ReplyDefaults":
        from offload.entrypoints.reply_defaults import ReplyDefaults

        return ReplyDefaults.checked(self["think"], self["think_budget"], self["schema"])


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees the flags of each `FlagGroup` parameter as separate options."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type[FlagGroup]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, FlagGroup):
            groups[name] = parameter.annotation
            parameters += groups[name].parameters.values()
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group({key: values.pop(key) for key in group.parameters})
        command(**values)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
