"""Blocks that attend. The products run at the weights' site, and attention itself at the cache's."""

from collections.abc import Iterable

from offload.executor.forward.hidden import Hidden
from offload.executor.forward.step import Step
from offload.layers.attention import Attention
from offload.layers.mla import MLA
from offload.memory.context import DeviceContext
from offload.ops.attention import AttentionWeights, Heads, IndexWeights
from offload.ops.device import Array
from offload.ops.linear import Activation, PerHeadLinear
from offload.ops.pages import PagedBatch


def attention(step: Step, unit: Attention, layer: int, hidden: Hidden) -> None:
    cache = step.sweep.cache
    with cache.visit(layer) as data:
        beside, paged = step.sites[cache.site(layer)], cache.paged(layer, data)
        for first, x in hidden.visit(step.site.tier):
            normed = step.enter(unit.residual, first, x)
            qkv, gate = step.linear(normed, unit.inputs, "spare" if unit.gated else "inner"), None
            if unit.gated:
                qkv, gate = _without_gates(step, unit.heads, qkv)
            chosen = _select(step, unit, beside, paged, first, normed) if unit.index_inputs else None
            mixed = _attend(step, unit.heads, beside, paged, first, qkv, chosen)
            if gate is not None:
                mixed *= step.activated(gate, Activation.SIGMOID)
            step.leave(unit.residual, first, x, mixed, unit.output)


def latent_attention(step: Step, unit: MLA, layer: int, hidden: Hidden) -> None:
    cache, heads, rank = step.sweep.cache, unit.heads, unit.keys.linear.num_outputs
    num_plain, num_rotated = unit.keys.linear.num_inputs, heads.head_dim - rank
    with cache.visit(layer) as data:
        beside, paged = step.sites[cache.site(layer)], cache.paged(layer, data)
        for first, x in hidden.visit(step.site.tier):
            source = normed = step.enter(unit.residual, first, x)
            qkv = step.buffer("inner", len(x), heads.input_size)
            vectors = qkv.reshape(len(x), -1, heads.head_dim)  # the queries, then the one key
            _latent_key(step, unit, normed, vectors[:, -1])
            if unit.query_down and unit.query_norm:
                source = step.linear(normed, (unit.query_down,), "gate")
                step.normalize(source, unit.query_norm, source)
            queries = step.linear(source, (unit.query,), "spare").reshape(len(x), heads.num_heads, -1)
            vectors[:, :-1, :num_rotated] = queries[:, :, num_plain:]
            vectors[:, :-1, num_rotated:] = _by_head(step, queries[:, :, :num_plain], unit.keys)

            mixed = _attend(step, heads, beside, paged, first, qkv).reshape(len(x), heads.num_heads, -1)
            values = _by_head(step, mixed[:, :, num_rotated:], unit.values)
            step.leave(unit.residual, first, x, values.reshape(len(x), -1), unit.output)


def store(step: Step, unit: Attention | MLA, layer: int, inputs: Iterable[tuple[int, Array]]) -> None:
    """Only write keys and values, for each micro-batch of the block's input after its first token's index."""
    cache, width = step.sweep.cache, unit.heads.input_size - unit.heads.output_size
    with cache.visit(layer) as data:
        beside, paged = step.sites[cache.site(layer)], cache.paged(layer, data)
        for first, normed in inputs:
            kv = step.buffer("inner", len(normed), width)
            if isinstance(unit, MLA):
                _latent_key(step, unit, normed, kv)
            elif len(unit.inputs) > 1:
                step.linear(normed, unit.inputs[1:], kv)
            else:
                kv[:] = step.linear(normed, unit.inputs, "spare")[:, -width:]
            if isinstance(unit, Attention) and unit.index_inputs:  # which stores the indexer's keys
                _select(step, unit, beside, paged, first, normed)
            kv = step.sites.bring(kv, step.site, beside, "inner")
            beside.kernels.write_kv(kv, _weights(unit.heads, beside), paged, first + step.sweep.num_done)


def _latent_key(step: Step, unit: MLA, normed: Array, out: Array) -> None:
    rank = unit.keys.linear.num_outputs
    both, latent = step.linear(normed, (unit.latent,), "spare"), step.buffer("gate", len(normed), rank)
    latent[:] = both[:, :rank]
    out[:, :-rank] = both[:, rank:]
    out[:, -rank:] = step.normalize(latent, unit.latent_norm, latent)


def _without_gates(step: Step, heads: Heads, whole: Array) -> tuple[Array, Array]:
    size = heads.output_size
    qkv, gates = step.buffer("inner", len(whole), heads.input_size), step.buffer("gate", len(whole), size)
    shape = len(whole), -1, heads.head_dim
    pairs = whole.reshape(shape)[:, : 2 * heads.num_heads]
    qkv.reshape(shape)[:, : heads.num_heads] = pairs[:, ::2]
    gates.reshape(shape)[:] = pairs[:, 1::2]
    qkv[:, size:] = whole[:, 2 * size :]
    return qkv, gates


def _select(
    step: Step, unit: Attention, beside: DeviceContext, paged: PagedBatch, first: int, normed: Array
) -> Array:
    indexer, rope = unit.heads.indexer, unit.heads.rope
    assert indexer
    x = step.sites.bring(step.linear(normed, unit.index_inputs, "spare"), step.site, beside, "spare")
    first += step.sweep.num_done
    last = int(paged.batch.positions[first : first + len(x)].max())
    chosen = beside.buffer("chosen", len(x), last // indexer.group_tokens + 1)
    norms = beside.norm(indexer.query_norm), beside.norm(indexer.key_norm)
    beside.kernels.select_tokens(
        x, IndexWeights(indexer, rope, beside.vector(rope), *norms), paged, first, chosen
    )
    return chosen


def _weights(heads: Heads, beside: DeviceContext) -> AttentionWeights:
    return AttentionWeights(
        heads,
        beside.vector(heads.rope),
        beside.norm(heads.query_norm) if heads.query_norm else None,
        beside.norm(heads.key_norm) if heads.key_norm else None,
        beside.vector(heads.sinks),
    )


def _attend(
    step: Step,
    heads: Heads,
    beside: DeviceContext,
    paged: PagedBatch,
    first: int,
    qkv: Array,
    chosen: Array = None,
) -> Array:
    if not heads.causal:
        paged = paged.without_mask(beside.indices.put)
    qkv, mixed = (
        step.sites.bring(qkv, step.site, beside, "inner"),
        beside.buffer("mixed", len(qkv), heads.output_size),
    )
    beside.kernels.attend(qkv, _weights(heads, beside), paged, first + step.sweep.num_done, mixed, chosen)
    return step.sites.bring(mixed, beside, step.site, "mixed")


def _by_head(step: Step, x: Array, spec: PerHeadLinear) -> Array:
    """`x` is [tokens, heads, channels], and need not be contiguous."""
    num_tokens, num_heads, _ = x.shape
    inputs, out = (
        step.buffer(name, num_tokens * num_heads, width).reshape(num_tokens, num_heads, width)
        for name, width in (("gate", spec.linear.num_inputs), ("mixed", spec.linear.num_outputs))
    )
    inputs[:] = x
    step.kernels.linear_per_head(inputs, spec, step.matrices[spec.stack], out)
    return out
