"""The parts of a block drafter, which guesses at several positions in one pass."""

from dataclasses import dataclass

from offload.layers.base import Unit
from offload.layers.head import HeadBlock
from offload.ops.linear import Linear, Norm, Widths
from offload.quant.formats import TensorInfo


@dataclass(frozen=True, eq=False)
class DFlashInput(Unit):
    """A block is the last token, then masks. It attends over a summary of each earlier token's taps."""

    block_tokens: int
    mask_id: int
    linear: Linear  # of the taps side by side
    norm: Norm

    @property
    def widths(self) -> Widths:
        return [("inner", self.linear.num_inputs)]


@dataclass(frozen=True, eq=False)
class Selector(HeadBlock):
    """Follows the head, and makes a position's likeliest tokens depend on the token before.

    Each one's logit gains the sum of predecessors[token before] * this block's result * successors[token].
    """

    num_candidates: int
    predecessors: TensorInfo
    successors: TensorInfo
