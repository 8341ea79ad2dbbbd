"""Reading a pack's weights as the plain file that they make. No chunk is used before it is verified."""

import bisect
import contextlib
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from offload import system
from offload.checkpoint.cursor import open_model_file
from offload.checkpoint.frames import Bytes, Decompressor
from offload.checkpoint.manifest import Entry, checksum, damaged
from offload.checkpoint.pack_file import MAX_CHUNK_NBYTES, parse_header, parse_table
from offload.checkpoint.raw_reader import RawReader
from offload.sizes import KIB, MIB, round_up
from offload.system import IO_ALIGNMENT

_READ_NBYTES = MIB + 64 * KIB  # three frames of bfloat16
_DECOMPRESSOR_NBYTES = 192 * KIB  # what zstd and numpy allocate for themselves


class Workspace:
    """What one thread needs for chunks that it cannot verify in the caller's memory."""

    def __init__(self, *, framed: bool) -> None:
        memory = np.frombuffer(system.map_memory(self.nbytes(framed=framed)), np.uint8)
        self.stored, rest = memory[:_READ_NBYTES], memory[_READ_NBYTES:]
        self.plain = rest[:MAX_CHUNK_NBYTES]
        self.decompressor = Decompressor(rest[MAX_CHUNK_NBYTES : 3 * MAX_CHUNK_NBYTES]) if framed else None

    @staticmethod
    def nbytes(*, framed: bool) -> int:
        return _READ_NBYTES + framed * (3 * MAX_CHUNK_NBYTES + _DECOMPRESSOR_NBYTES)


class Workspaces:
    """However many threads read, they share these."""

    def __init__(self, count: int, *, framed: bool) -> None:
        self._free: SimpleQueue[Workspace] = SimpleQueue()
        for _ in range(count):
            self._free.put(Workspace(framed=framed))

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Workspace]:
        workspace = self._free.get()
        try:
            yield workspace
        finally:
            self._free.put(workspace)


class ChunkedFile:
    """Threads may share it. Each chunk is verified once, so that later sweeps go at the drive's speed."""

    def __init__(self, path: Path, entry: Entry, raw: RawReader) -> None:
        with open_model_file(path) as cursor:
            self.header = parse_header(cursor, entry)
            table = parse_table(cursor, self.header)
        self.framed = bool(table["width"].any())
        self._path, self._raw, self._verified = path, raw, bytearray(len(table))
        # As memoryviews, which are as compact as arrays and yield Python's integers.
        self._starts, self._stored_starts = (
            np.cumsum(np.append(self.header.plain.start, table[name].astype(np.int64))).data
            for name in ("nbytes", "stored_nbytes")
        )
        self._widths = table["width"].astype(np.uint8).data
        self._checksums = table["checksum"].astype(np.uint64).data

    def read(self, offset: int, target: memoryview, workspaces: Workspaces) -> None:
        chunks = self._overlapping(offset, len(target))
        if self.framed or not all(self._verified[chunks.start : chunks.stop]):
            self._unpack(chunks, offset, target, workspaces, direct=False)
        else:
            self._raw.read(self._path, offset, target)

    def read_direct(self, offset: int, target: memoryview, nbytes: int, workspaces: Workspaces) -> None:
        chunks = self._overlapping(offset, nbytes)
        if self.framed:
            self._unpack(chunks, offset, target, workspaces, direct=True)
            return
        # A tensor's last chunk ends with its padding, which `target` has room for.
        nbytes = min(len(target), self._starts[chunks.stop] - offset)
        self._raw.read_direct(self._path, offset, target, nbytes)
        for chunk in chunks:
            if self._verified[chunk]:
                continue
            start, stop = self._starts[chunk] - offset, self._starts[chunk + 1] - offset
            if start >= 0 and stop <= nbytes:
                self._verify(chunk, target[start:stop])
            else:
                self._unpack(range(chunk, chunk + 1), offset, target, workspaces, direct=True)

    def _overlapping(self, offset: int, nbytes: int) -> range:
        assert self._starts[0] <= offset and offset + nbytes <= self._starts[-1]
        return range(
            bisect.bisect(self._starts, offset) - 1, bisect.bisect_left(self._starts, offset + nbytes)
        )

    def _unpack(
        self, chunks: range, offset: int, target: memoryview, workspaces: Workspaces, *, direct: bool
    ) -> None:
        """Read those chunks whole, and give `target`, which begins at `offset`, its part of each."""
        starts, out = self._stored_starts, np.frombuffer(target, np.uint8)
        while chunks:
            first = starts[chunks.start] // IO_ALIGNMENT * IO_ALIGNMENT if direct else starts[chunks.start]
            stop = min(bisect.bisect(starts, first + _READ_NBYTES) - 1, chunks.stop)
            nbytes = starts[stop] - first
            with workspaces.borrowed() as workspace:
                stored = workspace.stored.data
                if direct:
                    self._raw.read_direct(self._path, first, stored[: round_up(nbytes, IO_ALIGNMENT)], nbytes)
                else:
                    self._raw.read(self._path, first, stored[:nbytes])
                for chunk in range(chunks.start, stop):
                    data = stored[starts[chunk] - first : starts[chunk + 1] - first]
                    self._verify(chunk, data)
                    self._deliver(chunk, data, offset, out, workspace)
            chunks = range(stop, chunks.stop)

    def _deliver(self, chunk: int, data: memoryview, offset: int, out: Bytes, workspace: Workspace) -> None:
        start, stop = self._starts[chunk] - offset, self._starts[chunk + 1] - offset
        part, plain = out[max(start, 0) : stop], np.frombuffer(data, np.uint8)
        if self.framed:
            assert workspace.decompressor
            plain = part if len(part) == stop - start else workspace.plain[: stop - start]
            try:
                workspace.decompressor.decompress(data, self._widths[chunk], plain)
            except ValueError as error:
                raise damaged(self._path, f"{self._place(chunk)} cannot be decompressed ({error})") from error
        if plain is not part:
            part[:] = plain[max(-start, 0) :][: len(part)]

    def _verify(self, chunk: int, data: memoryview) -> None:
        if not self._verified[chunk] and checksum(data) != self._checksums[chunk]:
            raise damaged(self._path, f"the checksum of {self._place(chunk)} does not match")
        self._verified[chunk] = True

    def _place(self, chunk: int) -> str:
        return f"bytes {self._stored_starts[chunk]:,} to {self._stored_starts[chunk + 1]:,}"
