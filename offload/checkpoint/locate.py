"""Finding a model, and reading the headers of all its shards or parts.

A MODEL argument is the first of these that it can be: a path that exists, a whole download in the Hugging
Face cache, a model in another store, and a hub id to download.
"""

import difflib
import functools
import gc
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

from offload import system
from offload.checkpoint import layout, ollama_store, stores
from offload.checkpoint.gguf import MAGIC, parse_gguf
from offload.checkpoint.hub_urls import parse_hub_url
from offload.checkpoint.pack_format import Manifest, parse_header
from offload.checkpoint.parsing import ByteCursor, is_count, open_model_file, read_json, read_optional_json
from offload.checkpoint.pytorch import parse_torch
from offload.checkpoint.reader import FileStamp
from offload.checkpoint.safetensors import parse_safetensors
from offload.errors import ModelError
from offload.layers.model import ModelSpec
from offload.models import ollama
from offload.models.heads import is_draft_head
from offload.models.registry import build_spec
from offload.quant.formats import TensorInfo

logger = logging.getLogger(__name__)

Opener = Callable[[Path], AbstractContextManager[ByteCursor]]

# A name has two characters or more, so a Windows drive is never taken for one.
_HUB_ID = re.compile(r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]+)(?::(?P<quant>\w[^\\:]*))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")
_MERGE = (
    "Merge it into its base model with PEFT's merge_and_unload or llama-export-lora, and give the result."
)
_FORMS = "Give a model's folder, a .gguf file, or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."


@dataclass(frozen=True)
class Checkpoint:
    """A model's settings, and where each of its tensors lies. No file is held open."""

    path: Path  # the folder, or the first .gguf file
    _: KW_ONLY
    is_gguf: bool
    # config.json, or the GGUF metadata, whose arrays are lists of str or read-only numpy arrays.
    config: Mapping[str, Any] = field(repr=False)
    generation_config: Mapping[str, Any] = field(repr=False)  # empty if there is none
    tensors: Mapping[str, TensorInfo] = field(repr=False)
    manifest: Manifest | None = field(default=None, repr=False)  # only a pack has one
    # Unless the model is a pack, each weight file is stamped before its header is read.
    stamps: Mapping[Path, FileStamp] = field(default_factory=dict, repr=False, compare=False)

    def spec(self) -> ModelSpec:
        return build_spec(self.config, self.tensors, is_gguf=self.is_gguf)


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Read the headers of a model that is given by its path or its name, downloading it if needed."""
    location = locate(model)
    if isinstance(location, Path):
        return open_path(location)
    from offload.checkpoint.hub import fetch

    with mentioning_ollama(location[0]):
        return open_path(fetch(*location))


def describe_checkpoint(model: str | os.PathLike[str], *, with_tokenizer: bool = False) -> Checkpoint:
    """Read a model's headers as `open_checkpoint` does, but download no weights.

    Only `with_tokenizer` are the tokenizer's files and the generation config downloaded.
    """
    location = locate(model)
    if isinstance(location, Path):
        return open_path(location)
    from offload.checkpoint.hub import describe

    with mentioning_ollama(location[0]):
        return describe(*location, with_tokenizer=with_tokenizer)


def needs_download(model: str | os.PathLike[str]) -> bool:
    location = locate(model)
    if isinstance(location, Path):
        return False
    from offload.checkpoint.hub import find_cached

    return find_cached(*location) is None


def undownloaded_draft(model: str | os.PathLike[str]) -> str | None:
    """Return the `id:FILE` of the draft that downloading a model would also fetch. A local model has none."""
    location = locate(model)
    if isinstance(location, Path):
        return None
    from offload.checkpoint.hub import coming_draft

    return coming_draft(*location)


def locate(model: str | os.PathLike[str]) -> Path | tuple[str, str | None]:
    """Return a path, or a repository and its QUANT."""
    text = os.fspath(model)
    if not text:
        raise ModelError(f"No model was given. {_FORMS}")
    # Links are not resolved, since in a hub snapshot only the link has the file's name and neighbours.
    path = system.expand_path(text)
    try:
        path.stat()
        return path
    except PermissionError as error:
        if not (isinstance(model, str) and _parse_hub_id(text)):
            raise ModelError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    except (OSError, ValueError):
        pass
    if not isinstance(model, str):
        raise _no_such_path(text)
    parsed = _parse_hub_id(text)
    if not (stored := stores.find_by_name(text, parsed and ":".join(filter(None, parsed)))):
        return hub_id(text)
    if parsed and not _is_ollamas_hub_name(text, stored):
        from offload.checkpoint.hub import find_cached

        if find_cached(*parsed):
            return parsed
    return stored.path


def hub_id(text: str) -> tuple[str, str | None]:
    """Return the repository and the QUANT that a name would download, whatever is on this machine."""
    if ollama_store.is_library_address(text):
        raise ModelError(f"{text} is in ollama's library, and not on Hugging Face. {_ollama_advice(text)}")
    if not (parsed := _parse_hub_id(text)):
        raise _no_such_path(text)
    repo, quant = parsed
    if "/" not in repo and quant:  # Every GGUF repository has an owner.
        raise ModelError(f"{text} is not a path or a hub id. {_ollama_advice(text)}")
    return parsed


def hub_id_to_remove(text: str) -> tuple[str, str | None] | None:
    """Return the repository and the QUANT that a name stands for in the Hugging Face cache, if any."""
    stored = stores.find_by_name(text)
    return None if stored and _is_ollamas_hub_name(text, stored) else _parse_hub_id(text)


def _parse_hub_id(text: str) -> tuple[str, str | None] | None:
    if pasted := parse_hub_url(text):
        return pasted
    match = _HUB_ID.fullmatch(text)
    if match is None or (match["quant"] is None and text.lower().endswith(_FILE_SUFFIXES)):
        return None
    return match["repo"], match["quant"]


def _is_ollamas_hub_name(text: str, stored: stores.StoredModel) -> bool:
    """Return whether a name is ollama's own for what it pulled from the hub, as hf.co/owner/repo:Q8_0 is."""
    return stored.name.count("/") == 2 and stored.name.casefold() in (
        text.casefold(),
        f"{text}:latest".casefold(),
    )


