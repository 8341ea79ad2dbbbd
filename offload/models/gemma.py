"""Gemma 4. Its windowed and its full layers differ in their heads and their RoPE."""

import functools
from dataclasses import replace

from offload.errors import ModelError
from offload.models import architecture
from offload.models.architecture import (
    MAX_LAYERS,
    Architecture,
    AttentionShape,
    LayerShape,
    MoEShape,
    activation_from_config,
    num_layers_from_config,
    routing_from_config,
)
from offload.models.config import Config
from offload.models.llama import FULL, SLIDING, attention_from_config, every, llama_like
from offload.models.rope import rope_settings, with_default_rope

_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
}
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BY_LAYER = ("head_dim", "num_key_value_heads")
_NAMES = {
    **architecture.LLAMA,
    **architecture.HEAD_NORMS,
    **architecture.experts("experts"),
    **architecture.shared_expert("mlp"),
    **architecture.in_layer(
        attention_output_norm="post_attention_layernorm",
        ffn_norm="pre_feedforward_layernorm",
        ffn_output_norm="post_feedforward_layernorm",
        ffn_sum_gain="layer_scalar",
        router="router.proj",
        router_scale="router.scale",
        routing_gains="router.per_expert_scale",
        experts_norm="pre_feedforward_layernorm_2",
        shared_output_norm="post_feedforward_layernorm_1",
        experts_output_norm="post_feedforward_layernorm_2",
    ),
}


def gemma4(config: Config) -> Architecture:
    config = with_default_rope(config, _ROPE).over(**_DEFAULTS)
    config.require("hidden_size_per_layer_input", 0)
    config.require("num_kv_shared_layers", 0)
    config.require("use_bidirectional_attention", "vision")  # among an image's tokens only
    size = config.integer("intermediate_size")
    ffn: int | MoEShape = size
    if config.flag("enable_moe_block", False):
        routing = routing_from_config(config, "top_k_experts")
        ffn = MoEShape(routing, config.integer("moe_intermediate_size"), shared_size=size)
    base = llama_like(config, (LayerShape(mixer, ffn) for mixer in _mixers(config)))
    return replace(
        base,
        names=_NAMES,
        activation=activation_from_config(config, "hidden_activation", "gelu_pytorch_tanh"),
        embedding_gain=base.hidden_size**0.5,
        logit_cap=config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None,
    )


def _mixers(config: Config) -> list[AttentionShape]:
    @functools.cache  # so that layers share their RoPE
    def shape(kind: str, head_dim: int, num_kv_heads: int) -> AttentionShape:
        if not (rope := rope_settings(config).section(kind)):
            raise ModelError(f"The model's rope_parameters lack {kind}. Get the model's files again.")
        own = config.but(head_dim=head_dim, num_key_value_heads=num_kv_heads, rope_scaling=rope.values)
        return replace(
            attention_from_config(own, 1.0 if rope.text("rope_type", "") == "proportional" else None),
            scale=1.0,
            window=config.integer("sliding_window", 512) if kind == SLIDING else None,
            normalizes_values=True,
            values_from_keys=kind == FULL and config.flag("attention_k_eq_v", False),
        )

    num_layers = num_layers_from_config(config)
    kinds = config.each("layer_types", num_layers, (FULL, SLIDING), every(6, num_layers, FULL, SLIDING))
    kinds = [*kinds[:-1], FULL]  # whatever the configuration says
    return [shape(kind, *_heads(config, layer, kind)) for layer, kind in enumerate(kinds)]


def _heads(config: Config, layer: int, kind: str) -> tuple[int, int]:
    """The size of a layer's heads, and how many KV heads it has."""
    own = Config({})
    if "per_layer_config" in config:
        by_layer = config.section("per_layer_config")
        keys = (str(layer).zfill(width) for width in range(len(str(MAX_LAYERS)) + 1))
        own = by_layer.section(next((key for key in keys if key in by_layer), str(layer)))
        if unknown := sorted(set(own.values) - set(_BY_LAYER)):
            raise ModelError(f"The model's per_layer_config sets {unknown[0]!r:.80}, which is not supported.")
    elif kind == FULL:
        own = own.but(head_dim=config.integer("global_head_dim", 512))
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            own = own.but(num_key_value_heads=config.integer("num_global_key_value_heads"))
    head_dim, num_kv_heads = (own.integer(key, config.integer(key)) for key in _BY_LAYER)
    return head_dim, num_kv_heads
