"""Llama, Mistral, Ministral 3 and Mixtral. Most other families start from `llama_like` too."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from offload.layers.attention import AttentionShape
from offload.layers.loading import Architecture, LayerShape
from offload.layers.mlp import MLPShape
from offload.layers.moe import MoEShape
from offload.models import architecture
from offload.models.architecture import (
    activation_from_config,
    head_dim_from_config,
    num_layers_from_config,
    routing_from_config,
)
from offload.models.config import Config
from offload.models.gguf import GGUFMetadata
from offload.models.rope import rope_from_config, rope_settings, with_default_rope

QKV = frozenset({"query", "key", "value"})
FULL, SLIDING = "full_attention", "sliding_attention"

_MISTRAL_DEFAULTS = {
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


def llama(config: Config) -> Architecture:
    layer = LayerShape(attention_from_config(config), MLPShape(config.integer("intermediate_size")))
    return llama_like(config, [layer] * num_layers_from_config(config))


def mistral(config: Config) -> Architecture:
    config = config.with_defaults(**_MISTRAL_DEFAULTS, sliding_window=4096)
    return llama(config).with_mixers(window=window_from_config(config))


def ministral3(config: Config) -> Architecture:
    config = with_default_rope(config, _MINISTRAL_ROPE).with_defaults(
        vocab_size=131_072, num_hidden_layers=34, head_dim=128, max_position_embeddings=262_144
    )
    config = config.with_defaults(**_MISTRAL_DEFAULTS, rms_norm_eps=1e-5)
    rope = attention_from_config(config).rope
    settings = rope_settings(config)
    if rope and settings.values.get("llama_4_scaling_beta"):
        rope = replace(
            rope,
            query_growth=settings.number("llama_4_scaling_beta"),
            growth_tokens=settings.integer("original_max_position_embeddings", context_from_config(config)),
        )
    return llama(config).with_mixers(rope=rope, window=window_from_config(config))


def mixtral(config: Config) -> Architecture:
    config = config.with_defaults(
        **_MISTRAL_DEFAULTS, rms_norm_eps=1e-5, rope_theta=1e6, num_experts=8, num_experts_per_tok=2
    )
    attention = replace(attention_from_config(config), window=window_from_config(config))
    layer = LayerShape(attention, MoEShape(routing_from_config(config), config.integer("intermediate_size")))
    return replace(llama_like(config, [layer] * num_layers_from_config(config)), names=_MIXTRAL_NAMES)


def llama_gguf(metadata: GGUFMetadata) -> Architecture:
    """Read a GGUF file of Llama, Mistral or Mixtral, which all call their architecture "llama"."""
    if metadata.integer("expert_count", 0, least=0):
        base = mixtral(metadata.moe_config())
    else:
        base = llama(metadata.dense_config())
    window = metadata.integer("attention.sliding_window", 0, least=0)
    return replace(base.with_mixers(window=window or None), interleaved_rope=True)


def ministral3_gguf(metadata: GGUFMetadata) -> Architecture:
    scaling = metadata.optional(
        mscale_all_dim="rope.scaling.yarn_log_multiplier", llama_4_scaling_beta="attention.temperature_scale"
    )
    config = metadata.dense_config(rope_scaling=metadata.rope_scaling(mscale=1.0, **scaling))
    return replace(ministral3(config), interleaved_rope=True)


def llama_like(config: Config, layers: Iterable[LayerShape]) -> Architecture:
    """Return an architecture that has those layers, and is otherwise Llama's."""
    layers = tuple(layers)
    hidden_size = config.integer("hidden_size")
    ropes = (getattr(layer.mixer, "rope", None) for layer in layers)
    biased: frozenset[str] = frozenset()
    if config.flag("attention_bias", False):
        biased |= QKV | {"attention_output"}
    if config.flag("mlp_bias", False):
        biased |= {"gate", "up", "down"}
    return Architecture(
        family=config.text("model_type"),
        names=architecture.LLAMA,
        biased=biased,
        prefixes=architecture.PREFIXES,
        ignored=architecture.IGNORED,
        vocab_size=config.integer("vocab_size"),
        max_context=max([context_from_config(config), *(rope.context for rope in ropes if rope)]),
        hidden_size=hidden_size,
        embedding_size=hidden_size,
        layers=layers,
        activation=activation_from_config(config, "hidden_act", "silu"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings", False),
    )


def attention_from_config(config: Config, rotary_factor: float | None = None) -> AttentionShape:
    num_heads = config.integer("num_attention_heads")
    head_dim = head_dim_from_config(config, config.integer("hidden_size"), num_heads)
    rope = rope_from_config(config, head_dim, context_from_config(config), rotary_factor)
    num_kv_heads = config.integer("num_key_value_heads", num_heads)
    return AttentionShape(num_heads, num_kv_heads, head_dim, head_dim**-0.5, rope)


def context_from_config(config: Config) -> int:
    return config.integer("max_position_embeddings", 2048)


def window_from_config(config: Config) -> int | None:
    return config.integer("sliding_window") if "sliding_window" in config else None


def by_layer_type(config: Config, attention: AttentionShape, default: Sequence[str]) -> list[AttentionShape]:
    """Return each layer's attention, with the sliding window where `layer_types` asks for it."""
    shapes = {FULL: attention, SLIDING: replace(attention, window=window_from_config(config))}
    return [shapes[kind] for kind in config.per_layer("layer_types", len(default), tuple(shapes), default)]


def full_attention_every(period: int, num_layers: int, otherwise: str) -> list[str]:
    """Return layer types in which the last layer of each period has full attention."""
    return [otherwise if (layer + 1) % period else FULL for layer in range(num_layers)]
