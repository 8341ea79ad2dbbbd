"""The stored format of a pack, which docs/memory.md specifies.

The manifest lists the pack's files, and every checksum is covered by one in it. A weight file is safetensors
whose data is cut into chunks, each with a checksum. Decompressed, the chunks make a *plain* file in which
every tensor is aligned for direct reads, and a `TensorInfo` points into that. Without zstd, the plain file is
the stored one.
"""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from offload import system
from offload.checkpoint import layout
from offload.checkpoint.parsing import ByteCursor, is_count, parse_json, read_file
from offload.checkpoint.safetensors import DTYPES
from offload.errors import ModelError
from offload.quant.formats import FORMATS, TensorInfo
from offload.sizes import KIB
from offload.system import IO_ALIGNMENT

VERSION = 1

_OWN_CHECKSUM = re.compile(rb'(?<="manifest_checksum": ")[0-9a-f]{16}(?=")')
_BLANK_CHECKSUM = b"0" * 16  # stands in for the manifest's own checksum while that is computed

TABLE_KEY = "offload.chunks"  # the last tensor of a weight file
TENSORS_KEY = "offload.tensors"  # a key of the header's metadata
MAX_CHUNK_NBYTES = 512 * KIB
MAX_FRAME_NBYTES = MAX_CHUNK_NBYTES + 4 * KIB  # zstd enlarges a chunk that it cannot compress
# A row of the chunk table. `width` is the size of a value in a zstd frame, or 0 for a chunk stored as it is.
CHUNK_DTYPE = np.dtype([("nbytes", "<u8"), ("stored_nbytes", "<u8"), ("width", "<u8"), ("checksum", "<u8")])


class DamagedPackError(ModelError):
    """The message gives only the cause, because the caller may make the pack again by itself."""

    def __str__(self) -> str:
        return f"{self.args[0]} Delete the pack, then make or download it again."


class ManifestEntry(NamedTuple):
    nbytes: int
    checksum: str  # for a weight file, it covers only the header


@dataclass(frozen=True)
class Manifest:
    compression: str
    source: str  # for people to read
    fingerprint: str  # changes when the source does
    files: Mapping[str, ManifestEntry]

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
        if _with_own_checksum(data) != data or not _OWN_CHECKSUM.search(data):
            raise damaged(path, "its checksum does not match")
        match values:
            case {
                "version": 1,
                "compression": str(compression),
                "source": str(source),
                "fingerprint": str(fingerprint),
                "files": dict(files),
            }:
                entries = {name: _parse_entry(path, name, entry) for name, entry in files.items()}
                manifest = cls(compression, source, fingerprint, entries)
                if manifest.weights and manifest.settings:
                    return manifest
        raise damaged(path, "it lacks some of its fields")

    def encode(self) -> bytes:
        values = {
            "version": VERSION,
            "manifest_checksum": _BLANK_CHECKSUM.decode(),
            "compression": self.compression,
            "source": self.source,
            "fingerprint": self.fingerprint,
            "files": {name: entry._asdict() for name, entry in self.files.items()},
        }
        return _with_own_checksum(json.dumps(values, indent=2).encode() + b"\n")

    def verify_settings(self, folder: Path) -> None:
        for name in layout.PACK_SETTINGS:
            if name in self.files:
                data = read_file(folder / name)
                if (len(data), hex_checksum(data)) != self.files[name]:
                    raise damaged(folder / name, "its checksum does not match")
            elif (folder / name).exists():  # it would take effect, though no checksum covers it
                raise ModelError(
                    f"{folder / name} is not part of the pack. Move it to the original model's folder, "
                    "and pack that again."
                )


@dataclass(frozen=True)
class PackHeader:
    tensors: Mapping[str, TensorInfo]
    plain: range  # where the chunks lie in the plain file
    stored: range  # where they lie in the stored file, in which the chunk table follows them
    table_checksum: str


