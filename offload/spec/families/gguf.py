"""GGUF's names for settings and tensors, translated so that each family is described once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offload.errors import ModelError
from offload.spec.config import Config
from offload.spec.families.architecture import Architecture
from offload.spec.families.gpt2 import gpt2
from offload.spec.families.llama import llama, qwen2, qwen3
from offload.spec.tensors import TensorInfo

# Mistral's files say "llama".
_FAMILIES = {"llama": llama, "qwen2": qwen2, "qwen3": qwen3, "gpt2": gpt2}

_NAMES = {
    "token_embedding": "token_embd",
    "position_embedding": "position_embd",
    "attention_norm": "blk.{}.attn_norm",
    "qkv": "blk.{}.attn_qkv",
    "query": "blk.{}.attn_q",
    "key": "blk.{}.attn_k",
    "value": "blk.{}.attn_v",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "attention_output": "blk.{}.attn_output",
    "ffn_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "final_norm": "output_norm",
    "head": "output",
}
_SIZES = {
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_positions"),
    "attention.head_count": ("num_attention_heads", "n_head"),
}
_OPTIONAL = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "rope.freq_base": "rope_theta",
}
_ROPE_SCALING = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


def gguf_architecture(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Architecture:
    family = Config(metadata).text("general.architecture")
    if family not in _FAMILIES:
        raise ModelError(
            f"The GGUF architecture {family!r} is not supported. Supported: {', '.join(_FAMILIES)}."
        )
    if "token_embd.weight" not in tensors:
        raise ModelError("The checkpoint lacks the tensor token_embd.weight. Get the model's files again.")
    own = Config({key.removeprefix(f"{family}."): value for key, value in metadata.items()})
    own.require("expert_count", 0)
    settings = {
        "model_type": family,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": True,  # unless a head is stored
        "rope_scaling": _rope_scaling(own),
        **{name: own.integer(key) for key, names in _SIZES.items() for name in names},
        **{name: own.values[key] for key, name in _OPTIONAL.items() if key in own},
    }
    base = _FAMILIES[family](Config(settings))
    own.require("attention.value_length", base.head_dim)
    own.require("rope.dimension_count", base.head_dim)
    own.require("rope.scaling.attn_factor", 1.0)
    own.require("rope.scaling.yarn_ext_factor", 1.0)

    names = {role: _NAMES[role] for role in base.names}
    if "rope_freqs.weight" in tensors:
        names["rope_divisors"] = "rope_freqs"
    window = own.integer("attention.sliding_window", 0, least=0) if family == "llama" else 0
    return replace(
        base,
        names=names,
        biased=base.biased | {role for role, name in names.items() if f"{name.format(0)}.bias" in tensors},
        prefix="",
        transposed=False,
        windows=(window or None,) * len(base.windows),
        # The converter reorders Llama's query and key rows so that each rotated pair is adjacent.
        rope=base.rope and replace(base.rope, interleaved=family == "llama"),
    )


def _rope_scaling(own: Config) -> dict[str, Any] | None:
    scaling = {name: own.values[key] for key, name in _ROPE_SCALING.items() if key in own}
    if "rope.scale_linear" in own:  # the older spelling
        scaling.setdefault("factor", own.values["rope.scale_linear"])
    kind = own.text("rope.scaling.type", "linear" if "factor" in scaling else "none")
    return None if kind == "none" else {"rope_type": kind, **scaling}
