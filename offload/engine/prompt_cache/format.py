"""The prompt cache's stored format, which docs/caching.md specifies.

An entry holds a prefix's token ids. Those determine the keys of its blocks, which hold the state.
"""

import hashlib
import struct
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from offload.memory.kv_manager import RECURRENT, PagePool, resumable_length
from offload.ops.pages import PAGE_TOKENS, pages_for
from offload.sizes import round_up
from offload.system import IO_ALIGNMENT
from offload.tokenizer.token_reuse import Transcript, common_prefix_len

VERSION = 1
MAX_INDEX_NBYTES = 4 << 20  # RAM for the transcripts of all entries

_MAGIC = b"OFFLDPFX"
_HEADER = struct.Struct("<8sI16sIIII")  # magic, version, identity, and four counts
_POOL = struct.Struct("<qQ")  # code, bytes in a block
_REPLY = struct.Struct("<II")  # start, stop
_MAX_POOLS = 8
_RANGE_NBYTES = 128  # RAM for a Python `range` and its two integers
_RECURRENT_CODE = -1  # An attention pool's code is its window, or 0 for none.

SIGNATURE = _MAGIC + VERSION.to_bytes(4, "little")
MAX_ENTRY_NBYTES = _HEADER.size + _MAX_POOLS * _POOL.size + MAX_INDEX_NBYTES


class BlockRecord(NamedTuple):
    """A block is one page of every layer in a pool."""

    key: int
    nbytes: int
    positions: range  # of the tokens that it holds, if the pool's layers are attention layers


@dataclass(frozen=True, eq=False)
class CacheEntry:
    identity: bytes  # a hash of the model and its settings
    transcript: Transcript
    num_tokens: int  # leading tokens of the transcript whose state the blocks hold
    pools: Mapping[PagePool, int]  # bytes in a block of each pool

    @classmethod
    def decode(cls, data: bytes, key: int) -> Self:
        """Parse an entry, or raise ValueError if it is invalid or does not have this key."""
        has_header = len(data) >= _HEADER.size and data.startswith(SIGNATURE)
        if not has_header or xxhash.xxh3_64_intdigest(data) != key:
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
        reply_bounds = np.frombuffer(data, "<u4", 2 * num_replies, replies_start).astype(np.int64)
        token_ids = np.frombuffer(data, "<i4", offset=ids_start).astype(np.int32)
        if (
            len(codes) < num_pools
            or min(codes) < _RECURRENT_CODE
            or token_ids.min() < 0
            or (np.diff(reply_bounds, append=num_ids) < 0).any()
            or (reply_bounds[::2] == reply_bounds[1::2]).any()
        ):
            raise ValueError("its contents are not valid")
        replies = tuple(range(*pair) for pair in _REPLY.iter_unpack(data[replies_start:ids_start]))
        pools = {_decode_pool(code): nbytes for code, nbytes in codes.items()}
        return cls(identity, Transcript(token_ids, replies), num_tokens, pools)

    def encode(self) -> bytes:
        token_ids, replies = self.transcript.token_ids, self.transcript.replies
        counts = self.num_tokens, len(self.pools), len(replies), len(token_ids)
        parts = [_HEADER.pack(_MAGIC, VERSION, self.identity, *counts)]
        parts += (_POOL.pack(_encode_pool(pool), nbytes) for pool, nbytes in self.pools.items())
        parts += (_REPLY.pack(reply.start, reply.stop) for reply in replies)
        return b"".join((*parts, token_ids.astype("<i4").tobytes()))

    @cached_property
    def key(self) -> int:
        """The hash that is both the file's name and its checksum."""
        return xxhash.xxh3_64_intdigest(self.encode())

    @cached_property
    def file_nbytes(self) -> int:
        return round_up(len(self.encode()), IO_ALIGNMENT)

    @property
    def index_nbytes(self) -> int:
        return _index_nbytes(len(self.transcript.token_ids), len(self.transcript.replies))

    @cached_property
    def block_keys(self) -> "dict[PagePool, array[int]]":
        """The keys of each pool's blocks, in the order of `BlockTable.committed_pages`."""
        return {pool: array("Q", self._hash_blocks(pool)) for pool in self.pools}

    def blocks(self, pool: PagePool) -> Iterator[BlockRecord]:
        keys = self.block_keys[pool]
        for page, key in enumerate(keys, pages_for(self.num_tokens) - len(keys)):
            yield BlockRecord(
                key, self.pools[pool], range(self.num_tokens)[page * PAGE_TOKENS :][:PAGE_TOKENS]
            )

    def cut(self, num_tokens: int) -> Self:
        """Return the entry for the first `num_tokens`. Of later ids, it keeps only the rest of a reply.

        Many conversations may keep one snapshot alive, so it must not hold the message that followed it.
        """
        replies = tuple(reply for reply in self.transcript.replies if reply.start < num_tokens)
        stop = max([num_tokens, *(reply.stop for reply in replies)])
        transcript = Transcript(self.transcript.token_ids[:stop].copy(), replies)
        return replace(self, transcript=transcript, num_tokens=num_tokens)

    def resumable_length(self, num_tokens: int) -> int:
        return resumable_length(self.pools, self.num_tokens, num_tokens)

    def num_reusable(self, token_ids: NDArray[np.int32]) -> int:
        """Return how many leading tokens of `token_ids` this entry can supply the state for."""
        return self.resumable_length(common_prefix_len(token_ids, self.transcript.token_ids))

    def _hash_blocks(self, pool: PagePool) -> Iterator[int]:
        """Yield a hash of all ids up to each block's end. Prompts are untrusted, so xxhash would not do."""
        digest = hashlib.blake2b(SIGNATURE + self.identity, digest_size=8)
        digest.update(_POOL.pack(_encode_pool(pool), self.pools[pool]))
        token_ids, num_pages = self.transcript.token_ids[: self.num_tokens], pages_for(self.num_tokens)
        first = num_pages - 1 if pool.is_recurrent else pool.first_visible_page(self.num_tokens)
        for page in range(num_pages):
            digest.update(token_ids[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS].astype("<i4").tobytes())
            if page >= first:
                yield int.from_bytes(digest.digest())


def is_other_version(header: bytes) -> bool:
    return len(header) >= len(SIGNATURE) and header.startswith(_MAGIC) and not header.startswith(SIGNATURE)


def block_file_nbytes(nbytes: int) -> int:
    """Return the size of a block's file, which adds a checksum and padding for direct I/O."""
    return round_up(nbytes + 8, IO_ALIGNMENT)


def _encode_pool(pool: PagePool) -> int:
    return _RECURRENT_CODE if pool.is_recurrent else pool.window or 0


def _decode_pool(code: int) -> PagePool:
    return RECURRENT if code == _RECURRENT_CODE else PagePool(code or None)


def _index_nbytes(num_ids: int, num_replies: int) -> int:
    return 4 * num_ids + _RANGE_NBYTES * num_replies
