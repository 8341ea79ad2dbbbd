"""Paged attention over a packed batch. `PageLayout` describes the pages, `Batch` who sees whom."""

import math

from offload.backends.cpu.jit import native
from offload.backends.cpu.kv_pages import (
    BLOCK_NBYTES,
    BLOCK_PAGES,
    DECODED_ROW_NBYTES,
    Pages,
    hadamard,
    home_of,
    panel_product,
    panel_reader,
    panel_turner,
)
from offload.backends.cpu.memory import address_of, clear, copy, float_pointer
from offload.backends.cpu.pointwise import exp
from offload.backends.cpu.pool import WORKSPACE_NBYTES, Body, kernel
from offload.backends.cpu.target import along, target
from offload.backends.cpu.vectors import F32, Emitter, Value, Variable, emitted
from offload.backends.cpu.write_kv import scale_row
from offload.ops.attention import Heads
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.pages import PAGE_TOKENS, row_nbytes_of
from offload.quant.formats import Format
from offload.sizes import ceil_div, round_up

# Which slots a token sees: its past and its ancestors, inside its window, in the groups that it chose.


Sight = tuple[Array, int, Indices]  # what `select` chose, the tokens in a group, and the batch's pasts


@native
def _is_chosen(slot: int, token: int, first: int, sight: Sight, positions: Indices, slots: Indices) -> bool:
    chosen, group_tokens, context_lens = sight
    position = slot if slot < context_lens[token] else positions[token - slots[token] + slot]
    return chosen[token - first, min(position // group_tokens, chosen.shape[1] - 1)] > 0  # type: ignore[no-any-return]


@native
def first_unchosen(
    low: int, high: int, tokens: tuple[int, int], first: int, sight: Sight, positions: Indices, slots: Indices
) -> int:
    """Among those pages, the first in which none of that range of tokens has chosen a slot."""
    for page in range(low, high):
        wanted = False
        for token in range(*tokens):
            for slot in range(page * PAGE_TOKENS, min((page + 1) * PAGE_TOKENS, slots[token] + 1)):
                wanted = wanted or _is_chosen(slot, token, first, sight, positions, slots)
        if not wanted:
            return page
    return high


@native
def penalize(
    row: int, low: int, high: int, token: int, first: int, sight: Sight, positions: Indices, slots: Indices
) -> None:
    """What to add to a token's scores in those pages, so that it sees only what it chose."""
    for slot in range(low * PAGE_TOKENS, high * PAGE_TOKENS):
        seen = slot <= slots[token] and _is_chosen(slot, token, first, sight, positions, slots)
        float_pointer(row)[slot - low * PAGE_TOKENS] = 0 if seen else -math.inf


@emitted()
def add_penalties(e: Emitter, row: Value, terms: Value, size: Value) -> None:
    for offset, lanes in along(e, size):
        (row + offset).store((row + offset).load(F32, lanes) + (terms + offset).load(F32, lanes))


@native
def mask(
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


_TILE_QUERIES = 48  # the most that share one pass over a KV head
_SPARE_NBYTES = 4 * PAGE_TOKENS**2  # for a panel of values, or for a block's penalties
_NO_SCORE = -1e30  # finite, so that a block that is wholly hidden gives zeros, not NaN


def tile_size(spec: Heads, num_queries: int, num_threads: int) -> int:
    """Of a KV head's queries: no more than fit the workspace, and few enough that every thread has some."""
    width = round_up(spec.head_dim, PAGE_TOKENS)
    room_nbytes = WORKSPACE_NBYTES - _SPARE_NBYTES - width * DECODED_ROW_NBYTES
    most = min(_TILE_QUERIES, room_nbytes // (BLOCK_NBYTES + 8 * width + 8))
    return min(most, ceil_div(num_queries, ceil_div(num_threads, spec.num_kv_heads)))


@kernel
def attend(format: Format, bits: int | None, keys_are_values: bool, sparse: bool) -> Body:
    """A task is a tile of one KV head's queries, counted token by token over the heads it serves."""
    row_nbytes, turn = row_nbytes_of(format, bits), panel_turner(format)
    score, mix = panel_product(format, bits, mixing=False), panel_product(format, bits, mixing=True)
    read_keys, read_values = panel_reader(bits, keys=True), panel_reader(bits, keys=False)
    compressed = bool(bits)

    def body(
        start: int, stop: int, workspace: int, qkv: Array, head_dim: int, hadamard_order: int, tile: int,
        scale: float, window: int, sinks: Array, sight: Sight, pages: Pages, tables: Indices,
        seq_ids: Indices, parents: Indices, positions: Indices, slots: Indices, first: int, out: Array,
    ) -> None:  # fmt: skip
        group = out.shape[1] // (head_dim * pages[1])
        num_queries, width = len(qkv) * group, (head_dim + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
        num_tiles = (num_queries + tile - 1) // tile
        decoded, keys_nbytes = workspace + _SPARE_NBYTES, (width if compressed else head_dim) * row_nbytes
        # For each query: a block of scores, the query, its sum of values, and its softmax's running state.
        scores, stride = decoded + compressed * width * DECODED_ROW_NBYTES, 4 * width
        queries = scores + tile * BLOCK_NBYTES
        sums = queries + tile * stride
        states = sums + tile * stride
        state = float_pointer(states)
        for task in range(start, stop):
            head, begin = task // num_tiles, task % num_tiles * tile
            end = min(begin + tile, num_queries)
            while begin < end:
                # The tile's next queries that belong to one sequence, and the slots that any of them sees.
                owner, count = seq_ids[first + begin // group], 0
                low_slot, stop_slot = 1 << 31, 0
                for index in range(begin, end):
                    token = first + index // group
                    if seq_ids[token] != owner:
                        break
                    copy(queries + count * stride, _query(qkv, head, group, index, head_dim), 4 * head_dim)
                    state[2 * count] = (
                        sinks[head * group + index % group] / scale if len(sinks) else _NO_SCORE
                    )
                    state[2 * count + 1] = len(sinks) > 0
                    low_slot = min(low_slot, max(positions[token] - window + 1, 0))
                    stop_slot, count = slots[token] + 1, count + 1
                clear(sums, count * stride)

                low, last = low_slot // PAGE_TOKENS, (stop_slot - 1) // PAGE_TOKENS
                while low <= last:
                    high = min((low // BLOCK_PAGES + 1) * BLOCK_PAGES, last + 1)
                    if sparse:
                        tokens = first + begin // group, first + (begin + count - 1) // group + 1
                        high = first_unchosen(low, high, tokens, first, sight, positions, slots)
                        if high == low:
                            low += 1
                            continue
                    for page in range(low, high):
                        keys = home_of(pages, tables[owner, page], head)
                        following = keys + keys_nbytes
                        if keys_are_values:
                            following = home_of(pages, tables[owner, min(page + 1, last)], head)
                        block = scores + 4 * PAGE_TOKENS * (page - low)
                        rows = read_keys(keys, width // PAGE_TOKENS, decoded)
                        score(queries, stride, block, count, rows, head_dim, following)
                    for n in range(count):
                        row, size = scores + n * BLOCK_NBYTES, (high - low) * PAGE_TOKENS
                        token = first + (begin + n) // group
                        if sparse:
                            if n == 0 or (begin + n) % group == 0:
                                penalize(workspace, low, high, token, first, sight, positions, slots)
                            add_penalties(row, workspace, size)
                        mask(row, low * PAGE_TOKENS, size, token, window, parents, positions, slots)
                        _softmax_step(row, size, scale, states + 8 * n, sums + n * stride, width)
                    for page in range(low, high):
                        keys = home_of(pages, tables[owner, page], head)
                        ahead = home_of(pages, tables[owner, min(page + BLOCK_PAGES, last)], head)
                        block = scores + 4 * PAGE_TOKENS * (page - low)
                        # Only written slots: even a zero weight would not cancel a stale NaN.
                        depth = min(PAGE_TOKENS, stop_slot - page * PAGE_TOKENS)
                        for channel in range(0, width, PAGE_TOKENS):
                            at = channel * row_nbytes
                            if keys_are_values:
                                values = workspace
                                turn(read_keys(keys + at, 1, decoded), values)
                            else:
                                values = read_values(keys + keys_nbytes + at, 1, decoded)
                            mix(sums + 4 * channel, stride, block, count, values, depth, ahead + at)
                    low = high

                for n in range(count):
                    result = _query(out, head, group, begin + n, head_dim)
                    scale_row(sums + n * stride, head_dim, 1 / state[2 * n + 1], result)
                    if compressed:
                        hadamard(result, head_dim, hadamard_order)
                begin += count

    return body


@native
def _query(rows: Array, kv_head: int, group: int, index: int, head_dim: int) -> int:
    """The address of a KV head's query with that index, or of its result."""
    token, member = divmod(index, group)
    return address_of(rows) + token * rows.strides[0] + 4 * head_dim * (kv_head * group + member)  # type: ignore[no-any-return]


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
