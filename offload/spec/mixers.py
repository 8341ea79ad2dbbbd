"""The units that pass information between tokens, and so keep state."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from offload.spec.parts import Activation, Linear, Norm, Vector
from offload.spec.rope import Rope
from offload.spec.tensors import TensorInfo
from offload.spec.units import Block, Unit, Widths

LENGTH_EPS = 1e-6  # added to the squared length of the delta rule's queries and keys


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


@dataclass(frozen=True, eq=False)
class Attention(Block):
    heads: Heads
    inputs: tuple[Linear, ...]  # their results lie side by side
    output: Linear
    gated: bool = False  # each query is followed by a gate for its head's result
    index_inputs: tuple[Linear, ...] = ()

    @property
    def widths(self) -> Widths:
        heads = self.heads
        own = [("inner", heads.input_size), ("mixed", heads.output_size)]
        own += [("spare", heads.input_size + heads.output_size), ("gate", heads.output_size)] * self.gated
        return super().widths + own + ([("spare", heads.indexer.width)] if heads.indexer else [])

    @property
    def activations(self) -> list[Activation]:
        return super().activations + [Activation.SIGMOID] * self.gated


@dataclass(frozen=True, eq=False)
class ByHead:
    """A matrix for each head: rows `first_row` on of each head's equal share of `stack`."""

    stack: Linear
    first_row: int
    shape: tuple[int, int]
    transposed: bool

    @cached_property
    def linear(self) -> Linear:
        """The shape of one head's."""
        return Linear(replace(self.stack.weight, shape=self.shape), transposed=self.transposed)


@dataclass(frozen=True, eq=False)
class LatentAttention(Block):
    """Every head attends to one short latent. The keys' matrices act on the queries, the values' afterwards.

    In `heads`, the rotated channels come first.
    """

    heads: Heads
    query_down: Linear | None
    query_norm: Norm | None
    query: Linear  # for each head, plain channels and then rotated ones
    latent: Linear  # the latent, then the rotated key
    latent_norm: Norm
    keys: ByHead
    values: ByHead
    output: Linear

    @property
    def widths(self) -> Widths:
        sizes = self.heads.input_size, *(each.num_outputs for each in (self.query, self.query_down) if each)
        most = max(*sizes, self.output.num_inputs)
        return super().widths + [(name, most) for name in ("inner", "mixed", "spare", "gate")]


@dataclass(frozen=True, eq=False)
class Convolution:
    """Over time, causal, each channel by itself, and then SiLU."""

    taps: Vector  # [taps, channels], oldest first
    num_taps: int
    width: int
    dilation: int = 1


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """What its kernel does. A token's row is queries, keys, values, then rates of writing and of decay."""

    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # head `h` uses key head `h % num_key_heads`. Otherwise neighbours share one
    decay: Vector  # negative
    decay_bias: Vector

    @property
    def output_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def input_size(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.output_size + 2 * self.num_heads


@dataclass(frozen=True, eq=False)
class DeltaNet(Block):
    convolution: Convolution  # of the queries, keys and values
    rule: DeltaRule
    inputs: tuple[Linear, ...]
    gate: Linear
    gate_activation: Activation
    head_norm: Norm
    output: Linear

    @property
    def widths(self) -> Widths:
        wide, narrow = self.rule.input_size, self.rule.output_size
        return [*super().widths, ("inner", wide), ("spare", wide), ("mixed", narrow), ("gate", narrow)]


@dataclass(frozen=True, eq=False)
class NgramTable:
    """Rows that are found by hashing a token with those before it. It is never loaded."""

    shards: tuple[TensorInfo, ...]
    ngram_size: int  # the longest; the shortest is two
    num_rows: int  # for each token
    end_id: int  # no n-gram reaches back past it
    # The multipliers of the hash, and each lookup's modulus and first row: the numbers, or their tensors.
    constants: tuple[TensorInfo | tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class NgramMemory(Unit):
    """Adds to each stream a value from the table, as far as its key agrees with that stream."""

    table: NgramTable
    key: Linear
    value: Linear
    norm: Norm  # of one stream, without the weights that follow
    key_weight: Vector
    query_weight: Vector
    value_weight: Vector
    convolution: Convolution

    @property
    def widths(self) -> Widths:
        wide = [(name, self.convolution.width) for name in ("inner", "spare", "mixed", "gate")]
        return [("normed", self.key.num_inputs), *wide]

    @property
    def activations(self) -> list[Activation]:
        return [*super().activations, Activation.ROOT_SIGMOID]


Mixer = Attention | LatentAttention | DeltaNet | NgramMemory
