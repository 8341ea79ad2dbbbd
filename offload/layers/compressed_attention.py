"""DeepSeek V4's attention: a short window, beside entries that each compress a group of earlier tokens.

All heads share one vector for each token or entry, which is both key and value. Its last channels are
rotated, so those of the result are rotated back by the position of the query.

The window also holds what unfinished entries are pooled from, so prefixes and rollbacks need no other state.
"""

from dataclasses import dataclass
from typing import Self

from offload.errors import ModelError
from offload.layers.base import Mixer
from offload.layers.builder import HiddenState, LayerKV, UnitBuilder
from offload.layers.loading import Scope
from offload.layers.residual import Residual, ResidualBlock
from offload.layers.sparse import LightningIndexer, blocks, blocks_scratch, rope_weights
from offload.ops.attention import Rope
from offload.ops.device import Array
from offload.ops.linear import Linear, Norm, PerHeadLinear, Vector
from offload.ops.sparse import STEP_TOKENS, Columns, PoolingWeights, SparseHeads, SparseLayout
from offload.quant.formats import Format


@dataclass(frozen=True)
class CompressedAttentionShape:
    spec: SparseHeads
    rope: Rope
    query_rank: int
    output_groups: int  # of heads, each with its own first matrix of the output projection
    output_rank: int  # of each group

    def load(self, scope: Scope) -> "CompressedAttention":
        spec = self.spec
        hidden = scope.arch.hidden_size
        size = spec.num_heads * spec.head_dim
        shape = self.output_rank, size // self.output_groups
        low_size = self.output_groups * self.output_rank
        output_down = scope.linear("output_down", low_size, shape[1])
        if self.output_rank % output_down.weight.format.row_step:
            raise ModelError(
                f"{output_down.weight.name} is FP8 in blocks that straddle its groups, whose o_lora_rank is "
                f"{self.output_rank}. That is not supported. Use the original weights or a GGUF file."
            )
        compressors = []
        if spec.group_tokens:
            compressors.append(Compressor.load(scope, "compressor", spec, spec.key_columns))
        if spec.index_heads:
            compressors.append(Compressor.load(scope, "index_compressor", spec, spec.index_columns))
        return CompressedAttention(
            name=f"layer {scope.layer} attention",
            residual=Residual.load(scope, "attention"),
            spec=spec,
            rope=scope.ropes[self.rope],
            query_down=scope.linear("query_down", self.query_rank, hidden),
            query_norm=scope.norm("query_down_norm", self.query_rank),
            query=scope.linear("query_up", size, self.query_rank),
            head_norm=Norm(None, None, scope.arch.norm_eps),
            key=scope.linear("key_value", spec.head_dim, hidden),
            key_norm=scope.norm("latent_norm", spec.head_dim),
            sinks=scope.vector("sinks", spec.num_heads),
            compressors=tuple(compressors),
            indexer=LightningIndexer.load(scope, spec, self.query_rank) if spec.index_heads else None,
            output_down=PerHeadLinear(output_down, 0, shape, transposed=False),
            output=scope.linear("output_up", hidden, low_size),
        )


@dataclass(frozen=True, eq=False)
class Compressor:
    """Pools the values of a group's tokens, by a softmax over their gates in each channel."""

    columns: Columns
    values: Linear
    gates: Linear
    bias: Vector  # for the gates, by a token's place in its group
    norm: Norm

    @classmethod
    def load(cls, scope: Scope, stem: str, spec: SparseHeads, columns: Columns) -> Self:
        width = spec.pooled_groups * columns.size
        return cls(
            columns=columns,
            values=scope.linear(f"{stem}_values", width, scope.arch.hidden_size),
            gates=scope.linear(f"{stem}_gates", width, scope.arch.hidden_size),
            bias=scope.vector(f"{stem}_bias", spec.group_tokens, width),
            norm=scope.norm(f"{stem}_norm", columns.size),
        )


