"""A pack's list of its files. Every other checksum hangs from it: docs/compression.md has the format."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from offload.checkpoint import layout
from offload.checkpoint.cursor import is_count, read_file
from offload.checkpoint.json_file import parse_json
from offload.errors import ModelError

VERSION = 1

_OWN_CHECKSUM = re.compile(rb'(?<="manifest_checksum": ")[0-9a-f]{16}(?=")')
_BLANK = b"0" * 16  # stands in for the manifest's checksum while that is computed


def checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def hex_checksum(data: bytes | memoryview) -> str:
    return f"{checksum(data):016x}"


def damaged(path: Path, cause: str) -> ModelError:
    return ModelError(
        f"{path} is damaged or was edited: {cause}. Delete the pack, then make or download it again."
    )


class Entry(NamedTuple):
    nbytes: int
    checksum: str  # of a file of weights, only of its header


@dataclass(frozen=True)
class Manifest:
    compression: str
    source: str  # for people to read
    fingerprint: str  # changes when the source does
    files: Mapping[str, Entry]

    @property
    def weights(self) -> list[str]:
        return list(filter(layout.is_pack_weights, self.files))

    @property
    def settings(self) -> list[str]:
        return [name for name in self.files if not layout.is_pack_weights(name)]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / layout.MANIFEST
        if not path.exists():
            raise ModelError(
                f"{path} is missing, so the pack is incomplete. Make, copy or download it again."
            )
        data = read_file(path)
        try:
            values = parse_json(data)
        except ValueError:
            raise damaged(path, "it is not valid JSON") from None
        match values:
            case {"version": int(version)} if version > VERSION:
                raise ModelError(
                    f"{path} is of version {version}, and this offload reads packs up to version {VERSION}. "
                    "Upgrade offload, or pack the model again with this one."
                )
        if b"\r\n" in data:
            raise ModelError(
                f"The line ends of {path} were converted, as Git does on Windows, so checksums no longer "
                "match. Copy the pack again unchanged, or clone it with `-c core.autocrlf=false`."
            )
        if _sealed(data) != data or not _OWN_CHECKSUM.search(data):
            raise damaged(path, "its checksum does not match")
        match values:
            case {
                "version": 1,
                "compression": str(compression),
                "source": str(source),
                "fingerprint": str(fingerprint),
                "files": dict(files),
            }:
                entries = {name: _entry(path, name, entry) for name, entry in files.items()}
                manifest = cls(compression, source, fingerprint, entries)
                if manifest.weights and manifest.settings:
                    return manifest
        raise damaged(path, "it lacks some of its fields")

    def encode(self) -> bytes:
        values = {
            "version": VERSION,
            "manifest_checksum": _BLANK.decode(),
            "compression": self.compression,
            "source": self.source,
            "fingerprint": self.fingerprint,
            "files": {name: entry._asdict() for name, entry in self.files.items()},
        }
        return _sealed(json.dumps(values, indent=2).encode() + b"\n")

    def verify_settings(self, folder: Path) -> None:
        for name in layout.PACK_SETTINGS:
            if name in self.files:
                data = read_file(folder / name)
                if (len(data), hex_checksum(data)) != self.files[name]:
                    raise damaged(folder / name, "its checksum does not match")
            elif (folder / name).exists():  # it would be obeyed, with nothing to vouch for it
                raise ModelError(
                    f"{folder / name} is not part of the pack. Move it to the original model's folder, "
                    "and pack that again."
                )


def _sealed(data: bytes) -> bytes:
    blank = _OWN_CHECKSUM.sub(_BLANK, data, count=1)
    return _OWN_CHECKSUM.sub(hex_checksum(blank).encode(), blank, count=1)


def _entry(path: Path, name: str, entry: object) -> Entry:
    match entry:
        case {"nbytes": nbytes, "checksum": str(digits)} if is_count(nbytes) and layout.is_pack_content(name):
            return Entry(nbytes, digits)
    raise damaged(path, f"its entry for {name!r:.200} is not valid")
