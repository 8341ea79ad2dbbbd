"""Scans the places where models are kept: the Hugging Face cache, packs, ollama, LM Studio and llama.cpp.

A scan uses no network and reads no model's header. It passes over whatever it cannot read.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import platformdirs

from offload import system
from offload.checkpoint import layout, ollama_store
from offload.checkpoint.hub_urls import DEFAULT_REVISION
from offload.checkpoint.pack_format import Manifest, packs_folder
from offload.checkpoint.parsing import read_file, read_json
from offload.errors import ModelError

Store = Literal["Hugging Face", "pack", "ollama", "LM Studio", "llama.cpp"]

REPO_PREFIX = "models--"
LABEL_SUFFIX = ".name.incomplete"  # of the file that says which file of the repository a part will be
PACK_NAME = re.compile(r"[\w.-]+-\w+-[0-9a-f]{8}")

_MAX_ENTRIES = 2000  # of one folder. A larger one is no collection of models.
_MAX_DEPTH = 3  # of a file in its repository
# These are the names under which LM Studio, llama.cpp and the Hugging Face cache download a file.
_UNFINISHED = re.compile(r"(?P<folder>.*/)?(?:downloading_)?(?P<name>.+)\.(?:part|downloadInProgress)")
_UNFINISHED_BLOB = (".incomplete", ".downloadInProgress")
_OLLAMA_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/", re.IGNORECASE)
_FLAT_MANIFEST = re.compile(r"manifest=([^=]+)=([^=]+)=.*\.json")
_FLAT_FILE = re.compile(r"([^_]+)_(.+?-gguf)_.*", re.IGNORECASE)


class StoredModel(NamedTuple):
    store: Store
    name: str  # Another model may have the same one.
    path: Path  # a folder, a GGUF file or ollama's manifest
    files: list[Path]  # the weights, some of which may be missing
    parts: tuple[Path, ...] = ()  # files that are still being downloaded
    aliases: tuple[str, ...] = ()

    @property
    def is_whole(self) -> bool:
        """Return whether every file is there, including those that only an index or a manifest names."""
        if not (self.files and all(map(os.path.isfile, self.files))):
            return False
        names = set(Scan().names_in(self.path, limit=None))
        with contextlib.suppress(ModelError):  # Opening the model will report that.
            if layout.MANIFEST in names:
                return names.issuperset(Manifest.read(self.path).files)
            if (weights := layout.best_weights(names)) and weights.endswith(layout.INDEX_SUFFIX):
                shards = layout.read_index(self.path / weights)
                return all(os.path.lexists(self.path / shard) for shard in shards)
        return self.store != "pack" or layout.MANIFEST in names

    @property
    def nbytes(self) -> int:
        """Return the size of what is on the disk."""
        return sum(map(file_nbytes, (*self.files, *self.parts)))

    def answers_to(self, name: str) -> bool:
        return name.casefold() in map(str.casefold, (self.name, *self.aliases))


class Scan:
    """One look at the stores, which remembers the folders that it was not allowed to read."""

    def __init__(self) -> None:
        self.unreadable: list[Path] = []

    def all_models(self) -> Iterator[StoredModel]:
        from offload.checkpoint.remote import cache_folder

        return itertools.chain(self._hub_cache("Hugging Face", cache_folder()), self.models_outside_hub())

    def models_outside_hub(self) -> Iterator[StoredModel]:
        """Yield the models that are not in the Hugging Face cache. Of two with one name, the first runs."""
        return itertools.chain(self._packs(), self._ollama(), self._lm_studio(), self._llama_cpp())

    def visible(self, folder: Path, limit: int | None = _MAX_ENTRIES) -> list[Path]:
        return [folder / name for name in sorted(self.names_in(folder, limit)) if not name.startswith(".")]

    def names_in(self, folder: Path, limit: int | None = _MAX_ENTRIES) -> list[str]:
        """Return nothing for a file, or for a folder that cannot be read."""
        try:
            with os.scandir(folder) as entries:
                return [entry.name for entry in itertools.islice(entries, limit)]
        except PermissionError:
            self.unreadable.append(folder)
        except (OSError, ValueError):
            pass
        return []

    def files_under(self, folder: Path, depth: int = _MAX_DEPTH) -> Iterator[str]:
        """Yield each file's name in a repository, with `/` after its folders."""
        for entry in self.visible(folder):
            if not os.path.isdir(entry):  # noqa: PTH112 (pathlib's can raise)
                yield entry.name
            elif depth > 1:
                yield from (f"{entry.name}/{name}" for name in self.files_under(entry, depth - 1))

    def unfinished_blobs(self, repo_folder: Path) -> dict[Path, str | None]:
        """Return each part of a download in a hub cache, with its name in the repository if that is known."""
        blobs = self.visible(repo_folder / "blobs", limit=None)
        names = {}
        for blob in blobs:
            if blob.name.endswith(LABEL_SUFFIX):
                with contextlib.suppress(ModelError):
                    names[etag_of(blob)] = read_file(blob).decode("utf-8", "replace")
        return {blob: names.get(etag_of(blob)) for blob in blobs if blob.name.endswith(_UNFINISHED_BLOB)}

    def _hub_cache(self, store: Store, root: Path) -> Iterator[StoredModel]:
        for folder in self.visible(root, limit=None):
            if folder.name.startswith(REPO_PREFIX):
                yield from self._hub_repo(store, folder)

    def _hub_repo(self, store: Store, folder: Path) -> Iterator[StoredModel]:
        """Yield the models of the main revision, and then those that only other revisions have."""
        repo = folder.name.removeprefix(REPO_PREFIX).replace("--", "/")
        main = snapshot_of(folder, DEFAULT_REVISION)
        blobs = self.unfinished_blobs(folder)
        seen: set[str] = set()
        unclaimed = set(blobs)
        for snapshot in dict.fromkeys([main, *self.visible(folder / "snapshots")]):
            parts = {blob: name for blob, name in blobs.items() if name and snapshot == main}
            for model in _repo_models(store, repo, snapshot, set(self.files_under(snapshot)), parts):
                unclaimed -= set(model.parts)
                if (target := os.path.realpath([*model.files, model.path][0])) not in seen:
                    seen.add(target)
                    yield model
        if unclaimed:
            yield StoredModel(store, repo, folder, [], tuple(sorted(unclaimed)))

    def _packs(self) -> Iterator[StoredModel]:
        for folder in self.visible(packs_folder()):
            if PACK_NAME.fullmatch(folder.name) and (names := self.names_in(folder)):
                weights = [folder / name for name in sorted(filter(layout.is_pack_weights, names))]
                staged = (
                    part for name in names if name.startswith(".") for part in self.visible(folder / name)
                )
                yield StoredModel("pack", folder.name, folder, weights, tuple(staged))

    def _ollama(self) -> Iterator[StoredModel]:
        for root in _distinct(ollama_store.store_folders()):
            paths = [root / tree for tree in ollama_store.MANIFEST_TREES if tree in self.names_in(root)]
            for _ in ("host", "namespace", "model", "tag"):
                paths = [entry for path in paths for entry in self.visible(path)]
            manifests: dict[str, Path] = {}
            for path in filter(os.path.exists, paths):  # ollama also passes over a link that leads nowhere.
                manifests.setdefault(ollama_store.name_of(path), path)
            for name, manifest in manifests.items():
                files = []
                with contextlib.suppress(ModelError):  # Opening the model will report that.
                    files = ollama_store.weight_files(manifest)
                hub_id = _OLLAMA_HUB_HOST.sub("", name)
                yield StoredModel("ollama", name, manifest, files, aliases=(hub_id,))

    def _lm_studio(self) -> Iterator[StoredModel]:
        for root in _distinct(_lm_studio_folders()):
            for publisher in self.visible(root):
                for folder in self.visible(publisher):
                    names = set(self.files_under(folder))
                    repo = f"{publisher.name}/{folder.name}"
                    yield from _repo_models(
                        "LM Studio", repo, folder, names, _unfinished_files(folder, names)
                    )

    def _llama_cpp(self) -> Iterator[StoredModel]:
        """llama.cpp shares the Hugging Face cache unless LLAMA_CACHE is set. Its old layout is flat."""
        if stated := os.environ.get("LLAMA_CACHE"):
            from offload.checkpoint.remote import cache_folder

            for root in _distinct([cache_folder(), system.expand_path(stated)])[1:]:
                yield from self._hub_cache("llama.cpp", root)
        default = platformdirs.user_cache_dir("llama.cpp", appauthor=False, opinion=False)
        for root in _distinct([system.expand_path(place) for place in (stated, default) if place]):
            yield from _flat_models(root, set(self.names_in(root)))


