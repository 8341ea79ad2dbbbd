"""A pack's file of weights: safetensors, whose data is cut into chunks that each have a checksum.

Unpacked, the chunks make a *plain* file in which every tensor is aligned for direct reads. A `TensorInfo`
points into that. Without zstd it is the stored file.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offload.checkpoint.cursor import Cursor, is_count
from offload.checkpoint.json_file import parse_json
from offload.checkpoint.manifest import Entry, damaged, hex_checksum
from offload.checkpoint.safetensors_file import DTYPES
from offload.errors import ModelError
from offload.sizes import KIB
from offload.spec.tensors import FORMATS, TensorInfo
from offload.system import IO_ALIGNMENT

TABLE = "offload.chunks"  # the last tensor
TENSORS = "offload.tensors"  # in the header's metadata
MAX_CHUNK_NBYTES = 512 * KIB
MAX_FRAME_NBYTES = MAX_CHUNK_NBYTES + 4 * KIB  # of a chunk that would not shrink
# `width` is 0 for a chunk that is stored as it is. Otherwise it is a frame of values of so many bytes.
CHUNK = np.dtype([("nbytes", "<u8"), ("stored_nbytes", "<u8"), ("width", "<u8"), ("checksum", "<u8")])


@dataclass(frozen=True)
class Header:
    tensors: Mapping[str, TensorInfo]
    plain: range  # of the chunks, in the plain file
    stored: range  # and in the stored one, where the table follows them
    table_checksum: str


def parse_header(cursor: Cursor, entry: Entry) -> Header:
    if cursor.file_nbytes != entry.nbytes:
        raise damaged(cursor.path, f"it has {cursor.file_nbytes:,} bytes, and had {entry.nbytes:,}")
    start = 8 + cursor.uint(8)
    cursor.stream.seek(0)
    if start % IO_ALIGNMENT or hex_checksum(data := cursor.read(start)) != entry.checksum:
        raise damaged(cursor.path, "the checksum of its header does not match")
    try:
        header = parse_json(data[8:])
        table, records = (parse_json(header["__metadata__"][key].encode()) for key in (TABLE, TENSORS))
        plain, stored = (_span(start, n) for n in (table["nbytes"], header[TABLE]["data_offsets"][0]))
        unpacked = replace(cursor, file_nbytes=plain.stop)
        tensors = {name: _tensor(unpacked, name, record, start) for name, record in records.items()}
        return Header(tensors, plain, stored, table["checksum"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged(cursor.path, "its header is not a pack's") from None


def parse_table(cursor: Cursor, header: Header) -> NDArray[np.void]:
    cursor.require(header.stored.stop, "its data")
    cursor.stream.seek(header.stored.stop)
    data = cursor.read(cursor.file_nbytes - header.stored.stop)
    if len(data) % CHUNK.itemsize or hex_checksum(data) != header.table_checksum:
        raise damaged(cursor.path, "the checksum of its table of chunks does not match")
    table = np.frombuffer(data, CHUNK)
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


def _tensor(cursor: Cursor, name: str, record: Mapping[str, Any], start: int) -> TensorInfo:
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
