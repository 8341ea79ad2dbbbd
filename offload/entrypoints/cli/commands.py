"""The commands, and their exit statuses. Those that need more than a page have modules of their own.

Each command imports what is heavy only when it runs, so that `--help` stays quick. It checks its flags
before it opens the model, which may mean a download of many gigabytes.
"""

import json
import sys
import time
from contextlib import closing
from dataclasses import asdict, replace
from typing import Annotated

import typer

from offload.entrypoints.cli import options
from offload.entrypoints.cli.batch import batch
from offload.entrypoints.cli.doctor import doctor
from offload.entrypoints.cli.local_models import list_models, rm
from offload.entrypoints.cli.options import flag, option
from offload.entrypoints.cli.pull import pull
from offload.entrypoints.cli.serve import serve
from offload.entrypoints.cli.streams import escape_controls, read_stdin
from offload.errors import BudgetError, ModelError, OffloadError, UsageError
from offload.inputs import Validator, one_of
from offload.outputs import Finished, Reasoning, Reply, Text
from offload.sizes import format_size

app = typer.Typer(
    help="Run language models that are larger than the machine's memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
cache = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="What offload has stored: packs, kernels and calibration.",
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        import importlib.metadata

        print(f"offload {importlib.metadata.version('offload')}")
        raise typer.Exit


@app.callback()
def _own_flags(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def run() -> None:
    try:
        # On Windows, `*`, `~` and `%NAME%` would be expanded in every argument, prompts included.
        app(prog_name="offload", windows_expand_args=False)
    except OffloadError as error:
        print(escape_controls(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError | ModelError | BudgetError) else 1)
    except MemoryError:
        sys.exit("error: The system has no more memory to give. Close other programs, or lower --ram.")


def generate(
    *,
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Piped input goes before it.")
    ] = None,
    run_flags: options.RunFlags,
    system: options.System = None,
    raw: Annotated[bool, flag("--raw", "Continue the prompt as it is, with no chat template.")] = False,
    sampling_flags: options.SamplingFlags,
    reply_flags: options.ReplyFlags,
    as_json: options.Json = False,
) -> None:
    """Write one reply to stdout as it is generated."""
    from offload.entrypoints.cli.terminal import Terminal
    from offload.runtime import Runtime

    options.check_raw(raw, system, reply_flags, run_flags)
    defaults = reply_flags.to_defaults()
    params = sampling_flags.to_params() | defaults.params
    config = defaults.with_room(run_flags.to_config())
    params["cache_prompt"] = config.prompt_folder is not None  # Only a saved prefix can be used again.
    text = _join_prompt(read_stdin(), prompt, raw)

    with Terminal() as terminal, closing(Runtime(model, config)) as runtime:
        defaults.check(runtime.input_processor)
        messages = [{"role": "system", "content": system}] if system is not None else []
        as_chat = system is not None or (runtime.input_processor.tokenizer.has_chat_template and not raw)
        messages.append({"role": "user", "content": text})
        (sequence,) = runtime.new_sequences(messages if as_chat else text, params, defaults.extras)
        for event in runtime.events(sequence):
            if as_json and isinstance(event, Finished):
                terminal.write(_reply_json(event.reply))
            if not (as_json and isinstance(event, Reasoning | Text)):
                terminal.show(event)


def _reply_json(reply: Reply) -> str:
    fields = asdict(reply)
    for name in ("tool_calls", "parsed", "logprobs"):  # The command asks for none of these.
        del fields[name]
    if not reply.reasoning:
        del fields["reasoning"]
    return json.dumps(fields)


def _join_prompt(piped: str, prompt: str | None, raw: bool) -> str:
    if not piped and prompt is None:
        raise UsageError("There is no prompt. Give one as an argument, or pipe it in.")
    if piped and prompt:
        return piped + prompt if raw else piped.rstrip("\n") + "\n\n" + prompt
    return piped or prompt or ""


def chat(
    *,
    model: options.Model,
    run_flags: options.RunFlags,
    system: options.System = None,
    sampling_flags: options.SamplingFlags,
    reply_flags: options.ReplyFlags,
) -> None:
    """Hold a conversation in the terminal."""
    from offload.entrypoints.cli.chat import run_chat

    run_chat(model, run_flags.to_config(), sampling_flags.to_params(), reply_flags.to_defaults(), system)


def plan(
    *,
    model: options.Model,
    plan_flags: options.PlanFlags,
    sequences: Annotated[int | None, option("Requests in flight. Default: the policy's.", "N")] = None,
    prompt_tokens: Annotated[int | None, option("Tokens in each prompt. Default: 512.", "N")] = None,
    max_tokens: Annotated[int | None, option("Tokens in each reply. Default: 128.", "N")] = None,
    hardware: Annotated[
        str | None, option("Plan for a described machine, such as rtx-3060-12g, not this one.", "NAME|FILE")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what would go where, the peaks and the predicted speed. No weights are read or downloaded.

    Given a GGUF repository with no quantization, compare them all and recommend one.
    """
    from offload.checkpoint.parsing import QuantNeededError
    from offload.entrypoints.cli.plan_report import build_report, format_report
    from offload.entrypoints.cli.terminal import Terminal
    from offload.loader.planning import dry_run

    config = plan_flags.to_config()
    config = replace(config, policy=config.policy.with_workload(sequences, prompt_tokens, max_tokens))
    with Terminal() as terminal:
        try:
            report = build_report(dry_run(model, config, hardware))
            text = format_report(report)
        except QuantNeededError as error:
            from offload.entrypoints.cli.quant_report import build_comparison, format_comparison
            from offload.loader.quant_choice import compare_quantizations

            def show_progress(done: int, total: int) -> None:
                terminal.show_bar("planning", done, total, f"{done} of {total} quantizations")

            report = build_comparison(compare_quantizations(error.repo, config, hardware, show_progress))
            text = format_comparison(report)
        terminal.write(json.dumps(report) if as_json else text)
        if sequences or prompt_tokens or max_tokens:
            terminal.note("To run with this plan, put the same numbers in the [workload] of a --policy file.")


def pack(
    model: options.Model,
    compress: Annotated[str, option("zstd (lossless), q8, q6 or q4.", "HOW")],
    output: Annotated[str, option("A new or empty folder, or a pack to replace.", "DIR", "-o", "--output")],
    ram: options.Ram = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Write a compressed copy of a model, which is itself a MODEL."""
    from offload import system
    from offload.config import EngineConfig
    from offload.entrypoints.cli.terminal import Terminal
    from offload.loader import packing
    from offload.loader.bundle import check_download
    from offload.pack.contents import COMPRESSIONS
    from offload.pack.packer import check_destination

    one_of(*COMPRESSIONS).check("compress", compress)
    Validator("a folder's path", bool).check("-o", output)
    config = EngineConfig.from_keywords(ram=ram, threads=threads, compress=compress)
    folder = system.expand_path(output)
    start = time.perf_counter()
    with Terminal() as terminal:
        check_destination(folder)
        check_download(model, config)
        contents, manifest = packing.pack(model, folder, config)
        nbytes = sum(entry.nbytes for entry in manifest.files.values())
        seconds = time.perf_counter() - start
        peak_nbytes = system.peak_resident_nbytes()
        if as_json:
            report = {"path": str(folder), "bytes": nbytes, "source_bytes": contents.source_nbytes}
            terminal.write(json.dumps(report | {"seconds": seconds, "peak_ram_bytes": peak_nbytes}))
        terminal.note(
            f"wrote {format_size(nbytes)}, {nbytes / contents.source_nbytes:.1%} of the source's weights, "
            f"in {seconds:.1f} s, peak RAM {format_size(peak_nbytes)}"
        )


@cache.command("list")
def list_(as_json: options.Json = False) -> None:
    """Show each stored item with its size. Downloads are in the Hugging Face cache, not here."""
    from offload import system
    from offload.entrypoints.cli.cache_items import cache_items
    from offload.entrypoints.cli.terminal import Terminal

    folder = system.cache_folder()
    items = cache_items()
    total = sum(item.nbytes for item in items)
    entries = [
        {"kind": item.kind, "name": item.name, "path": str(item.path), "bytes": item.nbytes} for item in items
    ]
    width = max((len(item.name) for item in items), default=0)
    lines = [f"{format_size(item.nbytes):>10}  {item.name:{width}}  {item.note}".rstrip() for item in items]
    lines.append(f"{format_size(total):>10}  in all, in {folder}")
    with Terminal() as terminal:
        report = {"path": str(folder), "bytes": total, "entries": entries}
        terminal.write(json.dumps(report) if as_json else "\n".join(lines))


@cache.command()
def clear(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="packs, kernels, calibration or one pack. Default: all."),
    ] = None,
) -> None:
    """Delete stored items. Each is made again when it is next needed."""
    from offload.entrypoints.cli.cache_items import KINDS, cache_items, delete
    from offload.entrypoints.cli.terminal import Terminal

    items = cache_items()
    freed_nbytes = 0
    exit_status = 0
    for name in names or ():
        if name not in KINDS and all(name != item.name for item in items):
            raise UsageError(
                f"The cache has nothing named {name!r:.200}. Give {', '.join(KINDS)}, or a name from "
                "`offload cache list`."
            )
    with Terminal() as terminal:
        for item in items:
            if not names or {item.kind, item.name}.intersection(names):
                nbytes = item.nbytes
                if delete(item):
                    freed_nbytes += nbytes
                else:
                    exit_status = 1
                    terminal.note(f"{item.name} stays, because another process is making it.")
        terminal.note(f"freed {format_size(freed_nbytes)}")
    raise typer.Exit(exit_status)


for command in (generate, chat, serve, batch, plan, pull, pack, doctor):
    app.command()(options.expand_groups(command))
app.command("list")(list_models)
app.command()(rm)
app.add_typer(cache, name="cache")
