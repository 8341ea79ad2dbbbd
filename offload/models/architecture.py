"""What a family says about a model: the shape of each layer, and the names of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from offload.errors import ModelError
from offload.models.config import Config
from offload.ops.attention import Rope
from offload.ops.linear import Activation
from offload.ops.moe import Routing

MAX_LAYERS = 1024
# Within these three, a kernel's arrays fit its thread's workspace.
MAX_HEAD_DIM = 1024
MAX_INDEXER_HEADS = 256
MAX_EXPERTS = 4096
# A plan holds a record for each expert of each layer, and a sweep one for each tap of each token.
MAX_ALL_EXPERTS = 1 << 18
MAX_TAPS = 64

# From a role to its tensor's name, or to the names that it may have. `{}` stands for the layer, and `*` for
# an expert or a shard. A name goes without `.weight`.
Names = Mapping[str, str | tuple[str, ...]]

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "relu": Activation.RELU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


@dataclass(frozen=True)
class IndexerShape:
    num_heads: int
    head_dim: int
    group_tokens: int
    num_groups: int


@dataclass(frozen=True)
class AttentionShape:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None
    gated: bool = False
    normalizes_values: bool = False
    values_from_keys: bool = False  # one matrix gives both
    indexer: IndexerShape | None = None


@dataclass(frozen=True)
class MLAShape:
    num_heads: int
    query_rank: int | None
    rank: int
    plain_dim: int  # a head's query and key channels that are not rotated
    value_dim: int
    scale: float
    rope: Rope
    norm_eps: float


@dataclass(frozen=True)
class DeltaShape:
    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    num_taps: int
    gate_activation: Activation


@dataclass(frozen=True)
class NgramShape:
    ngram_size: int
    num_rows: int  # for each token
    width: int  # of those rows together
    num_shards: int
    num_taps: int
    end_id: int


@dataclass(frozen=True)
class MoEShape:
    routing: Routing  # still without its vectors
    expert_size: int
    shared_size: int = 0


@dataclass(frozen=True)
class LayerShape:
    mixer: AttentionShape | MLAShape | DeltaShape
    ffn: int | MoEShape  # the inner size, if it is dense
    ngrams: NgramShape | None = None


@dataclass(frozen=True)
class Architecture:
    family: str
    names: Names  # a part that a block can do without is there if its role is
    biased: frozenset[str]  # the roles that have a bias
    prefixes: tuple[str, ...]  # the first that occurs starts every name but the head's; none in a bare model
    ignored: str  # matches the tensors that are stored but play no part in generating text
    vocab_size: int
    max_context: int
    hidden_size: int
    embedding_size: int
    layers: tuple[LayerShape, ...]
    activation: Activation
    norm_eps: float
    tied_head: bool
    position_offset: int = 0
    centred_norms: bool = False
    affine_norms: bool = True
    post_norm: bool = False
    num_streams: int = 1
    stream_rank: int = 0
    embedding_gain: float = 1.0
    residual_gain: float = 1.0
    logit_gain: float = 1.0
    logit_cap: float | None = None
    # The rest says how the weights are stored, in which a GGUF file differs from its original.
    transposed: bool = False  # the layers' matrices are [inputs, outputs]
    transposed_experts: bool = False
    interleaved_rope: bool = False
    norms_less_one: bool = False  # a norm multiplies by 1 + its weight
    log_decay: bool = True  # DeltaNet's rate of decay is -exp of what is stored
    tiled_heads: bool = False  # see `DeltaRule.tiled`
    ngram_constants: tuple[tuple[int, ...], ...] | None = None  # where they are not tensors

    def with_mixers(self, **changes: Any) -> Self:
        layers = (replace(layer, mixer=replace(layer.mixer, **changes)) for layer in self.layers)
        return replace(self, layers=tuple(layers))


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


# The names that transformers gives to the tensors of Llama, and of the families that grew from it.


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
MOE: Names = {**in_layer(router="mlp.gate"), **experts("mlp.experts")}
