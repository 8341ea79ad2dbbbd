"""Llama, from which most other families are described by their differences."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from offload.models import architecture
from offload.models.architecture import (
    Architecture,
    AttentionShape,
    LayerShape,
    activation_from_config,
    head_dim_from_config,
    num_layers_from_config,
)
from offload.models.config import Config
from offload.models.rope import rope_from_config

QKV = frozenset({"query", "key", "value"})
FULL, SLIDING = "full_attention", "sliding_attention"


def llama(config: Config) -> Architecture:
    layer = LayerShape(attention_from_config(config), config.integer("intermediate_size"))
    return llama_like(config, [layer] * num_layers_from_config(config))


def llama_like(config: Config, layers: Iterable[LayerShape]) -> Architecture:
    """Everything but the layers, as Llama has it."""
    layers, hidden_size = tuple(layers), config.integer("hidden_size")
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


def attention_from_config(config: Config, rope_share: float | None = None) -> AttentionShape:
    num_heads = config.integer("num_attention_heads")
    head_dim = head_dim_from_config(config, config.integer("hidden_size"), num_heads)
    rope = rope_from_config(config, head_dim, context_from_config(config), rope_share)
    num_kv_heads = config.integer("num_key_value_heads", num_heads)
    return AttentionShape(num_heads, num_kv_heads, head_dim, head_dim**-0.5, rope)


def context_from_config(config: Config) -> int:
    return config.integer("max_position_embeddings", 2048)


def window_from_config(config: Config) -> int | None:
    return config.integer("sliding_window") if "sliding_window" in config else None


def by_layer_type(config: Config, attention: AttentionShape, default: Sequence[str]) -> list[AttentionShape]:
    """The attention of each layer: with the model's window where `layer_types` says so."""
    shapes = {FULL: attention, SLIDING: replace(attention, window=window_from_config(config))}
    return [shapes[kind] for kind in config.each("layer_types", len(default), tuple(shapes), default)]


def every(period: int, num_layers: int, kind: str, otherwise: str) -> list[str]:
    """Layer types, with `kind` for the last of each period."""
    return [otherwise if (layer + 1) % period else kind for layer in range(num_layers)]
