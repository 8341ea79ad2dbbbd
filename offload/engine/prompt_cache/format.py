"""An entry of the prompt folder, and the blocks that it names. docs/prompt-cache.md has the format."""

import contextlib
import errno
import hashlib
import io
import os
import struct
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from offload import system
from offload.memory.kv_manager import PagePool, first_page, resumable
from offload.ops.pages import PAGE_TOKENS, pages_for
from offload.sizes import MIB, round_up
from offload.system import IO_ALIGNMENT
from offload.tokenizer.token_reuse import Transcript, num_shared

VERSION = 1
MAX_INDEX_NBYTES = 4 << 20  # of RAM, for the transcripts of all entries

_MAGIC = b"OFFLDPFX"
_HEADER = struct.Struct("<8sI16sIIII")
_POOL, _REPLY = struct.Struct("<qQ"), struct.Struct("<II")
_MAX_POOLS = 8
_RANGE_NBYTES = 128  # of RAM, with its ends
_CODES: dict[PagePool, int] = {None: 0, "state": -1}  # a window stands for itself
_POOLS = {code: pool for pool, code in _CODES.items()}

SIGNATURE = _MAGIC + VERSION.to_bytes(4, "little")
MAX_ENTRY_NBYTES = _HEADER.size + _MAX_POOLS * _POOL.size + MAX_INDEX_NBYTES


def is_other_version(start: bytes) -> bool:
    """Given the first bytes of an entry."""
    return len(start) >= len(SIGNATURE) and start.startswith(_MAGIC) and not start.startswith(SIGNATURE)


def block_file_nbytes(nbytes: int) -> int:
    """With its checksum, and padded for direct I/O."""
    return round_up(nbytes + 8, IO_ALIGNMENT)


class BlockRecord(NamedTuple):
    """One page, in all the layers of a pool."""

    key: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class CacheEntry:
    identity: bytes  # of the model and its settings
    transcript: Transcript
    num_tokens: int  # at its start, whose state the blocks hold
    pools: Mapping[PagePool, int]  # the bytes of a block in each

    @classmethod
    def decode(cls, data: bytes, key: int) -> Self:
        """Raises ValueError for anything but an entry with that key."""
        if (
            len(data) < _HEADER.size
            or not data.startswith(SIGNATURE)
            or xxhash.xxh3_64_intdigest(data) != key
        ):
            raise ValueError("its checksum does not match")
        _, _, identity, num_tokens, num_pools, num_replies, num_ids = _HEADER.unpack_from(data)
        replies_start = _HEADER.size + num_pools * _POOL.size
        ids_start = replies_start + num_replies * _REPLY.size
        if not (
            0 < num_tokens <= num_ids
            and 0 < num_pools <= _MAX_POOLS
            and _index_nbytes(num_ids, num_replies) <= MAX_INDEX_NBYTES
            and ids_start + 4 * num_ids == len(data)
        ):
            raise ValueError("its lengths are not valid")
        codes = dict(_POOL.iter_unpack(data[_HEADER.size : replies_start]))
        ends = np.frombuffer(data, "<u4", 2 * num_replies, replies_start).astype(np.int64)
        token_ids = np.frombuffer(data, "<i4", offset=ids_start).astype(np.int32)
        if (
            len(codes) < num_pools
            or min(codes) < -1
            or token_ids.min() < 0
            or (np.diff(ends, append=num_ids) < 0).any()
            or (ends[::2] == ends[1::2]).any()
        ):
            raise ValueError("its contents are not valid")
        replies = tuple(range(*pair) for pair in _REPLY.iter_unpack(data[replies_start:ids_start]))
        pools = {_POOLS.get(code, code): nbytes for code, nbytes in codes.items()}
        return cls(identity, Transcript(token_ids, replies), num_tokens, pools)

    def encode(self) -> bytes:
        token_ids, replies = self.transcript.token_ids, self.transcript.replies
        counts = self.num_tokens, len(self.pools), len(replies), len(token_ids)
        parts = [_HEADER.pack(_MAGIC, VERSION, self.identity, *counts)]
        parts += (_POOL.pack(_CODES.get(pool, pool), nbytes) for pool, nbytes in self.pools.items())
        parts += (_REPLY.pack(reply.start, reply.stop) for reply in replies)
        return b"".join((*parts, token_ids.astype("<i4").tobytes()))

    @cached_property
    def key(self) -> int:
        """Both its name and its checksum."""
        return xxhash.xxh3_64_intdigest(self.encode())

    @cached_property
    def file_nbytes(self) -> int:
        return round_up(len(self.encode()), IO_ALIGNMENT)

    @property
    def index_nbytes(self) -> int:
        return _index_nbytes(len(self.transcript.token_ids), len(self.transcript.replies))

    @cached_property
    def block_keys(self) -> "dict[PagePool, array[int]]":
        """In the order of `PageTable.committed`."""
        return {pool: array("Q", self._chain(pool)) for pool in self.pools}

    def blocks(self, pool: PagePool) -> Iterator[BlockRecord]:
        return (BlockRecord(key, self.pools[pool]) for key in self.block_keys[pool])

    def resumable(self, num_tokens: int) -> int:
        return resumable(self.pools, self.num_tokens, num_tokens)

    def serves(self, token_ids: NDArray[np.int32]) -> int:
        """The most of them, from the start, that it has the state after."""
        return self.resumable(num_shared(token_ids, self.transcript.token_ids))

    def _chain(self, pool: PagePool) -> Iterator[int]:
        """A key hashes every id up to its block's end. Prompts come from others, so xxhash would not do."""
        digest = hashlib.blake2b(SIGNATURE + self.identity, digest_size=8)
        digest.update(_POOL.pack(_CODES.get(pool, pool), self.pools[pool]))
        token_ids, num_pages = self.transcript.token_ids[: self.num_tokens], pages_for(self.num_tokens)
        first = num_pages - 1 if pool == "state" else first_page(pool, self.num_tokens)
        for page in range(num_pages):
            digest.update(token_ids[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS].astype("<i4").tobytes())
            if page >= first:
                yield int.from_bytes(digest.digest())


