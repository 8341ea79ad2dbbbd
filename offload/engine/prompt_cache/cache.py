"""The prompt cache: saves prefixes to disk, loads them and evicts them. A fault there is only a miss."""

import contextlib
import errno
import io
import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from offload.engine.prefix_cache import Relatives
from offload.engine.prompt_cache.files import BUFFER_NBYTES, BlockReader, BlockWriter, PromptFiles
from offload.engine.prompt_cache.format import MAX_INDEX_NBYTES, BlockRecord, CacheEntry, block_file_nbytes
from offload.errors import cause_of
from offload.memory.kv_cache import KVCache
from offload.memory.kv_manager import BlockTable, PagePool
from offload.ops.pages import PAGE_TOKENS, pages_for
from offload.sizes import GIB, ceil_div, format_size
from offload.tokenizer.token_reuse import Transcript

logger = logging.getLogger(__name__)

WORKING_NBYTES = 2 * MAX_INDEX_NBYTES + BUFFER_NBYTES  # RAM for the index, sets of its keys, and a buffer

_MAX_ENTRIES = 256
_DEFAULT_MAX_NBYTES = 16 * GIB
_MIN_FREE_NBYTES = GIB  # on the drive
_LOCK_TIMEOUT_S = 5.0
_MAX_SUFFIX_TOKENS = 32  # A template may drop this many of a prompt's last tokens from the next prompt.


class PromptCache:
    """The index lists every model's entries, as of the last time that this process changed the folder."""

    def __init__(self, files: PromptFiles, identity: bytes, vocab_size: int, max_nbytes: int | None) -> None:
        self._files = files
        self._identity = identity
        self._vocab_size = vocab_size
        self._max_nbytes = _DEFAULT_MAX_NBYTES if max_nbytes is None else max_nbytes
        # The most recently used come first. Other threads read the list, so it is replaced, never mutated.
        self._entries: list[CacheEntry] = []
        self._warned: set[str] = set()
        with self._warn_on_error():
            try:
                with files.locked(timeout_s=0):
                    self._clean_up()
            except TimeoutError:  # The process that holds the lock will clean up.
                self._refresh()

    def own_entries(self) -> list[CacheEntry]:
        """Return this model's entries. Any thread may call this."""
        return [entry for entry in self._entries if entry.identity == self._identity]

    def load(self, token_ids: NDArray[np.int32], table: BlockTable, kv_cache: KVCache) -> bool:
        """Fill the committed pages of `table`, with the state after its share of `token_ids`.

        On failure, discard the entry, so that it is not offered again, and return False.
        """
        entries = (entry for entry in self.own_entries() if entry.num_reusable(token_ids) == table.num_tokens)
        if not (entry := next(entries, None)):
            return False  # A save has evicted it since it was offered.
        block = None  # After an error, this is the block at fault.
        try:
            if entry.pools != kv_cache.pool_nbytes:
                raise OSError(errno.EIO, "its pages are not this model's")
            pages = list(_blocks_and_pages(entry, table))
            for block, _, _ in pages:
                if not self._files.has(block):
                    raise OSError(errno.EIO, "a file is missing or cut short")
            files = ((self._files.path(record), record) for record, _, _ in pages)
            with contextlib.closing(BlockReader(files)) as reader:
                for block, pool, page in pages:
                    reader.read(block, kv_cache.write(pool, page))
        except OSError as error:
            self._discard(entry, block, error)
            return False
        self._files.touch(entry, time.time_ns())
        return True

    def save(self, transcript: Transcript, table: BlockTable, kv_cache: KVCache) -> None:
        """Save the state after the first `table.num_tokens` tokens of the transcript."""
        entry = CacheEntry(self._identity, transcript, table.num_tokens, kv_cache.pool_nbytes)
        with self._warn_on_error(), self._files.locked(_LOCK_TIMEOUT_S):
            self._refresh()
            try:
                self._add(entry, table, kv_cache)
            finally:
                self._files.retain(self._entries)

    def _add(self, whole: CacheEntry, table: BlockTable, kv_cache: KVCache) -> None:
        _, used_nbytes = _select(self._entries, math.inf)
        room_nbytes = min(self._max_nbytes, used_nbytes + max(self._files.free_nbytes - _MIN_FREE_NBYTES, 0))
        new = _truncate_to_fit(whole, room_nbytes)
        if new is not whole:
            at_limit = room_nbytes == self._max_nbytes
            self._warn_once(
                "The prompt cache in %s has room for %s, too little for all of a prompt. %s.",
                format_size(room_nbytes),
                "Raise --prompt-cache-size" if at_limit else "Make room on its drive",
            )
        if not new:
            return
        token_ids = new.transcript.token_ids[: new.num_tokens]
        for entry in self.own_entries():
            if entry.num_reusable(token_ids) == new.num_tokens < entry.num_tokens:
                self._files.touch(entry, time.time_ns())  # This longer entry covers it.
                return
        older = [(entry, entry.transcript.token_ids, entry.num_tokens) for entry in self.own_entries()]
        relatives = Relatives(token_ids, new, older)
        ancestors = relatives.ancestors
        # Other conversations may share the first snapshot, and a regenerated reply needs the last.
        useful = ancestors[:1] + ancestors[1:][-1:]
        stale = ancestors[1:-1]
        stale += (entry for entry in relatives.branches if _is_dead_end(entry, relatives.num_shared[entry]))
        others = sorted(self._entries, key=stale.__contains__)
        # Superseded entries stay until the new one is complete, so that a kill loses one turn at most.
        kept, _ = _select([new, *relatives.superseded, *reversed(useful), *others], room_nbytes)
        if len(kept) <= len(self._entries):  # Something was evicted, so free its space before writing.
            self._entries = kept[1:]
            self._files.retain(kept)
        self._write(new, table, kv_cache)
        self._entries = [entry for entry in kept if entry not in relatives.superseded]
        for entry in stale:
            self._files.touch(entry, 0)
        for entry in (*useful, new):
            self._files.touch(entry, time.time_ns())

    def _write(self, entry: CacheEntry, table: BlockTable, kv_cache: KVCache) -> None:
        writer = BlockWriter()
        for block, pool, page in _blocks_and_pages(entry, table):
            if not self._files.has(block):
                with self._files.create(block) as file:
                    writer.write(file, block, kv_cache.read(pool, page))
        with self._files.create(entry) as file, io.BufferedWriter(file) as stream:
            stream.write(entry.encode())

    def _discard(self, entry: CacheEntry, block: BlockRecord | None, error: OSError) -> None:
        """Delete a damaged entry, all entries that share the damaged block, and the blocks of them all."""
        lost = [
            other
            for other in self._entries
            if other is entry or (block and any(block.key in keys for keys in other.block_keys.values()))
        ]
        self._entries = [other for other in self._entries if other not in lost]
        with self._warn_on_error():
            if self._files.path(entry).exists():  # Otherwise another process has merely evicted it.
                self._report_damage(error)
            for other in lost:
                self._files.path(other).unlink(missing_ok=True)
            if block:
                self._files.path(block).unlink(missing_ok=True)
            with self._files.locked(_LOCK_TIMEOUT_S):
                self._clean_up()

    def _clean_up(self) -> None:
        self._refresh()
        self._files.retain(self._entries)

    def _refresh(self) -> None:
        """Rebuild the index from the folder, which other processes may have changed."""
        keys = self._files.recent_keys(_MAX_ENTRIES)
        self._entries = [entry for entry in self._entries if entry.key in keys]
        self._entries, _ = _select(self._read_entries(keys), self._max_nbytes)

    def _read_entries(self, keys: Iterable[int]) -> Iterator[CacheEntry]:
        known = {entry.key: entry for entry in self._entries}
        for key in keys:
            try:
                if key in known:
                    yield known[key]
                elif entry := self._files.read(key):
                    is_own = entry.identity == self._identity
                    if is_own and entry.transcript.token_ids.max() >= self._vocab_size:
                        raise ValueError("its tokens are not this model's")
                    yield entry
            except (OSError, ValueError) as error:
                self._report_damage(error)

    @contextlib.contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "another process keeps it locked" if isinstance(error, TimeoutError) else cause_of(error)
            self._warn_once(
                "Cannot write to the prompt cache in %s: %s. Prompts may not outlive this run.", cause
            )

    def _report_damage(self, error: Exception) -> None:
        self._warn_once(
            "An entry of the prompt cache in %s is damaged: %s. It will be made anew.", cause_of(error)
        )

    def _warn_once(self, message: str, *details: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, self._files.folder.parent, *details)


