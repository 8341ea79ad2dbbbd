"""GPT-2."""

from dataclasses import replace

from offload.layers.attention import AttentionShape
from offload.layers.loading import Architecture, LayerShape
from offload.layers.mlp import MLPShape
from offload.models.architecture import activation_from_config, head_dim_from_config, num_layers_from_config
from offload.models.config import Config
from offload.models.gguf import GGUFMetadata

_NAMES = {
    "token_embedding": "wte",
    "position_embedding": "wpe",
    "attention_norm": "h.{}.ln_1",
    "qkv": "h.{}.attn.c_attn",
    "attention_output": "h.{}.attn.c_proj",
    "ffn_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
    "head": "lm_head",
}


def gpt2(config: Config) -> Architecture:
    config.require("add_cross_attention", False)
    hidden_size, num_heads = config.integer("n_embd"), config.integer("n_head")
    head_dim = head_dim_from_config(config, hidden_size, num_heads)
    num_layers = num_layers_from_config(config, "n_layer")
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    scales = [scale / (layer + 1) if by_depth else scale for layer in range(num_layers)]
    mixers = [AttentionShape(num_heads, num_heads, head_dim, scale) for scale in scales]
    ffn_size = config.integer("n_inner", 4 * hidden_size)
    return Architecture(
        family="gpt2",
        names=_NAMES,
        biased=frozenset(_NAMES),
        prefixes=("transformer.",),
        ignored=r"\.attn\.(masked_)?bias$",  # causal masks
        vocab_size=config.integer("vocab_size"),
        max_context=config.integer("n_positions", 1024),
        hidden_size=hidden_size,
        embedding_size=hidden_size,
        layers=tuple(LayerShape(mixer, MLPShape(ffn_size)) for mixer in mixers),
        activation=activation_from_config(config, "activation_function", "gelu_new"),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied_head=config.flag("tie_word_embeddings", True),
        centred_norms=True,
        transposed=True,
    )


def gpt2_gguf(metadata: GGUFMetadata) -> Architecture:
    settings = metadata.optional(layer_norm_epsilon="attention.layer_norm_epsilon") | metadata.sizes(
        n_embd="embedding_length",
        n_inner="feed_forward_length",
        n_positions="context_length",
        n_head="attention.head_count",
    )
    return replace(gpt2(metadata.dense_config(**settings, n_layer=metadata.num_layers)), transposed=False)
