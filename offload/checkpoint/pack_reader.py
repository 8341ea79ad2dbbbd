"""Reading a pack's weights as the plain file that they make. No chunk is used before it is verified."""

import bisect
import contextlib
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import zstandard
from numpy.typing import NDArray

from offload import system
from offload.checkpoint.pack_format import (
    MAX_CHUNK_NBYTES,
    ManifestEntry,
    checksum,
    damaged,
    parse_header,
    parse_table,
)
from offload.checkpoint.parsing import open_model_file
from offload.checkpoint.raw_reader import RawReader
from offload.quant.formats import Format
from offload.sizes import KIB, MIB, round_up
from offload.system import IO_ALIGNMENT

# Lossless compression of a chunk: its bytes sorted into planes, in one zstd frame.
#
# Weights repeat nothing that zstd could find, and their signs and mantissas are noise. But their exponents
# take few values, so in a plane of their own Huffman's code alone shrinks them to a third, and decodes
# quickly.


Bytes = NDArray[np.uint8]

_SIGN_AND_MANTISSA = np.uint16(0x807F).view(np.int16)  # of a bfloat16
# The search for repeats cannot be turned off, only made to find next to none.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=19, hash_log=6, min_match=7, target_length=0
)
_EXPECTED_SHARES = {"BF16": 0.67, "F16": 0.85, "F32": 0.84}


def width_of(format: Format) -> int:
    return format.block_nbytes if format.name in _EXPECTED_SHARES else 1


def expected_share(format: Format) -> float:
    """Of their size, what normally distributed weights keep."""
    return _EXPECTED_SHARES.get(format.name, 1.0)


def compress(data: Bytes, width: int) -> bytes:
    """Threads may call it at once."""
    stream = zstandard.ZstdCompressor(compression_params=_HUFFMAN_ONLY).compressobj(size=len(data))
    pieces = []
    for plane in _split(data, width):  # a block has one code, so no two planes share one
        pieces += [stream.compress(plane.data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*pieces, stream.flush()])


def _split(data: Bytes, width: int) -> list[Bytes]:
    """Two planes for each 16-bit word of a value: bits 7 to 14, then bit 15 above bits 0 to 6."""
    if width == 1:
        return [data]
    words = data.view("<u2").reshape(-1, width // 2).T
    return [plane.astype(np.uint8) for word in words for plane in (word >> 7, word >> 8 & 0x80 | word & 0x7F)]


class Decompressor:
    """For one thread at a time. It allocates nothing: `scratch` holds twice the largest chunk."""

    def __init__(self, scratch: Bytes) -> None:
        self._planes, self._shifted = np.split(scratch, 2)
        self._context = zstandard.ZstdDecompressor(max_window_size=len(self._planes))

    def decompress(self, frame: memoryview, width: int, out: Bytes) -> None:
        """Raises `ValueError` unless the frame fills `out`."""
        planes = out if width == 1 else self._planes[: len(out)]
        try:
            if self._context.stream_reader(frame).readinto(planes.data) != len(out):
                raise ValueError("the frame is too short")
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from error
        if width > 1:
            self._join(planes.reshape(width // 2, 2, -1), out.view("<i2").reshape(-1, width // 2).T)

    def _join(self, planes: Bytes, words: NDArray[np.int16]) -> None:
        shifted = self._shifted.view(np.int16)[: words.shape[1]]
        for (exponents, rest), word in zip(planes, words, strict=True):
            # Plain copies widen faster than arithmetic on mixed types. The second spreads the sign upward.
            shifted[:], word[:] = exponents, rest.view(np.int8)
            shifted *= np.int16(1 << 7)
            word &= _SIGN_AND_MANTISSA
            word |= shifted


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

    def __init__(self, path: Path, entry: ManifestEntry, raw: RawReader) -> None:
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
