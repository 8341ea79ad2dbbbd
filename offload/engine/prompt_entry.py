"""An entry of the prompt folder, and the blocks that it names. docs/prompt-cache.md has the format."""

import hashlib
import struct
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from offload.sizes import round_up
from offload.spec.pages import PAGE_TOKENS, pages_for
from offload.store.table import Pool, first_page, resumable
from offload.system import IO_ALIGNMENT
from offload.text.adoption import Transcript, num_shared

VERSION = 1
MAX_INDEX_NBYTES = 4 << 20  # of RAM, for the transcripts of all entries

_MAGIC = b"OFFLDPFX"
_HEADER = struct.Struct("<8sI16sIIII")
_POOL, _REPLY = struct.Struct("<qQ"), struct.Struct("<II")
_MAX_POOLS = 8
_RANGE_NBYTES = 128  # of RAM, with its ends
_CODES: dict[Pool, int] = {None: 0, "state": -1}  # a window stands for itself
_POOLS = {code: pool for pool, code in _CODES.items()}

SIGNATURE = _MAGIC + VERSION.to_bytes(4, "little")
MAX_ENTRY_NBYTES = _HEADER.size + _MAX_POOLS * _POOL.size + MAX_INDEX_NBYTES


def is_other_version(start: bytes) -> bool:
    """Given the first bytes of an entry."""
    return len(start) >= len(SIGNATURE) and start.startswith(_MAGIC) and not start.startswith(SIGNATURE)


def block_file_nbytes(nbytes: int) -> int:
    """With its checksum, and padded for direct I/O."""
    return round_up(nbytes + 8, IO_ALIGNMENT)


class Block(NamedTuple):
    """One page, in all the layers of a pool."""

    key: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class Entry:
    identity: bytes  # of the model and its settings
    transcript: Transcript
    num_tokens: int  # at its start, whose state the blocks hold
    pools: Mapping[Pool, int]  # the bytes of a block in each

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
    def block_keys(self) -> "dict[Pool, array[int]]":
        """In the order of `PageTable.committed`."""
        return {pool: array("Q", self._chain(pool)) for pool in self.pools}

    def blocks(self, pool: Pool) -> Iterator[Block]:
        return (Block(key, self.pools[pool]) for key in self.block_keys[pool])

    def resumable(self, num_tokens: int) -> int:
        return resumable(self.pools, self.num_tokens, num_tokens)

    def serves(self, token_ids: NDArray[np.int32]) -> int:
        """The most of them, from the start, that it has the state after."""
        return self.resumable(num_shared(token_ids, self.transcript.token_ids))

    def _chain(self, pool: Pool) -> Iterator[int]:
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
