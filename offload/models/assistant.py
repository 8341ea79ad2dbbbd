"""Gemma 4's assistant: a few narrow Gemma layers that draft for one model, over that model's KV cache."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offload.errors import ModelError, UsageError
from offload.layers.assistant import AssistantInput, AssistantOutput, BorrowedAttention
from offload.layers.attention import Attention, AttentionShape
from offload.layers.base import Unit
from offload.layers.head import head_blocks
from offload.layers.loading import Architecture, Scope
from offload.layers.mlp import MLPShape
from offload.layers.model import DraftHead, ModelSpec
from offload.layers.residual import Residual
from offload.models.config import Config
from offload.models.gemma import gemma4, gemma4_gguf, gemma4_unified
from offload.models.gguf import GGUFMetadata, with_gguf_names
from offload.models.quantization import quantization_of
from offload.ops.attention import Heads
from offload.quant.formats import TensorInfo
from offload.quant.packings import Quantization

_FAMILIES = {"gemma4_assistant": gemma4, "gemma4_unified_assistant": gemma4_unified}  # by `model_type`
_GGUF_FAMILY = "gemma4-assistant"
_HIT_RATE = 0.8  # the acceptance rate to assume until it is measured
_NAMES = {"pre_projection": "pre_projection", "post_projection": "post_projection"}
_GGUF_NAMES = {role: f"nextn.{name}" for role, name in _NAMES.items()}
# The centroids pick the rows of the LM head that are worth computing. Here all are, as in llama.cpp.
_IGNORED = r"^masked_emb"


def is_assistant(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in _FAMILIES or _is_gguf(config)


def target_size(config: Mapping[str, Any]) -> int:
    """Return the hidden size of the model that an assistant was trained for."""
    if _is_gguf(config):
        return Config(config).integer(f"{_GGUF_FAMILY}.embedding_length_out")
    default = 1536 if config["model_type"] == "gemma4_assistant" else 3840
    return Config(config).integer("backbone_hidden_size", default)


def with_assistant(
    spec: ModelSpec, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> ModelSpec:
    """Return the target model's `spec` with this assistant as its draft head."""
    arch = _architecture(config, tensors)
    _require_equal("a hidden size", target_size(config), spec.residual_size)
    _require_equal("a vocabulary", arch.vocab_size, spec.vocab_size)
    size, wide_size = arch.hidden_size, spec.hidden_size
    if size > wide_size:  # Its hidden state lies in the model's buffers.
        raise ModelError("An assistant that is wider than its model is not supported. Draft in another way.")
    if not all(isinstance(layer.ffn, MLPShape) for layer in arch.layers):
        raise ModelError("The assistant sets enable_moe_block, which is not supported. Draft in another way.")
    borrowed = tuple(_borrowed_layer(spec, layer.mixer) for layer in arch.layers)

    scope = Scope.of(arch, tensors)
    unprefixed = replace(scope, prefix="")
    layers = tuple(_layer(scope.at(index)) for index in range(len(arch.layers)))
    roles = [role for role in ("token_embedding", "head") if scope.stores(role)] or ["token_embedding"]
    *_, head = (scope.tensor(role, arch.vocab_size, size) for role in roles)
    narrowing = unprefixed.linear("pre_projection", size, 2 * wide_size)
    draft = ModelSpec(
        hidden_size=size,
        vocab_size=spec.vocab_size,
        max_context=spec.max_context,
        token_embedding=spec.token_embedding,
        position_embedding=None,
        project_in=AssistantInput("draft input", spec.token_embedding, spec.embedding_gain, narrowing),
        layers=layers,
        final_norm=scope.norm("final_norm", size),
        project_out=AssistantOutput("draft output", unprefixed.linear("post_projection", wide_size, size)),
        head=head_blocks(head, layers),
    )
    scope.claims.refuse_the_rest(arch.family, arch.ignored)
    last_layer = len(spec.layers) - 1
    draft_head = DraftHead(
        draft, _HIT_RATE, shares_cache=True, aux_layers=(last_layer,), borrowed_layers=borrowed
    )
    return replace(spec, draft_head=draft_head)


