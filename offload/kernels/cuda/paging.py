"""The launches that make up attention."""

from collections.abc import Callable

import triton

from offload.device import Array
from offload.kernels.cuda import attention, compressed
from offload.kernels.cuda.tiles import operand_dtype
from offload.kernels.interface import AttentionWeights, PagedBatch
from offload.sizes import ceil_div
from offload.spec.pages import PAGE_TOKENS, PageLayout, pages_for
from offload.spec.tensors import Format

Launch = Callable[..., None]

_ENOUGH_PROGRAMS, _MAX_SHARES, _SHARE_PAGES = 512, 32, 4  # to keep every multiprocessor reading
_NO_WINDOW = 1 << 30
_SPREAD_RUN = 128  # the longest transform, in one warp


def store_tokens(
    launch: Launch, qkv: Array, num_queries: int, weights: AttentionWeights, paged: PagedBatch, first: int
) -> None:
    spec, lookup, layout, rope = weights.spec, paged.lookup, paged.layout, weights.spec.rope
    query, key, width = weights.query_norm, weights.key_norm, _padded(spec.head_dim)
    norms = (query.weight, key.weight, key.spec.eps) if query and key else (None, None, 0.0)
    rotation = (
        (float(rope.amplitude), float(rope.query_growth), rope.growth_tokens) if rope else (1.0, 0.0, 1)
    )
    launch(
        attention.store_tokens, (len(qkv), num_queries + spec.num_kv_heads),
        qkv, *norms, weights.frequencies, *rotation, paged.pages, lookup.tables, lookup.owners,
        lookup.positions, lookup.slots, num_queries, spec.num_kv_heads, *_sizes(paged), first,
        FORMAT=layout.format.name, BITS=layout.bits, SPREAD_STEPS=_spread_steps(layout),
        HAS_VALUES=not spec.keys_are_values, NORMALIZES_VALUES=spec.normalizes_values,
        PAIRS=len(rope.frequencies) if rope else 0, INTERLEAVED=bool(rope and rope.interleaved),
        DIM=spec.head_dim, WIDTH=width, num_warps=ceil_div(width, 64 if layout.bits == 4 else 256),
    )  # fmt: skip


def attend(
    launch: Launch, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array,
    chosen: Array | None, scratch: Array, precision: Format, *, tensor_cores: bool,
) -> None:  # fmt: skip
    spec, lookup, layout = weights.spec, paged.unmasked or paged.lookup, paged.layout
    width = min(_padded(spec.head_dim), 256 if tensor_cores else 128)  # what shared memory holds of a page
    num_slices, window = ceil_div(spec.head_dim, width), spec.window or _NO_WINDOW
    # A tile takes its sequences in turn, so where most have one token, each token gets a tile.
    group, owners = spec.num_heads // spec.num_kv_heads, paged.batch.owners[first : first + len(qkv)]
    decoding = 2 * (owners[-1] - owners[0] + 1) > len(qkv)
    height = 16 if decoding or not tensor_cores or width > 128 else 64
    tile_queries = min(group, height) if decoding else height
    num_tiles, num_results = ceil_div(len(qkv) * group, tile_queries), len(qkv) * spec.num_heads
    most_shares = (
        _ENOUGH_PROGRAMS // (num_tiles * spec.num_kv_heads * num_slices),
        min(lookup.tables.shape[1], pages_for(window)) // _SHARE_PAGES,
        len(scratch) // (num_results * (spec.head_dim + 2)),
    )
    num_shares = max(min(*most_shares, _MAX_SHARES), 1)
    launch(
        attention.attend, (num_tiles, spec.num_kv_heads * num_slices, num_shares),
        qkv, out, scratch if num_shares > 1 else None, weights.sinks, chosen,
        0 if chosen is None else chosen.shape[1], paged.pages, lookup.tables, lookup.owners, lookup.positions,
        lookup.slots, lookup.pasts, lookup.entries, lookup.exits, group, len(qkv) * group, tile_queries,
        float(spec.scale), window, *_sizes(paged), first,
        FORMAT=layout.format.name, BITS=layout.bits, DTYPE=operand_dtype(layout.format, precision),
        HAS_VALUES=not spec.keys_are_values, GROUP_TOKENS=spec.indexer.group_tokens if spec.indexer else 1,
        DIM=spec.head_dim, WIDTH=width, QUERIES=height, num_stages=1 + tensor_cores,
    )  # fmt: skip
    if num_shares > 1:
        launch(
            attention.join_shares, (num_results, num_slices), scratch, out, num_shares,
            SPREAD_STEPS=_spread_steps(layout), DIM=spec.head_dim, WIDTH=width, SHARES=_MAX_SHARES,
        )  # fmt: skip
    elif layout.bits:
        launch(
            compressed.spread_in_place, (ceil_div(out.numel(), _SPREAD_RUN),), out, out.numel(),
            STEPS=_spread_steps(layout), RUN=_SPREAD_RUN, num_warps=1,
        )  # fmt: skip


def _spread_steps(layout: PageLayout) -> int:
    return layout.hadamard_order if layout.bits else 0


def _padded(head_dim: int) -> int:
    return max(int(triton.next_power_of_2(head_dim)), PAGE_TOKENS)


def _sizes(paged: PagedBatch) -> tuple[int, int, int]:
    """The bytes of a page and of one head's part, and the width of the page tables."""
    return paged.layout.page_nbytes, paged.layout.head_nbytes, paged.lookup.tables.shape[1]
