"""Lists the other models on this machine: those beside a model, and those in the stores.

It uses no network, and passes over whatever it cannot read. Listing reads no model's header.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from offload import system
from offload.checkpoint import layout, ollama_store
from offload.checkpoint.gguf import peek_gguf
from offload.checkpoint.locate import is_head_file, locate, open_gguf
from offload.checkpoint.parsing import is_count, open_model_file, read_json
from offload.checkpoint.stores import REPO_PREFIX, Scan, StoredModel, models_among
from offload.models.assistant import is_assistant, target_size
from offload.models.heads import is_draft_head

_NOT_A_NAME = re.compile(r"a?[\d.]+[bm]|gguf|\d{5}|of|")  # sizes, and the numbers of parts


class LocalModel(NamedTuple):
    path: Path  # a folder, or a GGUF file
    nbytes: int
    title: str  # what `--draft` would take for it


class Glance(NamedTuple):
    """What the start of a model's header says. A size is 0 if it is not there."""

    vocab_size: int
    hidden_size: int  # For a head, this is its model's.
    is_head: bool  # an MTP head, an assistant or a DFlash draft, which runs only with its own model


def nearby_models(model: str | os.PathLike[str]) -> list[LocalModel]:
    """Return the models that may draft for `model`, and perhaps itself. The nearest come first."""
    location = locate(model)
    folders: list[Path] = []
    if isinstance(location, Path) and not ollama_store.is_manifest(location):
        folders += _folders_near(location)
    beside = (each for folder in dict.fromkeys(folders) for each in _models_in(folder))
    stored = (_as_draft(each) for each in Scan().all_models() if each.store != "pack" and each.files)
    found: dict[tuple[int, int], LocalModel] = {}  # by file, since snapshots and links share them
    for path, files, title in (*beside, *stored):
        with contextlib.suppress(OSError):  # Its download may be unfinished.
            first, *others = map(Path.stat, files)
            nbytes = sum(status.st_size for status in (first, *others))
            if not any((path / name).exists() for name in (layout.ADAPTER_CONFIG, layout.EMBEDDER_MODULES)):
                found.setdefault((first.st_dev, first.st_ino), LocalModel(path, nbytes, title))
    return list(found.values())


def glance_at(path: Path) -> Glance:
    """Read a model's sizes without its vocabulary or its tensors. Raise `ModelError` if it is damaged."""
    gguf = path / layout.PACK_METADATA if path.is_dir() else path
    if gguf.exists():
        with open_model_file(gguf) as cursor:
            config, vocab_size = peek_gguf(cursor)
        sizes = vocab_size, config.get(f"{config.get('general.architecture')}.embedding_length")
    else:
        config = read_json(path / layout.CONFIG)
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        sizes = text.get("vocab_size", 0), text.get("hidden_size")
    vocab_size, hidden_size = (size if is_count(size) else 0 for size in sizes)
    if is_assistant(config):
        return Glance(vocab_size, target_size(config), is_head=True)
    is_head = is_draft_head(config, {}) or layout.is_draft_file(path.name)
    return Glance(
        vocab_size, hidden_size, is_head or is_head_file(name_in_folder(path), lambda _: open_gguf(path))
    )


def name_in_folder(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def title_of(path: Path) -> str:
    """Return what `--draft` would take for a model: a hub id if it is in the download cache, or its path."""
    for snapshot in (path, *path.parents):
        repo = snapshot.parent.parent.name
        if snapshot.parent.name == "snapshots" and repo.startswith(REPO_PREFIX):
            repo = repo.removeprefix(REPO_PREFIX).replace("--", "/")
            if snapshot == path:
                return repo
            if path.suffix.lower() == ".gguf":
                return f"{repo}:{path.relative_to(snapshot).as_posix()}"
    return str(path)


def name_words(title: str) -> set[str]:
    """Return the words of a model's own name, such as "qwen3" and "instruct", without sizes or formats."""
    name = layout.without_quants(re.split(r"[/\\]", title.rstrip("/\\"))[-1]).removesuffix(".GGUF")
    return {word for word in re.split(r"[-_: ]+", name.lower().strip(".")) if not _NOT_A_NAME.fullmatch(word)}


def own_words(model: str | os.PathLike[str]) -> set[str]:
    """Return the `name_words` of a model that is given by its path or its name."""
    location = locate(model)
    if isinstance(location, Path) and ollama_store.is_manifest(location):
        return name_words(ollama_store.name_of(location))
    return name_words(title_of(location) if isinstance(location, Path) else location[0])


def _folders_near(path: Path) -> Iterator[Path]:
    """Yield the folders around a model, each followed by its entries.

    A mount may hang when it is touched, and a folder in the home folder may be private or on the network.
    Those are yielded only if their names share a word with the model's.
    """
    words = name_words(path.name)
    mounts = system.mount_points()
    general_folders = system.expand_path("~"), Path(path.anchor)
    for folder in _folders_around(path):
        yield folder
        for entry in Scan().visible(folder):
            if (folder not in general_folders and entry not in mounts) or words & name_words(entry.name):
                yield entry


def _folders_around(path: Path) -> list[Path]:
    """Return the model's folder, and the one above if that is the model's own and not, say, Downloads."""
    if path.is_dir():
        return [path, path.parent]
    folder = path.parent
    is_named_for_it = name_words(folder.name) <= name_words(path.name) or "gguf" in folder.name.lower()
    return [folder, folder.parent] if is_named_for_it or (folder / layout.CONFIG).exists() else [folder]


def _models_in(folder: Path) -> Iterator[tuple[Path, list[Path], str]]:
    """Yield each model's path with its weight files and its title."""
    for name, files in models_among(Scan().names_in(folder)):
        if files:
            yield folder / name, [folder / file for file in files], title_of(folder / name)


def _as_draft(model: StoredModel) -> tuple[Path, list[Path], str]:
    if model.store == "Hugging Face":
        return model.path, model.files, title_of(model.path)
    # A draft has no use for a Modelfile.
    return model.files[0] if model.store == "ollama" else model.path, model.files, model.name
