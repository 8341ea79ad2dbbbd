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
    """Delete them. Each is made again when it is next needed."""
    from offload.entrypoints.cli.cache_items import KINDS, cache_items, delete
    from offload.entrypoints.cli.terminal import Terminal

    items = cache_items()
    freed_nbytes = exit_status = 0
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
