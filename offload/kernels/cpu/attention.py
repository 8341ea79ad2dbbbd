"""Paged attention over a packed batch. `PageLayout` describes the pages, `Batch` who sees whom."""

import math
from typing import Any

import numpy as np

from offload.device import Array
from offload.kernels.cpu.jit import native
from offload.kernels.cpu.memory import LINE_NBYTES, address_of, clear, copy, float_pointer
from offload.kernels.cpu.pointwise import exp, normalize_row
from offload.kernels.cpu.pool import Body, kernel
from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import F32, Emitter, Value, Variable, emitted
from offload.spec.batch import Indices
from offload.spec.pages import PAGE_TOKENS
from offload.spec.tensors import Format

TILE_QUERIES = 48  # queries that share one pass over a KV head

_BLOCK_PAGES = 8  # pages between two steps of the running softmax
_BLOCK_NBYTES = 4 * _BLOCK_PAGES * PAGE_TOKENS  # of a query's scores
_NO_SCORE = -1e30  # finite, so that a block that is wholly hidden gives zeros, not NaN


@kernel
def store_tokens(format: Format) -> Body:
    """Normalize and rotate queries and keys in place, then write keys and values. A task is a KV head."""
    value_nbytes = format.nbytes(1)

    @emitted()
    def put(e: Emitter, address: Value, value: Value) -> None:
        address.store(target().narrow(value, format))

    def body(
        start: int, stop: int, workspace: int, qkv: Array, head_dim: int,
        query_norm: Array, key_norm: Array, eps: float,
        frequencies: Array, amplitude: float, interleaved: bool,
        pages: Array, tables: Indices,
        owners: Indices, positions: Indices, slots: Indices, first: int,
    ) -> None:  # fmt: skip
        num_kv_heads, num_pairs = pages.shape[1], len(frequencies)
        group = qkv.shape[1] // (head_dim * num_kv_heads) - 2
        cos, sin = float_pointer(workspace), float_pointer(workspace + 4 * num_pairs)
        for token in range(len(qkv)):
            for pair in range(num_pairs):
                angle = np.float32(positions[first + token]) * frequencies[pair]
                cos[pair], sin[pair] = math.cos(angle) * amplitude, math.sin(angle) * amplitude
            slot, row = slots[first + token], address_of(qkv) + token * qkv.strides[0]
            page = tables[owners[first + token], slot // PAGE_TOKENS]
            for head in range(start, stop):
                key = row + 4 * head_dim * (group * num_kv_heads + head)
                for member in range(group + 1):
                    vector = row + 4 * head_dim * (group * head + member) if member < group else key
                    norm = query_norm if member < group else key_norm
                    if len(norm):
                        normalize_row(vector, vector, head_dim, norm, norm[:0], eps, False)
                    x = float_pointer(vector)
                    for pair in range(num_pairs):
                        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + num_pairs)
                        x[i], x[j] = x[i] * cos[pair] - x[j] * sin[pair], x[j] * cos[pair] + x[i] * sin[pair]
                keys, values = float_pointer(key), float_pointer(key + 4 * head_dim * num_kv_heads)
                home, index = _home(pages, page, head), slot % PAGE_TOKENS
                for channel in range(head_dim):
                    put(home + (channel * PAGE_TOKENS + index) * value_nbytes, keys[channel])
                for panel in range(0, head_dim, PAGE_TOKENS):
                    line = home + (head_dim + panel + index) * PAGE_TOKENS * value_nbytes
                    for n in range(PAGE_TOKENS):
                        put(
                            line + n * value_nbytes,
                            values[panel + n] if panel + n < head_dim else np.float32(0),
                        )

    return body


