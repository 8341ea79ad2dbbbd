"""What the decoder asks of a set of kernels. Activations are contiguous float32, one token a row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from offload.device import Array
from offload.spec.batch import Batch, Indices
from offload.spec.mixers import ByHead, DeltaRule, Heads, Indexer
from offload.spec.mixture import Experts, Routing
from offload.spec.pages import PageLayout
from offload.spec.parts import Activation, Linear, Norm
from offload.spec.placement import Tier
from offload.spec.recurrence import Schedule, Table
from offload.spec.rope import Rope
from offload.spec.tensors import Format
from offload.spec.units import Unit


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer in memory, still encoded."""

    spec: Linear
    data: Array  # bytes: [stored rows, bytes of a row]
    bias: Array | None
    scales: Array | None = None  # of FP8, flat. Without any, all are 1


class Lease(NamedTuple):
    """The use of a unit's matrices at the site that will multiply them."""

    unit: Unit
    site: Tier
    matrices: Mapping[Linear, Matrix]


@dataclass(frozen=True, slots=True)
class NormWeights:
    spec: Norm
    weight: Array | None
    bias: Array | None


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


@dataclass(frozen=True, slots=True)
class RuleWeights:
    spec: DeltaRule
    decay: Array
    decay_bias: Array


@dataclass(frozen=True, slots=True)
class RoutingWeights:
    spec: Routing
    bias: Array | None = None
    gains: Array | None = None


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    spec: Experts
    num_chosen: int
    memory: Array  # bytes, among which a wave's offsets find the matrices
    biases: Sequence[Array | None]  # for each matrix: every expert's, end to end
    scales: Sequence[Array | None] = (None, None, None)  # the same


class Wave(NamedTuple):
    """Experts that are in memory together, each with the tokens that chose it.

    A pair is `token * num_chosen + choice`. A group is one expert and up to `MAX_CPU_TOKENS` of its pairs.
    """

    # [groups, 3 + matrices]: the expert, its first and stop in `pairs`, and the offset of each matrix.
    # The groups' pairs follow each other without gaps.
    groups: Table
    placed: Array  # the same, in the site's memory
    pairs: Array  # int32, there too


class Recurrence(NamedTuple):
    """A layer's recurrent state, and how one micro-batch follows it."""

    floats: Array
    schedule: Schedule
    placed: Schedule  # the same, in the site's memory


class Lookup(NamedTuple):
    """A batch's indices in a site's memory, as int32. `Batch` describes those that go by token."""

    tables: Array  # [segments, pages of the longest]: each sequence's pages in order
    owners: Array
    parents: Array
    positions: Array
    slots: Array
    pasts: Array
    entries: Array
    exits: Array

    @classmethod
    def of(cls, batch: Batch, tables: Indices) -> "Lookup":
        return cls(
            tables, batch.owners, batch.parents, batch.positions, batch.slots, batch.pasts, *batch.tour
        )


class PagedBatch(NamedTuple):
    """A batch with the pages that it reads and writes in one layer."""

    batch: Batch
    layout: PageLayout
    pages: Array  # bytes: [pages, *layout.shape]
    lookup: Lookup
    unmasked: Lookup | None = None  # to attend by, where tokens see those after them too

    def without_mask(self, put: Callable[..., Iterable[Array]]) -> "PagedBatch":
        """For chains in which each token sees all the others. A window must be no shorter than they are.

        To the kernels, a token then lies in its chain's last slot, with every slot in its past and the last
        token for a parent. It keeps its position, and so its window. `put` takes arrays to the site.
        """
        owners, slots = self.batch.owners, self.batch.slots
        lasts = (owners.searchsorted(owners, "right") - 1).astype(np.int32)
        parents, slots, pasts = put(lasts, slots[lasts], slots[lasts] + 1)
        return self._replace(unmasked=self.lookup._replace(parents=parents, slots=slots, pasts=pasts))


