"""GGUF's settings and tensor names, translated so that each family is described once."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from offload.errors import ModelError
from offload.models.architecture import Architecture, alternates
from offload.models.config import Config
from offload.models.deepseek import deepseek_v3
from offload.models.gemma import gemma4
from offload.models.gguf import NAMES, REARRANGED, Metadata
from offload.models.gpt2 import gpt2
from offload.models.gpt_oss import gpt_oss
from offload.models.granite import granitemoe
from offload.models.llama import FULL, SLIDING, llama
from offload.models.mistral import ministral3, mixtral
from offload.models.qwen import qwen2, qwen3, qwen3_moe
from offload.models.qwen3_5 import LINEAR, qwen3_5, qwen3_5_moe
from offload.models.qwen4 import qwen4_moe
from offload.ops.linear import Activation
from offload.quant.formats import TensorInfo

# For each GGUF architecture, its family's settings, and what llama.cpp's converter did to its weights.


_QWEN_EXPERTS = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}


def _dense(file: Metadata, **settings: Any) -> Config:
    file.require("expert_count", 0)
    file.require_plain_heads()
    return file.config(**file.sizes(intermediate_size="feed_forward_length"), **settings)


def _sparse(file: Metadata, **settings: Any) -> Config:
    file.require_plain_heads()
    return file.config(**file.experts(), **settings)


def _llama(file: Metadata) -> Architecture:
    """Mistral's and Mixtral's files say "llama" too."""
    base = mixtral(_sparse(file)) if file.integer("expert_count", 0, least=0) else llama(_dense(file))
    window = file.integer("attention.sliding_window", 0, least=0)
    return replace(base.with_mixers(window=window or None), interleaved_rope=True)


def _gpt2(file: Metadata) -> Architecture:
    settings = file.optional(layer_norm_epsilon="attention.layer_norm_epsilon") | file.sizes(
        n_embd="embedding_length",
        n_inner="feed_forward_length",
        n_positions="context_length",
        n_head="attention.head_count",
    )
    return replace(gpt2(_dense(file, **settings, n_layer=file.num_layers)), transposed=False)


def _granitemoe(file: Metadata) -> Architecture:
    gains = file.optional(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    return replace(granitemoe(_sparse(file, **gains)), interleaved_rope=True)


def _mistral3(file: Metadata) -> Architecture:
    own = file.optional(
        mscale_all_dim="rope.scaling.yarn_log_multiplier", llama_4_scaling_beta="attention.temperature_scale"
    )
    config = _dense(file, rope_scaling=file.rope_scaling(mscale=1.0, **own))
    return replace(ministral3(config), interleaved_rope=True)


def _qwen3moe(file: Metadata) -> Architecture:
    size = file.integer("expert_feed_forward_length")
    return qwen3_moe(_sparse(file, moe_intermediate_size=size, norm_topk_prob=True))


def _gpt_oss(file: Metadata) -> Architecture:
    sizes = file.sizes(
        intermediate_size="expert_feed_forward_length", sliding_window="attention.sliding_window"
    )
    base = gpt_oss(_sparse(file, **sizes, rope_scaling=file.rope_scaling(truncate=False)))
    return replace(base, activation=Activation.CLAMPED, transposed_experts=False)


def _hybrid(file: Metadata, family: Callable[[Config], Architecture], **settings: Any) -> Architecture:
    file.require("attention.value_length", file.head_dim)
    settings |= file.optional(full_attention_interval="full_attention_interval") | file.sizes(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
    )
    if "attention.recurrent_layers" in file:
        settings["layer_types"] = [
            LINEAR if each else FULL for each in file.flags("attention.recurrent_layers")
        ]
    config = file.config(
        **settings,
        linear_value_head_dim=file.integer("ssm.inner_size") // settings["linear_num_value_heads"],
        partial_rotary_factor=file.integer("rope.dimension_count") / file.head_dim,
    )
    return replace(family(config), norms_less_one=False, log_decay=False, tiled_heads=True)


def _qwen4exp(file: Metadata) -> Architecture:
    settings: dict[str, Any] = file.experts(**_QWEN_EXPERTS) | file.sizes(
        hc_count="hyper_connection.count",
        hc_lowrank="hyper_connection.low_rank",
        indexer_n_heads="attention.indexer.head_count",
        indexer_head_dim="attention.indexer.key_length",
        indexer_budget="attention.indexer.top_k",
    )
    ratios = set(file.integers("attention.compress_ratios")) - {0}
    if len(ratios) != 1:
        raise ModelError(
            "The model's attention.compress_ratios must give its indexer one ratio above 0. "
            "Use another conversion of the model, or its original weights."
        )
    constants = None
    if layers := file.integers("ple.layers", []):
        if len(layers) > 1:
            raise ModelError("The model's ple.layers has several, but a GGUF file holds one n-gram table.")
        keys = "ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets"
        constants = tuple(tuple(file.integers(key)) for key in keys)
        settings |= file.sizes(
            ngram_size="ple.ngram_size",
            heads_per_ngram="ple.heads_per_ngram",
            ple_conv_kernel_size="ple.conv_kernel",
        )
        settings |= {
            "ple_layer_ids": [layers[0] + 1],
            "ple_embed_dim": file.integer("embedding_length_per_layer_input") * len(constants[1]),
            "eos_token_id": file.integer("ple.eos_token_id", least=0),
        }
    base = _hybrid(
        file, qwen4_moe, **settings, indexer_compress_ratio=min(ratios), output_gate_type="sigmoid"
    )
    return replace(base, ngram_constants=constants)


def _gemma4(file: Metadata) -> Architecture:
    file.require("embedding_length_per_layer_input", 0)
    file.require("attention.shared_kv_layers", 0)
    file.require_plain_heads()
    head_dims = {FULL: file.head_dim, SLIDING: file.integer("attention.key_length_swa")}
    file.require("attention.value_length_swa", head_dims[SLIDING])
    file.require("rope.dimension_count_swa", head_dims[SLIDING])
    kinds = [SLIDING if each else FULL for each in file.flags("attention.sliding_window_pattern")]
    kv_heads = file.by_layer("attention.head_count_kv")
    settings: dict[str, Any] = file.optional(final_logit_softcapping="final_logit_softcapping")
    if file.integer("expert_count", 0, least=0):
        settings |= file.experts(
            moe_intermediate_size="expert_feed_forward_length", top_k_experts="expert_used_count"
        )
    last = f"blk.{len(kinds) - 1}"
    config = file.config(
        **settings,
        **file.sizes(sliding_window="attention.sliding_window", intermediate_size="feed_forward_length"),
        enable_moe_block="num_experts" in settings,
        hidden_size_per_layer_input=0,
        layer_types=kinds,
        num_key_value_heads=kv_heads[0],
        per_layer_config={
            str(layer): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        attention_k_eq_v=not any(f"{last}.{name}.weight" in file.tensors for name in ("attn_v", "attn_qkv")),
        rope_scaling={
            FULL: file.rope_scaling(),
            SLIDING: {"rope_theta": file.number("rope.freq_base_swa", 1e4)},
        },
    )
    base = gemma4(config)
    # Huge divisors are what stops the pairs that the full layers do not rotate, so they must be there.
    return replace(base, names={**base.names, "rope_divisors": NAMES["rope_divisors"]})


def _deepseek2(file: Metadata) -> Architecture:
    # The first files of GLM-4.7-Flash do not say how they route. Only sigmoid routing has this bias.
    if not any(name.endswith(".exp_probs_b.bias") for name in file.tensors):
        raise ModelError(
            "The model has no exp_probs_b, so it routes by softmax like DeepSeek V2. That is not supported."
        )
    file.require("expert_gating_func", 2)
    file.require("attention.temperature_scale", 0)
    rope_dim, weight = file.integer("rope.dimension_count"), 0.0
    if file.values.get("rope.scaling.yarn_log_multiplier"):
        weight = 10 * file.number("rope.scaling.yarn_log_multiplier")
    ending = "_mla" if "attention.key_length_mla" in file else ""
    config = file.config(
        **file.experts(moe_intermediate_size="expert_feed_forward_length"),
        **file.sizes(kv_lora_rank="attention.kv_lora_rank", v_head_dim=f"attention.value_length{ending}"),
        q_lora_rank=file.integer("attention.q_lora_rank", 0, least=0),
        qk_rope_head_dim=rope_dim,
        qk_nope_head_dim=file.integer(f"attention.key_length{ending}") - rope_dim,
        rope_scaling=file.rope_scaling(mscale=weight, mscale_all_dim=weight),
        first_k_dense_replace=file.integer("leading_dense_block_count", 0, least=0),
        n_shared_experts=file.integer("expert_shared_count", 0, least=0),
        n_group=file.integer("expert_group_count", 0, least=0) or 1,
        topk_group=file.integer("expert_group_used_count", 0, least=0) or None,
        routed_scaling_factor=file.number("expert_weights_scale", 1.0),
        norm_topk_prob=file.flag("expert_weights_norm", False),
    )
    return deepseek_v3(config)


ARCHITECTURES: dict[str, Callable[[Metadata], Architecture]] = {
    "llama": _llama,
    "qwen2": lambda file: qwen2(_dense(file)),
    "qwen3": lambda file: qwen3(_dense(file)),
    "gpt2": _gpt2,
    "granitemoe": _granitemoe,
    "mistral3": _mistral3,
    "qwen3moe": _qwen3moe,
    "qwen35": lambda file: _hybrid(file, qwen3_5, **file.sizes(intermediate_size="feed_forward_length")),
    "qwen35moe": lambda file: _hybrid(file, qwen3_5_moe, **file.experts(**_QWEN_EXPERTS)),
    "qwen4exp": _qwen4exp,
    "gpt-oss": _gpt_oss,
    "gemma4": _gemma4,
    "deepseek2": _deepseek2,
}


def gguf_architecture(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Architecture:
    family = Config(metadata).text("general.architecture")
    if family not in ARCHITECTURES:
        raise ModelError(
            f"The GGUF architecture {family!r} is not supported. Supported: {', '.join(ARCHITECTURES)}."
        )
    base = ARCHITECTURES[family](Metadata.of(family, metadata, tensors))
    roles = {*base.names, *REARRANGED, *["rope_divisors"] * ("rope_freqs.weight" in tensors)}
    names = {role: name for role, name in NAMES.items() if role in roles}
    # The settings say nothing of biases.
    biases = {re.sub(r"^blk\.\d+", "blk.{}", name) for name in tensors if name.endswith(".bias")}
    biased = {role for role, name in names.items() if f"{alternates(name)[0]}.bias" in biases}
    return replace(
        base,
        names=names,
        biased=base.biased | biased,
        prefixes=(),
        ignored=r"\.attn_kv_b\.weight$",  # which some files keep beside its halves
    )
