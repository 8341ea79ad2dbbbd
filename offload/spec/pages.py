"""The geometry of the KV cache."""

import math
from dataclasses import dataclass

from offload.sizes import ceil_div, round_up
from offload.spec.model import ModelSpec
from offload.spec.tensors import Format

PAGE_TOKENS = 32

_BLOCK_ROWS = 64  # make whole blocks of a drive, so that a page can be read or written by itself


def pages_for(num_tokens: int) -> int:
    return ceil_div(num_tokens, PAGE_TOKENS)


@dataclass(frozen=True)
class PageLayout:
    """A page holds `PAGE_TOKENS` tokens of one sequence in one layer. It has the same index in every layer.

    A head's part of a page is rows of `PAGE_TOKENS` values: first its keys, as [channel, token], then its
    values, as panels of [token, channel]. Both of attention's products then read such rows in order.
    """

    num_layers: int
    num_kv_heads: int
    head_dim: int
    format: Format

    @classmethod
    def of(cls, spec: ModelSpec, format: Format) -> "PageLayout":
        mixer = spec.layers[0][0]
        return cls(len(spec.layers), mixer.num_kv_heads, mixer.head_dim, format)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a page, in bytes: [heads, rows, bytes of a row]."""
        num_rows = round_up(self.head_dim + round_up(self.head_dim, PAGE_TOKENS), _BLOCK_ROWS)
        return self.num_kv_heads, num_rows, self.format.nbytes(PAGE_TOKENS)

    @property
    def page_nbytes(self) -> int:
        return math.prod(self.shape)

    def nbytes(self, num_tokens: int) -> int:
        """In all layers."""
        return pages_for(num_tokens) * self.page_nbytes * self.num_layers
