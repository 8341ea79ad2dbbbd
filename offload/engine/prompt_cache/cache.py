"""Cached prefixes on disk. Whatever goes wrong there costs only time."""

import contextlib
import errno
import io
import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offload.engine.prompt_cache.files import PromptFiles
from offload.engine.prompt_cache.format import (
    BUFFER_NBYTES,
    MAX_INDEX_NBYTES,
    BlockReader,
    BlockRecord,
    BlockWriter,
    CacheEntry,
    block_file_nbytes,
)
from offload.errors import cause_of
from offload.memory.kv_cache import KVCache
from offload.memory.kv_manager import BlockTable, PagePool
from offload.ops.pages import PAGE_TOKENS, pages_for
from offload.sizes import GIB, ceil_div, format_size
from offload.tokenizer.token_reuse import Transcript, num_shared

# Which entries stay in the prompt folder.


MAX_ENTRIES = 256

_MAX_SUFFIX_TOKENS = 32  # at a prompt's end, that a template may drop from the next


class Relatives(NamedTuple):
    """What a new entry makes of those before it."""

    superseded: list[CacheEntry]  # it serves all that they do
    needed: list[CacheEntry]  # its first snapshot, which others may share, and its last, for another reply
    outgrown: list[CacheEntry]  # its conversation's other snapshots


def relatives(new: CacheEntry, others: Iterable[CacheEntry]) -> Relatives:
    superseded, ancestors, dead_ends = list[CacheEntry](), list[CacheEntry](), list[CacheEntry]()
    for other in others:
        shared = num_shared(other.transcript.token_ids, new.transcript.token_ids[: new.num_tokens])
        if shared >= other.num_tokens:
            (superseded if new.resumable(other.num_tokens) else ancestors).append(other)
        elif not other.resumable(1) and shared >= max(
            _prompt_tokens(other) - _MAX_SUFFIX_TOKENS, PAGE_TOKENS
        ):
            dead_ends.append(other)  # a reply that was replaced, or sent back changed
    ancestors.sort(key=lambda entry: entry.num_tokens)
    return Relatives(superseded, ancestors[:1] + ancestors[1:][-1:], ancestors[1:-1] + dead_ends)


def fitting(ranked: Iterable[CacheEntry], room_nbytes: float) -> tuple[list[CacheEntry], int]:
    """Each that fits beside those before it, and the size of their files. Shared blocks count once."""
    kept, held, nbytes, index_nbytes = list[CacheEntry](), set[int](), 0, 0
    for entry in dict.fromkeys(ranked):
        new = {pool: set(keys) - held for pool, keys in entry.block_keys.items()}
        added = entry.file_nbytes + sum(
            len(new[pool]) * block_file_nbytes(n) for pool, n in entry.pools.items()
        )
        if (
            len(kept) < MAX_ENTRIES
            and nbytes + added <= room_nbytes
            and index_nbytes + entry.index_nbytes <= MAX_INDEX_NBYTES
        ):
            kept.append(entry)
            held.update(*new.values())
            nbytes, index_nbytes = nbytes + added, index_nbytes + entry.index_nbytes
    return kept, nbytes


def cut_to_fit(entry: CacheEntry, room_nbytes: int) -> CacheEntry | None:
    """None if its layers allow no start of it that fits."""
    kept, nbytes = fitting([entry], float("inf"))
    if not kept or nbytes <= room_nbytes:
        return entry if kept else None
    excess = ceil_div(nbytes - room_nbytes, sum(map(block_file_nbytes, entry.pools.values())))
    count = entry.resumable(max(pages_for(entry.num_tokens) - excess, 0) * PAGE_TOKENS)
    return replace(entry, num_tokens=count) if count else None


def _prompt_tokens(entry: CacheEntry) -> int:
    replies, count = entry.transcript.replies, len(entry.transcript.token_ids)
    return replies[-1].start if replies and replies[-1].stop == count else count


logger = logging.getLogger(__name__)

WORKING_NBYTES = 2 * MAX_INDEX_NBYTES + BUFFER_NBYTES  # of RAM: the index, sets of its keys, and a buffer

_DEFAULT_NBYTES = 16 * GIB
_SPARE_NBYTES = GIB  # of the drive
_PATIENCE_S = 5.0  # with another process that is saving


