"""Paged attention over a packed batch. `PageLayout` describes the pages, `Batch` who sees whom."""

import triton
import triton.language as tl

from offload.backends.cuda.kv_pages import load_keys, load_values, spread, store_groups
from offload.backends.cuda.pointwise import inverse_root_mean_square
from offload.backends.cuda.words import load_floats, narrow, store_floats
from offload.ops.pages import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a page that is wholly hidden gives zeros, not NaN
_FAR = tl.constexpr(1 << 30)
_CHUNK = tl.constexpr(64)  # channels of a wide head's keys that are in shared memory together


@triton.jit(do_not_specialize=["growth_tokens", "num_heads", "num_kv_heads", "table_width", "first"])
def store_tokens(
    qkv: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor, frequencies: tl.tensor,
    amplitude: tl.tensor, growth: tl.tensor, growth_tokens: tl.tensor, pages: tl.tensor, tables: tl.tensor,
    seq_ids: tl.tensor, positions: tl.tensor, slots: tl.tensor, num_heads: tl.tensor, num_kv_heads: tl.tensor,
    page_nbytes: tl.tensor, head_nbytes: tl.tensor, table_width: tl.tensor, first: tl.tensor,
    FORMAT: tl.constexpr, BITS: tl.constexpr, SPREAD_STEPS: tl.constexpr, HAS_VALUES: tl.constexpr,
    NORMALIZES_VALUES: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Normalize and rotate queries in place, and write keys and values. A program is a token's head."""
    token, head, channels = first + tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    vector = qkv + (tl.program_id(0) * (num_heads + (2 if HAS_VALUES else 1) * num_kv_heads) + head) * DIM
    position, inside, rotated = tl.load(positions + token), channels < DIM, channels < 2 * PAIRS
    if INTERLEAVED:
        is_second, pairs, partners = channels % 2 == 1, channels // 2, channels ^ 1
    else:
        is_second = channels >= PAIRS
        pairs = tl.where(is_second, channels - PAIRS, channels)
        partners = tl.where(is_second, pairs, channels + PAIRS)
    values, others = tl.load(vector + channels, inside, 0.0), tl.load(vector + partners, rotated, 0.0)
    if query_norm is not None:
        norm = query_norm if head < num_heads else key_norm
        scale = inverse_root_mean_square(values, DIM, eps)
        values *= scale * tl.load(norm + channels, inside, 0.0)
        others *= scale * tl.load(norm + partners, rotated, 0.0)
    if frequencies is not None:
        angles = position.to(tl.float32) * tl.load(frequencies + pairs, rotated, 0.0)
        turned = values * tl.cos(angles) + tl.where(is_second, others, -others) * tl.sin(angles)
        values = tl.where(rotated, turned * amplitude, values)
    values = spread(values, SPREAD_STEPS)
    if head < num_heads:
        values *= 1 + growth * tl.log(1.0 + position // growth_tokens)
        tl.debug_barrier()  # every thread has its partner
        tl.store(vector + channels, values, inside)
    else:
        slot = tl.load(slots + token)
        page = tl.load(tables + tl.load(seq_ids + token) * table_width + slot // _PAGE)
        home, lane = pages + page.to(tl.int64) * page_nbytes + (head - num_heads) * head_nbytes, slot % _PAGE
        if BITS is None:
            store_floats(home, channels * _PAGE + lane, values, inside, FORMAT)
        else:
            store_groups(home, lane, values, False, BITS, DIM)
        if HAS_VALUES:
            values = tl.load(vector + num_kv_heads * DIM + channels, inside, 0.0)
            if NORMALIZES_VALUES:
                values *= inverse_root_mean_square(values, DIM, eps)
            if BITS is None:
                written = channels < (DIM + _PAGE - 1) // _PAGE * _PAGE  # the CPU's kernel reads whole panels
                store_floats(home, _value_index(lane, channels, DIM), values, written, FORMAT)
            else:
                store_groups(home, lane, spread(values, SPREAD_STEPS), True, BITS, DIM)


@triton.jit(
    do_not_specialize=["num_groups", "group", "num_queries", "tile_queries", "window", "table_width", "first"]
)
def attend(
    qkv: tl.tensor, out: tl.tensor, partials: tl.tensor, sinks: tl.tensor, chosen: tl.tensor,
    num_groups: tl.tensor, pages: tl.tensor, tables: tl.tensor, seq_ids: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, context_lens: tl.tensor, entries: tl.tensor, exits: tl.tensor, group: tl.tensor,
    num_queries: tl.tensor, tile_queries: tl.tensor, scale: tl.tensor, window: tl.tensor,
    page_nbytes: tl.tensor, head_nbytes: tl.tensor, table_width: tl.tensor, first: tl.tensor,
    FORMAT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr, HAS_VALUES: tl.constexpr,
    GROUP_TOKENS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr,
) -> None:  # fmt: skip
    """A program is a tile of one KV head's queries, counted token by token, and its share of their pages.

    It makes `WIDTH` channels of their results, so a wider head takes several. Those of compressed pages are
    still spread.
    """
    SLICES: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    head, num_kv_heads = tl.program_id(1) // SLICES, tl.num_programs(1) // SLICES
    share, num_shares = tl.program_id(2), tl.num_programs(2)
    left = tl.program_id(1) % SLICES * WIDTH
    channels, lanes = left + tl.arange(0, WIDTH), tl.arange(0, _PAGE)
    start = tl.program_id(0) * tile_queries
    stop = tl.minimum(start + tile_queries, num_queries)
    index = tl.minimum(start + tl.arange(0, QUERIES), stop - 1)  # spare rows repeat the last
    row, member, inside = index // group, head * group + index % group, channels[None, :] < DIM
    vectors = qkv + ((row * (group + (2 if HAS_VALUES else 1)) * num_kv_heads + member) * DIM)[:, None]
    queries, token = narrow(tl.load(vectors + channels, inside, 0.0), DTYPE), first + row
    owner = tl.load(seq_ids + token)
    position, entry = tl.load(positions + token)[:, None], tl.load(entries + token)[:, None]

    peak, total = tl.full((QUERIES,), _NO_SCORE, tl.float32), tl.full((QUERIES,), 0.0, tl.float32)
    if sinks is not None:
        peak, total = tl.where(share == 0, tl.load(sinks + member), peak), tl.where(share == 0, 1.0, total)
    sums = tl.full((QUERIES, WIDTH), 0.0, tl.float32)
    for sequence in range(tl.min(owner), tl.max(owner) + 1):
        mine = owner == sequence
        last = tl.max(tl.where(mine, token, 0))
        stop_slot, past = tl.load(slots + last) + 1, tl.load(context_lens + last)
        low_slot = tl.maximum(tl.min(tl.where(mine[:, None], position, _FAR)) - window + 1, 0)
        for column in range(low_slot // _PAGE + share, tl.cdiv(stop_slot, _PAGE), num_shares):
            page = tl.load(tables + sequence * table_width + column)
            if BITS is None:  # no padding, which saves the registers that would otherwise spill
                home = pages + (page.to(tl.int64) * num_kv_heads + head) * head_nbytes
            else:
                home = pages + page.to(tl.int64) * page_nbytes + head * head_nbytes
            others = column * _PAGE + lanes
            written, is_past = others < stop_slot, others < past
            fresh, there = written & (others >= past), last + 1 - stop_slot + others  # in the batch
            seen = (tl.load(entries + there, fresh, _FAR) <= entry) & (
                entry < tl.load(exits + there, fresh, 0)
            )
            theirs = tl.where(is_past, others, tl.load(positions + there, fresh, 0))[None, :]
            seen = (seen | is_past[None, :]) & (position - theirs < window) & mine[:, None]
            if chosen is not None:
                marks = (
                    chosen + row[:, None] * num_groups + tl.minimum(theirs // GROUP_TOKENS, num_groups - 1)
                )
                seen &= tl.load(marks) > 0

            if SLICES == 1:
                keys = _keys(home, left, FORMAT, BITS, DTYPE, DIM, WIDTH)
                scores = tl.dot(queries, keys, input_precision="ieee")
            else:
                scores = _wide_scores(vectors, home, FORMAT, BITS, DTYPE, DIM)
            scores = tl.where(seen, scores * scale, _NO_SCORE)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.where(seen, tl.exp(scores - new_peak[:, None]), 0.0), tl.exp(peak - new_peak)
            # Only written slots: even a zero weight would not cancel a stale NaN.
            if HAS_VALUES and BITS is None:
                places = _value_index(lanes[:, None], channels[None, :], DIM)
                values = load_floats(home, places, written[:, None] & inside, FORMAT, DTYPE)
            elif HAS_VALUES:
                values = load_values(home, left, stop_slot - column * _PAGE, BITS, DTYPE, DIM, WIDTH)
            else:
                values = _keys(home, left, FORMAT, BITS, DTYPE, DIM, WIDTH)
                values = tl.trans(tl.where(written[None, :], values, tl.zeros_like(values)))
            sums = tl.dot(weights.to(DTYPE), values, sums * decay[:, None], input_precision="ieee")
            peak, total = new_peak, total * decay + tl.sum(weights, 1)

    result, is_own = row * group * num_kv_heads + member, start + tl.arange(0, QUERIES) < stop
    if partials is None:
        tl.store(out + result[:, None] * DIM + channels, sums / total[:, None], is_own[:, None] & inside)
    else:
        partial = partials + (result * num_shares + share) * (DIM + 2)
        tl.store(partial[:, None] + channels, sums, is_own[:, None] & inside)
        tl.store(partial + DIM, peak, is_own)
        tl.store(partial + DIM + 1, total, is_own)


@triton.jit(do_not_specialize=["num_shares"])
def join_shares(
    partials: tl.tensor, out: tl.tensor, num_shares: tl.tensor,
    SPREAD_STEPS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SHARES: tl.constexpr,
) -> None:  # fmt: skip
    """A program is `WIDTH` channels of one query's result."""
    shares, channels = tl.arange(0, SHARES), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    partial, used = partials + (tl.program_id(0) * num_shares + shares) * (DIM + 2), shares < num_shares
    peaks = tl.load(partial + DIM, used, _NO_SCORE)
    weights = tl.exp(peaks - tl.max(peaks))
    total = tl.sum(weights * tl.load(partial + DIM + 1, used, 0.0))
    sums = tl.load(partial[:, None] + channels, used[:, None] & (channels[None, :] < DIM), 0.0)
    results = spread(tl.sum(sums * weights[:, None], 0) / total, SPREAD_STEPS)
    tl.store(out + tl.program_id(0) * DIM + channels, results, channels < DIM)


@triton.jit
def _wide_scores(
    vectors: tl.tensor, home: tl.tensor,
    FORMAT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The queries fit neither registers nor shared memory, so they are read again for each page."""
    scores = tl.full((vectors.shape[0], _PAGE), 0.0, tl.float32)
    for start in range(0, DIM, _CHUNK):
        channels = start + tl.arange(0, _CHUNK)
        queries = narrow(tl.load(vectors + channels, channels[None, :] < DIM, 0.0), DTYPE)
        keys = _keys(home, start, FORMAT, BITS, DTYPE, DIM, _CHUNK)
        scores = tl.dot(queries, keys, scores, input_precision="ieee")
    return scores


@triton.jit
def _keys(
    home: tl.tensor, first: tl.tensor,
    FORMAT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if BITS is None:
        channels = (first + tl.arange(0, WIDTH))[:, None]
        keys = load_floats(home, channels * _PAGE + tl.arange(0, _PAGE), channels < DIM, FORMAT, DTYPE)
    else:
        keys = load_keys(home, first, BITS, DTYPE, DIM, WIDTH)
    return keys


@triton.jit
def _value_index(lane: tl.tensor, channel: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return (DIM + channel // _PAGE * _PAGE + lane) * _PAGE + channel % _PAGE
