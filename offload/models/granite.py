"""Granite's mixtures, which scale the embeddings, the scores, each block's result and the logits."""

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
from offload.models.llama import attention_from_config, llama_like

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
    **architecture.LLAMA,
    **architecture.experts("block_sparse_moe.experts"),
    **architecture.in_layer(
        router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        experts_gate_up=("block_sparse_moe.input_linear", "block_sparse_moe.experts.gate_up_proj"),
        experts_down=("block_sparse_moe.output_linear", "block_sparse_moe.experts.down_proj"),
    ),
}


def granitemoe(config: Config) -> Architecture:
    config = config.over(**_DEFAULTS)
    attention = replace(attention_from_config(config), scale=config.number("attention_multiplier", 1.0))
    layer = LayerShape(attention, MoEShape(routing_from_config(config), config.integer("intermediate_size")))
    return replace(
        llama_like(config, [layer] * num_layers_from_config(config)),
        names=_NAMES,
        embedding_gain=config.number("embedding_multiplier", 1.0),
        residual_gain=config.number("residual_multiplier", 1.0),
        logit_gain=1 / config.number("logits_scaling", 1.0),
    )
