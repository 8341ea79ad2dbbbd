"""DeepSeek's sparse attention (DSA) over MLA, and the lightning indexer, which DeepSeek V4 has too.

A token reads a few scattered vectors. The usual pages would spread each over hundreds of cache lines, so
these layers have pages of rows. The indexer lists positions, not addresses, so later layers can share a list.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

from offload.layers.builder import DeviceContext, LayerKV, Per, UnitBuilder
from offload.layers.loading import Scope
from offload.layers.mla import MLA, MLAShape
from offload.ops.attention import Rope
from offload.ops.device import Array
from offload.ops.linear import Linear, Norm
from offload.ops.sparse import STEP_TOKENS, RopeWeights, SparseHeads, SparseLayout
from offload.quant.formats import Format
from offload.sizes import round_up

_INDEX_NORM_EPS = 1e-6
_BLOCK_ALIGNMENT = 4  # floats, so that the GPU's kernels need no variant for each number of tokens


@dataclass(frozen=True, eq=False)
class LightningIndexer:
    """Scores an entry by the sum over its heads of weight * relu(query . the entry's key).

    The model also scales the scores by constants, which cannot change their order.
    """

    query: Linear  # reads the low-rank input of the attention's own queries
    head_weights: Linear

    @classmethod
    def load(cls, scope: Scope, spec: SparseHeads, query_rank: int) -> Self:
        query = scope.linear("index_query_up", spec.index_heads * spec.index_dim, query_rank)
        return cls(query, scope.linear("index_head_weights", spec.index_heads, scope.arch.hidden_size))

    @property
    def widths(self) -> tuple[int, int]:
        return self.query.num_outputs, self.head_weights.num_outputs

    def project(self, build: UnitBuilder, normed: Array, query_input: Array, out: Sequence[Array]) -> None:
        build.linear(query_input, (self.query,), out[0])
        build.linear(normed, (self.head_weights,), out[1])

    def select(
        self, cache: LayerKV, first_token: int, queries: Array, head_weights: Array, out: Array
    ) -> None:
        """The tokens go a step at a time, since each one's scores may take megabytes."""
        sparse = cache.sparse()
        num_groups = max(sparse.max_tokens // sparse.layout.spec.group_tokens, 1)
        for start in range(0, len(out), STEP_TOKENS):
            rows = slice(start, start + STEP_TOKENS)
            scores = cache.device.scratch("index scores", len(out[rows]), num_groups, Per.STEP_TOKEN)
            cache.device.kernels.select_entries(
                queries[rows], head_weights[rows], sparse, first_token + start, scores, out[rows]
            )


@dataclass(frozen=True)
class SparseMLAShape:
    mla: MLAShape
    top_k: int
    index_heads: int  # With 0, the layer attends to what the last indexer before it chose.
    index_dim: int
    interleaved_index_rope: bool

    @property
    def rope(self) -> Rope:
        return self.mla.rope

    def load(self, scope: Scope) -> "SparseMLA":
        mla = self.mla.load(scope)
        heads = mla.heads
        spec = SparseHeads(heads.num_heads, heads.head_dim, heads.scale, group_tokens=1, top_k=self.top_k)
        parts = {field.name: getattr(mla, field.name) for field in fields(mla)}
        if not self.index_heads:
            return SparseMLA(**parts, spec=spec, indexer=None)
        spec = replace(spec, index_heads=self.index_heads, index_dim=self.index_dim)
        indexer = _TokenIndexer(
            scorer=LightningIndexer.load(scope, spec, mla.query.num_inputs),
            key=scope.linear("index_latent", self.index_dim, scope.arch.hidden_size),
            norm=replace(scope.norm("index_key_norm", self.index_dim), eps=_INDEX_NORM_EPS, centred=True),
            rope=replace(scope.ropes[self.rope], interleaved=self.interleaved_index_rope),
        )
        return SparseMLA(**parts, spec=spec, indexer=indexer)


@dataclass(frozen=True, eq=False)
class _TokenIndexer:
    scorer: LightningIndexer
    key: Linear
    norm: Norm
    rope: Rope


@dataclass(frozen=True, eq=False)
class SparseMLA(MLA):
    """MLA in which each token attends to the `top_k` tokens that an indexer chooses."""

    spec: SparseHeads
    indexer: _TokenIndexer | None

    def kv_layout(self, format: Format, bits: int | None, tree_tokens: int) -> SparseLayout:
        return SparseLayout(self.spec, format)

    def write_kv(self, build: UnitBuilder, inputs: Iterable[tuple[int, Array]]) -> None:
        with build.program.kv_cache(self) as cache:
            for first, normed in inputs:
                key = build.scratch("inner", len(normed), self.spec.head_dim)
                self._project_kv(build, cache, first, normed, key)
                self._rotate_and_write(
                    cache, build.program.num_done + first, build.send(key, cache.device, "inner")
                )

    def _project_kv(self, build: UnitBuilder, cache: LayerKV, first: int, normed: Array, out: Array) -> None:
        """This also writes the indexer's keys."""
        super()._project_kv(build, cache, first, normed, out)
        if indexer := self.indexer:
            key = build.linear(normed, (indexer.key,), "index keys")
            key = build.send(build.normalize(key, indexer.norm, key), cache.device, "index keys")
            first_token = build.program.num_done + first
            _rotate_first_channels(cache, first_token, key, self.spec.index_dim, indexer.rope)
            cache.device.kernels.write_rows(key, self.spec.head_dim, cache.sparse(), first_token)

    def _select(
        self, build: UnitBuilder, cache: LayerKV, first: int, normed: Array, query_input: Array
    ) -> Array:
        """The choices stay on the indexer's device for the whole sweep, since later layers may share them."""

        def rows_on(device: DeviceContext) -> Array:
            return device.scratch("chosen", first + len(normed), self.spec.top_k, Per.SWEEP_TOKEN)[first:]

        program, indexer = build.program, self.indexer
        chosen = rows_on(cache.device)
        if not indexer:
            if program.indexer_device is not cache.device:
                program.cross(chosen, rows_on(program.indexer_device), cache.device.tier)
            return chosen
        program.indexer_device = cache.device
        widths = indexer.scorer.widths
        whole = blocks_scratch(build, "spare", len(normed), widths)
        indexer.scorer.project(build, normed, query_input, blocks(whole, widths))
        queries, head_weights = blocks(build.send(whole, cache.device, "spare"), widths)
        _rotate_first_channels(cache, program.num_done + first, queries, self.spec.index_dim, indexer.rope)
        indexer.scorer.select(cache, program.num_done + first, queries, head_weights, chosen)
        return chosen

    def _attend(
        self, build: UnitBuilder, cache: LayerKV, first: int, qkv: Array, chosen: Array = None
    ) -> Array:
        device = cache.device
        first_token = build.program.num_done + first
        qkv = build.send(qkv, device, "inner")
        self._rotate_and_write(cache, first_token, qkv)
        mixed = device.scratch("mixed", len(qkv), self.heads.output_size)
        queries = qkv[:, : self.heads.output_size]
        device.kernels.attend_sparse(queries, None, chosen, cache.sparse(), first_token, mixed)
        return build.receive(mixed, device, "mixed")

    def _rotate_and_write(self, cache: LayerKV, first_token: int, vectors: Array) -> None:
        """Each row of `vectors` is a token's queries, if any, and then its key."""
        assert self.heads.rope
        size = self.spec.head_dim
        _rotate_first_channels(cache, first_token, vectors, size, self.heads.rope)
        cache.device.kernels.write_rows(vectors[:, -size:], 0, cache.sparse(), first_token)


def rope_weights(device: DeviceContext, rope: Rope) -> RopeWeights:
    return RopeWeights(rope, device.vectors[rope])


def blocks_scratch(build: UnitBuilder, name: str, num_rows: int, widths: Sequence[int]) -> Array:
    """Return a buffer for `blocks`. Its arrays lie together, so that one copy takes them all over the bus."""
    return build.scratch(name, num_rows, sum(round_up(width, _BLOCK_ALIGNMENT) for width in widths))


def blocks(whole: Array, widths: Sequence[int]) -> list[Array]:
    """Cut a buffer into contiguous arrays of those widths, each with as many rows as it has."""
    num_rows = len(whole)
    flat = whole.reshape(-1)
    arrays = []
    for width in widths:
        arrays.append(flat[: num_rows * width].reshape(num_rows, width))
        flat = flat[num_rows * round_up(width, _BLOCK_ALIGNMENT) :]
    return arrays


def _rotate_first_channels(cache: LayerKV, first_token: int, x: Array, head_dim: int, rope: Rope) -> None:
    channels = x.reshape(len(x), -1, head_dim)[:, :, : 2 * len(rope.frequencies)]
    positions = cache.sparse().metadata.positions
    cache.device.kernels.rotate(channels, rope_weights(cache.device, rope), positions, first_token)
