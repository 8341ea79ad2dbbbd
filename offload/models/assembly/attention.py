"""Attention, plain and latent."""

from collections.abc import Mapping
from dataclasses import replace

from offload.errors import ModelError
from offload.layers.attention import Attention
from offload.layers.mla import MLA
from offload.models.architecture import AttentionShape, DeltaShape, IndexerShape, MLAShape
from offload.models.assembly.claims import Scope
from offload.models.assembly.junctions import residual
from offload.ops.attention import Heads, Indexer, Rope
from offload.ops.linear import SCALE_BLOCK, Linear, Norm, PerHeadLinear

Ropes = Mapping[Rope, Rope]


def stored_ropes(model: Scope) -> Ropes:
    """Each RoPE of the architecture as this checkpoint needs it, made once so that layers share it."""
    arch = model.arch
    used = [each.mixer.rope for each in arch.layers if not isinstance(each.mixer, DeltaShape)]
    ropes = {rope: replace(rope, interleaved=arch.interleaved_rope) for rope in used if rope}
    # Where layers differ, the divisors are for those that see the whole context, as the last does.
    if "rope_divisors" in model and used and (last := used[-1]):
        ropes[last] = replace(ropes[last], divisors=model.vector("rope_divisors", len(last.frequencies)))
    return ropes


def attention(scope: Scope, shape: AttentionShape, ropes: Ropes) -> Attention:
    if shape.num_heads % shape.num_kv_heads:
        raise ModelError(
            f"{shape.num_heads} attention heads cannot share {shape.num_kv_heads} KV heads evenly."
        )
    hidden, output_size = scope.arch.hidden_size, shape.num_heads * shape.head_dim
    query_size, kv_size = output_size * (1 + shape.gated), shape.num_kv_heads * shape.head_dim
    if shape.values_from_keys:
        query, key = scope.linear("query", query_size, hidden), scope.linear("key", kv_size, hidden)
        inputs: tuple[Linear, ...] = query, key, key
    else:
        inputs = scope.side_by_side("qkv", hidden, query=query_size, key=kv_size, value=kv_size)
    indexer, index_inputs = _indexer(scope, shape.indexer) if shape.indexer else (None, ())
    heads = Heads(
        num_heads=shape.num_heads,
        num_kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        scale=shape.scale,
        window=shape.window,
        rope=ropes[shape.rope] if shape.rope else None,
        query_norm=scope.optional_norm("query_norm", shape.head_dim),
        key_norm=scope.optional_norm("key_norm", shape.head_dim),
        normalizes_values=shape.normalizes_values,
        sinks=scope.optional_vector("sinks", shape.num_heads),
        indexer=indexer,
    )
    return Attention(
        name=f"layer {scope.layer} attention",
        residual=residual(scope, "attention"),
        heads=heads,
        inputs=inputs,
        output=scope.linear("attention_output", hidden, output_size),
        gated=shape.gated,
        index_inputs=index_inputs,
    )


def _indexer(scope: Scope, shape: IndexerShape) -> tuple[Indexer, tuple[Linear, ...]]:
    size = shape.head_dim
    norms = scope.norm("index_query_norm", size), scope.norm("index_key_norm", size)
    inputs = scope.side_by_side(
        "index_query_key", scope.arch.hidden_size, index_query=shape.num_heads * size, index_key=size
    )
    return Indexer(shape.num_heads, size, shape.group_tokens, shape.num_groups, *norms), inputs


def latent_attention(scope: Scope, shape: MLAShape, ropes: Ropes) -> MLA:
    def norm(role: str, size: int) -> Norm:
        return replace(scope.norm(role, size), eps=shape.norm_eps)

    hidden, rank, rope_dim = scope.arch.hidden_size, shape.query_rank, 2 * len(shape.rope.frequencies)
    query_size, head_dim = shape.num_heads * (shape.plain_dim + rope_dim), rope_dim + shape.rank
    keys, values = _by_head(scope, shape)
    return MLA(
        name=f"layer {scope.layer} attention",
        residual=residual(scope, "attention"),
        heads=Heads(shape.num_heads, 1, head_dim, shape.scale, rope=ropes[shape.rope], keys_are_values=True),
        query_down=scope.linear("query_down", rank, hidden) if rank else None,
        query_norm=norm("query_down_norm", rank) if rank else None,
        query=scope.linear("query_up" if rank else "query", query_size, rank or hidden),
        latent=scope.linear("latent", head_dim, hidden),
        latent_norm=norm("latent_norm", shape.rank),
        keys=keys,
        values=values,
        output=scope.linear("attention_output", hidden, shape.num_heads * shape.value_dim),
    )


def _by_head(scope: Scope, shape: MLAShape) -> tuple[PerHeadLinear, PerHeadLinear]:
    num_heads, rank, plain_dim, value_dim = shape.num_heads, shape.rank, shape.plain_dim, shape.value_dim

    def stacked(role: str, num_rows: int, num_columns: int) -> PerHeadLinear:
        tensor = scope.tensor(role, num_heads, num_rows, num_columns)
        stack = Linear(replace(tensor, shape=(num_heads * num_rows, num_columns)))
        return PerHeadLinear(stack, 0, (num_rows, num_columns), transposed=False)

    if scope.stores("latent_keys"):
        return stacked("latent_keys", rank, plain_dim), stacked("latent_values", value_dim, rank)
    both = scope.linear("latent_keys_values", num_heads * (plain_dim + value_dim), rank)
    weight = both.weight
    if both.scales and (plain_dim % SCALE_BLOCK or value_dim % SCALE_BLOCK):
        raise ModelError(
            f"{weight.name} in {weight.path.name} is FP8 in blocks that straddle its heads, which is not "
            "supported. Use the original weights or a GGUF file."
        )
    if weight.format.block_size > 1:
        raise ModelError(
            f"{weight.name} in {weight.path.name} is quantized, so its keys' half cannot be transposed. "
            "Use a newer conversion of the model, which has attn_k_b and attn_v_b instead."
        )
    keys = PerHeadLinear(both, 0, (plain_dim, rank), transposed=True)
    return keys, PerHeadLinear(both, plain_dim, (value_dim, rank), transposed=False)