@kernel
def attend(format: Format) -> Body:
    """A task is `TILE_QUERIES` queries of one KV head, counted token by token over the heads it serves."""
    row_nbytes = format.nbytes(PAGE_TOKENS)
    score, mix = _panel_product(format, mixing=False), _panel_product(format, mixing=True)

    def body(
        start: int, stop: int, workspace: int, qkv: Array, head_dim: int, scale: float, window: int,
        pages: Array, tables: Indices,
        owners: Indices, parents: Indices, positions: Indices, slots: Indices, first: int, out: Array,
    ) -> None:  # fmt: skip
        group = out.shape[1] // (head_dim * pages.shape[1])
        num_queries, width = len(qkv) * group, (head_dim + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
        num_tiles = (num_queries + TILE_QUERIES - 1) // TILE_QUERIES
        # For each query: a block of scores, the query, its sum of values, and its softmax's running state.
        scores, stride = workspace, 4 * width
        queries = scores + TILE_QUERIES * _BLOCK_NBYTES
        sums = queries + TILE_QUERIES * stride
        states = sums + TILE_QUERIES * stride
        for task in range(start, stop):
            head, begin = task // num_tiles, task % num_tiles * TILE_QUERIES
            end = min(begin + TILE_QUERIES, num_queries)
            while begin < end:
                # The tile's next queries that belong to one sequence, and the slots that any of them sees.
                owner, count = owners[first + begin // group], 0
                low_slot, stop_slot = 1 << 31, 0
                for index in range(begin, end):
                    token = first + index // group
                    if owners[token] != owner:
                        break
                    copy(queries + count * stride, _query(qkv, head, group, index, head_dim), 4 * head_dim)
                    float_pointer(states)[2 * count] = _NO_SCORE
                    float_pointer(states)[2 * count + 1] = 0
                    low_slot = min(low_slot, max(positions[token] - window + 1, 0))
                    stop_slot, count = slots[token] + 1, count + 1
                clear(sums, count * stride)

                low, last = low_slot // PAGE_TOKENS, (stop_slot - 1) // PAGE_TOKENS
                while low <= last:
                    high = min((low // _BLOCK_PAGES + 1) * _BLOCK_PAGES, last + 1)
                    for page in range(low, high):
                        keys = _home(pages, tables[owner, page], head)
                        block = scores + 4 * PAGE_TOKENS * (page - low)
                        score(queries, stride, block, count, keys, head_dim, keys + head_dim * row_nbytes)
                    for n in range(count):
                        row, size = scores + n * _BLOCK_NBYTES, (high - low) * PAGE_TOKENS
                        token = first + (begin + n) // group
                        _mask(row, low * PAGE_TOKENS, size, token, window, parents, positions, slots)
                        _softmax_step(row, size, scale, states + 8 * n, sums + n * stride, width)
                    for page in range(low, high):
                        values = _home(pages, tables[owner, page], head) + head_dim * row_nbytes
                        ahead = _home(pages, tables[owner, min(page + _BLOCK_PAGES, last)], head)
                        block = scores + 4 * PAGE_TOKENS * (page - low)
                        # Only written slots: even a zero weight would not cancel a stale NaN.
                        depth = min(PAGE_TOKENS, stop_slot - page * PAGE_TOKENS)
                        for channel in range(0, width, PAGE_TOKENS):
                            at = channel * row_nbytes
                            mix(sums + 4 * channel, stride, block, count, values + at, depth, ahead + at)
                    low = high

                for n in range(count):
                    total = float_pointer(sums + n * stride)
                    result = float_pointer(_query(out, head, group, begin + n, head_dim))
                    share = np.float32(1) / float_pointer(states)[2 * n + 1]
                    for channel in range(head_dim):
                        result[channel] = total[channel] * share
                begin += count

    return body


@native
def _query(rows: Array, kv_head: int, group: int, index: int, head_dim: int) -> int:
    """The address of a KV head's query with that index, or of its result."""
    token, member = divmod(index, group)
    return address_of(rows) + token * rows.strides[0] + 4 * head_dim * (kv_head * group + member)  # type: ignore[no-any-return]


@native
def _home(pages: Array, page: int, head: int) -> int:
    return address_of(pages) + page * pages.strides[0] + head * pages.strides[1]  # type: ignore[no-any-return]


@native
def _mask(
    row: int,
    low: int,
    size: int,
    token: int,
    window: int,
    parents: Indices,
    positions: Indices,
    slots: Indices,
) -> None:
    """Hide what `token` does not see among `size` scores, which are those of the slots from `low` on."""
    oldest = positions[token] - window + 1
    node, seen = token, slots[token] + 0
    _hide(row, size, seen + 1 - low, size)
    # Up the tree until a node that follows every slot before it. On a chain that is the token itself.
    while node >= 0 and positions[node] != slots[node]:
        seen = slots[parents[node]] if parents[node] >= 0 else positions[node] - 1
        _hide(row, size, seen + 1 - low, slots[node] + (positions[node] < oldest) - low)
        node = parents[node]
    _hide(row, size, 0, min(oldest, seen + 1) - low)


@emitted()
def _hide(e: Emitter, row: Value, size: Value, start: Value, stop: Value) -> None:
    start = start.at_least(0)
    with e.loop(stop.at_most(size) - start) as index:
        (row + (start + index) * 4).store(e.zeros(F32).like(-math.inf))


@emitted()
def _softmax_step(
    e: Emitter, row: Value, size: Value, scale: Value, state: Value, sums: Value, width: Value
) -> None:
    """Turn scores into weights, and rescale what came before. `state` is the peak and the total weight."""
    peak, weight = state.load(F32), (state + 4).load(F32)
    lanes = target().lanes
    peaks, total = Variable(peak.splat(lanes)), Variable(e.zeros(F32, lanes))
    with e.loop(size // lanes) as index:
        peaks.value = peaks.value.at_least((row + index * (4 * lanes)).load(F32, lanes))
    new_peak = peaks.value.reduce(Value.at_least)
    with e.loop(size // lanes) as index:
        address = row + index * (4 * lanes)
        weights = exp((address.load(F32, lanes) - new_peak.splat(lanes)) * scale.splat(lanes))
        address.store(weights)
        total.value += weights
    decay = exp((peak - new_peak) * scale)
    with e.loop(width // lanes) as index:
        address = sums + index * (4 * lanes)
        address.store(address.load(F32, lanes) * decay.splat(lanes))
    state.store(new_peak)
    (state + 4).store(weight.fma(decay, total.value.reduce()))


def _panel_product(format: Format, *, mixing: bool) -> Any:
    """scores = vectors @ panel or, if mixing, vectors += scores @ panel, while fetching `ahead`.

    A panel is `depth` rows of a page: its keys, or some channels of its values.
    """
    lanes, row_nbytes = target().lanes, format.nbytes(PAGE_TOKENS)
    num_sums = 16 if target().num_registers == 32 else 12

    def emit_rows(
        e: Emitter, outs: list[Value], lefts: list[Value], panel: Value, depth: Value, ahead: Value
    ) -> None:
        num_vectors = min(PAGE_TOKENS // lanes, 4 if 4 * len(outs) <= 8 else 2)
        with e.loop(PAGE_TOKENS // (lanes * num_vectors)) as strip:
            columns = [(strip * num_vectors + vector) * lanes for vector in range(num_vectors)]
            homes = [[out + column * 4 for column in columns] for out in outs]
            sums = [
                [Variable(h.load(F32, lanes) if mixing else e.zeros(F32, lanes)) for h in row]
                for row in homes
            ]
            with e.loop(depth) as k:
                for offset in range(0, row_nbytes, LINE_NBYTES):
                    (ahead + k * row_nbytes + offset).prefetch(level=2)
                line = panel + k * row_nbytes
                vectors = [
                    target().load_floats(line + column * format.nbytes(1), format, lanes)
                    for column in columns
                ]
                for left, row in zip(lefts, sums, strict=True):
                    factor = (left + k * 4).load(F32).splat(lanes)
                    for vector, total in zip(vectors, row, strict=True):
                        total.value = vector.fma(factor, total.value)
            for home_row, row in zip(homes, sums, strict=True):
                for home, total in zip(home_row, row, strict=True):
                    home.store(total.value)

    @emitted()
    def product(e: Emitter, vectors: Value, stride: Value, scores: Value, count: Value, *rest: Value) -> None:
        done = Variable(count.like(0))
        for height in (num_sums // 2, 4, 2, 1):
            with e.loop((count - done.value) // height):
                rows = [done.value + n for n in range(height)]
                sides = [scores + r * _BLOCK_NBYTES for r in rows], [vectors + r * stride for r in rows]
                outs, lefts = reversed(sides) if mixing else sides
                emit_rows(e, outs, lefts, *rest)
                done.value += height

    return product
