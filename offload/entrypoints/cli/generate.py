"""`offload generate`."""

import dataclasses
import json
from contextlib import closing
from typing import Annotated

import typer

from offload.entrypoints.cli import options
from offload.entrypoints.cli.streams import read_stdin
from offload.errors import UsageError
from offload.outputs import Finished, Progress, Reasoning, Reply, Text


def generate(
    *,
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Piped input goes before it.")
    ] = None,
    running: options.RunFlags,
    system: options.System = None,
    raw: Annotated[
        bool, options.flag("--raw", "Continue the prompt as it is, with no chat template.")
    ] = False,
    replying: options.SamplingFlags,
    as_json: options.Json = False,
) -> None:
    """Write one reply to stdout as it is generated."""
    from offload.entrypoints.cli.terminal import Terminal
    from offload.runtime import Runtime

    request, settings = replying.options(), running.settings()  # before a download of many gigabytes
    options.check_raw(raw, system)
    request["cache_prompt"] = settings.prompt_folder is not None  # otherwise nobody would find it again
    text = _join(read_stdin(), prompt, raw)

    with Terminal() as terminal, closing(Runtime(model, settings)) as runtime:
        messages = [{"role": "system", "content": system}] if system is not None else []
        as_chat = messages or (runtime.input_processor.tokenizer.has_chat_template and not raw)
        (sequence,) = runtime.sequences(
            [*messages, {"role": "user", "content": text}] if as_chat else text, request
        )
        for event in runtime.events(sequence):
            match event:
                case Progress():
                    terminal.progress(event)
                case Reasoning() if not as_json:
                    terminal.think(event.text)
                case Text() if not as_json:
                    terminal.write(event.text)
                case Finished(reply):
                    if as_json:
                        terminal.write(_as_json(reply))
                    terminal.finish(reply)


def _as_json(reply: Reply) -> str:
    fields = dataclasses.asdict(reply)
    del fields["tool_calls"]  # the command offers the model no tools
    if not reply.reasoning:
        del fields["reasoning"]
    return json.dumps(fields)


def _join(piped: str, prompt: str | None, raw: bool) -> str:
    if not piped and prompt is None:
        raise UsageError("There is no prompt. Give one as an argument, or pipe it in.")
    if piped and prompt:
        return piped + prompt if raw else piped.rstrip("\n") + "\n\n" + prompt
    return piped or prompt or ""
