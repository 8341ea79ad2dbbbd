"""Writing a pack's weight files. While one slice is quantized, the next is read and the previous written."""

import contextlib
import io
import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import cycle, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offload import system
from offload.checkpoint import pack_format, pack_reader
from offload.checkpoint.pack_format import (
    CHUNK_DTYPE,
    MAX_CHUNK_NBYTES,
    ManifestEntry,
    checksum,
    hex_checksum,
)
from offload.checkpoint.pack_reader import Bytes, allocate
from offload.checkpoint.reader import Reader
from offload.checkpoint.safetensors import DTYPES
from offload.pack.contents import PackContents, PackedTensor, plain_offsets
from offload.sizes import KIB, MIB, round_up
from offload.system import IO_ALIGNMENT

_CHUNK_NBYTES = MAX_CHUNK_NBYTES - IO_ALIGNMENT  # a tensor's last chunk also holds its padding
_ROW_CHUNK_NBYTES = 64 * KIB  # smaller, since a row cannot be read without its whole chunk
_ROW_MULTIPLE = 32  # this many rows fill the quantizer's vectors
_DROP_EVERY_NBYTES = 64 * MIB  # the output is dropped from the page cache each time this much is written
_DEPTH = 4  # slices in flight: one each being read, quantized and written, and one in case the drive stalls
# Each slice in flight has a source buffer, and an output buffer of half the size, since every block format is
# under half of float32. The floats and zstd's frames take one more buffer each.
BUFFERS_PER_SLICE = 1.5 * _DEPTH + 2


class TensorSlice(NamedTuple):
    """The weights that are packed at once. They are whole chunks, so the slice size changes no byte."""

    item: PackedTensor
    weights: range  # indices into the flattened tensor
    chunk_nbytes: int

    @property
    def source_range(self) -> range:
        tensor = self.item.source
        start = tensor.offset + tensor.format.nbytes(self.weights.start)
        return range(start, start + tensor.format.nbytes(len(self.weights)))

    @property
    def is_last(self) -> bool:
        return self.weights.stop == math.prod(self.item.source.shape)


def min_slice_nbytes(item: PackedTensor) -> int:
    return _working_nbytes(item, _weights_per_chunk(item))


def slices_of(item: PackedTensor, max_nbytes: int) -> Iterator[TensorSlice]:
    """Cut a tensor into slices that fit in `max_nbytes`, whether as stored, as floats or quantized."""
    shape = item.source.shape
    chunk_weights = _weights_per_chunk(item)
    total = matrix_size = math.prod(shape)
    if len(shape) > 2 and item.nbytes // shape[0] >= _ROW_CHUNK_NBYTES:
        matrix_size = total // shape[0]  # an expert is read by itself, so it shares no chunk
    step = max_nbytes // _working_nbytes(item, chunk_weights) * chunk_weights
    for first in range(0, total, matrix_size):
        for start in range(first, first + matrix_size, step):
            stop = min(start + step, first + matrix_size)
            yield TensorSlice(item, range(start, stop), item.format.nbytes(chunk_weights))


