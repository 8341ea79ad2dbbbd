"""`offload generate`."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated

import typer

from offload.cli import options
from offload.cli.options import option
from offload.cli.stdin import read_stdin
from offload.errors import UsageError
from offload.events import Finished, Progress, Text

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def generate(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Piped input goes before it.")
    ] = None,
    ram: options.Ram = None,
    vram: options.Vram = None,
    context: options.Context = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
    policy: options.Policy = None,
    percent: options.Percent = None,
    offload_dir: options.OffloadDir = None,
    compress: options.Compress = None,
    compress_kv: options.CompressKv = None,
    compress_weight: options.CompressWeight = False,
    compress_cache: options.CompressCache = False,
    system: Annotated[str | None, option("A system message.", "TEXT")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    max_tokens: Annotated[int | None, option("Longest reply. Default: the rest of the context.", "N")] = None,
    stop: Annotated[
        list[str] | None, option(r"End before this text. Repeatable; \n is a newline.", "TEXT")
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the model's end tokens.")
    ] = False,
    temperature: Annotated[
        float | None, option("0 is greedy. Sampling defaults are the model's own.", "T")
    ] = None,
    top_k: Annotated[int | None, option("Sample among the K likeliest tokens. 0 is off.", "K")] = None,
    top_p: Annotated[float | None, option("Sample among the likeliest tokens that add up to P.", "P")] = None,
    min_p: Annotated[float | None, option("Drop tokens under P times as likely as the best.", "P")] = None,
    seed: Annotated[int | None, option("Makes sampling repeatable.", "N")] = None,
    as_json: options.Json = False,
    trace: Annotated[
        Path | None, option("Write a Perfetto timeline of reads, copies and compute.", "FILE")
    ] = None,
) -> None:
    """Write one reply to stdout as it is generated."""
    from offload.cli.terminal import Terminal
    from offload.engine.options import Options, checked
    from offload.llm import LLM

    request = Options(
        max_tokens=max_tokens,
        stop=[re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], each) for each in stop or []],
        ignore_eos=ignore_eos,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
    )
    checked(request)  # before a download of many gigabytes
    compress, compress_kv = options.with_flexgen_flags(compress, compress_kv, compress_weight, compress_cache)
    if raw and system is not None:
        raise UsageError("--system needs the chat template, which --raw turns off. Leave one of them out.")
    text = _join(read_stdin(), prompt, raw)

    with (
        Terminal() as terminal,
        LLM(
            model, ram=ram, vram=vram, context=context, dtype=dtype, threads=threads, device=device,
            policy=policy, percent=percent, offload_dir=offload_dir, trace=trace,
            compress=compress, compress_kv=compress_kv,
        ) as llm,
    ):  # fmt: skip
        messages = [{"role": "system", "content": system}] if system is not None else []
        as_chat = messages or (llm.has_chat_template and not raw)
        for event in llm.stream(
            [*messages, {"role": "user", "content": text}] if as_chat else text, **request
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
