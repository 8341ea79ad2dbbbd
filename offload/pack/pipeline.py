"""Packing the weights: while one slice is quantized, the next is read and the last is written."""

import contextlib
import io
import itertools
import json
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offload import system
from offload.checkpoint import pack_reader
from offload.checkpoint.pack_format import CHUNK, TABLE, TENSORS, ManifestEntry, checksum, hex_checksum
from offload.checkpoint.pack_reader import Bytes
from offload.checkpoint.reader import Reader
from offload.checkpoint.safetensors import DTYPES
from offload.pack.contents import Contents, Item, Slice, plain_offsets, slices_of
from offload.sizes import MIB, round_up
from offload.system import IO_ALIGNMENT

# Writing one of a pack's files of weights. `checkpoint/pack_file.py` reads it.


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
            width = pack_reader.width_of(item.format)
            stored = (
                memoryview(f)
                for f in self._compressors.map(pack_reader.compress, chunks, [width] * len(chunks))
            )
        for chunk, each in zip(chunks, stored, strict=True):
            self._table += np.array((len(chunk), len(each), width, checksum(each)), CHUNK).tobytes()
            self._stored_nbytes[item] += len(each)
            self._offset = self._put(self._offset, each)
        if self._offset - self._released > _CACHED_NBYTES:
            system.drop_cached(self._file, 0, self._offset)
            self._released = self._offset

    def finish(self) -> ManifestEntry:
        """On return the file is complete, and on the drive."""
        nbytes = self._put(self._offset, memoryview(self._table))
        text = self._header(self._stored_nbytes, len(self._table)).ljust(self._header_nbytes - 8)
        header = len(text).to_bytes(8, "little") + text
        self._put(0, memoryview(header))
        system.sync(self._file)
        system.drop_cached(self._file, 0, nbytes)
        return ManifestEntry(nbytes, hex_checksum(header))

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


_DEPTH = 4  # slices under way: one at each stage, and one more for a drive that stalls
# A source and an output for each of those, the floats, and zstd's frames. No block format is half of float32.
BUFFERS_PER_SLICE = 1.5 * _DEPTH + 2


class _Buffers(NamedTuple):
    source: Bytes
    out: Bytes


def _allocate(nbytes: int) -> Bytes:
    return np.frombuffer(system.map_memory(nbytes), np.uint8)


class Pipeline:
    """It holds up to `BUFFERS_PER_SLICE` times `slice_nbytes`, until `resources` is closed."""

    def __init__(
        self,
        contents: Contents,
        reader: Reader,
        num_threads: int,
        slice_nbytes: int,
        resources: contextlib.ExitStack,
    ) -> None:
        self._contents, self._reader, self._slice_nbytes = contents, reader, slice_nbytes
        self._buffers = [
            _Buffers(_allocate(slice_nbytes + 2 * IO_ALIGNMENT), _allocate(slice_nbytes // 2))
            for _ in range(_DEPTH)
        ]
        self._compressors = resources.enter_context(_threads(num_threads)) if contents.framed else None
        if any(item.is_quantized for item in contents.items):
            from offload.pack.encoder import Encoder

            floats = _allocate(round_up(slice_nbytes, 4)).view(np.float32)
            self._encoder = resources.enter_context(contextlib.closing(Encoder(reader, num_threads, floats)))

    def write_all(self, folder: Path, advance: Callable[[int], None]) -> dict[str, ManifestEntry]:
        """`advance` is told of the source's bytes as they are done with."""
        entries = {}
        for name, items in self._contents.files.items():
            with contextlib.closing(WeightsFile(folder / name, items, self._compressors)) as file:
                self._run(
                    (each for item in items for each in slices_of(item, self._slice_nbytes)), file, advance
                )
                entries[name] = file.finish()
        return entries

    def _run(self, slices: Iterable[Slice], file: WeightsFile, advance: Callable[[int], None]) -> None:
        reading: deque[tuple[Slice, Future[Bytes], Bytes]] = deque()
        writing: deque[Future[None]] = deque()

        def convert(slice: Slice, read: Future[Bytes], out: Bytes) -> None:
            data = (
                self._encoder.encode(slice, read.result(), out) if slice.item.is_quantized else read.result()
            )
            writing.append(writer.submit(file.write, slice, data))
            advance(len(slice.source))

        with _threads(1) as reader, _threads(1) as writer:
            for slice, (source, out) in zip(slices, itertools.cycle(self._buffers)):
                if len(reading) + len(writing) == _DEPTH:
                    writing.popleft().result()
                reading.append((slice, reader.submit(self._read, slice, source), out))
                if len(reading) > 1:
                    convert(*reading.popleft())
            convert(*reading.popleft())
            for write in writing:
                write.result()

    def _read(self, slice: Slice, buffer: Bytes) -> Bytes:
        shift = slice.source.start % IO_ALIGNMENT
        nbytes = shift + len(slice.source)
        target = buffer[: round_up(nbytes, IO_ALIGNMENT)].data
        self._reader.read_direct(slice.item.source.path, slice.source.start - shift, target, nbytes)
        return buffer[shift:nbytes]


def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="offload-pack")
