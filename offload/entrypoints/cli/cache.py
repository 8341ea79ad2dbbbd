"""`offload cache`."""

import json
from typing import Annotated

import typer

from offload.entrypoints.cli import options
from offload.errors import UsageError
from offload.sizes import format_size

cache = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="What offload has stored: packs, kernels and calibration.",
)


@cache.command("list")
def list_(as_json: options.Json = False) -> None:
    """Show each with its size. Downloads are in the Hugging Face cache, not here."""
    from offload import system
    from offload.entrypoints.cli.cache_items import cache_items
    from offload.entrypoints.cli.terminal import Terminal

    folder, stored = system.cache_folder(), cache_items()
    total = sum(each.nbytes for each in stored)
    entries = [
        {"kind": each.kind, "name": each.name, "path": str(each.path), "bytes": each.nbytes}
        for each in stored
    ]
    width = max((len(each.name) for each in stored), default=0)
    lines = [f"{format_size(each.nbytes):>10}  {each.name:{width}}  {each.note}".rstrip() for each in stored]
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
    """Delete them. Each is made again when it is next needed."""
    from offload.entrypoints.cli.cache_items import KINDS, cache_items, delete
    from offload.entrypoints.cli.terminal import Terminal

    stored, freed, busy = cache_items(), 0, False
    for name in names or ():
        if name not in KINDS and all(name != each.name for each in stored):
            raise UsageError(
                f"The cache has nothing named {name!r:.200}. Give {', '.join(KINDS)}, or a name from "
                "`offload cache list`."
            )
    with Terminal() as terminal:
        for each in stored:
            if not names or {each.kind, each.name}.intersection(names):
                nbytes = each.nbytes
                if delete(each):
                    freed += nbytes
                else:
                    busy = True
                    terminal.note(f"{each.name} stays, because another process is making it.")
        terminal.note(f"freed {format_size(freed)}")
    raise typer.Exit(busy)
