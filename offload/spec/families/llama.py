"""Llama and the families that differ from it in a detail: Mistral, Qwen2 and Qwen3."""

from dataclasses import replace

from offload.errors import ModelError
from offload.spec.config import Config
from offload.spec.families.architecture import (
    MAX_LAYERS,
    Architecture,
    activation_from_config,
    head_dim_from_config,
)
from offload.spec.rope import rope_from_config

_NAMES = {
    "token_embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "attention_output": "layers.{}.self_attn.o_proj",
    "ffn_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}
_HEAD_NORMS = {"query_norm": "layers.{}.self_attn.q_norm", "key_norm": "layers.{}.self_attn.k_norm"}
_QKV = frozenset({"query", "key", "value"})


def llama(config: Config) -> Architecture:
    hidden_size, num_heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_dim = head_dim_from_config(config, hidden_size, num_heads)
    num_layers = config.integer("num_hidden_layers", most=MAX_LAYERS)
    max_context = config.integer("max_position_embeddings", 2048)
    rope = rope_from_config(config, head_dim, max_context)
    biased: frozenset[str] = frozenset()
    if config.flag("attention_bias", False):
        biased |= _QKV | {"attention_output"}
    if config.flag("mlp_bias", False):
        biased |= {"gate", "up", "down"}
    return Architecture(
        family=config.text("model_type"),
        names=_NAMES,
        biased=biased,
        prefix="model.",
        ignored=r"\.rotary_emb\.inv_freq$",
        vocab_size=config.integer("vocab_size"),
        max_context=max(max_context, rope.context),
        hidden_size=hidden_size,
        embedding_size=hidden_size,
        ffn_size=config.integer("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=config.integer("num_key_value_heads", num_heads),
        head_dim=head_dim,
        scales=(head_dim**-0.5,) * num_layers,
        windows=(None,) * num_layers,
        activation=activation_from_config(config, "hidden_act", "silu"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings", False),
        rope=rope,
    )


def mistral(config: Config) -> Architecture:
    base = llama(config)
    return replace(base, windows=(_window(config),) * len(base.windows))


def qwen2(config: Config) -> Architecture:
    base = llama(config)
    return replace(base, biased=_QKV, windows=_qwen_windows(config, len(base.windows)))


def qwen3(config: Config) -> Architecture:
    base = llama(Config({"head_dim": 128, **config.values}))
    return replace(base, names=_NAMES | _HEAD_NORMS, windows=_qwen_windows(config, len(base.windows)))


def _window(config: Config) -> int | None:
    """Here a null means no window, and only a missing setting means the default."""
    return (
        None if config.values.get("sliding_window", 4096) is None else config.integer("sliding_window", 4096)
    )


def _qwen_windows(config: Config, num_layers: int) -> tuple[int | None, ...]:
    window = _window(config) if config.flag("use_sliding_window", False) else None
    if "layer_types" not in config:
        first = config.integer("max_window_layers", 28, least=0)
        return tuple(window if layer >= first else None for layer in range(num_layers))
    kinds, known = config.values["layer_types"], ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != num_layers or any(kind not in known for kind in kinds):
        raise ModelError(f"The model's layer_types must give {' or '.join(known)} for each of its layers.")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
