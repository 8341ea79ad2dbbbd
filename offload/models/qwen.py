"""Qwen2, and Qwen3 with and without experts."""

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
    FULL,
    QKV,
    SLIDING,
    attention_from_config,
    by_layer_type,
    llama_like,
    window_from_config,
)

_MIXTURE_DEFAULTS = {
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


def qwen2(config: Config) -> Architecture:
    return replace(_dense(config), biased=QKV)


def qwen3(config: Config) -> Architecture:
    return replace(_dense(config.over(head_dim=128)), names={**architecture.LLAMA, **architecture.HEAD_NORMS})


def qwen3_moe(config: Config) -> Architecture:
    config = _with_window(config).over(**_MIXTURE_DEFAULTS)
    attention = replace(attention_from_config(config), window=window_from_config(config))
    routing = replace(routing_from_config(config), normalized=config.flag("norm_topk_prob", False))
    mixture = MoEShape(routing, config.integer("moe_intermediate_size"))
    dense, step = config.integers("mlp_only_layers", []), config.integer("decoder_sparse_step", 1)
    layers = (
        LayerShape(
            attention, config.integer("intermediate_size") if n in dense or (n + 1) % step else mixture
        )
        for n in range(num_layers_from_config(config))
    )
    return replace(
        llama_like(config, layers),
        names={**architecture.LLAMA, **architecture.HEAD_NORMS, **architecture.MIXTURE},
    )


def _dense(config: Config) -> Architecture:
    config = _with_window(config)
    first = config.integer("max_window_layers", 28, least=0)
    kinds = [SLIDING if layer >= first else FULL for layer in range(num_layers_from_config(config))]
    mixers = by_layer_type(config, attention_from_config(config), kinds)
    return llama_like(config, (LayerShape(mixer, config.integer("intermediate_size")) for mixer in mixers))


def _with_window(config: Config) -> Config:
    used = config.flag("use_sliding_window", False)
    return config.over(sliding_window=4096) if used else config.but(sliding_window=None)
