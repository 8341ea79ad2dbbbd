"""What the decoder asks of a set of kernels. Activations are contiguous float32, one token a row."""

from collections.abc import Sequence
from typing import Protocol

from offload.ops.attention import AttentionWeights, IndexWeights
from offload.ops.device import Array
from offload.ops.linear import Activation, Matrix, NormWeights, PerHeadLinear
from offload.ops.moe import ExpertBatch, ExpertWeights, RoutingWeights
from offload.ops.pages import PagedBatch, PageLayout
from offload.ops.recurrent import IntTable, RecurrentState, RuleWeights
from offload.quant.formats import Format


class Kernels(Protocol):
    """A call is queued on its site's queue. On a GPU, none waits for a result."""

    def use_scratch(self, scratch: Array) -> None:
        """Take the bytes that the plan has set aside for the kernels' own use."""

    def dequantize(self, data: Array, format: Format, out: Array) -> None:
        """Rows of encoded weights to float32, exactly."""

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        """`out` may be `x`."""

    def linear(self, x: Array, matrices: Sequence[Matrix], out: Array, *, accumulate: bool = False) -> None:
        """Write (or add) each matrix's product with `x` to `out`, side by side."""

    def linear_per_head(self, x: Array, spec: PerHeadLinear, stack: Matrix, out: Array) -> None:
        """From [tokens, heads, inputs] to [tokens, heads, outputs]. With scales, a head is whole blocks."""

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        """If `x` is twice as wide as `out`, its activated first half is multiplied by its second.

        Otherwise `out` may be `x`.
        """

    def write_kv(self, kv: Array, weights: AttentionWeights, paged: PagedBatch, first: int) -> None:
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

    def select_tokens(
        self, x: Array, weights: IndexWeights, paged: PagedBatch, first: int, chosen: Array
    ) -> None:
        """Store the indexer's keys, then mark with 1 and 0 whether a token sees each group of positions.

        `x` holds queries and a key, and is overwritten. The cache keeps each token's key as it is, except for
        the last of a group. That holds the group's mean, normalized and rotated to its first position.
        A token sees the best of the groups that are complete with it, and the group that is not.
        """

    def move_slot(self, layout: PageLayout, pages: Array, source: int, target: int) -> None:
        """Copy one token's keys and values. A slot here is `page * PAGE_TOKENS + index`."""

    def convolve(self, x: Array, taps: Array, recurrence: RecurrentState, out: Array) -> None:
        """Convolve the first channels with `taps`, [taps, channels], and apply SiLU. Copy the others."""

    def copy_state(self, x: Array, width: int, floats: Array, moves: IntTable, placed: Array) -> None:
        """Copy `width` floats for each of a schedule's moves, in order."""

    def delta_rule(self, x: Array, weights: RuleWeights, recurrence: RecurrentState, out: Array) -> None:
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
        self,
        x: Array,
        weights: ExpertWeights,
        expert_batch: ExpertBatch,
        inner: Array,
        mixed: Array,
        results: Array,
    ) -> None:
        """Pass each pair's row of `x` through its expert, into the pair's row of `results`.

        `inner` and `mixed` are working memory with a row for each of the wave's pairs.
        """

    def combine(self, results: Array, shares: Array, out: Array) -> None:
        """Sum each token's rows of `results` by its `shares`, in order. A row with no share is not read."""

    def join_mxfp4(self, scales: Array, quants: Array, out: Array) -> None:
        """Make MXFP4 blocks from their two parts, where a byte of quants holds neighbours. Only in RAM.

        All are flat bytes. `out` may overlap the others, if it starts `len(scales)` or more before `quants`.
        """
