"""Packing the weights: while one slice is quantized, the next is read and the last is written."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offload import system
from offload.checkpoint import Reader
from offload.checkpoint.frames import Bytes
from offload.checkpoint.manifest import Entry
from offload.pack.contents import Contents
from offload.pack.slices import Slice, slices_of
from offload.pack.weights_file import WeightsFile
from offload.sizes import round_up
from offload.system import IO_ALIGNMENT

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
            from offload.pack.encoder import Encoder  # zstd does without the compiler

            floats = _allocate(round_up(slice_nbytes, 4)).view(np.float32)
            self._encoder = resources.enter_context(contextlib.closing(Encoder(reader, num_threads, floats)))

    def write_all(self, folder: Path, advance: Callable[[int], None]) -> dict[str, Entry]:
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
