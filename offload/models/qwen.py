"""Qwen2, Qwen3 and Qwen3 MoE."""

from dataclasses import replace

from offload.layers.loading import Architecture, LayerShape
from offload.layers.mlp import MLPShape
from offload.layers.moe import MoEShape
from offload.models import architecture
from offload.models.architecture import num_layers_from_config, routing_from_config
from offload.models.config import Config
from offload.models.gguf import GGUFMetadata
from offload.models.llama import (
    FULL,
    QKV,
    SLIDING,
    attention_from_config,
    by_layer_type,
    llama_like,
    window_from_config,
)

_MOE_DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
_QWEN3_NAMES = {**architecture.LLAMA, **architecture.HEAD_NORMS}


def qwen2(config: Config) -> Architecture:
    return replace(_dense(config), biased=QKV)


def qwen3(config: Config) -> Architecture:
    return replace(_dense(config.with_defaults(head_dim=128)), names=_QWEN3_NAMES)


def qwen3_moe(config: Config) -> Architecture:
    config = _with_window(config).with_defaults(**_MOE_DEFAULTS)
    attention = replace(attention_from_config(config), window=window_from_config(config))
    routing = replace(routing_from_config(config), normalized=config.flag("norm_topk_prob", False))
    moe = MoEShape(routing, config.integer("moe_intermediate_size"))
    dense_layers = config.integers("mlp_only_layers", [])
    moe_step = config.integer("decoder_sparse_step", 1)
    layers = []
    for index in range(num_layers_from_config(config)):
        is_dense = index in dense_layers or (index + 1) % moe_step != 0
        layers.append(
            LayerShape(attention, MLPShape(config.integer("intermediate_size")) if is_dense else moe)
        )
    return replace(llama_like(config, layers), names={**_QWEN3_NAMES, **architecture.MOE})


def qwen2_gguf(metadata: GGUFMetadata) -> Architecture:
    return qwen2(metadata.dense_config())


def qwen3_gguf(metadata: GGUFMetadata) -> Architecture:
    return qwen3(metadata.dense_config())


def qwen3_moe_gguf(metadata: GGUFMetadata) -> Architecture:
    size = metadata.integer("expert_feed_forward_length")
    return qwen3_moe(metadata.moe_config(moe_intermediate_size=size, norm_topk_prob=True))


def _dense(config: Config) -> Architecture:
    config = _with_window(config)
    num_full = config.integer("max_window_layers", 28, least=0)
    kinds = [SLIDING if layer >= num_full else FULL for layer in range(num_layers_from_config(config))]
    mixers = by_layer_type(config, attention_from_config(config), kinds)
    return llama_like(
        config, (LayerShape(mixer, MLPShape(config.integer("intermediate_size"))) for mixer in mixers)
    )


def _with_window(config: Config) -> Config:
    if config.flag("use_sliding_window", False):
        return config.with_defaults(sliding_window=4096)
    return config.with_overrides(sliding_window=None)