def _is_gguf(config: Mapping[str, Any]) -> bool:
    return str(config.get("general.architecture")) == _GGUF_FAMILY


def _architecture(values: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Architecture:
    """Describe an assistant's layers as if they had keys and values."""
    if _is_gguf(values):
        own_keys = (
            "attention.shared_kv_layers",
            "nextn_predict_layers",
            "embedding_length_out",
            "expert_count",
        )
        without = {**values, **{f"{_GGUF_FAMILY}.{key}": None for key in own_keys}}
        metadata = GGUFMetadata.of(_GGUF_FAMILY, without, tensors)
        arch = with_gguf_names(gemma4_gguf(metadata), tensors)
        metadata.refuse_the_rest()
        names, quantization = _GGUF_NAMES, Quantization(optional_scales=True)
    else:
        config, model_type = Config(values), values["model_type"]
        text = config.section("text_config").with_overrides(model_type=model_type, num_kv_shared_layers=0)
        arch = _FAMILIES[model_type](text)
        names, quantization = _NAMES, quantization_of(config.section("quantization_config"))
    ignored = f"{_IGNORED}|{arch.ignored}"
    return replace(arch, names={**arch.names, **names}, ignored=ignored, quantization=quantization)


def _borrowed_layer(spec: ModelSpec, shape: object) -> int:
    """Return the model's last KV layer of the same kind as this shape: sliding or full."""
    assert isinstance(shape, AttentionShape)
    for layer, mixer in reversed(list(enumerate(spec.mixers))):
        heads = mixer.heads if isinstance(mixer, Attention) else None
        # Of the families, only Gemma 4 normalizes its values.
        if heads and heads.normalizes_values and bool(heads.window) == bool(shape.window):
            _require_equal("a head size", shape.head_dim, heads.head_dim)
            _require_equal("a KV head count", shape.num_kv_heads, heads.num_kv_heads)
            if shape.window and heads.window and not 1 < shape.window <= heads.window:
                raise _misfit(f"it is for a window of {shape.window}, where the model has {heads.window}")
            return layer
    raise _misfit("it is for Gemma 4, with sliding and full attention layers")


def _layer(scope: Scope) -> tuple[Unit, ...]:
    layer = scope.arch.layers[scope.layer]
    shape = layer.mixer
    assert isinstance(shape, AttentionShape) and shape.rope and layer.ffn
    if shape.num_heads % shape.num_kv_heads:
        raise ModelError(
            f"{shape.num_heads} attention heads cannot share {shape.num_kv_heads} KV heads evenly."
        )
    norm = scope.norm("query_norm", shape.head_dim)
    # As in llama.cpp, the window ends where the model's does. transformers shows it up to two older tokens.
    heads = Heads(
        num_heads=shape.num_heads,
        num_kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        scale=shape.scale,
        window=shape.window and shape.window - 1,  # The root takes the window's last place, and has no key.
        rope=scope.ropes[shape.rope],
        query_norm=norm,
        key_norm=norm,  # The kernels take both norms or neither.
    )
    attention = BorrowedAttention(
        name=f"draft layer {scope.layer} attention",
        residual=Residual.load(scope, "attention"),
        heads=heads,
        query=scope.linear("query", heads.output_size, scope.arch.hidden_size),
        output=scope.linear("attention_output", scope.arch.hidden_size, heads.output_size),
    )
    ffn = layer.ffn.load(scope)
    return attention, replace(ffn, name=f"draft {ffn.name}")


def _require_equal(what: str, expected: int, found: int) -> None:
    if expected != found:
        raise _misfit(f"it is for {what} of {expected}, where the model has {found}")


def _misfit(reason: str) -> UsageError:
    return UsageError(f"This assistant does not fit the model: {reason}. Give --draft the model's own.")
