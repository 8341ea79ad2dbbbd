"""The block formats as data: where each bit of each weight lies. Kernels generate their decoders from this.

weight = factor * scale * (codebook[quant] - zero) - min_factor * minimum
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from offload.spec.tensors import MXFP4, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format


class Bits(NamedTuple):
    """`width` bits from bit `shift` of a block's byte `offset`, which become the bits from `to` up."""

    offset: int
    shift: int
    width: int
    to: int = 0

    @property
    def mask(self) -> int:
        """Of the bits once they are in place."""
        return ((1 << self.width) - 1) << self.to


Field = Callable[[int], tuple[Bits, ...]]  # from the index of a weight, or of a group, in its block


@dataclass(frozen=True)
class BlockLayout:
    group_size: int  # weights that share a scale
    quant: Field
    factor_offset: int  # of a float16
    zero: int = 0
    signed_quants: bool = False  # two's complement: flipping the top bit gives `quant`
    scale: Field | None = None
    signed_scales: bool = False
    minimum: Field | None = None
    min_factor_offset: int = 0
    codebook: tuple[int, ...] = ()  # without one, a quant stands for itself
    exponent_bias: int | None = None  # with one, the factor is a byte `e` that means 2 ** (e - bias)

    @property
    def quant_width(self) -> int:
        """After the codebook."""
        return max(self.codebook).bit_length() if self.codebook else sum(b.width for b in self.quant(0))


def _nibble(offset: int, index: int, run: int) -> Bits:
    """`run` bytes hold `run` weights in their low halves and the next `run` in their high halves."""
    return Bits(offset + index // (2 * run) * run + index % run, index // run % 2 * 4, 4)


def _six_bits(kind: int) -> Field:
    """Twelve bytes hold eight scales (kind 0) and eight minimums (kind 1)."""

    def field(group: int) -> tuple[Bits, ...]:
        home = 4 + 4 * kind + group % 4
        return (Bits(home, 0, 6),) if group < 4 else (Bits(8 + group, 4 * kind, 4), Bits(home, 6, 2, to=4))

    return field


def _with_minimums(quant: Field) -> BlockLayout:
    return BlockLayout(32, quant, 0, scale=_six_bits(0), minimum=_six_bits(1), min_factor_offset=2)


LAYOUTS: dict[Format, BlockLayout] = {
    Q8_0: BlockLayout(32, lambda i: (Bits(2 + i, 0, 8),), 0, zero=128, signed_quants=True),
    Q4_0: BlockLayout(32, lambda i: (_nibble(2, i, 16),), 0, zero=8),
    Q5_0: BlockLayout(32, lambda i: (_nibble(6, i, 16), Bits(2 + i // 8, i % 8, 1, to=4)), 0, zero=16),
    Q4_K: _with_minimums(lambda i: (_nibble(16, i, 32),)),
    Q5_K: _with_minimums(lambda i: (_nibble(48, i, 32), Bits(16 + i % 32, i // 32, 1, to=4))),
    Q6_K: BlockLayout(
        16,
        lambda i: (_nibble(0, i, 64), Bits(128 + i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2, to=4)),
        208,
        zero=32,
        scale=lambda group: (Bits(192 + group, 0, 8),),
        signed_scales=True,
    ),
    MXFP4: BlockLayout(
        32,
        lambda i: (_nibble(1, i, 16),),
        0,
        zero=12,
        codebook=tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)),
        exponent_bias=128,
    ),
}
