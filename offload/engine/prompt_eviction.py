"""Which entries stay in the prompt folder."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from offload.engine.prompt_entry import MAX_INDEX_NBYTES, Entry, block_file_nbytes
from offload.sizes import ceil_div
from offload.spec.pages import PAGE_TOKENS, pages_for
from offload.text.adoption import num_shared

MAX_ENTRIES = 256

_MAX_SUFFIX_TOKENS = 32  # at a prompt's end, that a template may drop from the next


class Relatives(NamedTuple):
    """What a new entry makes of those before it."""

    superseded: list[Entry]  # it serves all that they do
    needed: list[Entry]  # its first snapshot, which others may share, and its last, for another reply
    outgrown: list[Entry]  # its conversation's other snapshots


def relatives(new: Entry, others: Iterable[Entry]) -> Relatives:
    superseded, ancestors, dead_ends = list[Entry](), list[Entry](), list[Entry]()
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


def fitting(ranked: Iterable[Entry], room_nbytes: float) -> tuple[list[Entry], int]:
    """Each that fits beside those before it, and the size of their files. Shared blocks count once."""
    kept, held, nbytes, index_nbytes = list[Entry](), set[int](), 0, 0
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


def cut_to_fit(entry: Entry, room_nbytes: int) -> Entry | None:
    """None if its layers allow no start of it that fits."""
    kept, nbytes = fitting([entry], float("inf"))
    if not kept or nbytes <= room_nbytes:
        return entry if kept else None
    excess = ceil_div(nbytes - room_nbytes, sum(map(block_file_nbytes, entry.pools.values())))
    count = entry.resumable(max(pages_for(entry.num_tokens) - excess, 0) * PAGE_TOKENS)
    return replace(entry, num_tokens=count) if count else None


def _prompt_tokens(entry: Entry) -> int:
    replies, count = entry.transcript.replies, len(entry.transcript.token_ids)
    return replies[-1].start if replies and replies[-1].stop == count else count
