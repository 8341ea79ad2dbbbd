"""Paged attention, and the indexer that makes it sparse."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from offload.backends.reference.pointwise import TORCH_DTYPES, narrow, normalized, pieces, tensor
from offload.ops.attention import AttentionWeights, IndexWeights, Rope
from offload.ops.batch import Batch
from offload.ops.device import Array
from offload.ops.pages import (
    LEVELS,
    PAGE_TOKENS,
    REACHES,
    AttentionMetadata,
    PagedBatch,
    PageLayout,
    PageViews,
)

# Writing and reading the keys and values in pages, compressed or not. `PageLayout` describes them.


Places = tuple[Tensor, Tensor]  # each token's page, and its index there


class PageVectors:
    """A layer's keys or its values. They come and go as float32, [token, head, channel]."""

    def __init__(self, layout: PageLayout, data: Tensor, scales: Tensor) -> None:
        self._layout, self._scales = layout, scales
        self._data = data if layout.bits else data.view(TORCH_DTYPES[layout.format])

    @classmethod
    def of(cls, layout: PageLayout, pages: Array) -> tuple["PageVectors", "PageVectors"]:
        views = PageViews.of(layout, tensor(pages))
        keys = cls(layout, views.keys, views.key_scales)
        return keys, cls(layout, views.values, views.value_scales) if layout.has_values else keys

    def __setitem__(self, places: Places, x: Tensor) -> None:
        shape, x = (len(x), *self._data.shape[2:]), functional.pad(x, (0, -x.shape[2] % PAGE_TOKENS))
        if bits := self._layout.bits:
            data, scales = quantize(x.unflatten(2, (-1, PAGE_TOKENS)), bits)
            self._scales[places] = scales.view(torch.uint8)
        else:
            data = narrow(x, self._data.dtype)
        self._data[places] = data.flatten(2)[..., : shape[2] * shape[3]].reshape(shape)

    def __getitem__(self, places: Places) -> Tensor:
        x = self._data[places]
        if bits := self._layout.bits:
            x = dequantize(x.flatten(3), self._scales[places].contiguous().view(torch.float16), bits)
        return x.flatten(2)[..., : self._layout.head_dim].float()


def spread(x: Tensor, layout: PageLayout) -> Tensor:
    """The Hadamard transform of a compressed cache, along the last axis. A second one undoes the first."""
    if not layout.bits:
        return x
    for step in range(layout.hadamard_order):
        a, b = x.unflatten(-1, (-1, 2, 1 << step)).unbind(-2)
        x = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return x * float(layout.hadamard_size**-0.5)


