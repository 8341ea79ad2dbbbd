"""Writing a pack's weight files. While one slice is quantized, the next is read and the previous written."""

import contextlib
import io
import json
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import cycle, repeat
from pathlib import Path
from typing import Any

import numpy as np

from offload import system
from offload.checkpoint import pack_format, pack_reader
from offload.checkpoint.pack_format import CHUNK_DTYPE, ManifestEntry, checksum, hex_checksum
from offload.checkpoint.pack_reader import Bytes
from offload.checkpoint.reader import Reader
from offload.checkpoint.safetensors import DTYPES
from offload.pack.contents import PackContents, PackedTensor, TensorSlice, plain_offsets, slices_of
from offload.sizes import MIB, round_up
from offload.system import IO_ALIGNMENT

_DROP_EVERY_NBYTES = 64 * MIB  # the output is dropped from the page cache each time this much is written
_DEPTH = 4  # slices in flight: one each being read, quantized and written, and one in case the drive stalls
# Each slice in flight has a source buffer, and an output buffer of half the size, since every block format is
# under half of float32. The floats and zstd's frames take one more buffer each.
BUFFERS_PER_SLICE = 1.5 * _DEPTH + 2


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
        add(
            pack_format.TABLE_KEY,
            "U8",
            (table_nbytes // CHUNK_DTYPE.itemsize, CHUNK_DTYPE.itemsize),
            table_nbytes,
        )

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
        self._sources = [_allocate(slice_nbytes + 2 * IO_ALIGNMENT) for _ in range(_DEPTH)]
        self._outputs = [_allocate(slice_nbytes // 2) for _ in range(_DEPTH)]
        self._compressors = resources.enter_context(_threads(num_threads)) if contents.is_zstd else None
        if any(item.is_quantized for item in contents.items):
            from offload.pack.encoder import SliceEncoder

            floats = _allocate(round_up(slice_nbytes, 4)).view(np.float32)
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
                data = self._encoder.encode(slice, data, out)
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


def _allocate(nbytes: int) -> Bytes:
    return np.frombuffer(system.map_memory(nbytes), np.uint8)


def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="offload-pack")