def _blocks_and_pages(entry: CacheEntry, table: BlockTable) -> Iterator[tuple[BlockRecord, PagePool, int]]:
    """Pair the entry's blocks with the table's pages. Either may be a prefix of the other."""
    for pool in entry.pools:
        for block, page in zip(entry.blocks(pool), table.committed_pages(pool), strict=False):
            yield block, pool, page


def _select(ranked: Iterable[CacheEntry], room_nbytes: float) -> tuple[list[CacheEntry], int]:
    """Take each entry that still fits, and return them with their size on disk. Shared blocks count once."""
    selected: list[CacheEntry] = []
    seen_keys: set[int] = set()
    nbytes = index_nbytes = 0
    for entry in dict.fromkeys(ranked):
        new_keys = {pool: set(keys) - seen_keys for pool, keys in entry.block_keys.items()}
        block_nbytes = sum(len(new_keys[pool]) * block_file_nbytes(n) for pool, n in entry.pools.items())
        added = entry.file_nbytes + block_nbytes
        fits_index = len(selected) < _MAX_ENTRIES and index_nbytes + entry.index_nbytes <= MAX_INDEX_NBYTES
        if fits_index and nbytes + added <= room_nbytes:
            selected.append(entry)
            seen_keys.update(*new_keys.values())
            nbytes += added
            index_nbytes += entry.index_nbytes
    return selected, nbytes


def _truncate_to_fit(entry: CacheEntry, room_nbytes: int) -> CacheEntry | None:
    """Return the longest prefix of the entry that fits, or None if its layers can resume from none."""
    selected, nbytes = _select([entry], math.inf)
    if not selected:
        return None
    if nbytes <= room_nbytes:
        return entry
    excess_pages = ceil_div(nbytes - room_nbytes, sum(map(block_file_nbytes, entry.pools.values())))
    num_tokens = entry.resumable_length(max(pages_for(entry.num_tokens) - excess_pages, 0) * PAGE_TOKENS)
    return replace(entry, num_tokens=num_tokens) if num_tokens else None


def _is_dead_end(branch: CacheEntry, num_shared: int) -> bool:
    """Return whether a branch is the snapshot after a reply that was regenerated, or sent back changed."""
    replies = branch.transcript.replies
    length = len(branch.transcript.token_ids)
    prompt_tokens = replies[-1].start if replies and replies[-1].stop == length else length
    same_prompt = num_shared >= max(prompt_tokens - _MAX_SUFFIX_TOKENS, PAGE_TOKENS)
    return same_prompt and not branch.resumable_length(1)
