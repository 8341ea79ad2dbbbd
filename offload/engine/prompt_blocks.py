"""Streaming the prompt folder's blocks past the page cache, with their checksums."""

import contextlib
import errno
import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import xxhash

from offload import system
from offload.engine.prompt_entry import Block, block_file_nbytes
from offload.sizes import MIB

_CHUNK_NBYTES, _NUM_CHUNKS = MIB, 4
BUFFER_NBYTES = _NUM_CHUNKS * _CHUNK_NBYTES


class BlockWriter:
    def __init__(self) -> None:
        self._buffer = memoryview(system.map_memory(BUFFER_NBYTES))

    def write(self, file: io.FileIO, block: Block, pieces: Iterable[memoryview]) -> None:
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

    def __init__(self, files: Iterable[tuple[Path, Block]]) -> None:
        self._chunks, self._rest = _read_ahead(files), memoryview(b"")

    def read(self, block: Block, pieces: Iterable[memoryview]) -> None:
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


def _sealed(block: Block, pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    digest = xxhash.xxh3_64(seed=block.key)
    for piece in pieces:
        digest.update(piece)
        yield piece
    yield memoryview(_trailer(block, digest))


def _trailer(block: Block, digest: xxhash.xxh3_64) -> bytes:
    return digest.digest().ljust(block_file_nbytes(block.nbytes) - block.nbytes, b"\0")


def _read_ahead(files: Iterable[tuple[Path, Block]]) -> Generator[memoryview, None, None]:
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
