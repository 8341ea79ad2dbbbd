"""The names that transformers gives to the tensors of Llama, and of the families that grew from it."""

from offload.spec.families.architecture import Names

PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.")
IGNORED = (
    r"\.rotary_emb\.inv_freq$"
    r"|^(model\.)?(mtp|visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)


def in_layer(**names: str | tuple[str, ...]) -> Names:
    return under("layers.{}.", names)


def under(prefix: str, names: Names) -> Names:
    return {role: tuple(prefix + name for name in alternates(each)) for role, each in names.items()}


def alternates(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def experts(*modules: str) -> Names:
    """Stacked, as transformers holds them, or one by one, as most are published."""
    return in_layer(
        experts_gate_up=tuple(f"{module}.gate_up_proj" for module in modules),
        experts_gate=tuple(f"{module}.*.{name}" for module in modules for name in ("gate_proj", "w1")),
        experts_up=tuple(f"{module}.*.{name}" for module in modules for name in ("up_proj", "w3")),
        experts_down=tuple(
            f"{module}.{name}" for module in modules for name in ("down_proj", "*.down_proj", "*.w2")
        ),
    )


def shared_expert(module: str) -> Names:
    return in_layer(**{f"shared_{part}": f"{module}.{part}_proj" for part in ("gate", "up", "down")})


LLAMA: Names = {
    "token_embedding": "embed_tokens",
    "final_norm": "norm",
    "head": ("lm_head", "language_model.lm_head"),
    **in_layer(
        attention_norm="input_layernorm",
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        attention_output="self_attn.o_proj",
        ffn_norm="post_attention_layernorm",
        gate="mlp.gate_proj",
        up="mlp.up_proj",
        down="mlp.down_proj",
    ),
}
HEAD_NORMS = in_layer(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
MIXTURE: Names = {**in_layer(router="mlp.gate"), **experts("mlp.experts")}
