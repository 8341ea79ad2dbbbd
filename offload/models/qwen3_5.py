"""Qwen3.5 and its successors, in which most layers have a gated DeltaNet in place of attention."""

from dataclasses import replace

from offload.errors import ModelError
from offload.models import architecture
from offload.models.architecture import (
    MAX_HEAD_DIM,
    MAX_TAPS,
    Architecture,
    AttentionShape,
    DeltaShape,
    LayerShape,
    MoEShape,
    num_layers_from_config,
    routing_from_config,
)
from offload.models.config import Config
from offload.models.llama import FULL, attention_from_config, every, llama_like
from offload.ops.linear import Activation

LINEAR = "linear_attention"

_INDEXED = ("indexed_attention", "qwen_sparse_attention")  # and published as full attention
_GATES = {"silu": Activation.SILU, "swish": Activation.SILU, "sigmoid": Activation.SIGMOID}
_DEFAULTS = {
    "vocab_size": 248_320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
}
MIXTURE_DEFAULTS = {
    **_DEFAULTS,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_NAMES = {
    **architecture.LLAMA,
    **architecture.HEAD_NORMS,
    **architecture.MIXTURE,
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
    config = config.over(
        **_DEFAULTS, hidden_size=4096, intermediate_size=12_288, num_hidden_layers=32, num_key_value_heads=4
    )
    return hybrid(config, attention_from_config(config, 0.25), config.integer("intermediate_size"))


def qwen3_5_moe(config: Config) -> Architecture:
    config = config.over(**MIXTURE_DEFAULTS, num_experts=256, num_experts_per_tok=8)
    return hybrid(config, attention_from_config(config, 0.25), mixture_from_config(config, normalized=True))


def hybrid(config: Config, attention: AttentionShape, ffn: int | MoEShape) -> Architecture:
    config.require("hidden_act", "silu")  # it follows the convolution too
    config.require("attn_output_gate", True)
    gated = replace(attention, gated=True)
    mixers: dict[str, AttentionShape | DeltaShape] = {LINEAR: _delta_net(config), FULL: gated}
    if attention.indexer:
        mixers |= dict.fromkeys(_INDEXED, gated)
    num_layers = num_layers_from_config(config)
    usual = every(config.integer("full_attention_interval", 4), num_layers, FULL, LINEAR)
    kinds = config.each("layer_types", num_layers, tuple(mixers), usual)
    base = llama_like(config, (LayerShape(mixers[kind], ffn) for kind in kinds))
    return replace(base, names=_NAMES, norms_less_one=True)


def mixture_from_config(config: Config, *, normalized: bool) -> MoEShape:
    return MoEShape(
        replace(routing_from_config(config), normalized=normalized),
        config.integer("moe_intermediate_size"),
        config.integer("shared_expert_intermediate_size"),
    )


def _delta_net(config: Config) -> DeltaShape:
    if (gate := config.text("output_gate_type", "silu")) not in _GATES:
        raise ModelError(f"The output_gate_type {gate!r} is not supported. Supported: {', '.join(_GATES)}.")
    return DeltaShape(
        num_key_heads=config.integer("linear_num_key_heads", 16),
        num_heads=config.integer("linear_num_value_heads", 32),
        key_dim=config.integer("linear_key_head_dim", 128, most=MAX_HEAD_DIM),
        value_dim=config.integer("linear_value_head_dim", 128, most=MAX_HEAD_DIM),
        num_taps=config.integer("linear_conv_kernel_dim", 4, least=2, most=MAX_TAPS),
        gate_activation=_GATES[gate],
    )