def _no_such_path(text: str) -> ModelError:
    return ModelError(f"No such path exists: {text}. {_FORMS}")


@contextmanager
def mentioning_ollama(repo: str) -> Iterator[None]:
    """Add advice to the hub's error for a name without an owner, which is more likely to be ollama's."""
    from offload.checkpoint.remote import HubError

    try:
        yield
    except HubError as error:
        if "/" in repo:
            raise
        raise HubError(f"{error} {_ollama_advice(repo)}") from error


def _ollama_advice(text: str) -> str:
    scan = stores.Scan()
    names = [model.name for model in scan.models_outside_hub() if model.store == "ollama"]
    wanted = ollama_store.short_name(text)
    if wanted in names:
        return f"ollama has {wanted}, and `ollama pull {wanted}` updates it."
    advice = f"ollama has no {wanted} on this machine"
    if similar := difflib.get_close_matches(wanted, dict.fromkeys(names)):
        advice += f", but it has {', '.join(similar)}"
    advice += f". Run `ollama pull {wanted}`, or give a GGUF repository such as Qwen/Qwen3-8B-GGUF:Q4_K_M."
    for folder in ollama_store.store_folders():
        if any(each.is_relative_to(folder) for each in scan.unreadable):
            advice += f" {folder} cannot be read: if it is the service's, join the group ollama."
    return advice


def open_path(path: Path) -> Checkpoint:
    """Open a model, given its folder, its GGUF file, or any other of its files."""
    stamps: dict[Path, FileStamp] = {}

    @contextmanager
    def open_weights(file: Path) -> Iterator[ByteCursor]:
        with open_model_file(file) as cursor:
            stamps[file] = FileStamp.of(cursor.stream)
            yield cursor

    return replace(_open_path(path, open_weights), stamps=stamps)


