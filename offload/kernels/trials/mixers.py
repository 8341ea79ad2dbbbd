"""Trials of the kernels that keep state: on prompts and decoded tokens, early and late, and on a tree."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from offload.device import Array
from offload.kernels.interface import (
    AttentionWeights,
    IndexWeights,
    Kernels,
    Lookup,
    PagedBatch,
    Recurrence,
    RuleWeights,
)
from offload.kernels.pages import PageViews
from offload.kernels.trials.operands import Put, random_floats, random_norm, random_weights
from offload.spec.batch import Batch, Segment
from offload.spec.mixers import Convolution, DeltaRule, Heads
from offload.spec.pages import PAGE_TOKENS, PageLayout, pages_for
from offload.spec.recurrence import RecurrentLayout, Schedule
from offload.spec.tensors import Format

_TREE = [-1, 0, 0, -1, 2, 1]
_MAX_TOKENS, _WINDOW, _MAX_GROUP = 320, 230, 20
_LATE = _WINDOW + PAGE_TOKENS + 8
_TABLES = np.random.default_rng(0).permutation(2 * pages_for(_MAX_TOKENS)).astype(np.int32).reshape(2, -1)


def attention(heads: Heads, format: Format, bits: int | None, kernels: Kernels, put: Put) -> list[Array]:
    heads, outs = _fewer(heads), []
    query_norm, key_norm = (
        random_norm(norm, heads.head_dim, put, seed) if norm else None
        for seed, norm in enumerate((heads.query_norm, heads.key_norm))
    )
    sinks = heads.sinks and put(random_floats(heads.num_heads) + 4)
    weights = AttentionWeights(heads, heads.rope and put(heads.rope.frequencies), query_norm, key_norm, sinks)
    for paged in _paged_batches(heads, format, bits, put):
        count, chosen = len(paged.batch), None
        if heads.indexer:
            groups = np.arange(_MAX_TOKENS // heads.indexer.group_tokens + 1)
            unfinished = groups >= paged.batch.positions[:, None] // heads.indexer.group_tokens
            chosen = put((unfinished | (random_floats(*unfinished.shape) > 0)).astype(np.float32))
        outs.append(put(random_floats(count, heads.output_size)))
        kernels.attend(put(random_floats(count, heads.input_size)), weights, paged, 0, outs[-1], chosen)
    if not heads.indexer:  # as for a block drafter
        block = _paged(paged.layout, paged.pages, [Segment(0, _LATE + 20, [0] * 5)], put)
        absorbed = _paged(paged.layout, paged.pages, [Segment(0, _LATE + 17, [0] * 3)], put)
        kernels.store(put(random_floats(3, heads.input_size - heads.output_size)), weights, absorbed, 0)
        outs.append(put(random_floats(5, heads.output_size)))
        block = block.without_mask(lambda *arrays: map(put, arrays))
        kernels.attend(put(random_floats(5, heads.input_size)), weights, block, 0, outs[-1])
    return outs


def selection(heads: Heads, format: Format, bits: int | None, kernels: Kernels, put: Put) -> list[Array]:
    assert heads.indexer
    spec, outs = replace(heads.indexer, num_groups=8), []
    norms = (
        random_norm(spec.query_norm, spec.head_dim, put),
        random_norm(spec.key_norm, spec.head_dim, put, 1),
    )
    weights = IndexWeights(spec, heads.rope, heads.rope and put(heads.rope.frequencies), *norms)
    for paged in _paged_batches(_fewer(heads), format, bits, put):
        outs.append(put(random_floats(len(paged.batch), _MAX_TOKENS // spec.group_tokens + 1)))
        kernels.select(put(random_floats(len(paged.batch), spec.width)), weights, paged, 0, outs[-1])
    return outs


def convolution(spec: Convolution, kernels: Kernels, put: Put) -> list[Array]:
    layout = RecurrentLayout(1200, spec.num_taps, spec.dilation, 0, 0, len(_TREE))
    taps, floats, outs = put(random_floats(spec.num_taps, layout.width)), _state(layout, put), []
    for recurrence in _recurrences(layout, floats, put):
        schedule, placed = recurrence.schedule, recurrence.placed
        x = put(random_floats(max(len(schedule.taps), 1), layout.width + 16))
        if len(schedule.taps):
            outs.append(put(np.zeros(x.shape, np.float32)))
            kernels.convolve(x, taps, recurrence, outs[-1])
        kernels.keep(x, layout.width, floats, schedule.shifts, placed.shifts)
    return [*outs, floats]


def delta_rule(spec: DeltaRule, kernels: Kernels, put: Put) -> list[Array]:
    spec = replace(spec, num_key_heads=2, num_heads=2 * min(spec.num_heads // spec.num_key_heads, 2))
    layout = RecurrentLayout(16, 2, 1, spec.input_size, spec.key_dim * spec.output_size, len(_TREE))
    decay, decay_bias = random_floats(2, spec.num_heads)
    weights, floats, outs = (
        RuleWeights(spec, put(-np.exp(decay) / 8), put(decay_bias)),
        _state(layout, put),
        [],
    )
    for recurrence in _recurrences(layout, floats, put):
        schedule, count = recurrence.schedule, max(len(recurrence.schedule.taps), 1)
        x = put(random_floats(count, spec.input_size))
        outs.append(put(random_floats(count, spec.output_size)))
        kernels.delta_rule(x, weights, recurrence, outs[-1])
        kernels.keep(x, spec.input_size, floats, schedule.logs, recurrence.placed.logs)
    return [*outs, floats]


def _fewer(heads: Heads) -> Heads:
    group, num_kv_heads = min(heads.num_heads // heads.num_kv_heads, _MAX_GROUP), min(heads.num_kv_heads, 2)
    window = heads.window and _WINDOW
    return replace(heads, num_heads=group * num_kv_heads, num_kv_heads=num_kv_heads, window=window)


def _paged_batches(heads: Heads, format: Format, bits: int | None, put: Put) -> Iterator[PagedBatch]:
    layout = PageLayout.of(heads, format, bits)
    stored = _random_pages(layout, _TABLES.size)
    if heads.window:
        stored[_TABLES[0, 0]] = 0xFF  # NaN, in a page that the windows have left
    pages = put(stored.reshape(-1, *layout.shape))
    for segments in (
        [Segment(1, 9, [0] * 12)],
        [Segment(1, 21, [0])],
        [Segment(0, _LATE, [0] * 20)],
        [Segment(0, _LATE + 20, [0])],
        [Segment(0, _LATE + 21, [0] * len(_TREE), parents=_TREE), Segment(1, 0, [0] * 3)],
    ):
        yield _paged(layout, pages, segments, put)


def _paged(layout: PageLayout, pages: Array, segments: list[Segment], put: Put) -> PagedBatch:
    batch, owned = Batch.pack(segments), _TABLES[np.array([segment.sequence for segment in segments])]
    lookup = Lookup.of(batch, owned[:, : pages_for(int(batch.slots.max()) + 1)])
    return PagedBatch(batch, layout, pages, Lookup(*map(put, lookup)))


def _random_pages(layout: PageLayout, num_pages: int) -> np.ndarray:
    """Floats near 1. The same bytes serve as the quants of a compressed cache."""
    pages = random_weights(layout.format, num_pages, layout.page_nbytes // layout.format.block_nbytes)
    views = PageViews.of(layout, pages)
    for scales in (views.key_scales, views.value_scales):
        if scales.size:
            scales[:] = (random_floats(*scales.shape[:-1], 1) / 64).astype(np.float16).view(np.uint8)
    return pages


def _state(layout: RecurrentLayout, put: Put) -> Array:
    return put(random_floats(6 * layout.page_nbytes // 4))


def _recurrences(layout: RecurrentLayout, floats: Array, put: Put) -> Iterator[Recurrence]:
    """Micro-batches that cut a chain and a tree, and then what commits a path of the tree."""
    segments = Segment(0, 50, [0] * 7), Segment(1, 0, [0] * 2), Segment(2, 9, [0] * len(_TREE), parents=_TREE)
    batch, pages = Batch.pack(segments), [(0, 3), (4, 1), (2, 5)]
    schedules = [layout.schedule(batch, pages, tokens) for tokens in (range(6), range(6, 12), range(12, 15))]
    for schedule in (*schedules, layout.replay(9, [0, 2], pages[2])):
        yield Recurrence(floats, schedule, Schedule(*map(put, schedule)))
