"""Lists the models on this machine by the names that run them, and says why any of them cannot run."""

import contextlib
import hashlib
import importlib.metadata
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from offload.cache_records import load_record, save_record
from offload.checkpoint import layout
from offload.checkpoint.locate import Checkpoint, locate, open_path
from offload.checkpoint.pack_format import Manifest
from offload.checkpoint.stores import Scan, Store, StoredModel
from offload.errors import ModelError, OffloadError, without_warnings
from offload.models.heads import is_draft_head
from offload.tokenizer.bpe import DamagedTokenizer
from offload.tokenizer.gguf import check_gguf

Status = Literal["ready", "draft", "unfinished", "unsupported", "damaged"]

_READY: tuple[Status, str] = "ready", ""
_RECORD_KEY = "models that run"


class ListedModel(NamedTuple):
    name: str
    nbytes: int
    store: Store
    path: Path
    status: Status
    note: str


def list_models(scan: Scan) -> list[ListedModel]:
    """Check each model's headers as a run would. Those that pass are not read again until they change."""
    known = load_record(_RECORD_KEY) or []
    passed = []
    listed = []
    with without_warnings("offload"):  # What opening a model says is for those who run it.
        for model in scan.all_models():
            stamp = _stamp(model)
            status, note = _READY if stamp in known else _check(model)
            name = model.name
            if status == "ready":
                passed.append(stamp)
                note = _describe_pack(model.path)
            if status in ("ready", "draft"):
                name = next((each for each in _names(model) if _leads_to(each, model.path)), str(model.path))
                if name != model.name:
                    note = note or f"another copy of {model.name}"
            listed.append(ListedModel(name, model.nbytes, model.store, model.path, status, note))
    if passed != known:
        save_record(_RECORD_KEY, passed)
    return sorted(
        listed, key=lambda model: (model.status != "ready", model.store == "pack", model.name.casefold())
    )


def _check(model: StoredModel) -> tuple[Status, str]:
    if _is_unfinished(model):
        return "unfinished", _how_to_finish(model)
    try:
        checkpoint = open_path(model.path)
    except ModelError as error:
        return ("unsupported" if "not supported" in str(error) else "damaged"), str(error)
    if is_draft_head(checkpoint.config, checkpoint.tensors):
        return "draft", "It runs only as the --draft of its own model."
    try:
        checkpoint.spec()
        _check_tokenizer(checkpoint)
    except DamagedTokenizer as error:
        return "damaged", f"Its tokenizer cannot be read: {error}."
    except OffloadError as error:
        return "unsupported", str(error)
    return _READY


def _is_unfinished(model: StoredModel) -> bool:
    if model.store == "ollama" and not model.files:  # Its manifest is damaged, or it runs in ollama's cloud.
        return False
    return not model.is_whole


def _how_to_finish(model: StoredModel) -> str:
    match model.store:
        case "Hugging Face":
            return "`offload pull` resumes it."
        case "pack":
            return "The same --compress makes it again."
        case store:
            return f"Finish its download in {store}."


def _check_tokenizer(checkpoint: Checkpoint) -> None:
    """Check what can be checked without building the tokenizer, which takes up to seconds."""
    if checkpoint.is_gguf:
        check_gguf(checkpoint.config)
    elif not layout.tokenizer_files(Scan().names_in(checkpoint.path)):
        raise ModelError("It has no tokenizer.")


def _describe_pack(folder: Path) -> str:
    if os.path.lexists(folder / layout.MANIFEST):
        manifest = Manifest.read(folder)
        return f"{manifest.compression} of {manifest.source}"
    return ""


def _names(model: StoredModel) -> Iterator[str]:
    yield model.name
    snapshot = next(
        (path for path in (model.path, *model.path.parents) if path.parent.name == "snapshots"), None
    )
    if snapshot and model.store == "Hugging Face":
        repo, colon, quant = model.name.partition(":")
        yield f"{repo}@{snapshot.name}{colon}{quant}"


def _leads_to(name: str, path: Path) -> bool:
    """Return whether a name runs this model, and not another copy of it or a download."""
    from offload.checkpoint.hub import find_cached

    with contextlib.suppress(ModelError):
        location = locate(name)
        return path == (location if isinstance(location, Path) else find_cached(*location))
    return False


def _stamp(model: StoredModel) -> str:
    """Return a hash that changes with the model's files and with offload."""
    facts: list[object] = [importlib.metadata.version("offload")]
    for path in (model.path, *model.files, *Scan().visible(model.path)):
        with contextlib.suppress(OSError, ValueError):
            status = path.stat()
            facts.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
