"""Paged attention over a packed batch, with an online softmax.

One kernel serves prefill, decode and draft trees. A token sees its sequence's past and its ancestors, inside
its window. In sparse attention it sees only the groups of those that the indexer chose.
"""

import math

from offload.backends.cpu.jit import native
from offload.backends.cpu.kv_pages import (
    BLOCK_NBYTES,
    BLOCK_PAGES,
    DECODED_ROW_NBYTES,
    Pages,
    hadamard,
    head_address,
    panel_matmul,
    panel_reader,
    panel_transposer,
)
from offload.backends.cpu.memory import address_of, clear, copy, float_pointer
from offload.backends.cpu.pointwise import exp, scale_row
from offload.backends.cpu.pool import WORKSPACE_NBYTES, Body, kernel
from offload.backends.cpu.target import target, vector_loops
from offload.backends.cpu.vectors import F32, Emitter, Value, Variable, emitted
from offload.ops.attention import Heads
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.pages import PAGE_TOKENS, row_nbytes_of
from offload.quant.formats import Format
from offload.sizes import ceil_div, round_up

Choice = tuple[Array, int, Indices]  # what `select_tokens` chose, the tokens per group, and `context_lens`

_MAX_TILE_QUERIES = 48  # the most queries that share one pass over a KV head
_SPARE_NBYTES = 4 * PAGE_TOKENS**2  # room for a panel of values, or for a block's sparse mask
_NO_SCORE = -1e30  # This is finite so that a block that is wholly masked gives zeros, not NaN.