def parse_header(cursor: ByteCursor, entry: ManifestEntry) -> PackHeader:
    if cursor.file_nbytes != entry.nbytes:
        raise damaged(cursor.path, f"it has {cursor.file_nbytes:,} bytes, and had {entry.nbytes:,}")
    start = 8 + cursor.uint(8)
    cursor.stream.seek(0)
    if start % IO_ALIGNMENT or hex_checksum(data := cursor.read(start)) != entry.checksum:
        raise damaged(cursor.path, "the checksum of its header does not match")
    try:
        header = parse_json(data[8:])
        table, records = (
            parse_json(header["__metadata__"][key].encode()) for key in (TABLE_KEY, TENSORS_KEY)
        )
        plain = _span(start, table["nbytes"])
        stored = _span(start, header[TABLE_KEY]["data_offsets"][0])
        unpacked = replace(cursor, file_nbytes=plain.stop)
        tensors = {name: _parse_tensor(unpacked, name, record, start) for name, record in records.items()}
        return PackHeader(tensors, plain, stored, table["checksum"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged(cursor.path, "its header is not a pack's") from None


def parse_chunk_table(cursor: ByteCursor, header: PackHeader) -> NDArray[np.void]:
    cursor.require(header.stored.stop, "its data")
    cursor.stream.seek(header.stored.stop)
    data = cursor.read(cursor.file_nbytes - header.stored.stop)
    if len(data) % CHUNK_DTYPE.itemsize or hex_checksum(data) != header.table_checksum:
        raise damaged(cursor.path, "the checksum of its table of chunks does not match")
    table = np.frombuffer(data, CHUNK_DTYPE)
    nbytes, stored_nbytes, widths = table["nbytes"], table["stored_nbytes"], table["width"]
    if widths.any():
        is_valid = np.isin(widths, (1, 2, 4)).all() and not (nbytes % widths).any()
    else:
        is_valid = (nbytes == stored_nbytes).all()
    if not (
        is_valid
        and ((nbytes > 0) & (nbytes <= MAX_CHUNK_NBYTES) & (stored_nbytes <= MAX_FRAME_NBYTES)).all()
        and (nbytes.sum(), stored_nbytes.sum()) == (len(header.plain), len(header.stored))
    ):
        raise damaged(cursor.path, "its table of chunks is not valid")
    return table


def checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def hex_checksum(data: bytes | memoryview) -> str:
    return f"{checksum(data):016x}"


def damaged(path: Path, cause: str) -> DamagedPackError:
    return DamagedPackError(f"{path} is damaged or was edited: {cause}.")


def packs_folder() -> Path:
    return system.cache_folder() / "packs"


def damaged_chunk(path: Path, cause: str) -> DamagedPackError:
    """Return the error for a weight file. If the pack is in the cache, have the next start mend it."""
    if path.parent.parent == packs_folder():
        with contextlib.suppress(OSError):
            os.utime(path.with_name(layout.MANIFEST), (0, 0))  # Weights that are newer are verified.
    return damaged(path, cause)


def _with_own_checksum(data: bytes) -> bytes:
    blank = _OWN_CHECKSUM.sub(_BLANK_CHECKSUM, data, count=1)
    return _OWN_CHECKSUM.sub(hex_checksum(blank).encode(), blank, count=1)


def _parse_entry(path: Path, name: str, entry: object) -> ManifestEntry:
    match entry:
        case {"nbytes": nbytes, "checksum": str(digits)} if is_count(nbytes) and layout.is_pack_content(name):
            return ManifestEntry(nbytes, digits)
    raise damaged(path, f"its entry for {name!r:.200} is not valid")


def _parse_tensor(cursor: ByteCursor, name: str, record: Mapping[str, Any], start: int) -> TensorInfo:
    if not (format := FORMATS.get(record["format"]) or DTYPES.get(record["format"])):
        raise ModelError(
            f"Tensor {name!r:.200} in {cursor.path} has the unknown format {record['format']!r:.50}. "
            "Upgrade offload, or pack the model again with this one."
        )
    return cursor.tensor(name, _span(start, record["offset"]).stop, record["shape"], format)


def _span(start: int, nbytes: object) -> range:
    if not is_count(nbytes):
        raise ValueError(nbytes)
    return range(start, start + nbytes)
