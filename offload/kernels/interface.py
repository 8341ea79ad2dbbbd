"""What the decoder asks of a set of kernels. Activations are contiguous float32, one token a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from offload.device import Array, Queue
from offload.sizes import round_up
from offload.spec.batch import Batch, Indices
from offload.spec.model import Activation, Attention, Linear, Norm, Unit
from offload.spec.pages import PageLayout
from offload.spec.placement import Tier
from offload.spec.tensors import Format


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer in memory, still encoded."""

    spec: Linear
    data: Array  # bytes: [stored rows, bytes of a row]
    bias: Array | None


class Lease(NamedTuple):
    """The use of a unit's matrices at the site that will multiply them, in the order of `Unit.linears`."""

    unit: Unit
    site: Tier
    matrices: tuple[Matrix, ...]


@dataclass(frozen=True, slots=True)
class NormWeights:
    spec: Norm
    weight: Array | None
    bias: Array | None


@dataclass(frozen=True, slots=True)
class AttentionWeights:
    spec: Attention
    frequencies: Array | None  # of RoPE
    query_norm: NormWeights | None
    key_norm: NormWeights | None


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

    def uploaded(self, queue: Queue, staging: Array, target: Array) -> "Lookup":
        """Packed into `staging`, in RAM, and on its way from there to `target` in one copy."""
        stop, views = 0, []
        for indices in self:
            span = slice(stop, stop + indices.size)
            staging[span] = indices.reshape(-1)
            views.append(target[span].reshape(indices.shape))
            stop = round_up(span.stop, 4)  # a kernel is compiled anew for each alignment
        queue.copy(target[:stop], staging[:stop])
        return Lookup(*views)


class PagedBatch(NamedTuple):
    """A batch with the pages that it reads and writes in one layer."""

    batch: Batch
    layout: PageLayout
    pages: Array  # bytes: [pages, *layout.shape]
    lookup: Lookup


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

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        """If `x` is twice as wide as `out`, its activated first half is multiplied by its second."""

    def attend(
        self, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array
    ) -> None:
        """Store the keys and values of the batch's tokens from `first` on, then attend. Overwrites `qkv`.

        The tokens before `first` have been through this layer already.
        """

    def move_slot(self, layout: PageLayout, pages: Array, source: int, target: int) -> None:
        """Copy one token's keys and values. A slot here is `page * PAGE_TOKENS + index`."""