def quantize(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The bytes and the scale of each group, which is the last axis."""
    most, least = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    extreme = torch.where(most >= -least, most, least)
    y = groups / extreme.masked_fill(extreme == 0, 1)
    tries = torch.stack([y * reach for reach in REACHES[bits]])
    if bits == 8:
        levels = tries[0].round()
        data = levels.to(torch.int8).view(torch.uint8)
    else:
        table = _levels(y)
        codes = torch.bucketize(tries, (table[:-1] + table[1:]) / 2)
        fits = (table[codes] * y).sum(-1, keepdim=True).square() / table[codes].square().sum(-1, keepdim=True)
        codes = codes.gather(0, fits.argmax(0).expand_as(y)[None])[0]
        levels, (low, high) = table[codes], codes.chunk(2, -1)
        data = (low | high << 4).to(torch.uint8)
    overlap = (y * levels).sum(-1, keepdim=True).clamp(min=1)  # only zeros have less
    return data.contiguous(), narrow(extreme * y.square().sum(-1, keepdim=True) / overlap, torch.float16)


def dequantize(data: Tensor, scales: Tensor, bits: int) -> Tensor:
    scales = scales.float()
    if bits == 8:
        return data.view(torch.int8) * scales
    return _levels(scales)[torch.cat([data & 15, data >> 4], dim=-1).long()] * scales


def _levels(like: Tensor) -> Tensor:
    """Made where they are used: an upload would wait for the GPU."""
    return torch.stack([like.new_full((), level) for level in LEVELS])


_QUERY_TOKENS = 128
_NO_SCORE = -1e30


def store(kv: Tensor, weights: AttentionWeights, paged: PagedBatch, first: int) -> None:
    spec, metadata, layout = weights.spec, AttentionMetadata(*map(tensor, paged.metadata)), paged.layout
    keys, values = PageVectors.of(layout, paged.pages)
    for tokens, rows in _runs(paged.batch, first, len(kv)):
        k, v = kv[rows].unflatten(1, (-1, spec.head_dim)).tensor_split([spec.num_kv_heads], dim=1)
        if weights.key_norm:
            k = normalized(k, weights.key_norm)
            if spec.normalizes_values:
                v = v * (v.square().mean(-1, keepdim=True) + weights.key_norm.spec.eps).rsqrt()
        places = _places(metadata.tables[int(paged.batch.seq_ids[tokens.start])], metadata.slots[tokens])
        keys[places] = spread(_rotated(k, spec.rope, weights.frequencies, metadata.positions[tokens]), layout)
        if not spec.keys_are_values:
            values[places] = spread(v, layout)


def attend(
    qkv: Tensor, weights: AttentionWeights, paged: PagedBatch, first: int, out: Tensor, chosen: Tensor | None
) -> None:
    spec, metadata, rope = weights.spec, AttentionMetadata(*map(tensor, paged.metadata)), weights.spec.rope
    layout = paged.layout
    store(qkv[:, spec.output_size :], weights, paged, first)
    for tokens, rows in _runs(paged.batch, first, len(qkv)):
        q, positions = (
            qkv[rows, : spec.output_size].unflatten(1, (-1, spec.head_dim)),
            metadata.positions[tokens],
        )
        q = normalized(q, weights.query_norm) if weights.query_norm else q
        q = _rotated(q, rope, weights.frequencies, positions)
        if rope and rope.query_growth:
            q = q * (1 + rope.query_growth * (positions // rope.growth_tokens).log1p())[:, None, None]
        groups = None if chosen is None else chosen[rows]
        mixed = _mix(spread(q, layout), weights, paged._replace(metadata=metadata), tokens, groups)
        out[rows].copy_(spread(mixed, layout).flatten(1))


def select(x: Tensor, weights: IndexWeights, paged: PagedBatch, first: int, chosen: Tensor) -> None:
    spec, metadata, size = (
        weights.spec,
        AttentionMetadata(*map(tensor, paged.metadata)),
        weights.spec.group_tokens,
    )
    paged, index = paged._replace(metadata=metadata), PageViews.of(paged.layout, tensor(paged.pages)).index
    stored: Tensor = index.view(TORCH_DTYPES[paged.layout.format])[..., 0]

    def load(table: Tensor, slots: Tensor) -> Tensor:
        return stored[_places(table, slots)].flatten(1)[:, : spec.head_dim].float()

    def store(table: Tensor, slots: Tensor, keys: Tensor) -> None:
        padded = functional.pad(keys, (0, stored.shape[2] * stored.shape[3] - spec.head_dim))
        stored[_places(table, slots)] = narrow(padded.unflatten(1, stored.shape[2:]), stored.dtype)

    for tokens, rows in _runs(paged.batch, first, len(x)):
        heads, positions = x[rows].unflatten(1, (-1, spec.head_dim)), metadata.positions[tokens]
        table, key = metadata.tables[int(paged.batch.seq_ids[tokens.start])], heads[:, -1]
        store(table, metadata.slots[tokens], key)
        total, nodes = key, torch.arange(tokens.start, tokens.stop, device=x.device)
        for back in range(1, size):
            nodes = torch.where(nodes < 0, -1, metadata.parents[nodes.clamp(min=0)])
            slots = torch.where(nodes < 0, positions - back, metadata.slots[nodes.clamp(min=0)])
            total = total + load(table, slots.clamp(min=0))
        mean = normalized(total / size, weights.key_norm)[:, None]
        mean = _rotated(mean, weights.rope, weights.frequencies, positions + 1 - size)[:, 0]
        store(table, metadata.slots[tokens], torch.where(positions[:, None] % size == size - 1, mean, key))

        q = _rotated(
            normalized(heads[:, :-1], weights.query_norm), weights.rope, weights.frequencies, positions
        )
        scores = q.new_full(chosen[rows].shape, -1)
        for slots, others, seen in _visible(paged, tokens, None, len(q) * spec.num_heads):
            own = torch.einsum("qhc,kc->qhk", q, load(table, slots)).relu().sum(1)
            own = own.masked_fill(~seen | (others % size != size - 1), -1)
            groups = (others // size).clamp(max=scores.shape[1] - 1).long()
            scores = scores.scatter_reduce(1, groups.expand_as(own), own, "amax")
        best = scores.sort(descending=True, stable=True).indices[:, : spec.num_groups]
        marks = torch.zeros_like(scores).scatter(1, best, 1.0) * (scores >= 0)
        incomplete = torch.arange(scores.shape[1], device=x.device) >= (positions[:, None] + 1) // size
        chosen[rows].copy_(marks.masked_fill(incomplete, 1))


def _runs(batch: Batch, first: int, count: int) -> Iterator[tuple[slice, slice]]:
    """Tokens of one sequence: their indices in the batch and in the micro-batch."""
    start = first
    while start < first + count:
        stop = int(batch.seq_ids.searchsorted(batch.seq_ids[start], "right"))
        stop = min(stop, start + _QUERY_TOKENS, first + count)
        yield slice(start, stop), slice(start - first, stop - first)
        start = stop


def _rotated(x: Tensor, rope: Rope | None, frequencies: Array, positions: Tensor) -> Tensor:
    if rope is None:
        return x
    angles, width = positions[:, None, None] * tensor(frequencies), 2 * len(frequencies)
    cos, sin = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
    axis = -1 if rope.interleaved else -2
    a, b = x[..., :width].unflatten(-1, (-1, 2) if rope.interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(-2)
    return torch.cat([turned, x[..., width:]], dim=-1)


def _visible(
    paged: PagedBatch, tokens: slice, window: int | None, width: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Runs of a sequence's slots, with their positions and which of them each token sees."""
    batch, metadata, past = paged.batch, paged.metadata, int(paged.batch.context_lens[tokens.start])
    origin, stop = tokens.start - int(batch.slots[tokens.start]), int(batch.slots[tokens.stop - 1]) + 1
    if paged.unmasked:
        past = stop = past + len(batch.segments[batch.seq_ids[tokens.start]].token_ids)
    start = max(int(batch.positions[tokens].min()) + 1 - window, 0) if window else 0
    entries = metadata.entries[tokens, None]
    for run in pieces(stop, max(width, paged.layout.num_kv_heads * paged.layout.head_dim), start):
        slots = torch.arange(run.start, run.stop, device=entries.device)
        others = (origin + slots).clamp(min=0)  # in the batch, for the slots after the past
        seen = (slots < past) | ((metadata.entries[others] <= entries) & (entries < metadata.exits[others]))
        positions = torch.where(slots < past, slots, metadata.positions[others])
        yield (
            slots,
            positions,
            seen & (metadata.positions[tokens, None] - positions < window) if window else seen,
        )


def _mix(
    q: Tensor, weights: AttentionWeights, paged: PagedBatch, tokens: slice, chosen: Tensor | None
) -> Tensor:
    """Attention for some tokens of one sequence, with a running softmax over runs of its slots."""
    spec, (keys, values) = weights.spec, PageVectors.of(paged.layout, paged.pages)
    table = paged.metadata.tables[int(paged.batch.seq_ids[tokens.start])]
    q = q.unflatten(1, (spec.num_kv_heads, -1))  # [token, KV head, member, channel]
    peak, total, sums = q.new_full((*q.shape[:3], 1), _NO_SCORE), q.new_zeros(1), torch.zeros_like(q)
    if weights.sinks is not None:
        peak, total = tensor(weights.sinks).view(*q.shape[1:3], 1), q.new_ones(1)
    for slots, positions, seen in _visible(paged, tokens, spec.window, len(q) * spec.num_heads):
        if spec.indexer and chosen is not None:
            groups = (positions // spec.indexer.group_tokens).clamp(max=chosen.shape[1] - 1)
            seen = seen & (chosen[:, groups] > 0)
        places = _places(table, slots)
        k = keys[places]
        scores = torch.einsum("qhgc,khc->qhgk", q, k) * spec.scale
        scores = scores.masked_fill_(~seen[:, None, None], _NO_SCORE)
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        shares, decay, peak = scores.sub_(new_peak).exp_(), (peak - new_peak).exp(), new_peak
        total = total * decay + shares.sum(-1, keepdim=True)
        v = k if spec.keys_are_values else values[places]
        sums = sums * decay + torch.einsum("qhgk,khc->qhgc", shares, v)
    return sums / total


def _places(table: Tensor, slots: Tensor) -> Places:
    return table[slots.long() // PAGE_TOKENS].long(), slots.long() % PAGE_TOKENS