@dataclass(frozen=True, eq=False)
class CompressedAttention(ResidualBlock, Mixer):
    spec: SparseHeads
    rope: Rope
    query_down: Linear
    query_norm: Norm
    query: Linear
    head_norm: Norm  # of each query
    key: Linear
    key_norm: Norm
    sinks: Vector
    compressors: tuple[Compressor, ...]  # the attention's, and then the indexer's
    indexer: LightningIndexer | None
    output_down: PerHeadLinear
    output: Linear

    def kv_layout(self, format: Format, bits: int | None, tree_tokens: int) -> SparseLayout:
        return SparseLayout(self.spec, format)

    def forward(self, build: UnitBuilder, hidden: HiddenState) -> None:
        spec = self.spec
        widths = [spec.num_heads * spec.head_dim, spec.head_dim, spec.pooling_width]
        widths += self.indexer.widths if self.indexer else ()
        with build.program.kv_cache(self) as cache:
            for first, x in hidden.visit(build.device.tier):
                normed = self.residual.pre_norm(build, first, x)
                whole = blocks_scratch(build, "inner", len(x), widths)
                self._project(build, normed, *blocks(whole, widths))
                inputs = blocks(build.send(whole, cache.device, "inner"), widths)
                mixed = cache.device.scratch("mixed", len(x), widths[0])
                for start in range(0, len(x), STEP_TOKENS):
                    rows = (array[start : start + STEP_TOKENS] for array in (mixed, *inputs))
                    self._attend(cache, build.program.num_done + first + start, *rows)
                mixed = build.receive(mixed, cache.device, "mixed")

                down = self.output_down
                by_group = mixed.reshape(len(x), -1, down.linear.num_inputs)
                low = build.scratch("spare", len(x), self.output.num_inputs)
                results = low.reshape(len(x), -1, down.linear.num_outputs)
                build.kernels.linear_per_head(by_group, down, build.matrices[down.stack], results)
                self.residual.add_projection(build, first, x, low, self.output)

    def _project(
        self, build: UnitBuilder, normed: Array, queries: Array, key: Array, pooling: Array, *index: Array
    ) -> None:
        low = build.scratch("gate", len(normed), self.query_down.num_outputs)
        projections = [build.projection((self.query_down,), low), build.projection((self.key,), key)]
        build.kernels.project(normed, projections)
        if linears := tuple(linear for each in self.compressors for linear in (each.values, each.gates)):
            build.kernels.project(normed, [build.projection(linears, pooling)])
        build.normalize(key, self.key_norm, key)
        build.normalize(low, self.query_norm, low)
        build.linear(low, (self.query,), queries)
        build.normalize(queries, self.head_norm, queries, self.spec.head_dim)
        if self.indexer:
            self.indexer.project(build, normed, low, index)

    def _attend(
        self,
        cache: LayerKV,
        first_token: int,
        out: Array,
        queries: Array,
        key: Array,
        pooling: Array,
        *index: Array,
    ) -> None:
        spec, device = self.spec, cache.device
        kernels = device.kernels
        sparse = cache.sparse()
        rope = rope_weights(device, self.rope)
        count = len(queries)

        def rotate(x: Array, head_dim: int, *, inverse: bool = False) -> None:
            channels = x.reshape(count, -1, head_dim)[:, :, -2 * len(self.rope.frequencies) :]
            kernels.rotate(channels, rope, sparse.metadata.positions, first_token, inverse=inverse)

        rotate(queries, spec.head_dim)
        rotate(key, spec.head_dim)
        kernels.write_rows(key, 0, sparse, first_token)
        if self.compressors:
            kernels.write_rows(pooling, spec.head_dim, sparse, first_token)
        for each in self.compressors:
            weights = PoolingWeights(each.columns, device.vectors[each.bias], device.norm(each.norm), rope)
            kernels.pool_groups(weights, sparse, first_token, count)
        chosen = None
        if self.indexer:
            index_queries, head_weights = index
            chosen = device.scratch("chosen", count, spec.top_k)
            rotate(index_queries, spec.index_dim)
            self.indexer.select(cache, first_token, index_queries, head_weights, chosen)
        kernels.attend_sparse(queries, device.vectors[self.sinks], chosen, sparse, first_token, out)
        rotate(out, spec.head_dim, inverse=True)
