"""`offload list` and `offload rm`."""

import json
import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from offload.entrypoints.cli import options
from offload.entrypoints.cli.streams import escape_controls
from offload.errors import ModelError, OffloadError, UsageError
from offload.sizes import format_size

if TYPE_CHECKING:
    from offload.checkpoint.stores import StoredModel
    from offload.loader.inventory import ListedModel

_MAX_NAME_WIDTH = 64  # A longer name, such as a path, moves only the rest of its own line.


def list_models(as_json: options.Json = False) -> None:
    """Show the models on this machine. Those of ollama, LM Studio and llama.cpp are included."""
    from offload.checkpoint.stores import Scan
    from offload.entrypoints.cli.terminal import Terminal
    from offload.loader import inventory

    scan = Scan()
    models = inventory.list_models(scan)
    with Terminal() as terminal:
        if as_json:
            terminal.write(json.dumps({"models": list(map(_as_json, models))}))
        elif models:
            terminal.write(_as_table(models))
        else:
            terminal.note("There are no models yet. Try: offload pull HuggingFaceTB/SmolLM2-360M-Instruct")
        for folder in dict.fromkeys(scan.unreadable):
            terminal.note(escape_controls(f"{folder} cannot be read, so any models there are left out."))


def _as_json(model: "ListedModel") -> dict[str, object]:
    return {
        "name": model.name,
        "bytes": model.nbytes,
        "source": model.store,
        "path": str(model.path),
        "status": model.status,
        "note": model.note,
    }


def _as_table(models: "list[ListedModel]") -> str:
    rows = [("NAME", "SIZE", "SOURCE", "NOTE")]
    for model in models:
        note = model.note
        if model.status != "ready":
            cause = re.split(r"(?<=\.) ", note.replace(str(model.path), "It"))[0]
            note = f"{model.status}: {cause}"
        rows.append((model.name, format_size(model.nbytes), model.store, note))
    width = max(len(name) for name, *_ in rows if len(name) <= _MAX_NAME_WIDTH)
    lines = (f"{name:{width}}  {size:>10}  {store:12}  {note}".rstrip() for name, size, store, note in rows)
    return "\n".join(escape_controls(line).replace("\n", " ") for line in lines)


def rm(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A name from `offload list`. An id alone is all of it.")
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Remove a download or a pack, after asking. Other programs' models are never changed."""
    from offload.checkpoint import removal
    from offload.checkpoint.locate import hub_id_to_remove
    from offload.entrypoints.cli.cache_items import cache_items, delete
    from offload.entrypoints.cli.terminal import Terminal

    packs = (item for item in cache_items() if item.kind == "packs")
    if pack := next((item for item in packs if model in (item.name, str(item.path))), None):
        nbytes = pack.nbytes
        _confirm(f"Remove the pack {pack.name} ({format_size(nbytes)}) from {pack.path.parent}?", yes)
        if not delete(pack):
            raise OffloadError(f"Another process is making {pack.name}. Stop it, and try again.")
    elif (hub_id := hub_id_to_remove(model)) and (plan := removal.plan_removal(*hub_id)):
        _refuse_part_for_whole(model, *hub_id)
        nbytes = plan.nbytes
        what = f"all of {hub_id[0]}" if plan.is_whole_repo else model
        _confirm(f"Remove {what} ({format_size(nbytes)}) from {plan.folder.parent}?", yes)
        removal.remove(plan)
    else:
        raise _nothing_to_remove(model)
    with Terminal() as terminal:
        terminal.note(f"removed {format_size(nbytes)}")


def _refuse_part_for_whole(name: str, repo: str, quant: str | None) -> None:
    """Raise if a name looks like one tag, revision or file, but stands for the whole repository."""
    if quant is None and "@" not in repo and not name.strip().rstrip("/").endswith(repo):
        raise UsageError(
            f"{name} does not single out one model, so nothing is removed. "
            f"Give a name from `offload list`, or {repo} for all its files and revisions."
        )


def _confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if sys.stdin is None or not sys.stdin.isatty():
        raise UsageError("There is no terminal to ask on, so nothing is removed. Give --yes.")
    print(escape_controls(f"{question} [y/N] "), end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        print("Nothing is removed.", file=sys.stderr)
        raise typer.Exit(1)


def _nothing_to_remove(name: str) -> OffloadError:
    from offload.checkpoint.stores import Scan, find_by_name

    models = list(Scan().all_models())
    path = options.local_path(name)
    named = (each for each in models if each.answers_to(name) or each.path == path)
    if (model := find_by_name(name) or next(named, None)) and model.store not in ("Hugging Face", "pack"):
        return UsageError(f"{name} belongs to {model.store}, so offload leaves it alone. {_remedy(model)}")
    if path:
        return UsageError(
            f"{path} is a path, which offload never removes. Give a download's id or a pack's name."
        )
    repo = name.partition(":")[0].casefold()
    others = [each.name for each in models if each.name.partition(":")[0].casefold() == repo]
    hint = f"There is: {', '.join(others)}." if others else "`offload list` shows the names."
    return ModelError(f"No download or pack is named {name!r:.200}. {hint}")


def _remedy(model: "StoredModel") -> str:
    if model.store == "ollama":
        return f"Run `ollama rm {model.name}`."
    return f"Remove it there. It is at {model.path}."
