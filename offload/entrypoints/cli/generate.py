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
    run_flags: options.RunFlags,
    system: options.System = None,
    raw: Annotated[
        bool, options.flag("--raw", "Continue the prompt as it is, with no chat template.")
    ] = False,
    sampling_flags: options.SamplingFlags,
    as_json: options.Json = False,
) -> None:
    """Write one reply to stdout as it is generated."""
    from offload.entrypoints.cli.terminal import Terminal
    from offload.runtime import Runtime

    params = sampling_flags.to_params()  # Check the flags before a download of many gigabytes.
    settings = run_flags.to_config()
    options.check_raw(raw, system)
    params["cache_prompt"] = settings.prompt_folder is not None  # Only a saved prefix can be used again.
    text = _join_prompt(read_stdin(), prompt, raw)

    with Terminal() as terminal, closing(Runtime(model, settings)) as runtime:
        messages = [{"role": "system", "content": system}] if system is not None else []
        as_chat = system is not None or (runtime.input_processor.tokenizer.has_chat_template and not raw)
        messages.append({"role": "user", "content": text})
        (sequence,) = runtime.new_sequences(messages if as_chat else text, params)
        for event in runtime.events(sequence):
            match event:
                case Progress():
                    terminal.progress(event)
                case Reasoning() if not as_json:
                    terminal.write_reasoning(event.text)
                case Text() if not as_json:
                    terminal.write(event.text)
                case Finished(reply):
                    if as_json:
                        terminal.write(_as_json(reply))
                    terminal.write_summary(reply)


def _as_json(reply: Reply) -> str:
    fields = dataclasses.asdict(reply)
    del fields["tool_calls"]  # The command offers the model no tools.
    if not reply.reasoning:
        del fields["reasoning"]
    return json.dumps(fields)


def _join_prompt(piped: str, prompt: str | None, raw: bool) -> str:
    if not piped and prompt is None:
        raise UsageError("There is no prompt. Give one as an argument, or pipe it in.")
    if piped and prompt:
        return piped + prompt if raw else piped.rstrip("\n") + "\n\n" + prompt
    return piped or prompt or ""