def tile_size(spec: Heads, num_queries: int, num_threads: int) -> int:
    """Return the queries per task: few enough to fit the workspace, and to give every thread a task."""
    width = round_up(spec.head_dim, PAGE_TOKENS)
    free_nbytes = WORKSPACE_NBYTES - _SPARE_NBYTES - width * DECODED_ROW_NBYTES
    limit = min(_MAX_TILE_QUERIES, free_nbytes // (BLOCK_NBYTES + 8 * width + 8))
    return min(limit, ceil_div(num_queries, ceil_div(num_threads, spec.num_kv_heads)))


@kernel
def attend(format: Format, bits: int | None, keys_are_values: bool, sparse: bool) -> Body:
    """A task is a tile of one KV head's queries, which are numbered by token and then by query head."""
    compressed = bool(bits)
    row_nbytes = row_nbytes_of(format, bits)
    decoded_row_nbytes = DECODED_ROW_NBYTES if compressed else 0
    transpose_keys = panel_transposer(format)
    score, add_values = panel_matmul(format, bits, keys=True), panel_matmul(format, bits, keys=False)
    read_keys, read_values = panel_reader(bits, keys=True), panel_reader(bits, keys=False)

    def body(
        start: int, stop: int, workspace: int, qkv: Array, head_dim: int, hadamard_order: int, tile: int,
        scale: float, window: int, sinks: Array, choice: Choice, pages: Pages, tables: Indices,
        seq_ids: Indices, parents: Indices, positions: Indices, slots: Indices, first: int, out: Array,
    ) -> None:  # fmt: skip
        gqa = out.shape[1] // (head_dim * pages[1])  # query heads per KV head
        num_queries = len(qkv) * gqa
        width = (head_dim + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
        num_tiles = (num_queries + tile - 1) // tile
        decoded = workspace + _SPARE_NBYTES
        keys_nbytes = (width if compressed else head_dim) * row_nbytes
        # Each query has a block of scores, its own copy, its sum of values, and its softmax's running state.
        scores = decoded + width * decoded_row_nbytes
        stride = 4 * width
        queries = scores + tile * BLOCK_NBYTES
        sums = queries + tile * stride
        states = sums + tile * stride
        state = float_pointer(states)
        for task in range(start, stop):
            head, begin = task // num_tiles, task % num_tiles * tile
            end = min(begin + tile, num_queries)
            while begin < end:
                # Gather the tile's next queries that belong to one sequence, and find the slots they see.
                seq_id = seq_ids[first + begin // gqa]
                count = 0
                low_slot, stop_slot = 1 << 31, 0
                for index in range(begin, end):
                    token = first + index // gqa
                    if seq_ids[token] != seq_id:
                        break
                    copy(queries + count * stride, _query(qkv, head, gqa, index, head_dim), 4 * head_dim)
                    state[2 * count] = sinks[head * gqa + index % gqa] / scale if len(sinks) else _NO_SCORE
                    state[2 * count + 1] = len(sinks) > 0  # A sink starts the total weight at 1.
                    low_slot = min(low_slot, max(positions[token] - window + 1, 0))
                    stop_slot = slots[token] + 1
                    count += 1
                clear(sums, count * stride)

                low, last = low_slot // PAGE_TOKENS, (stop_slot - 1) // PAGE_TOKENS
                while low <= last:  # Each pass attends to one block, pages `low` to `high`.
                    high = min((low // BLOCK_PAGES + 1) * BLOCK_PAGES, last + 1)
                    if sparse:
                        tokens = first + begin // gqa, first + (begin + count - 1) // gqa + 1
                        high = _first_unchosen(low, high, tokens, first, choice, positions, slots)
                        if high == low:
                            low += 1
                            continue
                    for page in range(low, high):
                        keys = head_address(pages, tables[seq_id, page], head)
                        read_next = keys + keys_nbytes
                        if keys_are_values:
                            read_next = head_address(pages, tables[seq_id, min(page + 1, last)], head)
                        block = scores + 4 * PAGE_TOKENS * (page - low)
                        rows = read_keys(keys, width // PAGE_TOKENS, decoded)
                        score(queries, stride, block, count, rows, head_dim, read_next)
                    for n in range(count):
                        row, size = scores + n * BLOCK_NBYTES, (high - low) * PAGE_TOKENS
                        token = first + (begin + n) // gqa
                        if sparse:
                            if n == 0 or (begin + n) % gqa == 0:
                                _sparse_mask(workspace, low, high, token, first, choice, positions, slots)
                            _add_mask(row, workspace, size)
                        _causal_mask(row, low * PAGE_TOKENS, size, token, window, parents, positions, slots)
                        _softmax_step(row, size, scale, states + 8 * n, sums + n * stride, width)
                    for page in range(low, high):
                        keys = head_address(pages, tables[seq_id, page], head)
                        ahead = head_address(pages, tables[seq_id, min(page + BLOCK_PAGES, last)], head)
                        block = scores + 4 * PAGE_TOKENS * (page - low)
                        # Read only the written slots: even a zero weight would not cancel a stale NaN.
                        depth = min(PAGE_TOKENS, stop_slot - page * PAGE_TOKENS)
                        for channel in range(0, width, PAGE_TOKENS):
                            at = channel * row_nbytes
                            if keys_are_values:
                                values = workspace
                                transpose_keys(read_keys(keys + at, 1, decoded), values)
                            else:
                                values = read_values(keys + keys_nbytes + at, 1, decoded)
                            add_values(sums + 4 * channel, stride, block, count, values, depth, ahead + at)
                    low = high

                for n in range(count):
                    result = _query(out, head, gqa, begin + n, head_dim)
                    scale_row(sums + n * stride, head_dim, 1 / state[2 * n + 1], result)
                    if compressed:
                        hadamard(result, head_dim, hadamard_order)
                begin += count

    return body


@native
def _query(rows: Array, kv_head: int, gqa: int, index: int, head_dim: int) -> int:
    """Return the address in `rows` of a KV head's query with that index, or of its result."""
    token, member = divmod(index, gqa)
    return address_of(rows) + token * rows.strides[0] + 4 * head_dim * (kv_head * gqa + member)  # type: ignore[no-any-return]


@emitted()
def _softmax_step(
    e: Emitter, row: Value, size: Value, scale: Value, state: Value, sums: Value, width: Value
) -> None:
    """Turn a block's scores into weights, and rescale `sums`. `state` is the peak and the total weight."""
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


@native
def _causal_mask(
    row: int, low: int, size: int, token: int, window: int,
    parents: Indices, positions: Indices, slots: Indices,
) -> None:  # fmt: skip
    """Mask what `token` does not see among `size` scores, which are those of the slots from `low` on."""
    oldest = positions[token] - window + 1
    node = token
    seen = slots[token] + 0  # Adding 0 widens it to int64.
    _mask_range(row, size, seen + 1 - low, size)
    # Climb the tree to a node that follows every slot before it. On a chain that is the token itself.
    while node >= 0 and positions[node] != slots[node]:
        seen = slots[parents[node]] if parents[node] >= 0 else positions[node] - 1
        _mask_range(row, size, seen + 1 - low, slots[node] + int(positions[node] < oldest) - low)
        node = parents[node]
    _mask_range(row, size, 0, min(oldest, seen + 1) - low)


@emitted()
def _mask_range(e: Emitter, row: Value, size: Value, start: Value, stop: Value) -> None:
    start = start.at_least(0)
    with e.loop(stop.at_most(size) - start) as index:
        (row + (start + index) * 4).store(e.zeros(F32).like(-math.inf))


@native
def _is_chosen(slot: int, token: int, first: int, choice: Choice, positions: Indices, slots: Indices) -> bool:
    chosen, group_tokens, context_lens = choice
    position = slot if slot < context_lens[token] else positions[token - slots[token] + slot]
    return chosen[token - first, min(position // group_tokens, chosen.shape[1] - 1)] > 0  # type: ignore[no-any-return]


@native
def _first_unchosen(
    low: int, high: int, tokens: tuple[int, int], first: int, choice: Choice,
    positions: Indices, slots: Indices,
) -> int:  # fmt: skip
    """Return the first of pages `low` to `high` in which no token of that range chose a slot, or `high`."""
    for page in range(low, high):
        wanted = False
        for token in range(*tokens):
            for slot in range(page * PAGE_TOKENS, min((page + 1) * PAGE_TOKENS, slots[token] + 1)):
                wanted = wanted or _is_chosen(slot, token, first, choice, positions, slots)
        if not wanted:
            return page
    return high


@native
def _sparse_mask(
    out: int, low: int, high: int, token: int, first: int, choice: Choice,
    positions: Indices, slots: Indices,
) -> None:  # fmt: skip
    """Write an additive mask for pages `low` to `high`, so that `token` sees only what it chose."""
    for slot in range(low * PAGE_TOKENS, high * PAGE_TOKENS):
        seen = slot <= slots[token] and _is_chosen(slot, token, first, choice, positions, slots)
        float_pointer(out)[slot - low * PAGE_TOKENS] = 0 if seen else -math.inf


@emitted()
def _add_mask(e: Emitter, row: Value, mask: Value, size: Value) -> None:
    for offset, lanes in vector_loops(e, size):
        (row + offset).store((row + offset).load(F32, lanes) + (mask + offset).load(F32, lanes))
