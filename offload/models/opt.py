"""OPT. Its 350M model normalizes after each block and projects its narrower embeddings."""

from offload.layers.attention import AttentionShape
from offload.layers.loading import Architecture, LayerShape
from offload.layers.mlp import MLPShape
from offload.models.architecture import activation_from_config, head_dim_from_config, num_layers_from_config
from offload.models.config import Config

_LINEARS = {
    "query": "decoder.layers.{}.self_attn.q_proj",
    "key": "decoder.layers.{}.self_attn.k_proj",
    "value": "decoder.layers.{}.self_attn.v_proj",
    "attention_output": "decoder.layers.{}.self_attn.out_proj",
    "up": "decoder.layers.{}.fc1",
    "down": "decoder.layers.{}.fc2",
}
_NORMS = {
    "attention_norm": "decoder.layers.{}.self_attn_layer_norm",
    "ffn_norm": "decoder.layers.{}.final_layer_norm",
}
_TABLES = {
    "token_embedding": "decoder.embed_tokens",
    "position_embedding": "decoder.embed_positions",
    "head": "lm_head",
}
_FINAL_NORM = {"final_norm": "decoder.final_layer_norm"}
_PROJECTIONS = {"project_in": "decoder.project_in", "project_out": "decoder.project_out"}


def opt(config: Config) -> Architecture:
    hidden_size, num_heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    embedding_size = config.integer("word_embed_proj_dim", hidden_size)
    head_dim = head_dim_from_config(config, hidden_size, num_heads)
    attention = AttentionShape(num_heads, num_heads, head_dim, head_dim**-0.5)
    layer = LayerShape(attention, MLPShape(config.integer("ffn_dim")))
    pre_norm = config.flag("do_layer_norm_before", True)
    affine = config.flag("layer_norm_elementwise_affine", True)
    has_final_norm = pre_norm and not config.flag("_remove_final_layer_norm", False)
    norms = _NORMS | _FINAL_NORM if has_final_norm else _NORMS
    biased = frozenset(_LINEARS if config.flag("enable_bias", True) else ())
    return Architecture(
        family="opt",
        names={**_TABLES, **_LINEARS, **norms, **(_PROJECTIONS if embedding_size != hidden_size else {})},
        biased=biased.union(norms) if affine else biased,
        prefixes=("model.",),
        ignored=r"decoder\.(version$|final_layer_norm\.)",  # The norm is left over if the config removes it.
        vocab_size=config.integer("vocab_size"),
        max_context=config.integer("max_position_embeddings", 2048),
        hidden_size=hidden_size,
        embedding_size=embedding_size,
        layers=(layer,) * num_layers_from_config(config),
        activation=activation_from_config(config, "activation_function", "relu"),
        norm_eps=1e-5,
        tied_head=config.flag("tie_word_embeddings", True),
        position_offset=2,
        centred_norms=True,
        affine_norms=affine,
        post_norm=not pre_norm,
    )