def find_by_name(name: str, hub_name: str | None = None) -> StoredModel | None:
    """Return the model outside the Hugging Face cache that has this name, or else the one with `hub_name`.

    One that is unfinished is returned only if no download could replace it, so that its error is shown.
    """
    models = list(Scan().models_outside_hub())
    ollama_name = ollama_store.short_name(name).casefold()
    found = [each for each in models if each.store == "ollama" and each.name.casefold() == ollama_name]
    found += (each for each in models if each.store == "pack" and each.name == name)
    found += (each for each in models if each.answers_to(hub_name or name) and each.is_whole)
    return max(found, key=lambda each: each.is_whole, default=None)


def models_among(names: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each model among these files, as its GGUF file or its folder, with its weight files."""
    ggufs = [name for name in names if name.rpartition("/")[2] != layout.PACK_METADATA]
    for name in (*layout.gguf_drafts(ggufs), *layout.gguf_models(ggufs)):
        parts = layout.gguf_parts(name)
        yield parts[0], parts
    for folder, files in itertools.groupby(
        sorted(name.rpartition("/")[::2] for name in names), lambda p: p[0]
    ):
        own = [name for _, name in files]
        if layout.MANIFEST in own or (layout.CONFIG in own and layout.best_weights(own)):
            weights = [name for name in own if name.endswith(".safetensors")]
            weights = weights or [name for name in own if name.endswith(".bin")]
            yield folder, [f"{folder}/{name}".lstrip("/") for name in weights]


def snapshot_of(repo_folder: Path, revision: str) -> Path:
    """Return the folder of a branch, a tag or a commit in a hub cache. It may not exist."""
    return repo_folder / "snapshots" / Path(_read_line(repo_folder / "refs" / revision) or revision).name


def etag_of(blob: Path) -> str:
    return blob.name.partition(".")[0]


def file_nbytes(file: Path) -> int:
    try:
        return file.stat().st_size
    except (OSError, ValueError):  # It is not downloaded yet, or another process has just moved it.
        return 0


def _repo_models(
    store: Store, repo: str, root: Path, names: set[str], parts: Mapping[Path, str]
) -> Iterator[StoredModel]:
    """Yield a repository's models under the names that the hub has for them. `parts` maps to such names."""
    names = names.union(parts.values())
    for name, files in models_among(names):
        own_parts = tuple(part for part, target in parts.items() if target in files)
        model = StoredModel(store, repo, root / name, [root / file for file in files], own_parts)
        if name in files:
            yield _with_gguf_names(model, repo, name, names)
        else:  # A model in a subfolder has no name but its path.
            yield model._replace(name=str(model.path)) if name else model


def _with_gguf_names(model: StoredModel, repo: str, file: str, files: Collection[str]) -> StoredModel:
    """Name a GGUF model `repo:QUANT`, or `repo:FILE` if its quantization does not single it out."""
    quant = layout.quant_of(file)
    rivals = [name for name in layout.gguf_named(files, quant) if file not in layout.gguf_parts(name)]
    if not layout.may_be_draft(file):  # A draft head is no rival to a model.
        rivals = [name for name in rivals if not layout.may_be_draft(name)]
    if rivals or layout.is_draft_file(file):
        quant = file
    return model._replace(name=f"{repo}:{quant}", aliases=(f"{repo}:{file}",))


def _unfinished_files(folder: Path, names: Collection[str]) -> dict[Path, str]:
    matches = filter(None, map(_UNFINISHED.fullmatch, names))
    return {folder / match[0]: (match["folder"] or "") + match["name"] for match in matches}


def _flat_models(root: Path, names: set[str]) -> Iterator[StoredModel]:
    """Yield the files that llama.cpp named OWNER_REPO_FILE. Its manifests show where the repository ends."""
    repos = [match.groups() for match in map(_FLAT_MANIFEST.fullmatch, names) if match]
    repos.sort(key=lambda repo: -len(repo[1]))
    repos += (match.groups() for match in map(_FLAT_FILE.fullmatch, sorted(names)) if match)
    parts = _unfinished_files(root, names)
    remaining = names.union(parts.values())
    for owner, repo in dict.fromkeys(repos):
        prefix = f"{owner}_{repo}_"
        own = {name.removeprefix(prefix) for name in remaining if name.startswith(prefix)}
        remaining -= {prefix + name for name in own}
        for name, files in models_among(own):
            model = _flat_model(root, [prefix + file for file in files], parts)
            yield _with_gguf_names(model, f"{owner}/{repo}", name, own)
    for name, files in models_among(remaining):
        if name:
            yield _flat_model(root, files, parts)


def _flat_model(root: Path, files: list[str], parts: Mapping[Path, str]) -> StoredModel:
    paths = [root / file for file in files]
    own_parts = tuple(part for part, target in parts.items() if target in files)
    return StoredModel("llama.cpp", str(paths[0]), paths[0], paths, own_parts)


def _lm_studio_folders() -> list[Path]:
    pointed = _read_line(system.expand_path("~/.lmstudio-home-pointer"))
    folders = []
    for home in map(system.expand_path, filter(None, (pointed, "~/.lmstudio", "~/.cache/lm-studio"))):
        with contextlib.suppress(ModelError):
            chosen = read_json(home / "settings.json").get("downloadsFolder")
            if chosen and isinstance(chosen, str) and chosen.isprintable():
                folders.append(system.expand_path(chosen))
        folders.append(home / "models")
    return folders


def _read_line(path: Path) -> str:
    """Return the one line of a small file, or "" if it has none that could be a name."""
    with contextlib.suppress(ModelError, UnicodeDecodeError):
        if (line := read_file(path).decode().strip()).isprintable():
            return line
    return ""


def _distinct(folders: list[Path]) -> list[Path]:
    """Keep the first path to each folder, since one store is often a link to another."""
    by_target: dict[str, Path] = {}
    for folder in folders:
        by_target.setdefault(os.path.realpath(folder), folder)
    return list(by_target.values())
