"""A checkpoint's own head for multi-token prediction: one more layer, fed with the model's final state."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offload.errors import ModelError
from offload.layers.model import DraftHead, ModelSpec
from offload.layers.mtp import MTPInput
from offload.models.architecture import (
    Architecture,
    AttentionShape,
    LayerShape,
    MLAShape,
    Names,
    alternates,
    in_layer,
    under,
)
from offload.models.assembly.attention import stored_ropes
from offload.models.assembly.claims import Scope
from offload.models.assembly.junctions import merge
from offload.models.assembly.model import head_blocks, layer_units, model_scope
from offload.models.registry import architecture_of
from offload.ops.linear import Norm
from offload.quant.formats import TensorInfo

_USUAL_HIT_RATE = 0.8

_APART_PREFIXES = ("mtp.", "model.mtp.")
_APART: Names = {  # Qwen's. The rest is named like a model of one layer
    "fusion": "fc",
    "fusion_of_embedding": "fc_embedding",
    "fusion_of_state": "fc_hidden",
    "embedding_norm": "pre_fc_norm_embedding",
    "state_norm": "pre_fc_norm_hidden",
    "own_head": "lm_head",
}
_FUSION = {"fusion": "eh_proj", "embedding_norm": "enorm", "state_norm": "hnorm"}
_APPENDED = in_layer(
    **_FUSION, token_embedding="embed_tokens", final_norm="shared_head.norm", own_head="shared_head.head"
)
_GGUF = under(
    "blk.{}.nextn.",
    {
        **_FUSION,
        "token_embedding": "embed_tokens",
        "final_norm": "shared_head_norm",
        "own_head": "shared_head_head",
        **{f"final_streams_{part}": f"hc_head_{part}" for part in ("norm", "down", "up")},
        "final_streams_down_feed": "hc_head_down_inject",
    },
)


def with_mtp(
    spec: ModelSpec, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo], *, is_gguf: bool
) -> ModelSpec | None:
    """With the head as its sidecar, if it has one. Of several, the first drafts at every depth.

    Raises `ModelError` if the head cannot be used.
    """
    model = model_scope(architecture_of(config, tensors, is_gguf=is_gguf), tensors)
    scope = _head_scope(model, is_gguf=is_gguf)
    if not any(map(scope.stores, _FUSION)):
        return None
    arch, layer = model.arch, layer_units(scope, _layer(model.arch), stored_ropes(model))
    embedding, head = (
        scope.tensor(role, arch.vocab_size, arch.hidden_size) if scope.stores(role) else None
        for role in ("token_embedding", "own_head")
    )
    own = replace(
        spec,
        token_embedding=embedding or spec.token_embedding,
        project_in=_fusion(scope),
        layers=(layer,),
        final_norm=scope.norm("final_norm", arch.hidden_size)
        if scope.stores("final_norm")
        else spec.final_norm,
        project_out=merge(scope) if arch.num_streams > 1 else None,
        head=head_blocks(head, spec.layers) if head else spec.head,
    )
    return replace(spec, draft_head=DraftHead(own, _USUAL_HIT_RATE, aux_layers=(len(spec.layers) - 1,)))


def _head_scope(model: Scope, *, is_gguf: bool) -> Scope:
    arch, scope = model.arch, model.at(len(model.arch.layers))
    names = {**arch.names, **(_GGUF if is_gguf else _APPENDED)}
    for prefix in _APART_PREFIXES:
        if any(name.startswith(prefix) for name in model.claims.tensors):
            names = {role: tuple(n.format(0) for n in alternates(each)) for role, each in arch.names.items()}
            names, scope = {**names, **_APART}, replace(scope, prefix=prefix)
    return replace(scope, arch=replace(arch, names=names))


def _layer(arch: Architecture) -> LayerShape:
    """Like the model's last that attends."""
    for layer in reversed(arch.layers):
        mixer = layer.mixer
        if isinstance(mixer, MLAShape) or (isinstance(mixer, AttentionShape) and mixer.gated):
            return replace(layer, ngrams=None)
    raise ModelError(f"The prediction head of a {arch.family} model is not supported. Draft in another way.")


def _fusion(scope: Scope) -> MTPInput:
    arch, size = scope.arch, scope.arch.hidden_size
    halves = "fusion_of_embedding", "fusion_of_state"
    return MTPInput(
        name="fusion",
        embedding_norm=scope.norm("embedding_norm", size),
        norm=Norm(None, None, arch.norm_eps),
        weight=scope.norm_weight("state_norm", arch.num_streams * size),
        matrices=tuple(scope.linear(role, size, size) for role in halves)
        if scope.stores(halves[0])
        else (scope.linear("fusion", size, 2 * size),),
    )
