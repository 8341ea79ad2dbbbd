"""Granite MoE, which scales the embeddings, the attention scores, each block's output and the logits."""

from dataclasses import replace

from offload.layers.loading import Architecture, LayerShape
from offload.layers.moe import MoEShape
from offload.models import names
from offload.models.config import Config
from offload.models.gguf import GGUFMetadata
from offload.models.llama import llama_like

_DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_NAMES = {
    **names.LLAMA,
    **names.experts("block_sparse_moe.experts"),
    **names.in_layer(
        router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        experts_gate_up=("block_sparse_moe.input_linear", "block_sparse_moe.experts.gate_up_proj"),
        experts_down=("block_sparse_moe.output_linear", "block_sparse_moe.experts.down_proj"),
    ),
}


def granitemoe(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    attention = replace(config.attention(), scale=config.number("attention_multiplier", 1.0))
    layer = LayerShape(attention, MoEShape(config.routing(), config.integer("intermediate_size")))
    return replace(
        llama_like(config, [layer] * config.num_layers),
        names=_NAMES,
        embedding_gain=config.number("embedding_multiplier", 1.0),
        residual_gain=config.number("residual_multiplier", 1.0),
        logit_gain=1 / config.number("logits_scaling", 1.0),
    )


def granitemoe_gguf(metadata: GGUFMetadata) -> Architecture:
    multipliers = metadata.optional(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    return replace(granitemoe(metadata.moe_config(**multipliers)), interleaved_rope=True)
