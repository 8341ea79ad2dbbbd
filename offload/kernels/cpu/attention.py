"""Paged attention over a packed batch. `PageLayout` describes the pages, `Batch` who sees whom."""

from offload.device import Array
from offload.kernels.cpu.compression import DECODED_ROW_NBYTES, panel_reader, spread
from offload.kernels.cpu.jit import native
from offload.kernels.cpu.masks import Sight, add_penalties, first_unchosen, mask, penalize
from offload.kernels.cpu.memory import address_of, clear, copy, float_pointer
from offload.kernels.cpu.panels import BLOCK_NBYTES, BLOCK_PAGES, Pages, home_of, panel_product, panel_turner
from offload.kernels.cpu.pointwise import exp
from offload.kernels.cpu.pool import WORKSPACE_NBYTES, Body, kernel
from offload.kernels.cpu.storing import scale_row
from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import F32, Emitter, Value, Variable, emitted
from offload.sizes import ceil_div, round_up
from offload.spec.batch import Indices
from offload.spec.mixers import Heads
from offload.spec.pages import PAGE_TOKENS, row_nbytes_of
from offload.spec.tensors import Format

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
        owners: Indices, parents: Indices, positions: Indices, slots: Indices, first: int, out: Array,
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
                owner, count = owners[first + begin // group], 0
                low_slot, stop_slot = 1 << 31, 0
                for index in range(begin, end):
                    token = first + index // group
                    if owners[token] != owner:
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
                        spread(result, head_dim, hadamard_order)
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
