"""The indexer, which chooses the groups of tokens that sparse attention sees.

Its keys are shared out among a page's KV heads, `share` channels to each, from byte `offset` of its part on.
"""

from typing import Any

import numpy as np

from offload.backends.cpu.jit import native
from offload.backends.cpu.kv_pages import BLOCK_NBYTES, Pages, home_of, panel_product
from offload.backends.cpu.memory import address_of, copy, float_pointer, integer_pointer
from offload.backends.cpu.pointwise import NormParts, normalize_row
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, Emitter, Value, emitted
from offload.backends.cpu.write_kv import Rotation, find_turns, narrowing, rotate, scale_row
from offload.ops.attention import Indexer
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.pages import PAGE_TOKENS
from offload.quant.formats import Format


def workspace_nbytes(spec: Indexer) -> int:
    return spec.num_heads * BLOCK_NBYTES + 4 * PAGE_TOKENS * spec.head_dim


@kernel
def store_index(format: Format) -> Body:
    """Write the keys, and make the queries ready in place. A task is a token, and needs those before it."""
    value_nbytes, row_nbytes, put = format.nbytes(1), format.nbytes(PAGE_TOKENS), narrowing(format)

    @emitted()
    def add(e: Emitter, first: Value, sums: Value, count: Value) -> None:
        with e.loop(count) as index:
            stored = target().load_floats(first + index * row_nbytes, format, 1)
            (sums + index * 4).store((sums + index * 4).load(F32, 1) + stored)

    def body(
        start: int, stop: int, workspace: int, x: Array, head_dim: int, group_tokens: int,
        query_norm: NormParts, key_norm: NormParts, rotation: Rotation,
        pages: Pages, offset: int, share: int, tables: Indices,
        seq_ids: Indices, parents: Indices, positions: Indices, slots: Indices, first: int,
    ) -> None:  # fmt: skip
        for token in range(first + start, first + stop):
            row, position = address_of(x) + (token - first) * x.strides[0], positions[token]
            key, node = row + 4 * (x.shape[1] - head_dim), token
            find_turns(rotation, position, workspace)
            for query in range(row, key, 4 * head_dim):
                normalize_row(query, query, head_dim, query_norm)
                rotate(query, workspace, len(rotation[0]), rotation[2])
            if position % group_tokens == group_tokens - 1:
                for back in range(1, group_tokens):
                    node = parents[node] if node >= 0 else node
                    slot = slots[node] if node >= 0 else position - back
                    for channel in range(0, head_dim, share):
                        home = home_of(pages, tables[seq_ids[token], slot // PAGE_TOKENS], channel // share)
                        column = home + offset + slot % PAGE_TOKENS * value_nbytes
                        add(column, key + 4 * channel, min(share, head_dim - channel))
                scale_row(key, head_dim, 1 / group_tokens, key)
                normalize_row(key, key, head_dim, key_norm)
                find_turns(rotation, position + 1 - group_tokens, workspace)
                rotate(key, workspace, len(rotation[0]), rotation[2])
            for channel in range(0, head_dim, share):
                home = home_of(pages, tables[seq_ids[token], slots[token] // PAGE_TOKENS], channel // share)
                column = home + offset + slots[token] % PAGE_TOKENS * value_nbytes
                put(column, row_nbytes, key + 4 * channel, min(share, head_dim - channel))

    return body


@kernel
def choose_groups(format: Format) -> Body:
    """A task is a token. Its row of `chosen` holds the groups' scores until they become marks."""
    row_nbytes, score = format.nbytes(PAGE_TOKENS), panel_product(format, mixing=False)

    def body(
        start: int, stop: int, workspace: int, x: Array, head_dim: int, group_tokens: int, num_kept: int,
        pages: Pages, offset: int, share: int, tables: Indices, seq_ids: Indices, positions: Indices,
        slots: Indices, context_lens: Indices, entries: Indices, exits: Indices, first: int, chosen: Array,
    ) -> None:  # fmt: skip
        num_heads, scores = x.shape[1] // head_dim - 1, float_pointer(workspace)
        keys = workspace + num_heads * BLOCK_NBYTES
        for token in range(first + start, first + stop):
            queries = address_of(x) + (token - first) * x.strides[0]
            row = address_of(chosen) + (token - first) * chosen.strides[0]
            marks, num_complete = float_pointer(row), (positions[token] + 1) // group_tokens
            for group in range(chosen.shape[1]):
                marks[group] = 1
            if num_complete <= num_kept:
                continue
            for low in range(0, slots[token] + 1, PAGE_TOKENS):
                for channel in range(0, head_dim, share):
                    home = home_of(pages, tables[seq_ids[token], low // PAGE_TOKENS], channel // share)
                    nbytes = min(share, head_dim - channel) * row_nbytes
                    copy(keys + channel * row_nbytes, home + offset, nbytes)
                score(queries, 4 * head_dim, workspace, num_heads, keys, head_dim, keys)
                for slot in range(low, min(low + PAGE_TOKENS, slots[token] + 1)):
                    other, past = token - slots[token] + slot, slot < context_lens[token]
                    position = slot if past else positions[other]
                    if (position + 1) % group_tokens == 0 and (
                        past or entries[other] <= entries[token] < exits[other]
                    ):
                        total = np.float32(0)
                        for head in range(num_heads):
                            total += max(scores[head * BLOCK_NBYTES // 4 + slot - low], np.float32(0))
                        marks[position // group_tokens] = abs(total)
            _mark_best(integer_pointer(row), marks, num_complete, num_kept)

    return body


@native
def _mark_best(scores: Any, marks: Any, count: int, num_kept: int) -> None:
    """Scores are never negative, so their bits are in order. The least that is kept is found bit by bit."""
    least = 0
    for bit in range(30, -1, -1):
        if _count_from(scores, count, least | 1 << bit) >= num_kept:
            least |= 1 << bit
    num_ties = num_kept - _count_from(scores, count, least + 1)
    for group in range(count):
        num_ties -= scores[group] == least
        marks[group] = scores[group] > least or (scores[group] == least and num_ties >= 0)


@native
def _count_from(scores: Any, count: int, least: int) -> int:
    total = 0
    for group in range(count):
        total += scores[group] >= least
    return total
