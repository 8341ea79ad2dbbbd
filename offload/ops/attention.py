"""TODO."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from offload.ops.device import Array
from offload.ops.linear import Norm, NormWeights, Vector


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: NDArray[np.float32]  # radians a position, for each pair of a head's first channels
    amplitude: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not half a head apart
    context: int = 0  # where the scaling says that it reaches further than the config does
    divisors: Vector | None = None  # of the frequencies: how GGUF stores some kinds of scaling
    # Queries are multiplied by 1 + query_growth * log(1 + position // growth_tokens).
    query_growth: float = 0.0
    growth_tokens: int = 1


@dataclass(frozen=True, eq=False)
class Indexer:
    """Sparse attention: a token sees the groups of tokens that score highest, and its own unfinished one."""

    num_heads: int
    head_dim: int
    group_tokens: int
    num_groups: int  # that are kept
    query_norm: Norm
    key_norm: Norm

    @property
    def width(self) -> int:
        """Of its queries and its one key."""
        return (self.num_heads + 1) * self.head_dim


@dataclass(frozen=True, eq=False)
class Heads:
    """What the attention kernel does."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # how many tokens each one sees, itself included
    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    normalizes_values: bool = False  # like the keys, but with no weight
    keys_are_values: bool = False  # so the cache holds only keys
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
        """Queries, keys and values, in that order."""
        return self.output_size + (2 - self.keys_are_values) * self.num_kv_heads * self.head_dim


@dataclass(frozen=True, slots=True)
class AttentionWeights:
    spec: Heads
    frequencies: Array | None = None  # of RoPE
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
