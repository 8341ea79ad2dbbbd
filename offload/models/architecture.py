"""What families share: limits, common settings, and the names that transformers gives to Llama's tensors."""

from offload.errors import ModelError
from offload.layers.loading import Names, alternates
from offload.models.config import Config
from offload.ops.linear import Activation
from offload.ops.moe import Routing

MAX_LAYERS = 1024
# Within these three limits, a kernel's arrays fit its thread's workspace.
MAX_HEAD_DIM = 1024
MAX_INDEXER_HEADS = 256
MAX_EXPERTS = 4096
# A plan holds a record for each expert of each layer, and a sweep one for each tap of each token.
MAX_ALL_EXPERTS = 1 << 18
MAX_TAPS = 64

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "relu": Activation.RELU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


def activation_from_config(config: Config, key: str, default: str) -> Activation:
    if (name := config.text(key, default)) not in _ACTIVATIONS:
        raise ModelError(f"The activation {name!r} is not supported. Supported: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def head_dim_from_config(config: Config, hidden_size: int, num_heads: int) -> int:
    derived = Config({"head_dim": hidden_size // num_heads})
    return (config if "head_dim" in config else derived).integer("head_dim", most=MAX_HEAD_DIM)


def num_layers_from_config(config: Config, key: str = "num_hidden_layers") -> int:
    return config.integer(key, most=MAX_LAYERS)


def routing_from_config(config: Config, chosen_key: str = "num_experts_per_tok") -> Routing:
    """transformers takes these keys for one another. Where a family has a default, it is under the last."""
    keys = "num_local_experts", "n_routed_experts", "num_experts"
    most = min(MAX_EXPERTS, MAX_ALL_EXPERTS // num_layers_from_config(config))
    num_experts = config.integer(next((key for key in keys if key in config), keys[-1]), most=most)
    return Routing(num_experts, config.integer(chosen_key, most=num_experts))


PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.")
IGNORED = (
    r"\.rotary_emb\.inv_freq$"
    r"|^(model\.)?(mtp|visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)


def in_layer(**names: str | tuple[str, ...]) -> Names:
    return under("layers.{}.", names)


def under(prefix: str, names: Names) -> Names:
    return {role: tuple(prefix + name for name in alternates(each)) for role, each in names.items()}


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
MOE: Names = {**in_layer(router="mlp.gate"), **experts("mlp.experts")}
