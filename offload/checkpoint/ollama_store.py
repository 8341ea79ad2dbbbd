"""Reads ollama's store of models, and never writes to it.

A model is a manifest at `manifests/HOST/NAMESPACE/MODEL/TAG`, or in newer versions under `manifests-v2`.
Its layers are files in `blobs`, named by their digests: the GGUF file, and one for each kind of instruction
in its Modelfile. A manifest may instead list other manifests, one for each of ollama's runners.
"""

import contextlib
import functools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offload import system
from offload.checkpoint.parsing import parse_json, read_file
from offload.errors import ModelError
from offload.models.ollama import CHAT_FORMAT, OPENING_MESSAGES, PARAMETERS

logger = logging.getLogger(__name__)

# The Linux service has these when it comes from ollama's installer, a distribution's package or the snap.
SERVICE_FOLDERS = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
MANIFEST_TREES = ("manifests-v2", "manifests")  # ollama prefers the first

_BLOB = re.compile(r"sha256-[0-9a-fA-F]{64}")
_LAYER_PREFIX = "application/vnd.ollama.image."
_HOSTS = r"(registry\.ollama\.ai|ollama\.com)/"
_LIBRARY_ADDRESS = re.compile(rf"(https?://)?{_HOSTS}\w", re.IGNORECASE)
_IMPLIED_PREFIX = re.compile(rf"^(https?://)?({_HOSTS})?(library/)?", re.IGNORECASE)
_PLAIN_TEMPLATE = re.compile(rb"\s*\{\{\s*\.Prompt\s*\}\}\s*")  # Models with a built-in format have this one.
_SAMPLING_NAMES = {
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_range",
    "num_predict": "max_tokens",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
}
# These tell ollama how to use the machine, and do not shape a reply.
_RUNNER_PARAMETERS = {"num_gpu", "main_gpu", "num_thread", "num_batch", "num_keep", "use_mmap", "use_mlock"}


def store_folders() -> list[Path]:
    """Return the places that ollama may use. A service has its own, whatever this shell's variable says."""
    places = os.environ.get("OLLAMA_MODELS", "").strip(" \"'"), "~/.ollama/models", *SERVICE_FOLDERS
    return list(dict.fromkeys(system.expand_path(place) for place in places if place))


