"""The indexer, which chooses the groups of tokens that sparse attention sees.

Its keys are split among a page's KV heads. Each head's part holds `channels` of them from byte `offset` on.
"""

from typing import Any

import numpy as np

from offload.backends.cpu.jit import native
from offload.backends.cpu.kv_pages import BLOCK_NBYTES, Pages, head_address, panel_matmul
from offload.backends.cpu.memory import address_of, copy, float_pointer, integer_pointer
from offload.backends.cpu.pointwise import NormArgs, normalize_row, scale_row
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, Emitter, Value, emitted
from offload.backends.cpu.write_kv import RopeArgs, apply_rope, fill_cos_sin, strided_writer
from offload.ops.attention import Indexer
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.pages import PAGE_TOKENS
from offload.quant.formats import Format


def workspace_nbytes(spec: Indexer) -> int:
    return spec.num_heads * BLOCK_NBYTES + 4 * PAGE_TOKENS * spec.head_dim


@kernel
def store_index(format: Format) -> Body:
    """Write the keys, and normalize and rotate the queries in place. Tasks are tokens, and run in order."""
    value_nbytes, row_nbytes = format.nbytes(1), format.nbytes(PAGE_TOKENS)
    put = strided_writer(format)

    @emitted()
    def add(e: Emitter, first: Value, sums: Value, count: Value) -> None:
        with e.loop(count) as index:
            stored = target().load_floats(first + index * row_nbytes, format, 1)
            (sums + index * 4).store((sums + index * 4).load(F32, 1) + stored)

    def body(
        start: int, stop: int, workspace: int, x: Array, head_dim: int, group_tokens: int,
        query_norm: NormArgs, key_norm: NormArgs, rope: RopeArgs,
        pages: Pages, offset: int, channels: int, tables: Indices,
        seq_ids: Indices, parents: Indices, positions: Indices, slots: Indices, first: int,
    ) -> None:  # fmt: skip
        for token in range(first + start, first + stop):
            row = address_of(x) + (token - first) * x.strides[0]
            position = positions[token]
            key = row + 4 * (x.shape[1] - head_dim)
            node = token
            fill_cos_sin(rope, position, workspace)
            for query in range(row, key, 4 * head_dim):
                normalize_row(query, query, head_dim, query_norm)
                apply_rope(query, workspace, len(rope[0]), rope[2])
            if position % group_tokens == group_tokens - 1:  # A group's last token stores the mean key.
                for back in range(1, group_tokens):
                    node = parents[node] if node >= 0 else node
                    slot = slots[node] if node >= 0 else position - back
                    for channel in range(0, head_dim, channels):
                        page = tables[seq_ids[token], slot // PAGE_TOKENS]
                        part = head_address(pages, page, channel // channels)
                        column = part + offset + slot % PAGE_TOKENS * value_nbytes
                        add(column, key + 4 * channel, min(channels, head_dim - channel))
                scale_row(key, head_dim, 1 / group_tokens, key)
                normalize_row(key, key, head_dim, key_norm)
                fill_cos_sin(rope, position + 1 - group_tokens, workspace)
                apply_rope(key, workspace, len(rope[0]), rope[2])
            for channel in range(0, head_dim, channels):
                page = tables[seq_ids[token], slots[token] // PAGE_TOKENS]
                part = head_address(pages, page, channel // channels)
                column = part + offset + slots[token] % PAGE_TOKENS * value_nbytes
                put(column, row_nbytes, key + 4 * channel, min(channels, head_dim - channel))

    return body


@kernel
def choose_groups(format: Format) -> Body:
    """A task is a token. Its row of `chosen` holds the groups' scores until they are replaced by 0 or 1."""
    row_nbytes = format.nbytes(PAGE_TOKENS)
    score = panel_matmul(format, keys=True)

    def body(
        start: int, stop: int, workspace: int, x: Array, head_dim: int, group_tokens: int, num_kept: int,
        pages: Pages, offset: int, channels: int, tables: Indices, seq_ids: Indices, positions: Indices,
        slots: Indices, context_lens: Indices, entries: Indices, exits: Indices, first: int, chosen: Array,
    ) -> None:  # fmt: skip
        num_heads = x.shape[1] // head_dim - 1
        scores = float_pointer(workspace)
        keys = workspace + num_heads * BLOCK_NBYTES
        for token in range(first + start, first + stop):
            queries = address_of(x) + (token - first) * x.strides[0]
            row = address_of(chosen) + (token - first) * chosen.strides[0]
            marks = float_pointer(row)
            num_complete = (positions[token] + 1) // group_tokens
            for group in range(chosen.shape[1]):
                marks[group] = 1
            if num_complete <= num_kept:
                continue
            for low in range(0, slots[token] + 1, PAGE_TOKENS):
                for channel in range(0, head_dim, channels):
                    page = tables[seq_ids[token], low // PAGE_TOKENS]
                    part = head_address(pages, page, channel // channels)
                    nbytes = min(channels, head_dim - channel) * row_nbytes
                    copy(keys + channel * row_nbytes, part + offset, nbytes)
                score(queries, 4 * head_dim, workspace, num_heads, keys, head_dim, keys)
                for slot in range(low, min(low + PAGE_TOKENS, slots[token] + 1)):
                    other = token - slots[token] + slot
                    past = slot < context_lens[token]
                    position = slot if past else positions[other]
                    if (position + 1) % group_tokens == 0 and (
                        past or entries[other] <= entries[token] < exits[other]
                    ):
                        total = np.float32(0)
                        for head in range(num_heads):
                            total += max(scores[head * BLOCK_NBYTES // 4 + slot - low], np.float32(0))
                        marks[position // group_tokens] = abs(total)
            _mark_top_k(integer_pointer(row), marks, num_complete, num_kept)

    return body


@native
def _mark_top_k(scores: Any, marks: Any, count: int, num_kept: int) -> None:
    """Set the marks of the `num_kept` highest scores to 1, and the others to 0. Earlier groups win ties."""
    # Scores are never negative, so their bits compare as integers, and the threshold is found bit by bit.
    threshold = 0
    for bit in range(30, -1, -1):
        if _count_at_least(scores, count, threshold | 1 << bit) >= num_kept:
            threshold |= 1 << bit
    num_ties = num_kept - _count_at_least(scores, count, threshold + 1)
    for group in range(count):
        num_ties -= scores[group] == threshold
        marks[group] = scores[group] > threshold or (scores[group] == threshold and num_ties >= 0)


@native
def _count_at_least(scores: Any, count: int, threshold: int) -> int:
    total = 0
    for group in range(count):
        total += scores[group] >= threshold
    return total
