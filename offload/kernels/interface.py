"""What the decoder asks of a set of kernels. Activations are contiguous float32, one token a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from offload.device import Array
from offload.spec.batch import Batch, Indices
from offload.spec.model import Activation, Attention, Linear, Norm, Unit
from offload.spec.pages import PageLayout
from offload.spec.tensors import Format


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer in memory, still encoded."""

    spec: Linear
    data: Array  # bytes: [stored rows, bytes of a row]
    bias: Array | None


class Lease(NamedTuple):
    """The use of a unit's matrices, in the order of `Unit.linears`."""

    unit: Unit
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


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """A batch with the pages that it reads and writes."""

    batch: Batch
    layout: PageLayout
    pages: Array  # bytes: [pages, *layout.shape]
    tables: Indices  # [segments, pages of the longest]: each sequence's pages in order


class Kernels(Protocol):
    peak_ops_per_s: float  # a generous figure, for sizing prefill chunks

    def use_scratch(self, scratch: Array) -> None:
        """Take the bytes that the plan has set aside for the kernels' own use."""

    def decode(self, data: Array, format: Format, out: Array) -> None:
        """Rows of encoded weights to float32, exactly."""

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        """`out` may be `x`."""

    def linear(
        self, x: Array, matrices: Sequence[Matrix], out: Array, *, column: int = 0, accumulate: bool = False
    ) -> None:
        """Write (or add) each matrix's product with `x` to `out`, side by side from `column` on."""

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        """If `x` is twice as wide as `out`, its activated first half is multiplied by its second."""

    def attend(
        self, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array
    ) -> None:
        """Store the keys and values of the batch's tokens from `first` on, then attend. Overwrites `qkv`.

        The tokens before `first` have been through this layer already.
        """

    def move_slot(self, layout: PageLayout, pages: Array, source: int, target: int) -> None:
        """Copy one token's keys and values in every layer. A slot here is `page * PAGE_TOKENS + index`."""
