"""Mistral, Ministral 3 and Mixtral."""

from dataclasses import replace

from offload.models import architecture
from offload.models.architecture import (
    Architecture,
    LayerShape,
    MoEShape,
    num_layers_from_config,
    routing_from_config,
)
from offload.models.config import Config
from offload.models.llama import (
    attention_from_config,
    context_from_config,
    llama,
    llama_like,
    window_from_config,
)
from offload.models.rope import rope_settings, with_default_rope

_DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_MIXTRAL_NAMES = {
    **architecture.LLAMA,
    **architecture.in_layer(router=("block_sparse_moe.gate", "mlp.gate")),
    **architecture.experts("block_sparse_moe.experts", "mlp.experts"),
}


def mistral(config: Config) -> Architecture:
    config = config.over(**_DEFAULTS, sliding_window=4096)
    return llama(config).with_mixers(window=window_from_config(config))


def ministral3(config: Config) -> Architecture:
    config = with_default_rope(config, _MINISTRAL_ROPE).over(
        vocab_size=131_072, num_hidden_layers=34, head_dim=128, max_position_embeddings=262_144
    )
    config = config.over(**_DEFAULTS, rms_norm_eps=1e-5)
    rope, settings = attention_from_config(config).rope, rope_settings(config)
    if rope and settings.values.get("llama_4_scaling_beta"):
        rope = replace(
            rope,
            query_growth=settings.number("llama_4_scaling_beta"),
            growth_tokens=settings.integer("original_max_position_embeddings", context_from_config(config)),
        )
    return llama(config).with_mixers(rope=rope, window=window_from_config(config))


def mixtral(config: Config) -> Architecture:
    config = config.over(**_DEFAULTS, rms_norm_eps=1e-5, rope_theta=1e6, num_experts=8, num_experts_per_tok=2)
    attention = replace(attention_from_config(config), window=window_from_config(config))
    layer = LayerShape(attention, MoEShape(routing_from_config(config), config.integer("intermediate_size")))
    return replace(llama_like(config, [layer] * num_layers_from_config(config)), names=_MIXTRAL_NAMES)
