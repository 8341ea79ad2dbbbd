"""GPT-2 and OPT, which have learned positions, LayerNorm and MLPs with no gate."""

from dataclasses import replace

from offload.layers.attention import AttentionShape
from offload.layers.loading import Architecture, LayerShape
from offload.layers.mlp import MLPShape
from offload.models.config import MAX_LAYERS, Config
from offload.models.gguf import GGUFMetadata

_GPT2_NAMES = {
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

_OPT_LINEARS = {
    "query": "decoder.layers.{}.self_attn.q_proj",
    "key": "decoder.layers.{}.self_attn.k_proj",
    "value": "decoder.layers.{}.self_attn.v_proj",
    "attention_output": "decoder.layers.{}.self_attn.out_proj",
    "up": "decoder.layers.{}.fc1",
    "down": "decoder.layers.{}.fc2",
}
_OPT_NORMS = {
    "attention_norm": "decoder.layers.{}.self_attn_layer_norm",
    "ffn_norm": "decoder.layers.{}.final_layer_norm",
}
_OPT_TABLES = {
    "token_embedding": "decoder.embed_tokens",
    "position_embedding": "decoder.embed_positions",
    "head": "lm_head",
}
_OPT_FINAL_NORM = {"final_norm": "decoder.final_layer_norm"}
_OPT_PROJECTIONS = {"project_in": "decoder.project_in", "project_out": "decoder.project_out"}


def gpt2(config: Config) -> Architecture:
    config.require("add_cross_attention", False)
    hidden_size, num_heads = config.integer("n_embd"), config.integer("n_head")
    head_dim = config.head_dim_or(hidden_size // num_heads)
    num_layers = config.integer("n_layer", most=MAX_LAYERS)
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    scales = [scale / (layer + 1) if by_depth else scale for layer in range(num_layers)]
    mixers = [AttentionShape(num_heads, num_heads, head_dim, scale) for scale in scales]
    ffn_size = config.integer("n_inner", 4 * hidden_size)
    return Architecture(
        family="gpt2",
        names=_GPT2_NAMES,
        biased=frozenset(_GPT2_NAMES),
        prefixes=("transformer.",),
        ignored=r"\.attn\.(masked_)?bias$",  # causal masks
        vocab_size=config.integer("vocab_size"),
        max_context=config.integer("n_positions", 1024),
        hidden_size=hidden_size,
        embedding_size=hidden_size,
        layers=tuple(LayerShape(mixer, MLPShape(ffn_size)) for mixer in mixers),
        activation=config.activation("activation_function", "gelu_new"),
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


def opt(config: Config) -> Architecture:
    """Describe OPT. Its 350M model normalizes after each block and projects its narrower embeddings."""
    hidden_size, num_heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    embedding_size = config.integer("word_embed_proj_dim", hidden_size)
    head_dim = config.head_dim_or(hidden_size // num_heads)
    attention = AttentionShape(num_heads, num_heads, head_dim, head_dim**-0.5)
    layer = LayerShape(attention, MLPShape(config.integer("ffn_dim")))
    pre_norm = config.flag("do_layer_norm_before", True)
    affine = config.flag("layer_norm_elementwise_affine", True)
    has_final_norm = pre_norm and not config.flag("_remove_final_layer_norm", False)
    norms = _OPT_NORMS | _OPT_FINAL_NORM if has_final_norm else _OPT_NORMS
    biased = frozenset(_OPT_LINEARS if config.flag("enable_bias", True) else ())
    projections = _OPT_PROJECTIONS if embedding_size != hidden_size else {}
    return Architecture(
        family="opt",
        names={**_OPT_TABLES, **_OPT_LINEARS, **norms, **projections},
        biased=biased.union(norms) if affine else biased,
        prefixes=("model.",),
        ignored=r"decoder\.(version$|final_layer_norm\.)",  # The norm is left over if the config removes it.
        vocab_size=config.integer("vocab_size"),
        max_context=config.max_context,
        hidden_size=hidden_size,
        embedding_size=embedding_size,
        layers=(layer,) * config.num_layers,
        activation=config.activation("activation_function", "relu"),
        norm_eps=1e-5,
        tied_head=config.flag("tie_word_embeddings", True),
        position_offset=2,
        centred_norms=True,
        affine_norms=affine,
        post_norm=not pre_norm,
    )
