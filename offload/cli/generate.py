"""`offload generate`."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from offload.cli.stdin import read_stdin
from offload.errors import UsageError
from offload.events import Finished, Progress, Text

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def _option(help: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def generate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face id, id:QUANT for a GGUF repository, a folder or a .gguf file.",
        ),
    ],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Piped input goes before it.")
    ] = None,
    ram: Annotated[
        str | None,
        _option("Ceiling on the whole process, such as 8G. Default: what is free, less a margin.", "SIZE"),
    ] = None,
    context: Annotated[
        int | None, _option("Tokens in prompt and reply. Default: the model's limit, or what fits.", "N")
    ] = None,
    dtype: Annotated[str, _option("auto, float32 (exact), bfloat16 or float16.", "TYPE")] = "auto",
    device: Annotated[str, _option("auto or cpu.", "NAME")] = "auto",
    threads: Annotated[int | None, _option("Compute threads. Default: the physical cores.", "N")] = None,
    system: Annotated[str | None, _option("A system message.", "TEXT")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    max_tokens: Annotated[
        int | None, _option("Longest reply. Default: the rest of the context.", "N")
    ] = None,
    stop: Annotated[
        list[str] | None, _option(r"End before this text. Repeatable; \n is a newline.", "TEXT")
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the model's end tokens.")
    ] = False,
    temperature: Annotated[
        float | None, _option("0 is greedy. Sampling defaults are the model's own.", "T")
    ] = None,
    top_k: Annotated[int | None, _option("Sample among the K likeliest tokens. 0 is off.", "K")] = None,
    top_p: Annotated[
        float | None, _option("Sample among the likeliest tokens that add up to P.", "P")
    ] = None,
    min_p: Annotated[float | None, _option("Drop tokens under P times as likely as the best.", "P")] = None,
    seed: Annotated[int | None, _option("Makes sampling repeatable.", "N")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object instead of the text.")
    ] = False,
    trace: Annotated[Path | None, _option("Write a Perfetto timeline of reads and compute.", "FILE")] = None,
) -> None:
    """Write one reply to stdout as it is generated."""
    from offload.cli.terminal import Terminal
    from offload.engine.options import Options, checked
    from offload.llm import LLM

    options = Options(
        max_tokens=max_tokens,
        stop=[re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], each) for each in stop or []],
        ignore_eos=ignore_eos,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
    )
    checked(options)  # before a download of many gigabytes
    if raw and system is not None:
        raise UsageError("--system needs the chat template, which --raw turns off. Leave one of them out.")
    text = _join(read_stdin(), prompt, raw)

    with (
        Terminal() as terminal,
        LLM(model, ram=ram, context=context, dtype=dtype, threads=threads, device=device, trace=trace) as llm,
    ):
        messages = [{"role": "system", "content": system}] if system is not None else []
        as_chat = messages or (llm.has_chat_template and not raw)
        for event in llm.stream(
            [*messages, {"role": "user", "content": text}] if as_chat else text, **options
        ):
            match event:
                case Progress():
                    terminal.progress(event)
                case Text() if not as_json:
                    terminal.write(event.text)
                case Finished(reply):
                    if as_json:
                        terminal.write(json.dumps(dataclasses.asdict(reply)))
                    terminal.finish(reply)


def _join(piped: str, prompt: str | None, raw: bool) -> str:
    if not piped and prompt is None:
        raise UsageError("There is no prompt. Give one as an argument, or pipe it in.")
    if piped and prompt:
        return piped + prompt if raw else piped.rstrip("\n") + "\n\n" + prompt
    return piped or prompt or ""
