"""The assembly of a `ModelSpec` from an `Architecture` and the stored tensors."""

from collections.abc import Iterable, Mapping

from offload.layers.base import Unit
from offload.layers.head import HeadBlock, Projection
from offload.layers.model import ModelSpec
from offload.models.architecture import Architecture, AttentionShape, LayerShape, MLAShape, MoEShape
from offload.models.assembly import attention, recurrent
from offload.models.assembly.claims import Claims, Scope
from offload.models.assembly.feed_forward import feed_forward, mixture
from offload.models.assembly.junctions import merge
from offload.ops.linear import Linear
from offload.quant.formats import TensorInfo
from offload.sizes import MIB, ceil_div, round_up

_MIN_HEAD_BLOCK_NBYTES = 4 * MIB
_MAX_HEAD_BLOCKS = 1024  # each takes time to plan


def assemble(arch: Architecture, tensors: Mapping[str, TensorInfo]) -> ModelSpec:
    model = model_scope(arch, tensors)
    embedding, head = _tables(model)
    ropes = attention.stored_ropes(model)
    layers = tuple(layer_units(model.at(index), layer, ropes) for index, layer in enumerate(arch.layers))
    project_out = _projection(model, "project_out", arch.embedding_size, arch.hidden_size)
    spec = ModelSpec(
        hidden_size=arch.hidden_size,
        vocab_size=arch.vocab_size,
        max_context=arch.max_context,
        token_embedding=embedding,
        position_embedding=_position_embedding(model),
        project_in=_projection(model, "project_in", arch.hidden_size, arch.embedding_size),
        layers=layers,
        final_norm=model.optional_norm("final_norm", arch.hidden_size),
        project_out=merge(model) if arch.num_streams > 1 else project_out,
        head=head_blocks(head, layers),
        num_streams=arch.num_streams,
        embedding_gain=arch.embedding_gain,
        logit_gain=arch.logit_gain,
        logit_cap=arch.logit_cap,
    )
    model.claims.refuse_the_rest(arch.family, arch.ignored)
    return spec


def model_scope(arch: Architecture, tensors: Mapping[str, TensorInfo]) -> Scope:
    prefix = next((each for each in arch.prefixes if any(name.startswith(each) for name in tensors)), "")
    return Scope(arch, Claims(tensors), prefix)


def layer_units(scope: Scope, layer: LayerShape, ropes: attention.Ropes) -> tuple[Unit, ...]:
    units: list[Unit] = [recurrent.ngram_memory(scope, layer.ngrams)] if layer.ngrams else []
    match layer.mixer:
        case AttentionShape() as shape:
            units.append(attention.attention(scope, shape, ropes))
        case MLAShape() as shape:
            units.append(attention.latent_attention(scope, shape, ropes))
        case shape:
            units.append(recurrent.delta_net(scope, shape))
    ffn = layer.ffn
    return (*units, mixture(scope, ffn) if isinstance(ffn, MoEShape) else feed_forward(scope, ffn))


def _tables(model: Scope) -> tuple[TensorInfo, TensorInfo]:
    """The embedding and the head. Of a tied pair, either may be the one that is stored."""
    arch, roles = model.arch, ["token_embedding", "head"]
    if arch.tied_head:
        roles = [role for role in roles if model.stores(role)] or roles
    tables = [model.tensor(role, arch.vocab_size, arch.embedding_size) for role in roles]
    return tables[0], tables[-1]


def _position_embedding(model: Scope) -> TensorInfo | None:
    if "position_embedding" not in model:
        return None
    arch = model.arch
    num_rows = arch.position_offset + arch.max_context
    return model.tensor("position_embedding", num_rows, arch.hidden_size).rows(arch.position_offset, num_rows)


def _projection(model: Scope, role: str, num_outputs: int, num_inputs: int) -> Projection | None:
    return Projection(role, model.linear(role, num_outputs, num_inputs)) if role in model else None


def head_blocks(head: TensorInfo, layers: Iterable[Iterable[Unit]]) -> tuple[HeadBlock, ...]:
    """Blocks no larger than a layer, so that the head never decides the size of a buffer."""
    layer_nbytes = min(sum(each.weight.nbytes for unit in layer for each in unit.linears) for layer in layers)
    num_rows, block_nbytes = head.shape[0], max(layer_nbytes, _MIN_HEAD_BLOCK_NBYTES)
    most = max(block_nbytes // head.row_nbytes // 32 * 32, 32)
    step = round_up(ceil_div(num_rows, min(ceil_div(num_rows, most), _MAX_HEAD_BLOCKS)), 32)
    return tuple(
        HeadBlock(f"head block {first // step}", Linear(head.rows(first, min(first + step, num_rows))), first)
        for first in range(0, num_rows, step)
    )
