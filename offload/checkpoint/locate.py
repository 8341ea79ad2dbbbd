"""Resolving a MODEL argument: it is a path if that exists, and otherwise a hub id if it can be one."""

import os
import re
from pathlib import Path

from offload import system
from offload.checkpoint.local import Checkpoint, open_path
from offload.errors import ModelError

# A name has two characters or more, so a Windows drive is never taken for one.
_HUB_ID = re.compile(r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]+)(?::(?P<quant>\w[^\\:]*))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")
_FORMS = "Give a model's folder, a .gguf file, or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Read the headers of a folder, a .gguf file, a hub id or `id:QUANT`, downloading it if needed."""
    location = _locate(model)
    if isinstance(location, Path):
        return open_path(location)
    from offload.checkpoint.hub import fetch

    return open_path(fetch(*location))


def describe_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Read a model's headers as `open_checkpoint` does, but download no weights."""
    location = _locate(model)
    if isinstance(location, Path):
        return open_path(location)
    from offload.checkpoint.hub import describe

    return describe(*location)


def _locate(model: str | os.PathLike[str]) -> Path | tuple[str, str | None]:
    """Return a path, or a repository and its QUANT."""
    text = os.fspath(model)
    if not text:
        raise ModelError(f"No model was given. {_FORMS}")
    # Links are not resolved, since in a hub snapshot only the link has the file's name and neighbours.
    path = system.expand_path(text)
    hub_id = _HUB_ID.fullmatch(text) if isinstance(model, str) else None
    try:
        path.stat()
        return path
    except PermissionError as error:
        if hub_id is None:
            raise ModelError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    except (OSError, ValueError):
        pass
    if hub_id is None or (hub_id["quant"] is None and text.lower().endswith(_FILE_SUFFIXES)):
        raise ModelError(f"No such path exists: {text}. {_FORMS}")
    return hub_id["repo"], hub_id["quant"]
