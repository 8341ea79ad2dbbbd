"""What the attention kernels are told about a layer's heads."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from offload.ops.device import Array
from offload.ops.linear import Norm, NormWeights, Vector


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embedding. Every scaling scheme reduces to frequencies and one amplitude."""

    frequencies: NDArray[np.float32]  # radians a position, for each pair of a head's first channels
    amplitude: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not half a head apart
    context: int = 0  # set where the scaling says that it reaches further than the config does
    divisors: Vector | None = None  # GGUF stores some kinds of scaling as divisors of the frequencies
    # Queries are multiplied by 1 + query_growth * log(1 + position // growth_tokens).
    query_growth: float = 0.0
    growth_tokens: int = 1


@dataclass(frozen=True, eq=False)
class Indexer:
    """Sparse attention: a token sees the groups of tokens that score highest, and its own unfinished one."""

    num_heads: int
    head_dim: int
    group_tokens: int
    num_groups: int  # that each token selects
    query_norm: Norm
    key_norm: Norm

    @property
    def width(self) -> int:
        """The floats in one token's queries and its single key."""
        return (self.num_heads + 1) * self.head_dim


@dataclass(frozen=True, eq=False)
class Heads:
    """Multi-head attention, or GQA where there are fewer KV heads."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # how many tokens each one sees, itself included
    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    normalizes_values: bool = False  # like the keys, but with no weight
    keys_are_values: bool = False  # as in MLA, whose KV cache holds only keys
    sinks: Vector | None = None  # for each head, a score that competes in the softmax and has no value
    indexer: Indexer | None = None
    causal: bool = True  # otherwise each token of a chain sees those after it too

    @classmethod
    def sample(cls, num_heads: int, num_kv_heads: int, head_dim: int) -> Self:
        return cls(num_heads, num_kv_heads, head_dim, head_dim**-0.5)

    @property
    def output_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def input_size(self) -> int:
        """The floats in one token's queries, keys and values, which lie in that order."""
        key_size = self.num_kv_heads * self.head_dim
        return self.output_size + (key_size if self.keys_are_values else 2 * key_size)


@dataclass(frozen=True, slots=True)
class AttentionWeights:
    spec: Heads
    frequencies: Array | None = None  # RoPE's
    query_norm: NormWeights | None = None
    key_norm: NormWeights | None = None
    sinks: Array | None = None


@dataclass(frozen=True, slots=True)
class IndexWeights:
    spec: Indexer
    rope: Rope | None
    frequencies: Array | None
    query_norm: NormWeights
    key_norm: NormWeights