def _open_path(path: Path, open_weights: Opener) -> Checkpoint:
    if path.is_dir():
        return _open_folder(path, open_weights)
    if ollama_store.is_manifest(path):
        checkpoint = _open_parts(ollama_store.gguf_parts(path), open_weights)
        modelfile = ollama_store.modelfile_metadata(path, checkpoint.config)
        return replace(checkpoint, config={**checkpoint.config, **modelfile})
    if path.name == layout.MANIFEST or layout.is_pack_weights(path.name):
        return open_pack(path.parent)
    if path.name in layout.PACK_SETTINGS and (path.parent / layout.MANIFEST).exists():
        return open_pack(path.parent)
    if path.stem == "adapter_model" or path.name == layout.ADAPTER_CONFIG:
        raise adapter_error(path)
    if path.suffix.lower() in (".safetensors", ".bin", ".json") and (path.parent / layout.CONFIG).exists():
        checkpoint = _open_folder(path.parent, open_weights)
        if path.suffix.lower() != ".json" and all(t.path != path for t in checkpoint.tensors.values()):
            logger.warning("Using the model in %s, whose weights do not include %s.", path.parent, path.name)
        return checkpoint
    with open_model_file(path) as cursor:
        has_magic = cursor.stream.read(len(MAGIC)) == MAGIC  # Ollama's files, for one, have no suffix
    if has_magic or path.suffix.lower() == ".gguf":
        return open_gguf(path, open_weights)
    raise ModelError(
        f"{path} is not a model by itself. Give a .gguf file, or a folder with {layout.CONFIG} and weights."
    )


def _open_folder(folder: Path, open_weights: Opener) -> Checkpoint:
    try:
        names = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise ModelError(f"{folder} cannot be read: {error.strerror}. Check its permissions.") from error
    weights = layout.best_weights(names)
    ggufs = layout.gguf_models(names)
    if layout.ADAPTER_CONFIG in names:
        if not (weights or ggufs or layout.MANIFEST in names):
            raise adapter_error(folder)
        _note_adapter(folder)
    if layout.MANIFEST in names or (not weights and any(map(layout.is_pack_weights, names))):
        return open_pack(folder)
    if weights and (layout.CONFIG in names or not ggufs):
        config = read_json(folder / layout.CONFIG)
        generation = read_json(folder / layout.GENERATION_CONFIG) if layout.GENERATION_CONFIG in names else {}
        tensors = read_weights(folder / weights, open_weights)
        return Checkpoint(folder, is_gguf=False, config=config, generation_config=generation, tensors=tensors)
    if len(ggufs) > 1:
        ggufs = [name for name in ggufs if not is_head_file(name, lambda n: open_gguf(folder / n))] or ggufs
    if len(ggufs) == 1:
        return open_gguf(folder / ggufs[0], open_weights)
    if ggufs:
        raise ModelError(f"{folder} holds several GGUF models: {', '.join(ggufs)}. Give the path of one.")
    if layout.MISTRAL_CONFIG in names:
        raise mistral_layout_error(folder)
    raise ModelError(
        f"{folder} holds no weights: it has no .gguf file, and none of {', '.join(layout.WEIGHTS)}. "
        "Give the folder that does, or download them into this one."
    )


def is_head_file(name: str, open_named: Callable[[str], Checkpoint]) -> bool:
    """Return whether a GGUF file is a draft head. Its header is read only if its name suggests so."""
    if layout.may_be_draft(name):
        with suppress(ModelError):  # Opening it as a model will report that.
            checkpoint = open_named(name)
            return is_draft_head(checkpoint.config, checkpoint.tensors)
    return False


@functools.cache  # A command may open its model several times.
def _note_adapter(folder: Path) -> None:
    logger.warning("%s also holds a PEFT adapter, which is not applied. %s", folder, _MERGE)


def adapter_error(location: Path | str) -> ModelError:
    return ModelError(f"{location} is an adapter, such as a LoRA, and not a whole model. {_MERGE}")


def mistral_layout_error(location: Path | str) -> ModelError:
    return ModelError(
        f"{location} is in Mistral's own layout, with {layout.MISTRAL_CONFIG} and consolidated weights, "
        f"which is not supported. Use a GGUF file of the model, or a copy that has {layout.CONFIG}."
    )


