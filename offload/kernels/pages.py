"""A layer's pages, taken apart by token. `PageLayout` describes them."""

from typing import NamedTuple

from offload.device import Array
from offload.spec.pages import PAGE_TOKENS, SCALE_NBYTES, PageLayout


class PageViews(NamedTuple):
    """Bytes, as [page, token, head, ..., bytes that lie together]. Scales are empty unless compressed."""

    keys: Array
    values: Array
    index: Array
    key_scales: Array
    value_scales: Array

    @classmethod
    def of(cls, layout: PageLayout, pages: Array) -> "PageViews":
        def panels(span: slice, nbytes: int) -> Array:
            return _split(heads[..., span], nbytes)

        def by_token(panels: Array) -> Array:
            """From [page, head, ..., bytes], in the last of which tokens follow each other."""
            tokens = _split(panels, panels.shape[-1] // PAGE_TOKENS, PAGE_TOKENS)
            for axis in range(panels.ndim - 1, 1, -1):
                tokens = tokens.swapaxes(axis, axis - 1)
            return tokens

        used = pages[:, : layout.num_kv_heads * layout.head_nbytes]
        heads, row_nbytes = _split(used, layout.head_nbytes), layout.format.nbytes(PAGE_TOKENS)
        start = PAGE_TOKENS * SCALE_NBYTES if layout.bits else 0
        keys = panels(slice(layout.value_bytes.start), layout.panel_nbytes if layout.bits else row_nbytes)
        values = panels(layout.value_bytes, layout.panel_nbytes)
        return cls(
            by_token(_split(keys[..., start:], PAGE_TOKENS) if layout.bits else keys),
            by_token(values[..., start:]),
            by_token(panels(layout.index_bytes, row_nbytes)),
            by_token(keys[..., :start]),
            by_token(values[..., :start]),
        )


def _split(array: Array, size: int, count: int | None = None) -> Array:
    """The last axis, as `count` runs of `size`."""
    return array.reshape(*array.shape[:-1], count or array.shape[-1] // size, size)