def _weights_per_chunk(item: PackedTensor) -> int:
    nbytes = _ROW_CHUNK_NBYTES if item.by_row else _CHUNK_NBYTES
    count = nbytes // item.format.block_nbytes * item.format.block_size
    if not item.is_quantized:
        return count
    width = item.source.shape[-1]  # the quantizer takes whole rows
    num_rows = max(count // width, 1)
    return width * (num_rows // _ROW_MULTIPLE * _ROW_MULTIPLE or num_rows)


def _working_nbytes(item: PackedTensor, num_weights: int) -> int:
    return 4 * num_weights if item.is_quantized else item.format.nbytes(num_weights)


class WeightsFile:
    """Writes its items' slices, which must come in order. With `compressors`, each chunk is a zstd frame."""

    def __init__(self, path: Path, items: list[PackedTensor], compressors: Executor | None) -> None:
        self._items = items
        self._compressors = compressors
        self._table = bytearray()
        self._stored_nbytes = dict.fromkeys(items, 0)
        # The header is written last, so room is reserved for one with larger numbers than can occur.
        bounds = {item: 2 * item.padded_nbytes for item in items}
        self._header_nbytes = round_up(8 + len(self._header(bounds, 1 << 50)), IO_ALIGNMENT)
        self._offset = self._dropped_up_to = self._header_nbytes
        self._file = io.FileIO(path, "x")

    def write(self, slice: TensorSlice, data: Bytes) -> None:
        item = slice.item
        chunks = [data[at : at + slice.chunk_nbytes] for at in range(0, len(data), slice.chunk_nbytes)]
        if slice.is_last:
            chunks[-1] = np.pad(chunks[-1], (0, item.padded_nbytes - item.nbytes))
        width = pack_reader.value_width(item.format) if self._compressors else 0
        for chunk, stored in zip(chunks, self._stored_chunks(chunks, width), strict=True):
            self._table += np.array((len(chunk), len(stored), width, checksum(stored)), CHUNK_DTYPE).tobytes()
            self._stored_nbytes[item] += len(stored)
            self._offset = self._write_at(self._offset, stored)
        if self._offset - self._dropped_up_to > _DROP_EVERY_NBYTES:
            system.drop_page_cache(self._file, 0, self._offset)
            self._dropped_up_to = self._offset

    def finish(self) -> ManifestEntry:
        """Write the chunk table and the header, and sync the file to the drive."""
        nbytes = self._write_at(self._offset, memoryview(self._table))
        text = self._header(self._stored_nbytes, len(self._table)).ljust(self._header_nbytes - 8)
        header = len(text).to_bytes(8, "little") + text
        self._write_at(0, memoryview(header))
        system.sync(self._file)
        system.drop_page_cache(self._file, 0, nbytes)
        return ManifestEntry(nbytes, hex_checksum(header))

    def close(self) -> None:
        self._file.close()

    def _stored_chunks(self, chunks: list[Bytes], width: int) -> Iterable[memoryview]:
        if not self._compressors:
            return (chunk.data for chunk in chunks)
        return map(memoryview, self._compressors.map(pack_reader.compress, chunks, repeat(width)))

    def _write_at(self, offset: int, data: memoryview) -> int:
        """Write all of `data`, and return the offset after it."""
        stop = offset + len(data)
        while offset < stop:
            offset += system.write_at(self._file, offset, data[offset - stop :])
        return stop

    def _header(self, stored_nbytes: dict[PackedTensor, int], table_nbytes: int) -> bytes:
        entries: dict[str, Any] = {}
        end = 0

        def add(name: str, dtype: str, shape: tuple[int, ...], nbytes: int) -> None:
            nonlocal end
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + nbytes]}
            end += nbytes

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
        table_shape = table_nbytes // CHUNK_DTYPE.itemsize, CHUNK_DTYPE.itemsize
        add(pack_format.TABLE_KEY, "U8", table_shape, table_nbytes)

        *offsets, plain_nbytes = plain_offsets(self._items)
        records = {
            item.source.name: {"format": item.format.name, "shape": item.source.shape, "offset": offset}
            for item, offset in zip(self._items, offsets, strict=True)
        }
        table = {"nbytes": plain_nbytes, "checksum": hex_checksum(memoryview(self._table))}
        metadata = {
            pack_format.TENSORS_KEY: _compact_json(records),
            pack_format.TABLE_KEY: _compact_json(table),
        }
        return _compact_json({"__metadata__": metadata, **entries}).encode()


class PackPipeline:
    """Holds up to `BUFFERS_PER_SLICE` times `slice_nbytes` of memory, until `resources` is closed."""

    def __init__(
        self,
        contents: PackContents,
        reader: Reader,
        num_threads: int,
        slice_nbytes: int,
        resources: contextlib.ExitStack,
    ) -> None:
        self._contents = contents
        self._reader = reader
        self._slice_nbytes = slice_nbytes
        self._sources = [allocate(slice_nbytes + 2 * IO_ALIGNMENT) for _ in range(_DEPTH)]
        self._outputs = [allocate(slice_nbytes // 2) for _ in range(_DEPTH)]
        self._compressors = resources.enter_context(_threads(num_threads)) if contents.is_zstd else None
        if any(item.is_quantized for item in contents.items):
            from offload.pack.quantize import SliceEncoder

            floats = allocate(round_up(slice_nbytes, 4)).view(np.float32)
            self._encoder = SliceEncoder(reader, num_threads, floats)
            resources.callback(self._encoder.close)

    def write_all(self, folder: Path, on_progress: Callable[[int], None]) -> dict[str, ManifestEntry]:
        """Write every weight file, and call `on_progress` with each slice's size in the source."""
        entries = {}
        for name, items in self._contents.files.items():
            with contextlib.closing(WeightsFile(folder / name, items, self._compressors)) as file:
                slices = (slice for item in items for slice in slices_of(item, self._slice_nbytes))
                self._run(slices, file, on_progress)
                entries[name] = file.finish()
        return entries

    def _run(
        self, slices: Iterable[TensorSlice], file: WeightsFile, on_progress: Callable[[int], None]
    ) -> None:
        reading: deque[tuple[TensorSlice, Future[Bytes], Bytes]] = deque()
        writing: deque[Future[None]] = deque()

        def convert(slice: TensorSlice, read: Future[Bytes], out: Bytes) -> None:
            data = read.result()
            if slice.item.is_quantized:
                data = self._encoder.encode(slice.item, slice.weights, data, out)
            writing.append(writer.submit(file.write, slice, data))
            on_progress(len(slice.source_range))

        with _threads(1) as reader, _threads(1) as writer:
            for slice, source, out in zip(slices, cycle(self._sources), cycle(self._outputs)):
                if len(reading) + len(writing) == _DEPTH:
                    writing.popleft().result()
                reading.append((slice, reader.submit(self._read, slice, source), out))
                if len(reading) > 1:
                    convert(*reading.popleft())
            convert(*reading.popleft())
            for write in writing:
                write.result()

    def _read(self, slice: TensorSlice, buffer: Bytes) -> Bytes:
        shift = slice.source_range.start % IO_ALIGNMENT
        nbytes = shift + len(slice.source_range)
        target = buffer[: round_up(nbytes, IO_ALIGNMENT)].data
        self._reader.read_direct(slice.item.source.path, slice.source_range.start - shift, target, nbytes)
        return buffer[shift:nbytes]


def _compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="offload-pack")
