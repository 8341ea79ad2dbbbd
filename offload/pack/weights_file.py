"""Writing one of a pack's files of weights. `checkpoint/pack_file.py` reads it."""

import io
import json
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from offload import system
from offload.checkpoint import frames
from offload.checkpoint.frames import Bytes
from offload.checkpoint.manifest import Entry, checksum, hex_checksum
from offload.checkpoint.pack_file import CHUNK, TABLE, TENSORS
from offload.checkpoint.safetensors_file import DTYPES
from offload.pack.contents import Item, plain_offsets
from offload.pack.slices import Slice
from offload.sizes import MIB, round_up
from offload.system import IO_ALIGNMENT

_CACHED_NBYTES = 64 * MIB  # written between two requests that the page cache let go of the file


class WeightsFile:
    """Takes the slices of its items in order. With `compressors`, each chunk becomes a zstd frame."""

    def __init__(self, path: Path, items: list[Item], compressors: Executor | None) -> None:
        self._items, self._compressors = items, compressors
        self._table, self._stored_nbytes = bytearray(), dict.fromkeys(items, 0)
        # The header is written last, in room for larger numbers than it can come to hold.
        bounds = {item: 2 * item.padded_nbytes for item in items}
        self._header_nbytes = round_up(8 + len(self._header(bounds, 1 << 50)), IO_ALIGNMENT)
        self._offset = self._released = self._header_nbytes
        self._file = io.FileIO(path, "x")

    def write(self, slice: Slice, data: Bytes) -> None:
        item = slice.item
        chunks = [data[at : at + slice.chunk_nbytes] for at in range(0, len(data), slice.chunk_nbytes)]
        if slice.is_last:
            chunks[-1] = np.pad(chunks[-1], (0, item.padded_nbytes - item.nbytes))
        width, stored = 0, (chunk.data for chunk in chunks)
        if self._compressors:
            width = frames.width_of(item.format)
            stored = (
                memoryview(f) for f in self._compressors.map(frames.compress, chunks, [width] * len(chunks))
            )
        for chunk, each in zip(chunks, stored, strict=True):
            self._table += np.array((len(chunk), len(each), width, checksum(each)), CHUNK).tobytes()
            self._stored_nbytes[item] += len(each)
            self._offset = self._put(self._offset, each)
        if self._offset - self._released > _CACHED_NBYTES:
            system.drop_cached(self._file, 0, self._offset)
            self._released = self._offset

    def finish(self) -> Entry:
        """On return the file is complete, and on the drive."""
        nbytes = self._put(self._offset, memoryview(self._table))
        text = self._header(self._stored_nbytes, len(self._table)).ljust(self._header_nbytes - 8)
        header = len(text).to_bytes(8, "little") + text
        self._put(0, memoryview(header))
        system.sync(self._file)
        system.drop_cached(self._file, 0, nbytes)
        return Entry(nbytes, hex_checksum(header))

    def close(self) -> None:
        self._file.close()

    def _put(self, offset: int, data: memoryview) -> int:
        """Returns the offset after it."""
        stop = offset + len(data)
        while offset < stop:
            offset += system.write_at(self._file, offset, data[offset - stop :])
        return stop

    def _header(self, stored_nbytes: dict[Item, int], table_nbytes: int) -> bytes:
        entries: dict[str, Any] = {}
        end = 0

        def add(name: str, dtype: str, shape: tuple[int, ...], nbytes: int) -> None:
            nonlocal end
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + nbytes]}

        for index, item in enumerate(self._items):
            name, shape, format = item.source.name, item.source.shape, item.format
            if self._compressors:
                add(name, "U8", (stored_nbytes[item],), stored_nbytes[item])
                continue
            if format.name in DTYPES:
                add(name, format.name, shape, item.nbytes)
            else:
                add(name, "U8", (*shape[:-1], format.nbytes(shape[-1])), item.nbytes)
            if gap := item.padded_nbytes - item.nbytes:  # safetensors allows no holes
                add(f"offload.padding.{index}", "U8", (gap,), gap)
        add(TABLE, "U8", (table_nbytes // CHUNK.itemsize, CHUNK.itemsize), table_nbytes)

        *offsets, plain_nbytes = plain_offsets(self._items)
        records = {
            item.source.name: {"format": item.format.name, "shape": item.source.shape, "offset": offset}
            for item, offset in zip(self._items, offsets, strict=True)
        }
        table = {"nbytes": plain_nbytes, "checksum": hex_checksum(memoryview(self._table))}
        return _compact(
            {"__metadata__": {TENSORS: _compact(records), TABLE: _compact(table)}, **entries}
        ).encode()


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
