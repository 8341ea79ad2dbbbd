"""A model as frozen data. Every difference between families is a value here, not a branch elsewhere."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from offload.sizes import round_up
from offload.spec.rope import Rope
from offload.spec.tensors import F32, Format, TensorInfo


class Activation(IntEnum):
    SILU = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it centres its input, otherwise RMSNorm."""

    weight: TensorInfo | None
    bias: TensorInfo | None
    eps: float
    centred: bool


class Kind(NamedTuple):
    """Of a matrix: what decides the kernel that multiplies it."""

    format: Format
    transposed: bool = False

    def __str__(self) -> str:
        return f"{self.format}{' transposed' * self.transposed}"


@dataclass(frozen=True, eq=False)
class Linear:
    weight: TensorInfo  # [outputs, inputs], or the reverse if transposed
    bias: TensorInfo | None = None
    transposed: bool = False

    @classmethod
    def sample(cls, kind: Kind, num_outputs: int, num_inputs: int) -> "Linear":
        """One that lies in no file, for trying a kernel."""
        shape = (num_inputs, num_outputs) if kind.transposed else (num_outputs, num_inputs)
        return cls(TensorInfo("sample", Path(), 0, shape, kind.format), transposed=kind.transposed)

    @property
    def kind(self) -> Kind:
        return Kind(self.weight.format, self.transposed)

    @property
    def num_outputs(self) -> int:
        return self.weight.shape[self.transposed]

    @property
    def num_inputs(self) -> int:
        return self.weight.shape[not self.transposed]


@dataclass(frozen=True, eq=False)
class Unit:
    """What is placed and moved as one: the matrices in `linears`. Norms and biases are always resident."""

    name: str

    @property
    def linears(self) -> tuple[Linear, ...]:
        raise NotImplementedError

    @property
    def norms(self) -> tuple[Norm, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Residual(Unit):
    """A unit that adds `output` of something computed from `inputs` to the hidden state."""

    norm: Norm
    post_norm: bool  # normalize the sum rather than the input
    inputs: tuple[Linear, ...]  # their results lie side by side
    output: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (*self.inputs, self.output)

    @property
    def norms(self) -> tuple[Norm, ...]:
        return (self.norm,)

    @cached_property
    def inner_size(self) -> int:
        return sum(linear.num_outputs for linear in self.inputs)


@dataclass(frozen=True, eq=False)
class Attention(Residual):
    """`inputs` give queries, keys and values, in that order."""

    layer: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None  # how many tokens each one sees, itself included
    rope: Rope | None
    query_norm: Norm | None
    key_norm: Norm | None

    @classmethod
    def sample(cls, num_heads: int, num_kv_heads: int, head_dim: int) -> "Attention":
        """One with no weights, window or RoPE, for trying a kernel."""
        norm, output = Norm(None, None, 1e-5, False), Linear.sample(Kind(F32), 0, 0)
        shape = num_heads, num_kv_heads, head_dim, head_dim**-0.5
        return cls("sample", norm, False, (), output, 0, *shape, None, None, None, None)

    @property
    def norms(self) -> tuple[Norm, ...]:
        return tuple(norm for norm in (self.norm, self.query_norm, self.key_norm) if norm)


@dataclass(frozen=True, eq=False)
class FeedForward(Residual):
    """`inputs` give the values to activate, then (if gated) the values that those multiply."""

    activation: Activation


@dataclass(frozen=True, eq=False)
class Projection(Unit):
    linear: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (self.linear,)


@dataclass(frozen=True, eq=False)
class HeadBlock(Projection):
    """A block of rows of the output head."""

    first_token_id: int


@dataclass(frozen=True, eq=False)
class ModelSpec:
    hidden_size: int
    vocab_size: int
    max_context: int
    token_embedding: TensorInfo
    position_embedding: TensorInfo | None
    project_in: Projection | None  # where embeddings are narrower than the hidden state
    layers: tuple[tuple[Attention, FeedForward], ...]
    final_norm: Norm | None
    project_out: Projection | None
    head: tuple[HeadBlock, ...]

    @cached_property
    def stages(self) -> tuple[tuple[Unit, ...], ...]:
        """The units in sweep order, with those of a layer together."""
        before = [(self.project_in,)] if self.project_in else []
        after = [(unit,) for unit in (self.project_out, *self.head) if unit]
        return (*before, *self.layers, *after)

    @cached_property
    def units(self) -> tuple[Unit, ...]:
        return tuple(unit for stage in self.stages for unit in stage)

    @cached_property
    def tail(self) -> tuple[Unit, ...]:
        """The units after the last attention, which only the tokens whose logits are wanted pass through."""
        return self.units[self.units.index(self.layers[-1][1]) :]

    @cached_property
    def body(self) -> tuple[Unit, ...]:
        """The units before the tail, which every token passes through."""
        return self.units[: -len(self.tail)]

    @cached_property
    def kinds(self) -> tuple[Kind, ...]:
        return tuple(dict.fromkeys(linear.kind for linear in self.linears))

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(linear for unit in self.units for linear in unit.linears)

    @cached_property
    def vectors(self) -> tuple[TensorInfo, ...]:
        """The small tensors that stay resident, in float32."""
        return tuple(dict.fromkeys(vector for vector in self._vectors() if vector))

    @cached_property
    def vector_spans(self) -> dict[TensorInfo | Rope, range]:
        """Where each vector, and each table of RoPE's frequencies, lies in one array of floats."""
        sizes: dict[TensorInfo | Rope, int] = {vector: vector.shape[0] for vector in self.vectors}
        sizes |= {mixer.rope: len(mixer.rope.frequencies) for mixer, _ in self.layers if mixer.rope}
        starts = itertools.accumulate((round_up(size, 16) for size in sizes.values()), initial=0)
        return {key: range(start, start + sizes[key]) for key, start in zip(sizes, starts, strict=False)}

    @cached_property
    def row_tensors(self) -> tuple[TensorInfo, ...]:
        """Those that are read a row at a time: the embeddings and the vectors."""
        return tuple(each for each in (self.token_embedding, self.position_embedding, *self.vectors) if each)

    @cached_property
    def paths(self) -> frozenset[Path]:
        return frozenset(
            tensor.path for tensor in (*self.row_tensors, *(each.weight for each in self.linears))
        )

    def _vectors(self) -> Iterator[TensorInfo | None]:
        for norm in (self.final_norm, *(norm for unit in self.units for norm in unit.norms)):
            if norm:
                yield from (norm.weight, norm.bias)
        yield from (linear.bias for linear in self.linears)
        yield from (mixer.rope.divisors for mixer, _ in self.layers if mixer.rope)
