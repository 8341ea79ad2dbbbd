"""The encodings of weights, and where an encoded tensor lies in a file."""

import math
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Format:
    """An encoding of weights: each row is a run of blocks. Names are GGUF's."""

    name: str
    block_size: int  # weights in a block
    block_nbytes: int

    def __str__(self) -> str:
        return self.name

    def nbytes(self, num_weights: int) -> int:
        return num_weights // self.block_size * self.block_nbytes


F32 = Format("F32", 1, 4)
F16 = Format("F16", 1, 2)
BF16 = Format("BF16", 1, 2)
FP8 = Format("F8_E4M3", 1, 1)  # e4m3fn, with its scales in a separate tensor
Q8_0 = Format("Q8_0", 32, 34)
Q4_0 = Format("Q4_0", 32, 18)
Q4_1 = Format("Q4_1", 32, 20)
Q5_0 = Format("Q5_0", 32, 22)
Q5_1 = Format("Q5_1", 32, 24)
Q2_K = Format("Q2_K", 256, 84)
Q3_K = Format("Q3_K", 256, 110)
Q4_K = Format("Q4_K", 256, 144)
Q5_K = Format("Q5_K", 256, 176)
Q6_K = Format("Q6_K", 256, 210)
IQ1_S = Format("IQ1_S", 256, 50)
IQ1_M = Format("IQ1_M", 256, 56)
IQ2_XXS = Format("IQ2_XXS", 256, 66)
IQ2_XS = Format("IQ2_XS", 256, 74)
IQ2_S = Format("IQ2_S", 256, 82)
IQ3_XXS = Format("IQ3_XXS", 256, 98)
IQ3_S = Format("IQ3_S", 256, 110)
IQ4_NL = Format("IQ4_NL", 32, 18)
IQ4_XS = Format("IQ4_XS", 256, 136)
MXFP4 = Format("MXFP4", 32, 17)

# The formats that kernels run. A checkpoint may list others; using such a tensor is refused.
FORMATS = {
    format.name: format
    for family in (
        (F32, F16, BF16, FP8, MXFP4),
        (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1),
        (Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
        (IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS),
    )
    for format in family
}


@dataclass(frozen=True)
class TensorInfo:
    """A row-major, contiguous tensor that lies wholly inside its file."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    format: Format

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(math.prod(self.shape))

    @property
    def row_nbytes(self) -> int:
        return self.format.nbytes(self.shape[-1])

    def rows(self, start: int, stop: int) -> "TensorInfo":
        """Return rows `start` to `stop` of a matrix, as a tensor of their own."""
        return replace(
            self, offset=self.offset + start * self.row_nbytes, shape=(stop - start, self.shape[1])
        )