def _index_nbytes(num_ids: int, num_replies: int) -> int:
    return 4 * num_ids + _RANGE_NBYTES * num_replies


# Streaming the prompt folder's blocks past the page cache, with their checksums.


_CHUNK_NBYTES, _NUM_CHUNKS = MIB, 4
BUFFER_NBYTES = _NUM_CHUNKS * _CHUNK_NBYTES


class BlockWriter:
    def __init__(self) -> None:
        self._buffer = memoryview(system.map_memory(BUFFER_NBYTES))

    def write(self, file: io.FileIO, block: BlockRecord, pieces: Iterable[memoryview]) -> None:
        offset, held = 0, 0
        for piece in _sealed(block, pieces):
            while count := min(len(piece), len(self._buffer) - held):
                self._buffer[held : held + count] = piece[:count]
                piece, held = piece[count:], held + count
                if held in (len(self._buffer), block_file_nbytes(block.nbytes) - offset):
                    _transfer(system.write_at, file, offset, self._buffer[:held])
                    offset, held = offset + held, 0


class BlockReader:
    """Reads ahead through the files of some blocks, which must then be asked for in that order."""

    def __init__(self, files: Iterable[tuple[Path, BlockRecord]]) -> None:
        self._chunks, self._rest = _read_ahead(files), memoryview(b"")

    def read(self, block: BlockRecord, pieces: Iterable[memoryview]) -> None:
        """Fill them. Raises OSError if they are not what was written."""
        digest = xxhash.xxh3_64(seed=block.key)
        for piece in pieces:
            digest.update(self._fill(piece))
        expected = _trailer(block, digest)
        if self._fill(memoryview(bytearray(len(expected)))) != expected:
            raise OSError(errno.EIO, "a checksum does not match")

    def close(self) -> None:
        self._chunks.close()

    def _fill(self, target: memoryview) -> memoryview:
        done = 0
        while done < len(target):
            chunk = self._rest or next(self._chunks)
            count = min(len(chunk), len(target) - done)
            target[done : done + count] = chunk[:count]
            self._rest, done = chunk[count:], done + count
        return target


def _sealed(block: BlockRecord, pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    digest = xxhash.xxh3_64(seed=block.key)
    for piece in pieces:
        digest.update(piece)
        yield piece
    yield memoryview(_trailer(block, digest))


def _trailer(block: BlockRecord, digest: xxhash.xxh3_64) -> bytes:
    return digest.digest().ljust(block_file_nbytes(block.nbytes) - block.nbytes, b"\0")


def _read_ahead(files: Iterable[tuple[Path, BlockRecord]]) -> Generator[memoryview, None, None]:
    """Each chunk lasts until the next is asked for."""
    spans = (
        (path, offset, min(_CHUNK_NBYTES, block_file_nbytes(block.nbytes) - offset))
        for path, block in files
        for offset in range(0, block_file_nbytes(block.nbytes), _CHUNK_NBYTES)
    )
    buffer, reads = memoryview(system.map_memory(BUFFER_NBYTES)), deque[Future[memoryview]]()
    with ThreadPoolExecutor(_NUM_CHUNKS, "offload-prompts") as threads:
        for index, (path, offset, nbytes) in enumerate(spans):
            room = buffer[index % _NUM_CHUNKS * _CHUNK_NBYTES :][:nbytes]
            reads.append(threads.submit(_read, path, offset, room))
            if len(reads) == _NUM_CHUNKS:
                yield reads.popleft().result()
        for read in reads:
            yield read.result()


def _read(path: Path, offset: int, target: memoryview) -> memoryview:
    with system.open_scattered(path) as file:
        _transfer(system.read_at, file, offset, target)
    return target


def _transfer(
    call: Callable[[io.FileIO, int, memoryview], int], file: io.FileIO, offset: int, memory: memoryview
) -> None:
    """Directly as far as that works. What it meets other than a refusal, the plain call meets again."""
    done = 0
    with contextlib.suppress(OSError):
        system.set_direct(file, True)
        try:
            done = call(file, offset, memory)
        finally:
            system.set_direct(file, False)
    if done == len(memory):
        return
    while done < len(memory):
        if not (count := call(file, offset + done, memory[done:])):
            raise OSError(errno.EIO, "a file is cut short")
        done += count
    if file.writable():
        os.fsync(file.fileno())  # or the page cache could not drop it
    system.drop_cached(file, offset, len(memory))
