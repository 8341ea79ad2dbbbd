"""The one decoder: units outside, micro-batches inside."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from offload.device import Array
from offload.kernels.interface import AttentionWeights, Lease, Lookup, Matrix, NormWeights, PagedBatch
from offload.kernels.site import Site, Sites
from offload.models.hidden import Hidden, Roaming
from offload.sizes import runs
from offload.spec.batch import Batch, micro_batches
from offload.spec.model import Attention, FeedForward, HeadBlock, ModelSpec, Norm, Residual
from offload.spec.pages import PageLayout
from offload.spec.placement import Tier
from offload.spec.tensors import TensorInfo

FetchRows = Callable[[TensorInfo, Sequence[int], Array], None]


class Cache(Protocol):
    def site(self, layer: int) -> Tier:
        """Where that layer's attention runs."""

    def visit(self, layer: int) -> AbstractContextManager[Array]:
        """Its pages, as bytes at that site."""


class Sweep(NamedTuple):
    batch: Batch
    lookups: Mapping[Tier, Lookup]
    micro_batch_tokens: int
    hidden: Hidden  # visited on the CPU, then once for each unit before the tail
    cache: Cache
    leases: Iterable[Lease]


class _Bound:
    """A model's norms and RoPE tables in one site's memory."""

    def __init__(self, spec: ModelSpec, site: Site) -> None:
        vectors = site.vectors

        def bind(norm: Norm) -> NormWeights:
            return NormWeights(norm, norm.weight and vectors[norm.weight], norm.bias and vectors[norm.bias])

        def optional(norm: Norm | None) -> NormWeights | None:
            return bind(norm) if norm else None

        self.final_norm = optional(spec.final_norm)
        self.norms: dict[Residual, NormWeights] = {u: bind(u.norm) for layer in spec.layers for u in layer}
        self.mixers = {
            m: AttentionWeights(m, m.rope and vectors[m.rope], optional(m.query_norm), optional(m.key_norm))
            for m, _ in spec.layers
        }


