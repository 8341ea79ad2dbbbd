"""Qwen3.5 and its successors, in which most layers have a gated DeltaNet in place of attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from offload.errors import ModelError
from offload.layers.attention import AttentionShape
from offload.layers.deltanet import DeltaShape
from offload.layers.loading import Architecture, LayerShape, UnitShape
from offload.layers.mlp import MLPShape
from offload.layers.moe import MoEShape
from offload.models import architecture
from offload.models.architecture import MAX_HEAD_DIM, MAX_TAPS, num_layers_from_config, routing_from_config
from offload.models.config import Config
from offload.models.gguf import GGUFMetadata
from offload.models.llama import FULL, attention_from_config, full_attention_every, llama_like
from offload.ops.linear import Activation

_LINEAR = "linear_attention"
_INDEXED = ("indexed_attention", "qwen_sparse_attention")  # Published configs call these full attention.
_GATES = {"silu": Activation.SILU, "swish": Activation.SILU, "sigmoid": Activation.SIGMOID}
_DEFAULTS = {
    "vocab_size": 248_320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
}
MOE_DEFAULTS = {
    **_DEFAULTS,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
GGUF_EXPERT_SIZES = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_NAMES = {
    **architecture.LLAMA,
    **architecture.HEAD_NORMS,
    **architecture.MOE,
    **architecture.shared_expert("mlp.shared_expert"),
    **architecture.in_layer(
        shared_share="mlp.shared_expert_gate",
        delta_qkv="linear_attn.in_proj_qkv",
        delta_gate="linear_attn.in_proj_z",
        delta_write_rate="linear_attn.in_proj_b",
        delta_decay_rate="linear_attn.in_proj_a",
        delta_convolution="linear_attn.conv1d",
        delta_decay="linear_attn.A_log",
        delta_decay_bias="linear_attn.dt_bias",
        delta_norm="linear_attn.norm",
        delta_output="linear_attn.out_proj",
    ),
}


def qwen3_5(config: Config) -> Architecture:
    config = config.with_defaults(
        **_DEFAULTS, hidden_size=4096, intermediate_size=12_288, num_hidden_layers=32, num_key_value_heads=4
    )
    attention = attention_from_config(config, rotary_factor=0.25)
    return hybrid(config, attention, MLPShape(config.integer("intermediate_size")))


def qwen3_5_moe(config: Config) -> Architecture:
    config = config.with_defaults(**MOE_DEFAULTS, num_experts=256, num_experts_per_tok=8)
    attention = attention_from_config(config, rotary_factor=0.25)
    return hybrid(config, attention, moe_from_config(config, normalized=True))


def qwen3_5_gguf(metadata: GGUFMetadata) -> Architecture:
    return hybrid_gguf(metadata, qwen3_5, **metadata.sizes(intermediate_size="feed_forward_length"))


def qwen3_5_moe_gguf(metadata: GGUFMetadata) -> Architecture:
    return hybrid_gguf(metadata, qwen3_5_moe, **metadata.moe_sizes(**GGUF_EXPERT_SIZES))


def hybrid(config: Config, attention: AttentionShape, ffn: UnitShape) -> Architecture:
    """Return an architecture that alternates DeltaNet layers with gated attention."""
    config.require("hidden_act", "silu")  # The convolution's kernel has no other activation.
    config.require("attn_output_gate", True)
    gated = replace(attention, gated=True)
    mixers: dict[str, AttentionShape | DeltaShape] = {_LINEAR: _delta_net(config), FULL: gated}
    if attention.indexer:
        mixers |= dict.fromkeys(_INDEXED, gated)
    num_layers = num_layers_from_config(config)
    default = full_attention_every(config.integer("full_attention_interval", 4), num_layers, _LINEAR)
    kinds = config.per_layer("layer_types", num_layers, tuple(mixers), default)
    base = llama_like(config, (LayerShape(mixers[kind], ffn) for kind in kinds))
    return replace(base, names=_NAMES, norms_less_one=True)


def hybrid_gguf(
    metadata: GGUFMetadata, family: Callable[[Config], Architecture], **settings: Any
) -> Architecture:
    metadata.require("attention.value_length", metadata.head_dim)
    settings |= metadata.optional(full_attention_interval="full_attention_interval") | metadata.sizes(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
    )
    if "attention.recurrent_layers" in metadata:
        flags = metadata.layer_flags("attention.recurrent_layers")
        settings["layer_types"] = [_LINEAR if is_recurrent else FULL for is_recurrent in flags]
    config = metadata.config(
        **settings,
        linear_value_head_dim=metadata.integer("ssm.inner_size") // settings["linear_num_value_heads"],
        partial_rotary_factor=metadata.integer("rope.dimension_count") / metadata.head_dim,
    )
    return replace(family(config), norms_less_one=False, log_decay=False, tiled_heads=True)


def moe_from_config(config: Config, *, normalized: bool) -> MoEShape:
    return MoEShape(
        replace(routing_from_config(config), normalized=normalized),
        config.integer("moe_intermediate_size"),
        config.integer("shared_expert_intermediate_size"),
    )


def _delta_net(config: Config) -> DeltaShape:
    gate = config.text("output_gate_type", "silu")
    if gate not in _GATES:
        raise ModelError(f"The output_gate_type {gate!r} is not supported. Supported: {', '.join(_GATES)}.")
    return DeltaShape(
        num_key_heads=config.integer("linear_num_key_heads", 16),
        num_heads=config.integer("linear_num_value_heads", 32),
        key_dim=config.integer("linear_key_head_dim", 128, most=MAX_HEAD_DIM),
        value_dim=config.integer("linear_value_head_dim", 128, most=MAX_HEAD_DIM),
        num_taps=config.integer("linear_conv_kernel_dim", 4, least=2, most=MAX_TAPS),
        gate_activation=_GATES[gate],
    )
