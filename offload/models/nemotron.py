"""Nemotron-H and Nemotron 3. A layer is one block alone: Mamba-2, attention without RoPE, an MLP or an MoE.

MLPs and experts have no gate. In the larger models the experts are latent: they are narrower than the hidden
state, which is projected down before them and up again after.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from offload.errors import ModelError
from offload.layers.attention import AttentionShape
from offload.layers.loading import Architecture, LayerShape, Names
from offload.layers.mamba import MambaShape
from offload.layers.moe import MoEShape
from offload.models import names
from offload.models.config import FULL, MAX_HEAD_DIM, MAX_LAYERS, MAX_TAPS, Config, supported
from offload.models.deepseek import sigmoid_moe
from offload.models.gguf import GGUFMetadata
from offload.models.llama import llama_like

_MAMBA, _MLP, _MOE = "linear_attention", "mlp", "moe"
_KINDS_BY_LETTER = {"M": _MAMBA, "*": FULL, "-": _MLP, "E": _MOE}
_KINDS_BY_NAME = {"mamba": _MAMBA, "attention": FULL} | {kind: kind for kind in _KINDS_BY_LETTER.values()}
_DEFAULTS = {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "max_position_embeddings": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 21_504,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "topk_group": 1,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
    "layer_types": "layers_block_type",
}
_ROLES_BY_BIAS_KEY = {
    "use_conv_bias": ("mamba_convolution",),
    "use_bias": ("mamba_input", "mamba_output"),
    "mlp_bias": ("up", "down", "shared_up", "shared_down", "experts_input", "experts_output"),
}
_MIXER_NAMES = {
    "attention_norm": "norm",
    "mamba_input": "mixer.in_proj",
    "mamba_convolution": "mixer.conv1d",
    "mamba_decay": "mixer.A_log",
    "mamba_step_bias": "mixer.dt_bias",
    "mamba_skip": "mixer.D",
    "mamba_norm": "mixer.norm",
    "mamba_output": "mixer.out_proj",
    "query": "mixer.q_proj",
    "key": "mixer.k_proj",
    "value": "mixer.v_proj",
    "attention_output": "mixer.o_proj",
}
_FFN_NAMES: Names = {
    "ffn_norm": "norm",
    "up": "mixer.up_proj",
    "down": "mixer.down_proj",
    "router": "mixer.gate",
    "routing_bias": "mixer.gate.e_score_correction_bias",
    "experts_input": "mixer.fc1_latent_proj",
    "experts_up": ("mixer.experts.*.up_proj", "mixer.experts.up_proj"),
    "experts_down": ("mixer.experts.*.down_proj", "mixer.experts.down_proj"),
    "experts_output": "mixer.fc2_latent_proj",
    "shared_up": "mixer.shared_experts.up_proj",
    "shared_down": "mixer.shared_experts.down_proj",
}
_NAMES = {
    "token_embedding": ("embeddings", "embedding"),
    "final_norm": "norm_f",
    "head": "lm_head",
    **names.in_layer(**_MIXER_NAMES, **_FFN_NAMES),
}
# The prediction head is two layers: attention, and then an MoE. It ends in an RMSNorm, as in vLLM.
# llama.cpp has a LayerNorm there, so the tests compare with transformers' blocks instead.
_MTP_NAMES = {
    **names.under("layers.0.", {"fusion": "eh_proj", "embedding_norm": "enorm", "state_norm": "hnorm"}),
    **names.under("layers.1.", {**_FFN_NAMES, "final_norm": "final_layernorm"}),
}


def nemotron_h(config: Config) -> Architecture:
    renamed = {new: config.values[old] for old, new in _OLDER_KEYS.items() if old in config}
    config = config.with_overrides(**renamed).with_defaults(**_DEFAULTS)
    _require_unlimited_time_steps(config)
    config.require("mamba_hidden_act", "silu")  # The convolution's kernel has no other activation.
    kinds = _layer_kinds(config)
    config = config.with_overrides(num_hidden_layers=len(kinds))
    arch = _architecture(config, (_layer(config, kind) for kind in kinds))
    return replace(arch, mtp_names=_MTP_NAMES)


def nemotron_h_gguf(metadata: GGUFMetadata) -> Architecture:
    # The converter reorders the channels of queries and keys alike, which without RoPE changes nothing.
    metadata.require("attention.value_length", metadata.head_dim)
    metadata.require("expert_gating_func", 2)  # sigmoid
    for key in ("rope.dimension_count", "expert_shared_count"):  # The converter writes them to no effect.
        metadata.count(key)
    sizes = metadata.sizes(
        conv_kernel="ssm.conv_kernel",
        ssm_state_size="ssm.state_size",
        n_groups="ssm.group_count",
        mamba_num_heads="ssm.time_step_rank",
    )
    eps = metadata.number("attention.layer_norm_epsilon", 1e-5)
    config = metadata.config(
        **sizes,
        layer_norm_epsilon=metadata.number("attention.layer_norm_rms_epsilon", eps),
        mamba_head_dim=metadata.integer("ssm.inner_size") // sizes["mamba_num_heads"],
        use_conv_bias=False,  # unless one is stored
    )
    arch = _architecture(config, _gguf_layers(metadata, config))
    return replace(
        arch,
        names={**arch.names, "ffn_norm": "blk.{}.attn_norm"},
        mtp_names={"ffn_norm": "blk.{}.post_attention_norm"},
        log_decay=False,
    )


def _architecture(config: Config, layers: Iterable[LayerShape]) -> Architecture:
    config = config.with_defaults(use_conv_bias=True).with_overrides(
        hidden_act=config.text("mlp_hidden_act", "relu2"),
        rms_norm_eps=config.number("layer_norm_epsilon", 1e-5),
    )
    base = llama_like(config, layers)
    if not any(isinstance(layer.mixer, AttentionShape) for layer in base.layers):
        raise ModelError(f"A {base.family} model with no attention layer is not supported.")
    biased = (role for key, roles in _ROLES_BY_BIAS_KEY.items() if config.flag(key, False) for role in roles)
    return replace(base, names=_NAMES, prefixes=("backbone.", "model."), biased=frozenset(biased))


def _layer_kinds(config: Config) -> list[str]:
    kinds: Any = config.values.get("layers_block_type")
    key, choices = "layers_block_type", _KINDS_BY_NAME
    if kinds is None:
        key, choices = "hybrid_override_pattern", _KINDS_BY_LETTER
        kinds = list(config.text(key, "ME*-"))
    if not isinstance(kinds, list) or not 1 <= len(kinds) <= MAX_LAYERS:
        raise ModelError(f"The model's {key} is not a list of 1 to {MAX_LAYERS} kinds of layer.")
    return [supported(f"{key} entry", f"{kind!s:.80}", choices) for kind in kinds]


def _layer(config: Config, kind: str) -> LayerShape:
    if kind == _MAMBA:
        return LayerShape(_mamba(config), ffn=None)
    if kind == FULL:
        return LayerShape(_attention(config), ffn=None)
    return LayerShape(mixer=None, ffn=_moe(config) if kind == _MOE else config.mlp())


def _mamba(config: Config) -> MambaShape:
    return MambaShape(
        num_groups=config.integer("n_groups", 8),
        num_heads=config.integer("mamba_num_heads", 128),
        state_size=config.integer("ssm_state_size", 128, most=MAX_HEAD_DIM),
        head_dim=config.integer("mamba_head_dim", 64, most=MAX_HEAD_DIM),
        num_taps=config.integer("conv_kernel", 4, least=2, most=MAX_TAPS),
    )


def _attention(config: Config) -> AttentionShape:
    num_heads = config.integer("num_attention_heads")
    head_dim = config.head_dim_or(config.integer("attention_head_dim", 128))
    return AttentionShape(
        num_heads, config.integer("num_key_value_heads", num_heads), head_dim, head_dim**-0.5
    )


def _moe(config: Config) -> MoEShape:
    return replace(
        sigmoid_moe(config),
        shared_size=config.integer("moe_shared_expert_intermediate_size"),
        latent_size=config.count("moe_latent_size"),
    )


def _require_unlimited_time_steps(config: Config) -> None:
    """transformers clamps time steps in prefill but not in decoding, so a limit has no one meaning."""
    match config.values.get("time_step_limit"):
        case None | [0, {"__float__": "Infinity"}]:
            pass
        case [0, int() | float() as most] if most > 1e30:
            pass
        case limit:
            raise ModelError(f"The model sets time_step_limit to {limit!r:.80}. Only no limit is supported.")


def _gguf_layers(metadata: GGUFMetadata, config: Config) -> list[LayerShape]:
    """A layer's kind shows in which of its sizes are 0. Pruned models have other sizes in each layer."""
    has_experts = metadata.count("expert_count") > 0
    sizes = {"num_key_value_heads": "attention.head_count_kv", "intermediate_size": "feed_forward_length"}
    if has_experts:
        sizes |= {
            "moe_intermediate_size": "expert_feed_forward_length",
            "num_experts_per_tok": "expert_used_count",
        }
    by_layer = {name: metadata.layer_sizes(key) for name, key in sizes.items()}
    layers = []
    for index in range(metadata.num_layers):
        own = config.with_overrides(**{name: values[index] for name, values in by_layer.items()})
        if not own.count("intermediate_size"):
            layers.append(_layer(own, FULL if own.count("num_key_value_heads") else _MAMBA))
        elif has_experts:
            layers.append(_layer(own.with_overrides(**_gguf_moe_settings(metadata, index)), _MOE))
        else:
            layers.append(_layer(own, _MLP))
    return layers


def _gguf_moe_settings(metadata: GGUFMetadata, layer: int) -> dict[str, Any]:
    router = metadata.tensors.get(f"blk.{layer}.ffn_gate_inp.weight")  # It shows if the layer was pruned.
    return {
        "num_experts": router.shape[0] if router and router.shape else metadata.count("expert_count"),
        "moe_shared_expert_intermediate_size": metadata.integer("expert_shared_feed_forward_length"),
        "moe_latent_size": metadata.count("moe_latent_size"),
        "n_group": metadata.count("expert_group_count") or 1,
        "topk_group": metadata.count("expert_group_used_count") or None,
        "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
        "norm_topk_prob": metadata.flag("expert_weights_norm", False),
    }