class Decoder:
    def __init__(self, spec: ModelSpec, layout: PageLayout, sites: Sites, fetch_rows: FetchRows) -> None:
        self._spec, self._layout, self._sites, self._fetch_rows = spec, layout, sites, fetch_rows
        self._bound = {tier: _Bound(spec, site) for tier, site in sites.items()}

    def run(self, sweep: Sweep) -> Iterator[np.ndarray]:
        """Queue all the work. Once it is done, and until the next sweep, the result yields rows of logits."""
        spec, hidden = self._spec, sweep.hidden
        outputs = micro_batches(len(sweep.batch.outputs), sweep.micro_batch_tokens)
        blocks: list[np.ndarray] = []
        self._embed(sweep)
        for unit, tier, matrices in sweep.leases:
            site = self._sites[tier]
            with site.queue.traced("compute", unit.name):
                if unit is spec.layers[-1][0]:  # from here on, only tokens whose logits are wanted matter
                    hidden = Roaming(self._sites, "final", outputs, spec.hidden_size, tier)
                    self._attention(sweep, unit, site, matrices, final=hidden.rows[tier])
                elif isinstance(unit, Attention):
                    self._attention(sweep, unit, site, matrices)
                elif isinstance(unit, FeedForward):
                    self._feed_forward(hidden, unit, site, matrices)
                elif isinstance(unit, HeadBlock):
                    blocks.append(self._head(hidden, len(sweep.batch.outputs), unit, site, matrices))
                elif unit is spec.project_in:
                    self._project_in(sweep, site, matrices)
                else:
                    projected = Roaming(self._sites, "projected", outputs, matrices[0].spec.num_outputs, tier)
                    _project(hidden, site, matrices, projected.rows[tier])
                    hidden = projected
        return (np.concatenate(pieces) for pieces in zip(*blocks, strict=True))

    def _embed(self, sweep: Sweep) -> None:
        """The tokens' own embeddings are left to `project_in`, if there is one."""
        spec, batch = self._spec, sweep.batch
        for first, x in sweep.hidden.visit(Tier.CPU):
            tokens = slice(first, first + len(x))
            if spec.project_in:
                x[:] = 0
            else:
                self._fetch_rows(spec.token_embedding, batch.token_ids[tokens].tolist(), x)
            if spec.position_embedding:
                rows = self._sites[Tier.CPU].buffer("normed", *x.shape)
                self._fetch_rows(spec.position_embedding, batch.positions[tokens].tolist(), rows)
                x += rows

    def _project_in(self, sweep: Sweep, site: Site, matrices: Sequence[Matrix]) -> None:
        table, host = self._spec.token_embedding, self._sites[Tier.CPU]
        for first, x in sweep.hidden.visit(site.tier):
            rows = host.buffer("normed", len(x), table.shape[1])
            self._fetch_rows(table, sweep.batch.token_ids[first : first + len(x)].tolist(), rows)
            site.kernels.linear(self._bring(rows, host, site, "normed"), matrices, x, accumulate=True)

    def _attention(
        self,
        sweep: Sweep,
        unit: Attention,
        site: Site,
        matrices: Sequence[Matrix],
        final: Array | None = None,
    ) -> None:
        beside = self._sites[sweep.cache.site(unit.layer)]
        weights, lookup = self._bound[beside.tier].mixers[unit], sweep.lookups[beside.tier]
        with sweep.cache.visit(unit.layer) as pages:
            paged = PagedBatch(sweep.batch, self._layout, pages.reshape(-1, *self._layout.shape), lookup)
            for first, x in sweep.hidden.visit(site.tier):
                qkv = self._bring(self._expand(unit, site, matrices, x), site, beside, "inner")
                mixed = beside.buffer("mixed", len(x), unit.output.num_inputs)
                beside.kernels.attend(qkv, weights, paged, first, mixed)
                self._contract(unit, site, matrices, self._bring(mixed, beside, site, "mixed"), x)
                if final is not None:
                    _keep_outputs(sweep.batch, site, first, x, final)

    def _feed_forward(
        self, hidden: Hidden, unit: FeedForward, site: Site, matrices: Sequence[Matrix]
    ) -> None:
        final_norm = self._bound[site.tier].final_norm if unit is self._spec.tail[0] else None
        for _, x in hidden.visit(site.tier):
            mixed = site.buffer("mixed", len(x), unit.output.num_inputs)
            site.kernels.activate(self._expand(unit, site, matrices, x), unit.activation, mixed)
            self._contract(unit, site, matrices, mixed, x)
            if final_norm:
                site.kernels.normalize(x, final_norm, x)

    def _head(
        self, hidden: Hidden, num_rows: int, unit: HeadBlock, site: Site, matrices: Sequence[Matrix]
    ) -> np.ndarray:
        """Each block's logits lie together in RAM, so that those from the GPU come in one copy."""
        width, start = unit.linear.num_outputs, num_rows * unit.first_token_id
        block: np.ndarray = self._sites[Tier.CPU].floats["logits"][start:][: num_rows * width]
        block = block.reshape(num_rows, width)
        if site.tier is Tier.CPU:
            _project(hidden, site, matrices, block)
        elif num_rows:
            _project(hidden, site, matrices, logits := site.buffer("logits", num_rows, width))
            site.queue.copy(block, logits)
        return block

    def _expand(self, unit: Residual, site: Site, matrices: Sequence[Matrix], x: Array) -> Array:
        if not unit.post_norm:
            normed = site.buffer("normed", *x.shape)
            site.kernels.normalize(x, self._bound[site.tier].norms[unit], normed)
            x = normed
        inner = site.buffer("inner", len(x), unit.inner_size)
        site.kernels.linear(x, matrices[:-1], inner)
        return inner

    def _contract(
        self, unit: Residual, site: Site, matrices: Sequence[Matrix], mixed: Array, x: Array
    ) -> None:
        site.kernels.linear(mixed, matrices[-1:], x, accumulate=True)
        if unit.post_norm:
            site.kernels.normalize(x, self._bound[site.tier].norms[unit], x)

    def _bring(self, x: Array, source: Site, target: Site, name: str) -> Array:
        if source is target:
            return x
        there = target.buffer(name, *x.shape)
        self._sites.cross(there, x)
        return there


def _project(hidden: Hidden, site: Site, matrices: Sequence[Matrix], out: Array) -> None:
    for first, x in hidden.visit(site.tier):
        site.kernels.linear(x, matrices, out[first : first + len(x)])


def _keep_outputs(batch: Batch, site: Site, first: int, x: Array, final: Array) -> None:
    rows = {token: row for row, token in enumerate(batch.outputs.tolist()) if first <= token < first + len(x)}
    for tokens in runs(rows):
        row = rows[tokens.start]
        site.queue.copy(final[row : row + len(tokens)], x[tokens.start - first : tokens.stop - first])
