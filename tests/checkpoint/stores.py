"""Writes the stores of ollama, LM Studio and llama.cpp, and a Hugging Face cache, as those programs do."""

import hashlib
import json
import os
from pathlib import Path

from huggingface_hub import constants

from offload.checkpoint import hub, ollama_store

FIXTURES = Path(__file__).parents[1] / "fixtures"
LLAMA = (FIXTURES / "llama-linear.gguf").read_bytes()
QWEN = (FIXTURES / "qwen3.gguf").read_bytes()
SPLIT = [(FIXTURES / f"quantized-0000{number}-of-00002.gguf").read_bytes() for number in (1, 2)]


def use_home(home, monkeypatch):
    """Put every store under `home`, and fail if the hub is asked for anything."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ollama_store, "SERVICE_FOLDERS", [str(home / "service")])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(hub.HubRepo, "__init__", _ask_the_hub)
    monkeypatch.chdir(home)
    return home


class HubWasAsked(Exception):
    pass


def _ask_the_hub(*_, **__):
    raise HubWasAsked


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def add_blob(root, data):
    """Store one of ollama's blobs, and return its digest."""
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    digest = hashlib.sha256(data).hexdigest()
    write(root / "blobs" / f"sha256-{digest}", data)
    return f"sha256:{digest}"


def manifest_for(root, **layers):
    """A tuple is several layers of one kind."""
    entries = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": add_blob(root, data)}
        for kind, value in layers.items()
        for data in (value if isinstance(value, tuple) else [value])
    ]
    return {"schemaVersion": 2, "config": {"digest": add_blob(root, {})}, "layers": entries}


def add_ollama(root, name, model=LLAMA, **layers):
    """`name` is MODEL/TAG, NAMESPACE/MODEL/TAG or HOST/NAMESPACE/MODEL/TAG."""
    implied = ["registry.ollama.ai", "library"][: 3 - name.count("/")]
    return write(root.joinpath("manifests", *implied, name), manifest_for(root, model=model, **layers))


def add_download(root, repo, files, commit="a" * 40, ref="main"):
    folder = root / f"models--{repo.replace('/', '--')}"
    write(folder / "refs" / ref, commit.encode())
    for name, data in files.items():
        blob = write(folder / "blobs" / hashlib.sha256(data).hexdigest(), data)
        link = folder / "snapshots" / commit / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return folder / "snapshots" / commit


def add_part(root, repo, name, etag="e" * 64):
    blobs = root / f"models--{repo.replace('/', '--')}" / "blobs"
    if name:
        write(blobs / f"{etag}.name.incomplete", name.encode())
    return write(blobs / f"{etag}.offload-01234567.incomplete", bytes(1000))


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }
