"""What a family says about a model, and the assembly of a `ModelSpec` from that and the stored tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from offload.errors import ModelError
from offload.sizes import MIB, ceil_div, round_up
from offload.spec.config import Config
from offload.spec.model import (
    Activation,
    Attention,
    FeedForward,
    HeadBlock,
    Linear,
    ModelSpec,
    Norm,
    Projection,
)
from offload.spec.rope import Rope
from offload.spec.tensors import FORMATS, TensorInfo

MAX_LAYERS = 1024
MAX_HEAD_DIM = 1024

_MIN_HEAD_BLOCK_NBYTES = 4 * MIB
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
class Architecture:
    family: str
    # Role to tensor name, without `.weight`, with `{}` for the layer. An absent role is an absent part.
    names: Mapping[str, str]
    biased: frozenset[str]  # the roles that have a bias
    prefix: str  # starts every name but the head's, unless the checkpoint is of the bare model
    ignored: str  # matches the tensors that are stored but hold no weights
    vocab_size: int
    max_context: int
    hidden_size: int
    embedding_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scales: tuple[float, ...]  # of attention scores, by layer
    windows: tuple[int | None, ...]  # by layer
    activation: Activation
    norm_eps: float
    tied_head: bool
    rope: Rope | None = None
    position_offset: int = 0
    centred_norms: bool = False
    affine_norms: bool = True
    post_norm: bool = False
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]


def activation_from_config(config: Config, key: str, default: str) -> Activation:
    if (name := config.text(key, default)) not in _ACTIVATIONS:
        raise ModelError(f"The activation {name!r} is not supported. Supported: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def head_dim_from_config(config: Config, hidden_size: int, num_heads: int) -> int:
    derived = Config({"head_dim": hidden_size // num_heads})
    return (config if "head_dim" in config else derived).integer("head_dim", most=MAX_HEAD_DIM)


class Assembly:
    """Claims each tensor that the architecture needs, checking it, and refuses any that is left over."""

    def __init__(self, architecture: Architecture, tensors: Mapping[str, TensorInfo]) -> None:
        self._arch = architecture
        self._tensors = tensors
        self._unclaimed = set(tensors)
        bare = not any(name.startswith(architecture.prefix) for name in tensors)
        self._prefix = "" if bare else architecture.prefix

    def build(self) -> ModelSpec:
        arch = self._arch
        if arch.num_heads % arch.num_kv_heads:
            raise ModelError(
                f"{arch.num_heads} attention heads cannot share {arch.num_kv_heads} KV heads evenly."
            )
        embedding, head = self._tables()
        layers = tuple((self._attention(n), self._feed_forward(n)) for n in range(len(arch.windows)))
        layer_nbytes = sum(linear.weight.nbytes for unit in layers[0] for linear in unit.linears)
        spec = ModelSpec(
            hidden_size=arch.hidden_size,
            vocab_size=arch.vocab_size,
            max_context=arch.max_context,
            token_embedding=embedding,
            position_embedding=self._position_embedding(),
            project_in=self._projection("project_in", arch.hidden_size, arch.embedding_size),
            layers=layers,
            final_norm=self._norm("final_norm", arch.hidden_size) if "final_norm" in arch.names else None,
            project_out=self._projection("project_out", arch.embedding_size, arch.hidden_size),
            head=_head_blocks(head, max(layer_nbytes, _MIN_HEAD_BLOCK_NBYTES)),
        )
        if unused := sorted(name for name in self._unclaimed if not re.search(arch.ignored, name)):
            raise ModelError(
                f"The checkpoint holds {len(unused)} tensor(s) that a {arch.family} model with this "
                f"configuration does not use, such as {unused[0]}. Running without them would change "
                "its output."
            )
        return spec

    def _attention(self, layer: int) -> Attention:
        arch, hidden = self._arch, self._arch.hidden_size
        q, kv = arch.num_heads * arch.head_dim, arch.num_kv_heads * arch.head_dim
        widths = {"qkv": q + 2 * kv, "query": q, "key": kv, "value": kv}
        query_norm, key_norm = (
            self._norm(role, arch.head_dim, layer) if role in arch.names else None
            for role in ("query_norm", "key_norm")
        )
        return Attention(
            name=f"layer {layer} attention",
            norm=self._norm("attention_norm", hidden, layer),
            post_norm=arch.post_norm,
            inputs=tuple(
                self._linear(role, n, hidden, layer) for role, n in widths.items() if role in arch.names
            ),
            output=self._linear("attention_output", hidden, q, layer),
            layer=layer,
            num_heads=arch.num_heads,
            num_kv_heads=arch.num_kv_heads,
            head_dim=arch.head_dim,
            scale=arch.scales[layer],
            window=arch.windows[layer],
            rope=self._rope,
            query_norm=query_norm,
            key_norm=key_norm,
        )

    @cached_property
    def _rope(self) -> Rope | None:
        rope = self._arch.rope
        if rope is None or "rope_divisors" not in self._arch.names:
            return rope
        return replace(rope, divisors=self._claim(self._name("rope_divisors"), len(rope.frequencies)))

    def _feed_forward(self, layer: int) -> FeedForward:
        arch = self._arch
        roles = [role for role in ("gate", "up") if role in arch.names]
        return FeedForward(
            name=f"layer {layer} feed-forward",
            norm=self._norm("ffn_norm", arch.hidden_size, layer),
            post_norm=arch.post_norm,
            inputs=tuple(self._linear(role, arch.ffn_size, arch.hidden_size, layer) for role in roles),
            output=self._linear("down", arch.hidden_size, arch.ffn_size, layer),
            activation=arch.activation,
        )

    def _tables(self) -> tuple[TensorInfo, TensorInfo]:
        """The embedding and the head. Of a tied pair, either may be the one that is stored."""
        names = [self._name("token_embedding"), self._arch.names["head"] + ".weight"]
        if self._arch.tied_head:
            names = [name for name in names if name in self._tensors] or names
        tables = [self._claim(name, self._arch.vocab_size, self._arch.embedding_size) for name in names]
        return tables[0], tables[-1]

    def _position_embedding(self) -> TensorInfo | None:
        arch = self._arch
        if "position_embedding" not in arch.names:
            return None
        num_rows = arch.position_offset + arch.max_context
        table = self._claim(self._name("position_embedding"), num_rows, arch.hidden_size)
        return table.rows(arch.position_offset, num_rows)

    def _projection(self, role: str, num_outputs: int, num_inputs: int) -> Projection | None:
        return (
            Projection(role, self._linear(role, num_outputs, num_inputs))
            if role in self._arch.names
            else None
        )

    def _linear(self, role: str, num_outputs: int, num_inputs: int, layer: int = 0) -> Linear:
        shape = (num_inputs, num_outputs) if self._arch.transposed else (num_outputs, num_inputs)
        weight = self._claim(self._name(role, layer), *shape)
        return Linear(weight, self._bias(role, num_outputs, layer), self._arch.transposed)

    def _norm(self, role: str, size: int, layer: int = 0) -> Norm:
        arch = self._arch
        weight = self._claim(self._name(role, layer), size) if arch.affine_norms else None
        return Norm(weight, self._bias(role, size, layer), arch.norm_eps, arch.centred_norms)

    def _bias(self, role: str, size: int, layer: int) -> TensorInfo | None:
        return self._claim(self._name(role, layer, "bias"), size) if role in self._arch.biased else None

    def _name(self, role: str, layer: int = 0, part: str = "weight") -> str:
        return f"{self._prefix}{self._arch.names[role].format(layer)}.{part}"

    def _claim(self, name: str, *shape: int) -> TensorInfo:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelError(f"The checkpoint lacks the tensor {name}. Get the model's files again.")
        if tensor.format.name not in FORMATS:
            raise ModelError(
                f"{name} in {tensor.path.name} is stored as {tensor.format.name}, which is not supported. "
                f"Use a copy of the model in {', '.join(FORMATS)}, such as a Q4_K_M or Q8_0 file."
            )
        if tensor.shape != shape:
            raise ModelError(
                f"{name} in {tensor.path.name} has shape {list(tensor.shape)}, but the model's configuration "
                f"implies {list(shape)}. They seem to come from different models."
            )
        self._unclaimed.discard(name)
        return tensor


def _head_blocks(head: TensorInfo, block_nbytes: int) -> tuple[HeadBlock, ...]:
    """Blocks no larger than a layer, so that the head never decides the size of a buffer."""
    num_rows = head.shape[0]
    most = max(block_nbytes // head.row_nbytes // 32 * 32, 32)
    step = round_up(ceil_div(num_rows, ceil_div(num_rows, most)), 32)
    return tuple(
        HeadBlock(f"head block {first // step}", Linear(head.rows(first, min(first + step, num_rows))), first)
        for first in range(0, num_rows, step)
    )
