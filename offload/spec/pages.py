"""The geometry of the KV cache."""

import math
from dataclasses import dataclass

from offload.sizes import ceil_div, round_up
from offload.spec.model import ModelSpec
from offload.spec.tensors import Format

PAGE_TOKENS = 32


@dataclass(frozen=True)
class PageLayout:
    """A page holds `PAGE_TOKENS` tokens of one sequence for every layer, so the cache grows from one end.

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
    def shape(self) -> tuple[int, int, int, int]:
        """Of a page, in bytes: [layers, heads, rows, bytes of a row]."""
        num_rows = self.head_dim + round_up(self.head_dim, PAGE_TOKENS)
        return self.num_layers, self.num_kv_heads, num_rows, self.format.nbytes(PAGE_TOKENS)

    @property
    def page_nbytes(self) -> int:
        return math.prod(self.shape)

    def nbytes(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, PAGE_TOKENS) * self.page_nbytes
