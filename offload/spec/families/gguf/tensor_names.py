"""GGUF's name for the tensor of each role."""

from offload.spec.families.architecture import Names
from offload.spec.families.names import under


def _streams(block: str, stem: str) -> Names:
    parts = {"norm": "norm", "down": "down", "up": "up", "feed": "inject", "down_feed": "down_inject"}
    return {f"{block}_streams_{part}": f"{stem}_{name}" for part, name in parts.items()}


_IN_LAYER: Names = {
    "attention_norm": "attn_norm",
    "qkv": "attn_qkv",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "attention_output": "attn_output",
    "attention_output_norm": "post_attention_norm",
    "index_query": "indexer.q_proj",
    "index_key": "indexer.k_proj",
    "index_query_norm": "indexer.q_norm",
    "index_key_norm": "indexer.k_norm",
    "query_down": "attn_q_a",
    "query_down_norm": "attn_q_a_norm",
    "query_up": "attn_q_b",
    "latent": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    "latent_keys_values": "attn_kv_b",
    "latent_keys": "attn_k_b",
    "latent_values": "attn_v_b",
    "delta_qkv_gate": "attn_qkv_gate",
    "delta_qkv": "attn_qkv",
    "delta_gate": "attn_gate",
    "delta_rates": "ssm_beta_alpha",
    "delta_write_rate": "ssm_beta",
    "delta_decay_rate": "ssm_alpha",
    "delta_convolution": "ssm_conv1d",
    "delta_decay": "ssm_a",
    "delta_decay_bias": "ssm_dt.bias",
    "delta_norm": "ssm_norm",
    "delta_output": "ssm_out",
    "ngram_key": "ple_key",
    "ngram_value": "ple_value",
    "ngram_key_norm": "ple_norm_key",
    "ngram_query_norm": "ple_norm_query",
    "ngram_value_norm": "ple_norm_conv",
    "ngram_convolution": "ple_conv1d",
    "ffn_norm": ("ffn_norm", "post_attention_norm"),
    "ffn_output_norm": "post_ffw_norm",
    "ffn_sum_gain": "layer_output_scale",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "router": "ffn_gate_inp",
    "router_scale": "ffn_gate_inp.scale",
    "routing_bias": "exp_probs_b.bias",
    "routing_gains": "ffn_down_exps.scale",
    "experts_norm": "pre_ffw_norm_2",
    "experts_gate_up": "ffn_gate_up_exps",
    "experts_gate": ("ffn_gate_exps", "ffn_gate.*"),
    "experts_up": ("ffn_up_exps", "ffn_up.*"),
    "experts_down": ("ffn_down_exps", "ffn_down.*"),
    "experts_output_norm": "post_ffw_norm_2",
    "shared_gate": ("ffn_gate_shexp", "ffn_gate"),
    "shared_up": ("ffn_up_shexp", "ffn_up"),
    "shared_down": ("ffn_down_shexp", "ffn_down"),
    "shared_share": "ffn_gate_inp_shexp",
    "shared_output_norm": "post_ffw_norm_1",
    **_streams("attention", "hc_attn"),
    **_streams("ffn", "hc_ffn"),
}
NAMES: Names = {
    "token_embedding": "token_embd",
    "position_embedding": "position_embd",
    "rope_divisors": "rope_freqs",
    "ngram_table": "per_layer_token_embd",
    "final_norm": "output_norm",
    "head": "output",
    **_streams("final", "output_hc"),
    **under("blk.{}.", _IN_LAYER),
}
# The roles of matrices that the converter joins or splits, which no original has.
REARRANGED = frozenset(
    {"qkv", "index_query", "index_key", "latent_keys", "latent_values", "delta_qkv_gate", "delta_rates"}
    | {"attention_streams_down_feed", "ffn_streams_down_feed"}
)
