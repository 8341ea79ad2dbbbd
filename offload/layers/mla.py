"""Multi-head latent attention (MLA), in its absorbed form.

Every head attends to one short latent, which is all that the KV cache holds. The keys' matrices therefore
multiply the queries before attention, and the values' matrices multiply its result.
"""

from dataclasses import dataclass, replace

from offload.errors import ModelError
from offload.layers.attention import PagedAttention
from offload.layers.builder import HiddenState, LayerKV, UnitBuilder
from offload.layers.loading import Scope
from offload.layers.residual import Residual
from offload.ops.attention import Heads, Rope
from offload.ops.device import Array
from offload.ops.linear import SCALE_BLOCK, Linear, Norm, PerHeadLinear


@dataclass(frozen=True)
class MLAShape:
    num_heads: int
    query_rank: int | None
    rank: int
    plain_dim: int  # a head's query and key channels that are not rotated
    value_dim: int
    scale: float
    rope: Rope
    norm_eps: float

    def load(self, scope: Scope) -> "MLA":
        def norm(role: str, size: int) -> Norm:
            return replace(scope.norm(role, size), eps=self.norm_eps)

        hidden = scope.arch.hidden_size
        query_rank = self.query_rank
        rope_dim = 2 * len(self.rope.frequencies)
        query_size = self.num_heads * (self.plain_dim + rope_dim)
        head_dim = rope_dim + self.rank
        keys, values = self._load_per_head(scope)
        return MLA(
            name=f"layer {scope.layer} attention",
            residual=Residual.load(scope, "attention"),
            heads=Heads(
                self.num_heads, 1, head_dim, self.scale, rope=scope.ropes[self.rope], keys_are_values=True
            ),
            query_down=scope.linear("query_down", query_rank, hidden) if query_rank else None,
            query_norm=norm("query_down_norm", query_rank) if query_rank else None,
            query=scope.linear("query_up" if query_rank else "query", query_size, query_rank or hidden),
            latent=scope.linear("latent", head_dim, hidden),
            latent_norm=norm("latent_norm", self.rank),
            keys=keys,
            values=values,
            output=scope.linear("attention_output", hidden, self.num_heads * self.value_dim),
        )

    def _load_per_head(self, scope: Scope) -> tuple[PerHeadLinear, PerHeadLinear]:
        def stacked(role: str, num_rows: int, num_columns: int) -> PerHeadLinear:
            tensor = scope.tensor(role, self.num_heads, num_rows, num_columns)
            stack = Linear(replace(tensor, shape=(self.num_heads * num_rows, num_columns)))
            return PerHeadLinear(stack, 0, (num_rows, num_columns), transposed=False)

        if scope.stores("latent_keys"):
            keys = stacked("latent_keys", self.rank, self.plain_dim)
            return keys, stacked("latent_values", self.value_dim, self.rank)

        both = scope.linear(
            "latent_keys_values", self.num_heads * (self.plain_dim + self.value_dim), self.rank
        )
        weight = both.weight
        if both.scales and (self.plain_dim % SCALE_BLOCK or self.value_dim % SCALE_BLOCK):
            raise ModelError(
                f"{weight.name} in {weight.path.name} is FP8 in blocks that straddle its heads, which is not "
                "supported. Use the original weights or a GGUF file."
            )
        if weight.format.block_size > 1:
            raise ModelError(
                f"{weight.name} in {weight.path.name} is quantized, so its keys' half cannot be transposed. "
                "Use a newer conversion of the model, which has attn_k_b and attn_v_b instead."
            )
        keys = PerHeadLinear(both, 0, (self.plain_dim, self.rank), transposed=True)
        return keys, PerHeadLinear(both, self.plain_dim, (self.value_dim, self.rank), transposed=False)


@dataclass(frozen=True, eq=False)
class MLA(PagedAttention):
    """In the vectors that the attention kernel sees, the rotated channels come before the latent."""

    query_down: Linear | None
    query_norm: Norm | None
    query: Linear  # gives each head's plain channels and then its rotated ones
    latent: Linear  # gives the latent and then the rotated key
    latent_norm: Norm
    keys: PerHeadLinear
    values: PerHeadLinear
    output: Linear

    def forward(self, build: UnitBuilder, hidden: HiddenState) -> None:
        heads = self.heads
        num_plain = self.keys.linear.num_inputs
        num_rotated = heads.head_dim - self.keys.linear.num_outputs
        with build.program.kv_cache(self) as cache:
            for first, x in hidden.visit(build.device.tier):
                normed = self.residual.pre_norm(build, first, x)
                qkv = build.scratch("inner", len(x), heads.input_size)
                vectors = qkv.reshape(len(x), -1, heads.head_dim)  # the queries, and then the one key
                self._project_kv(build, cache, first, normed, vectors[:, -1])

                queries = self._project_queries(build, normed).reshape(len(x), heads.num_heads, -1)
                build.kernels.copy(vectors[:, :-1, :num_rotated], queries[:, :, num_plain:])
                absorbed = _per_head(build, queries[:, :, :num_plain], self.keys)
                build.kernels.copy(vectors[:, :-1, num_rotated:], absorbed)

                mixed = self._attend(build, cache, first, qkv).reshape(len(x), heads.num_heads, -1)
                values = _per_head(build, mixed[:, :, num_rotated:], self.values)
                self.residual.add_projection(build, first, x, values.reshape(len(x), -1), self.output)

    def _project_queries(self, build: UnitBuilder, x: Array) -> Array:
        if self.query_down and self.query_norm:
            x = build.linear(x, (self.query_down,), "gate")
            build.normalize(x, self.query_norm, x)
        return build.linear(x, (self.query,), "spare")

    def _project_kv(self, build: UnitBuilder, cache: LayerKV, first: int, normed: Array, out: Array) -> None:
        rank = self.keys.linear.num_outputs
        projected = build.linear(normed, (self.latent,), "spare")
        latent = build.scratch("gate", len(normed), rank)
        build.kernels.copy(latent, projected[:, :rank])
        build.kernels.copy(out[:, :-rank], projected[:, rank:])
        build.kernels.copy(out[:, -rank:], build.normalize(latent, self.latent_norm, latent))


def _per_head(build: UnitBuilder, x: Array, spec: PerHeadLinear) -> Array:
    """Multiply each head by its own matrix. `x` is [tokens, heads, channels], and may be strided."""
    num_tokens, num_heads, _ = x.shape
    inputs = build.scratch("gate", num_tokens, num_heads * spec.linear.num_inputs).reshape(x.shape)
    out = build.scratch("mixed", num_tokens, num_heads * spec.linear.num_outputs)
    out = out.reshape(num_tokens, num_heads, -1)
    build.kernels.copy(inputs, x)
    build.kernels.linear_per_head(inputs, spec, build.matrices[spec.stack], out)
    return out