class PromptCache:
    """Its index has the entries of every model, as they were when this process last changed the folder."""

    def __init__(self, files: PromptFiles, identity: bytes, vocab_size: int, nbytes: int | None) -> None:
        self._files, self._identity, self._vocab_size = files, identity, vocab_size
        self._cap_nbytes = _DEFAULT_NBYTES if nbytes is None else nbytes
        self._entries: list[CacheEntry] = []  # latest used first. It is replaced, never changed
        self._warned: set[str] = set()
        with self._tolerant():
            try:
                with files.locked(timeout_s=0):
                    self._tidy()
            except TimeoutError:  # the one who is saving tidies too
                self._refresh()

    @property
    def transcripts(self) -> tuple[Transcript, ...]:
        """Any thread may ask."""
        return tuple(entry.transcript for entry in self._own)

    def longest(self, token_ids: NDArray[np.int32]) -> int:
        """The most of them, from the start, that it has the state after."""
        return max((entry.serves(token_ids) for entry in self._own), default=0)

    def load(self, token_ids: NDArray[np.int32], table: BlockTable, state: KVCache) -> bool:
        """Fill the committed pages of `table`, which has `longest(token_ids)` tokens.

        After a failure, `longest` no longer offers what failed.
        """
        entry, block = max(self._own, key=lambda entry: entry.serves(token_ids)), None
        try:
            if entry.pools != state.pool_nbytes:
                raise OSError(errno.EIO, "its pages are not this model's")
            pages = list(_pages(entry, table))
            for block, _, _ in pages:
                if not self._files.has(block):
                    raise OSError(errno.EIO, "a file is missing or cut short")
            files = ((self._files.path(each), each) for each, _, _ in pages)
            with contextlib.closing(BlockReader(files)) as reader:
                for block, pool, page in pages:
                    reader.read(block, state.write(pool, page))
        except OSError as error:
            self._discard(entry, block, error)
            return False
        self._files.set_used(entry, time.time_ns())
        return True

    def save(self, transcript: Transcript, table: BlockTable, state: KVCache) -> None:
        """The state after the first `table.num_tokens` of the transcript."""
        entry = CacheEntry(self._identity, transcript, table.num_tokens, state.pool_nbytes)
        with self._tolerant(), self._files.locked(_PATIENCE_S):
            self._refresh()
            try:
                self._add(entry, table, state)
            finally:
                self._files.retain(self._entries)

    @property
    def _own(self) -> list[CacheEntry]:
        return [entry for entry in self._entries if entry.identity == self._identity]

    def _add(self, whole: CacheEntry, table: BlockTable, state: KVCache) -> None:
        used_nbytes = fitting(self._entries, math.inf)[1]
        room_nbytes = min(self._cap_nbytes, used_nbytes + max(self._files.free_nbytes - _SPARE_NBYTES, 0))
        if (new := cut_to_fit(whole, room_nbytes)) is not whole:
            remedy = (
                "Raise --prompt-cache-size" if room_nbytes == self._cap_nbytes else "Make room on its drive"
            )
            self._warn(
                "The prompt cache in %s has room for %s, too little for all of a prompt. %s.",
                format_size(room_nbytes),
                remedy,
            )
        if not new:
            return
        token_ids = new.transcript.token_ids[: new.num_tokens]
        for entry in self._own:
            if entry.serves(token_ids) == new.num_tokens < entry.num_tokens:
                self._files.set_used(entry, time.time_ns())
                return
        superseded, needed, outgrown = relatives(new, self._own)
        others = sorted(self._entries, key=outgrown.__contains__)
        # What it supersedes stays until it is complete, so that a kill loses one turn at most.
        kept, _ = fitting([new, *superseded, *reversed(needed), *others], room_nbytes)
        if len(kept) <= len(self._entries):
            self._entries = kept[1:]
            self._files.retain(kept)
        self._write(new, table, state)
        self._entries = [entry for entry in kept if entry not in superseded]
        for entry in outgrown:
            self._files.set_used(entry, 0)
        for entry in (*needed, new):
            self._files.set_used(entry, time.time_ns())

    def _write(self, entry: CacheEntry, table: BlockTable, state: KVCache) -> None:
        writer = BlockWriter()
        for block, pool, page in _pages(entry, table):
            if not self._files.has(block):
                with self._files.creating(block) as file:
                    writer.write(file, block, state.read(pool, page))
        with self._files.creating(entry) as file, io.BufferedWriter(file) as stream:
            stream.write(entry.encode())

    def _discard(self, entry: CacheEntry, block: BlockRecord | None, error: OSError) -> None:
        """All that share the block go, and so do their other blocks, which nothing now vouches for."""
        lost = [
            each
            for each in self._entries
            if each is entry or (block and any(block.key in keys for keys in each.block_keys.values()))
        ]
        self._entries = [each for each in self._entries if each not in lost]
        with self._tolerant():
            if self._files.path(entry).exists():  # otherwise another process has merely made room
                self._report_damage(error)
            for each in (*lost, *([block] if block else ())):
                self._files.path(each).unlink(missing_ok=True)
            with self._files.locked(_PATIENCE_S):
                self._tidy()

    def _tidy(self) -> None:
        self._refresh()
        self._files.retain(self._entries)

    def _refresh(self) -> None:
        """Take in what other processes have done."""
        keys = self._files.last_used(MAX_ENTRIES)
        self._entries = [entry for entry in self._entries if entry.key in keys]
        self._entries, _ = fitting(self._read(keys), self._cap_nbytes)

    def _read(self, keys: Iterable[int]) -> Iterator[CacheEntry]:
        known = {entry.key: entry for entry in self._entries}
        for key in keys:
            try:
                if key in known:
                    yield known[key]
                elif entry := self._files.read(key):
                    if (
                        entry.identity == self._identity
                        and entry.transcript.token_ids.max() >= self._vocab_size
                    ):
                        raise ValueError("its tokens are not this model's")
                    yield entry
            except (OSError, ValueError) as error:
                self._report_damage(error)

    @contextlib.contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "another process keeps it locked" if isinstance(error, TimeoutError) else cause_of(error)
            self._warn("Cannot write to the prompt cache in %s: %s. Prompts may not outlive this run.", cause)

    def _report_damage(self, error: Exception) -> None:
        self._warn(
            "An entry of the prompt cache in %s is damaged: %s. It will be made anew.", cause_of(error)
        )

    def _warn(self, message: str, *details: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, self._files.folder.parent, *details)


def _pages(entry: CacheEntry, table: BlockTable) -> Iterator[tuple[BlockRecord, PagePool, int]]:
    """One of the two may be a start of the other."""
    for pool in entry.pools:
        for block, page in zip(entry.blocks(pool), table.committed(pool), strict=False):
            yield block, pool, page