class Kernels(Protocol):
    """A call is queued on its site's queue. On a GPU, none waits for a result."""

    def use_scratch(self, scratch: Array) -> None:
        """Take the bytes that the plan has set aside for the kernels' own use."""

    def decode(self, data: Array, format: Format, out: Array) -> None:
        """Rows of encoded weights to float32, exactly."""

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        """`out` may be `x`."""

    def linear(self, x: Array, matrices: Sequence[Matrix], out: Array, *, accumulate: bool = False) -> None:
        """Write (or add) each matrix's product with `x` to `out`, side by side."""

    def linear_by_head(self, x: Array, spec: ByHead, stack: Matrix, out: Array) -> None:
        """From [tokens, heads, inputs] to [tokens, heads, outputs]. With scales, a head is whole blocks."""

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        """If `x` is twice as wide as `out`, its activated first half is multiplied by its second.

        Otherwise `out` may be `x`.
        """

    def store(self, kv: Array, weights: AttentionWeights, paged: PagedBatch, first: int) -> None:
        """What `attend` does with keys and values, for rows that have no queries. Overwrites `kv`."""

    def attend(
        self,
        qkv: Array,
        weights: AttentionWeights,
        paged: PagedBatch,
        first: int,
        out: Array,
        chosen: Array | None = None,
    ) -> None:
        """Store the keys and values of the batch's tokens from `first` on, then attend. Overwrites `qkv`.

        The tokens before `first` have been through this layer already. Pages that no token's window reaches
        are not touched. With an indexer, `chosen` is what `select` gave. Unmasked chains must come whole.
        """

    def select(self, x: Array, weights: IndexWeights, paged: PagedBatch, first: int, chosen: Array) -> None:
        """Store the indexer's keys, then mark with 1 and 0 whether a token sees each group of positions.

        `x` holds queries and a key, and is overwritten. The cache keeps each token's key as it is, except for
        the last of a group. That holds the group's mean, normalized and rotated to its first position.
        A token sees the best of the groups that are complete with it, and the group that is not.
        """

    def move_slot(self, layout: PageLayout, pages: Array, source: int, target: int) -> None:
        """Copy one token's keys and values. A slot here is `page * PAGE_TOKENS + index`."""

    def convolve(self, x: Array, taps: Array, recurrence: Recurrence, out: Array) -> None:
        """Convolve the first channels with `taps`, [taps, channels], and apply SiLU. Copy the others."""

    def keep(self, x: Array, width: int, floats: Array, moves: Table, placed: Array) -> None:
        """Copy `width` floats for each of a schedule's moves, in order."""

    def delta_rule(self, x: Array, weights: RuleWeights, recurrence: Recurrence, out: Array) -> None:
        """Take each run's state, [heads, key channels, value channels], through its steps.

        Queries and keys are scaled to length 1, and queries then by `key_dim ** -0.5`. In a step,
            state *= exp(decay * softplus(decay rate + decay_bias))
            state += outer(key, sigmoid(write rate) * (value - key @ state))
            result = query @ state
        No run reads what another writes, but one may end where it began.
        """

    def route(self, scores: Array, weights: RoutingWeights, choices: Array, shares: Array) -> None:
        """Each token's experts as int32, the best first, and the shares of their results. Only in RAM."""

    def experts(
        self, x: Array, weights: ExpertWeights, wave: Wave, inner: Array, mixed: Array, results: Array
    ) -> None:
        """Pass each pair's row of `x` through its expert, into the pair's row of `results`.

        `inner` and `mixed` are working memory with a row for each of the wave's pairs.
        """

    def combine(self, results: Array, shares: Array, out: Array) -> None:
        """Sum each token's rows of `results` by its `shares`, in order. A row with no share is not read."""

    def join(self, scales: Array, quants: Array, out: Array) -> None:
        """Make MXFP4 blocks from their two parts, where a byte of quants holds neighbours. Only in RAM.

        All are flat bytes. `out` may overlap the others, if it starts `len(scales)` or more before `quants`.
        """