def short_name(name: str) -> str:
    """Return a name as `ollama list` shows it: with its tag, and without the default host or namespace."""
    name = _IMPLIED_PREFIX.sub("", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def is_library_address(name: str) -> bool:
    """Return whether a name is the address of a model on ollama's site or in its registry."""
    return _LIBRARY_ADDRESS.match(name) is not None


def is_manifest(path: Path) -> bool:
    is_in_tree = len(path.parents) > 4 and path.parents[3].name in MANIFEST_TREES
    return is_in_tree and os.path.lexists(path.parents[4] / "blobs")


def name_of(manifest: Path) -> str:
    host, namespace, model, tag = manifest.parts[-4:]
    return short_name(f"{host.replace('%3A', ':')}/{namespace}/{model}:{tag}")


def weight_files(manifest: Path) -> list[Path]:
    """Return the parts of a model's GGUF file, or else its tensors' blobs. They may be missing."""
    layers = _read_layers(manifest)
    return layers["model"] or layers["tensor"]


def gguf_parts(manifest: Path) -> list[Path]:
    """Return the parts of a model's GGUF file, or raise `ModelError` if the model cannot run from them."""
    name = name_of(manifest)
    layers = _read_layers(manifest)
    if layers["adapter"]:
        raise ModelError(
            f"{name} has an ADAPTER, which is not supported. Merge it into its base model with "
            "llama-export-lora, and give the result."
        )
    if not layers["model"]:
        raise ModelError(f"{name} is not stored as GGUF, so it is not supported. Pull a GGUF tag of it.")
    for part in layers["model"]:
        if not os.path.lexists(part):
            raise ModelError(f"{name} lacks its file {part}. Run `ollama pull {name}`.")
    return layers["model"]


def manifest_of(blob: Path) -> Path | None:
    """Return a manifest whose weights begin with this file, if it is a blob in a store."""
    if _BLOB.fullmatch(blob.name):
        for tree in MANIFEST_TREES:
            for manifest in sorted((blob.parent.parent / tree).glob("*/*/*/*")):
                with contextlib.suppress(ModelError):
                    if weight_files(manifest)[:1] == [blob]:
                        return manifest
    return None


def modelfile_metadata(manifest: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that a model's Modelfile adds to its GGUF `metadata`, and say what is not used."""
    layers = _read_layers(manifest)
    stated: dict[str, Any] = {}
    messages: list[dict[str, str]] = []
    for blob in dict.fromkeys(layers["params"]):
        if not isinstance(values := _read_json(blob, manifest), dict):
            raise _damaged(manifest, "its parameters are not a JSON object")
        stated |= values
    # ollama merges layers of parameters, and takes the last layer of each other kind.
    for blob in layers["system"][-1:]:
        if text := _read_layer(blob, manifest).decode("utf-8", "replace"):
            messages.append({"role": "system", "content": text})
    for blob in layers["messages"][-1:]:
        messages += _parse_messages(_read_json(blob, manifest), manifest)

    notices = []
    unused = sorted(stated.keys() - _SAMPLING_NAMES.keys() - _RUNNER_PARAMETERS)
    if unused:
        notices.append(f"These parameters of its Modelfile are not used: {', '.join(unused):.200}.")
    templates = (_read_layer(blob, manifest) for blob in layers["template"][-1:] + layers["prompt"][-1:])
    if not all(map(_PLAIN_TEMPLATE.fullmatch, templates)):
        if metadata.keys() & {"tokenizer.chat_template", CHAT_FORMAT}:
            notices.append("The model's own chat template takes the place of ollama's TEMPLATE.")
        else:
            notices.append(
                "ollama's TEMPLATE is not used, and the GGUF file has no chat template. "
                "Chats need one in Jinja, from --chat-template."
            )
    if notices:
        _note(name_of(manifest), " ".join(notices))
    added = {PARAMETERS: _sampling_options(stated), OPENING_MESSAGES: messages}
    return {key: value for key, value in added.items() if value}


@functools.cache  # A command may open its model several times.
def _note(name: str, text: str) -> None:
    logger.warning("%s: %s", name, text)


def _sampling_options(stated: Mapping[str, Any]) -> dict[str, Any]:
    options = {ours: stated[theirs] for theirs, ours in _SAMPLING_NAMES.items() if theirs in stated}
    if options.get("max_tokens") in (0, -1, -2):  # Each means that there is no limit.
        del options["max_tokens"]
    # In ollama a range of 0 turns the penalty off, and -1 is the whole context, which is 0 here.
    if options.get("repetition_range") == 0:
        options["repetition_penalty"] = 1
    elif options.get("repetition_range") == -1:
        options["repetition_range"] = 0
    elif "repetition_penalty" in options:
        options.setdefault("repetition_range", 64)  # ollama's default
    return options


def _parse_messages(values: object, manifest: Path) -> Iterator[dict[str, str]]:
    for value in values if isinstance(values, list) else [None]:
        match value:
            case {"role": "system" | "user" | "assistant" as role, "content": str(content)}:
                yield {"role": role, "content": content}
            case _:
                raise _damaged(manifest, "one of its messages has no role or no text")


def _read_layers(manifest: Path) -> defaultdict[str, list[Path]]:
    """Return the blobs of each kind, such as "model" or "params", in the manifest's order."""
    values = _read_json(manifest, manifest)
    match values:
        case {"manifests": [_, *_] as children}:
            values = _choose_child(children, manifest)
    layers = defaultdict(list)
    match values:
        case {"layers": list(entries)}:
            for entry in entries:
                blob = _blob_of(entry, manifest)
                layers[str(entry.get("mediaType")).removeprefix(_LAYER_PREFIX)].append(blob)
        case {"layers": None}:  # It runs in ollama's cloud.
            pass
        case _:
            raise _damaged(manifest, "its manifest lists no layers")
    return layers


def _choose_child(children: list[Any], manifest: Path) -> Any:
    """Return a downloaded manifest from a list of them: one for GGUF, and llama.cpp's if there are two."""
    present = [child for child in children if os.path.lexists(_blob_of(child, manifest))]
    best = max(
        present or children,
        key=lambda child: (child.get("runner") == "llamacpp", child.get("format") == "gguf"),
    )
    return _read_json(_blob_of(best, manifest), manifest)


def _blob_of(entry: object, manifest: Path) -> Path:
    match entry:
        case {"digest": str(digest)} if _BLOB.fullmatch(name := digest.replace(":", "-")):
            return manifest.parents[4] / "blobs" / name
    raise _damaged(manifest, "a layer has no valid digest")


def _read_json(path: Path, manifest: Path) -> Any:
    try:
        return parse_json(_read_layer(path, manifest))
    except ValueError:
        raise _damaged(manifest, f"{path} is not valid JSON") from None


def _read_layer(path: Path, manifest: Path) -> bytes:
    try:
        if not path.stat().st_size:  # An empty SYSTEM is valid.
            return b""
    except FileNotFoundError:
        raise _damaged(manifest, f"{path} is missing") from None
    except OSError:
        pass  # Reading it will word the error.
    return read_file(path)


def _damaged(manifest: Path, cause: str) -> ModelError:
    name = name_of(manifest)
    return ModelError(f"ollama's {name} is damaged: {cause}. Run `ollama pull {name}`, or create it again.")