def open_pack(folder: Path, open_weights: Opener = open_model_file) -> Checkpoint:
    """Open a pack and verify its settings and headers. Its weights are verified later, as they are read."""
    manifest = Manifest.read(folder)
    manifest.verify_settings(folder)
    tensors: dict[str, TensorInfo] = {}
    for name in manifest.weights:
        with open_weights(folder / name) as cursor:
            _add_tensors(tensors, parse_header(cursor, manifest.files[name]).tensors)
    is_gguf = layout.PACK_METADATA in manifest.files
    if is_gguf:
        with open_model_file(folder / layout.PACK_METADATA) as cursor:
            config, tensors = ollama.translate(parse_gguf(cursor)[0], tensors)
    else:
        config = read_json(folder / layout.CONFIG)
    generation = {} if is_gguf else read_optional_json(folder / layout.GENERATION_CONFIG)
    return Checkpoint(
        folder,
        is_gguf=is_gguf,
        config=config,
        generation_config=generation,
        tensors=tensors,
        manifest=manifest,
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Headers make a million objects and no cycles, which the garbage collector would keep scanning."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def read_weights(path: Path, open_file: Opener = open_model_file) -> dict[str, TensorInfo]:
    parse = parse_safetensors if ".safetensors" in path.suffixes else parse_torch
    shards = layout.read_index(path) if path.name.endswith(layout.INDEX_SUFFIX) else {path.name: []}
    # As in transformers, the index may list tensors that are gone, such as those of a vision tower.
    tensors: dict[str, TensorInfo] = {}
    unlisted: list[TensorInfo] = []
    for shard, listed in shards.items():
        with open_file(path.parent / shard) as cursor:
            found = parse(cursor)
        tensors |= {name: found.pop(name) for name in listed if name in found}
        unlisted += found.values()
    copies = {tensor.name for tensor in unlisted} & tensors.keys()
    if copies:
        _note_copies(path, min(copies))
    for tensor in unlisted:
        if tensor.name not in copies:
            _add_tensors(tensors, {tensor.name: tensor})
    return tensors


@functools.cache
def _note_copies(index: Path, name: str) -> None:
    message = "Two shards hold tensor %.200r, and %s decides which is used. Are they all from one revision?"
    logger.warning(message, name, index)


def open_gguf(path: Path, open_file: Opener = open_model_file) -> Checkpoint:
    if manifest := ollama_store.manifest_of(path):  # A blob's name does not say which part it is.
        return _open_parts(ollama_store.weight_files(manifest), open_file)
    return _open_parts([path.with_name(name) for name in layout.gguf_parts(path.name)], open_file)


def _open_parts(parts: list[Path], open_file: Opener) -> Checkpoint:
    config: dict[str, Any] = {}
    tensors: dict[str, TensorInfo] = {}
    for number, part in enumerate(parts):
        with open_file(part) as cursor:
            metadata, found = parse_gguf(cursor)
        if str(metadata.get("general.type")) == "adapter" or "adapter.type" in metadata:
            raise adapter_error(part)
        own_number = _split_field(metadata, "no")
        total = _split_field(metadata, "count") or 1  # merging parts leaves a count of 0 behind
        if (own_number, total) != (number, len(parts)):
            raise ModelError(
                f"{part} is part {own_number + 1} of {total}, but its name does not say so. Give every "
                "part its original name, such as model-00001-of-00003.gguf, and keep them in one folder."
            )
        config = config or metadata
        _add_tensors(tensors, found)
    if len(parts) > 1 and (expected := _split_field(config, "tensors.count")) != len(tensors):
        raise ModelError(
            f"{parts[0]} promises {expected} tensors, but its parts hold {len(tensors)}. "
            "Take all the parts from one revision."
        )
    config, tensors = ollama.translate(config, tensors)
    return Checkpoint(parts[0], is_gguf=True, config=config, generation_config={}, tensors=tensors)


def _split_field(metadata: Mapping[str, Any], key: str) -> int:
    value = metadata.get(f"split.{key}")
    return value if is_count(value) else 0


def _add_tensors(tensors: dict[str, TensorInfo], found: Mapping[str, TensorInfo]) -> None:
    for name, tensor in found.items():
        if name in tensors:
            raise ModelError(
                f"Tensor {name!r:.200} is in both {tensors[name].path} and {tensor.path}. "
                "Take all the model's files from one revision."
            )
        tensors[name] = tensor
