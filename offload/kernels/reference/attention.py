"""Paged attention, and the indexer that makes it sparse."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from offload.device import Array
from offload.kernels.interface import AttentionWeights, IndexWeights, Lookup, PagedBatch
from offload.kernels.pages import PageViews
from offload.kernels.reference.basics import TORCH_DTYPES, narrow, normalized, pieces, tensor
from offload.kernels.reference.pages import Places, Vectors, spread
from offload.spec.batch import Batch
from offload.spec.pages import PAGE_TOKENS
from offload.spec.rope import Rope

_QUERY_TOKENS = 128
_NO_SCORE = -1e30


def store(kv: Tensor, weights: AttentionWeights, paged: PagedBatch, first: int) -> None:
    spec, lookup, layout = weights.spec, Lookup(*map(tensor, paged.lookup)), paged.layout
    keys, values = Vectors.of(layout, paged.pages)
    for tokens, rows in _runs(paged.batch, first, len(kv)):
        k, v = kv[rows].unflatten(1, (-1, spec.head_dim)).tensor_split([spec.num_kv_heads], dim=1)
        if weights.key_norm:
            k = normalized(k, weights.key_norm)
            if spec.normalizes_values:
                v = v * (v.square().mean(-1, keepdim=True) + weights.key_norm.spec.eps).rsqrt()
        places = _places(lookup.tables[int(paged.batch.owners[tokens.start])], lookup.slots[tokens])
        keys[places] = spread(_rotated(k, spec.rope, weights.frequencies, lookup.positions[tokens]), layout)
        if not spec.keys_are_values:
            values[places] = spread(v, layout)


def attend(
    qkv: Tensor, weights: AttentionWeights, paged: PagedBatch, first: int, out: Tensor, chosen: Tensor | None
) -> None:
    spec, lookup, rope = weights.spec, Lookup(*map(tensor, paged.lookup)), weights.spec.rope
    layout = paged.layout
    store(qkv[:, spec.output_size :], weights, paged, first)
    for tokens, rows in _runs(paged.batch, first, len(qkv)):
        q, positions = (
            qkv[rows, : spec.output_size].unflatten(1, (-1, spec.head_dim)),
            lookup.positions[tokens],
        )
        q = normalized(q, weights.query_norm) if weights.query_norm else q
        q = _rotated(q, rope, weights.frequencies, positions)
        if rope and rope.query_growth:
            q = q * (1 + rope.query_growth * (positions // rope.growth_tokens).log1p())[:, None, None]
        groups = None if chosen is None else chosen[rows]
        mixed = _mix(spread(q, layout), weights, paged._replace(lookup=lookup), tokens, groups)
        out[rows].copy_(spread(mixed, layout).flatten(1))


def select(x: Tensor, weights: IndexWeights, paged: PagedBatch, first: int, chosen: Tensor) -> None:
    spec, lookup, size = weights.spec, Lookup(*map(tensor, paged.lookup)), weights.spec.group_tokens
    paged, index = paged._replace(lookup=lookup), PageViews.of(paged.layout, tensor(paged.pages)).index
    stored: Tensor = index.view(TORCH_DTYPES[paged.layout.format])[..., 0]

    def load(table: Tensor, slots: Tensor) -> Tensor:
        return stored[_places(table, slots)].flatten(1)[:, : spec.head_dim].float()

    def store(table: Tensor, slots: Tensor, keys: Tensor) -> None:
        padded = functional.pad(keys, (0, stored.shape[2] * stored.shape[3] - spec.head_dim))
        stored[_places(table, slots)] = narrow(padded.unflatten(1, stored.shape[2:]), stored.dtype)

    for tokens, rows in _runs(paged.batch, first, len(x)):
        heads, positions = x[rows].unflatten(1, (-1, spec.head_dim)), lookup.positions[tokens]
        table, key = lookup.tables[int(paged.batch.owners[tokens.start])], heads[:, -1]
        store(table, lookup.slots[tokens], key)
        total, nodes = key, torch.arange(tokens.start, tokens.stop, device=x.device)
        for back in range(1, size):
            nodes = torch.where(nodes < 0, -1, lookup.parents[nodes.clamp(min=0)])
            slots = torch.where(nodes < 0, positions - back, lookup.slots[nodes.clamp(min=0)])
            total = total + load(table, slots.clamp(min=0))
        mean = normalized(total / size, weights.key_norm)[:, None]
        mean = _rotated(mean, weights.rope, weights.frequencies, positions + 1 - size)[:, 0]
        store(table, lookup.slots[tokens], torch.where(positions[:, None] % size == size - 1, mean, key))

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
        stop = int(batch.owners.searchsorted(batch.owners[start], "right"))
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
    batch, lookup, past = paged.batch, paged.lookup, int(paged.batch.pasts[tokens.start])
    origin, stop = tokens.start - int(batch.slots[tokens.start]), int(batch.slots[tokens.stop - 1]) + 1
    if paged.unmasked:
        past = stop = past + len(batch.segments[batch.owners[tokens.start]].token_ids)
    start = max(int(batch.positions[tokens].min()) + 1 - window, 0) if window else 0
    entries = lookup.entries[tokens, None]
    for run in pieces(stop, max(width, paged.layout.num_kv_heads * paged.layout.head_dim), start):
        slots = torch.arange(run.start, run.stop, device=entries.device)
        others = (origin + slots).clamp(min=0)  # in the batch, for the slots after the past
        seen = (slots < past) | ((lookup.entries[others] <= entries) & (entries < lookup.exits[others]))
        positions = torch.where(slots < past, slots, lookup.positions[others])
        yield (
            slots,
            positions,
            seen & (lookup.positions[tokens, None] - positions < window) if window else seen,
        )


def _mix(
    q: Tensor, weights: AttentionWeights, paged: PagedBatch, tokens: slice, chosen: Tensor | None
) -> Tensor:
    """Attention for some tokens of one sequence, with a running softmax over runs of its slots."""
    spec, (keys, values) = weights.spec, Vectors.of(paged.layout, paged.pages)
    table = paged.lookup.tables[int(paged.batch.owners[tokens.start])]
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
