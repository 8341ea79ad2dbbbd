"""Qwen4 MoE, which adds hyper-connections, sparse attention and an n-gram memory to Qwen3.5's hybrid."""

from dataclasses import replace
from typing import Any

from offload.errors import ModelError
from offload.layers.attention import AttentionShape, IndexerShape
from offload.layers.loading import Architecture, Names
from offload.layers.ngram_memory import NgramShape
from offload.models import architecture
from offload.models.architecture import MAX_HEAD_DIM, MAX_INDEXER_HEADS, MAX_TAPS
from offload.models.config import Config
from offload.models.gguf import GGUFMetadata
from offload.models.llama import attention_from_config
from offload.models.qwen3_5 import GGUF_EXPERT_SIZES, MOE_DEFAULTS, hybrid, hybrid_gguf, moe_from_config


def _hyper_connection(block: str, module: str) -> Names:
    parts = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "feed": "block_inject_weight",
    }
    return {f"{block}_streams_{part}": f"{module}.{name}" for part, name in parts.items()}


_NAMES = {
    **_hyper_connection("attention", "layers.{}.attn_hyper_connection"),
    **_hyper_connection("ffn", "layers.{}.mlp_hyper_connection"),
    **_hyper_connection("final", "hyper_connection_mixer"),
    **architecture.in_layer(
        index_query_key="self_attn.indexer.index_qk_proj",
        index_query_norm="self_attn.indexer.q_layernorm",
        index_key_norm="self_attn.indexer.k_layernorm",
        ngram_table=("ple.ple_embedding.ngram_embedding.shard_*", "ple.ple_embedding.ngram_embedding"),
        ngram_multipliers="ple.ple_embedding.layer_multipliers",
        ngram_moduli="ple.ple_embedding.ngram_heads_vocab_sizes",
        ngram_firsts="ple.ple_embedding.ngram_heads_offsets",
        ngram_key="ple.key_proj",
        ngram_value="ple.value_proj",
        ngram_key_norm="ple.norm_key",
        ngram_query_norm="ple.norm_query",
        ngram_value_norm="ple.norm_conv",
        ngram_convolution="ple.conv1d",
    ),
}


def qwen4_moe(config: Config) -> Architecture:
    config = config.with_defaults(**MOE_DEFAULTS, num_experts=512, num_experts_per_tok=10)
    attention = attention_from_config(config, rotary_factor=1.0)
    moe = moe_from_config(config, normalized=config.flag("norm_topk_prob", True))
    base = hybrid(config, replace(attention, indexer=_indexer(config, attention)), moe)
    ngram_layers = config.integers("ple_layer_ids", [])  # counted from 1
    if not all(1 <= number <= len(base.layers) for number in ngram_layers):
        raise ModelError(f"The model's ple_layer_ids must be from 1 to {len(base.layers)}.")
    return replace(
        base,
        names={role: name for role, name in base.names.items() if role != "final_norm"} | _NAMES,
        layers=tuple(
            replace(layer, ngrams=_ngrams(config)) if number in ngram_layers else layer
            for number, layer in enumerate(base.layers, 1)
        ),
        num_streams=config.integer("hc_count", 4, least=2),
        stream_rank=config.integer("hc_lowrank", 320),
    )


def qwen4_moe_gguf(metadata: GGUFMetadata) -> Architecture:
    settings: dict[str, Any] = metadata.moe_sizes(**GGUF_EXPERT_SIZES) | metadata.sizes(
        hc_count="hyper_connection.count",
        hc_lowrank="hyper_connection.low_rank",
        indexer_n_heads="attention.indexer.head_count",
        indexer_head_dim="attention.indexer.key_length",
        indexer_budget="attention.indexer.top_k",
    )
    ratios = set(metadata.integers("attention.compress_ratios")) - {0}
    if len(ratios) != 1:
        raise ModelError(
            "The model's attention.compress_ratios must give its indexer one ratio above 0. "
            "Use another conversion of the model, or its original weights."
        )
    settings |= {"indexer_compress_ratio": min(ratios), "output_gate_type": "sigmoid"}
    constants = None
    if layers := metadata.integers("ple.layers", []):
        if len(layers) > 1:
            raise ModelError("The model's ple.layers has several, but a GGUF file holds one n-gram table.")
        keys = "ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets"
        constants = tuple(tuple(metadata.integers(key)) for key in keys)
        settings |= metadata.sizes(
            ngram_size="ple.ngram_size",
            heads_per_ngram="ple.heads_per_ngram",
            ple_conv_kernel_size="ple.conv_kernel",
        )
        settings["ple_layer_ids"] = [layers[0] + 1]
        settings["ple_embed_dim"] = metadata.integer("embedding_length_per_layer_input") * len(constants[1])
        settings["eos_token_id"] = metadata.integer("ple.eos_token_id", least=0)
    return replace(hybrid_gguf(metadata, qwen4_moe, **settings), ngram_constants=constants)


def _indexer(config: Config, attention: AttentionShape) -> IndexerShape:
    config.require("indexer_kv_heads", 1)
    rope_dim = 2 * len(attention.rope.frequencies) if attention.rope else 1
    group_tokens = config.integer("indexer_compress_ratio", 4)
    return IndexerShape(
        num_heads=config.integer("indexer_n_heads", 4, most=MAX_INDEXER_HEADS),
        head_dim=config.integer("indexer_head_dim", 256, least=rope_dim, most=MAX_HEAD_DIM),
        group_tokens=group_tokens,
        num_groups=config.integer("indexer_budget", 2048, least=group_tokens) // group_tokens,
    )


def _ngrams(config: Config) -> NgramShape:
    ngram_size = config.integer("ngram_size", 3, least=2, most=MAX_TAPS)
    num_rows = (ngram_size - 1) * config.integer("heads_per_ngram", 8)
    width = config.integer("ple_embed_dim", config.integer("hidden_size"))
    if width % num_rows:
        raise ModelError(
            f"The model's ple_embed_dim, {width}, does not divide among {num_rows} n-gram heads."
        )
    eos_ids = config.values.get("eos_token_id")
    if isinstance(eos_ids, list):
        config = config.with_overrides(eos_token_id=eos_ids[0] if eos_ids else None)
    return NgramShape(
        ngram_size=ngram_size,
        num_rows=num_rows,
        width=width,
        num_shards=config.integer("split_ngram_parts", 512),
        num_taps=config.integer("ple_conv_kernel_size", 4, least=2, most=MAX_TAPS),
        end_id=config.integer("eos_token_id", least=0),
    )
