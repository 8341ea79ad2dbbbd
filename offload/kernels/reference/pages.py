"""Writing and reading the keys and values in pages, compressed or not. `PageLayout` describes them."""

import torch
from torch import Tensor
from torch.nn import functional

from offload.device import Array
from offload.kernels.pages import PageViews
from offload.kernels.reference.basics import TORCH_DTYPES, narrow, tensor
from offload.spec.pages import LEVELS, PAGE_TOKENS, REACHES, PageLayout

Places = tuple[Tensor, Tensor]  # each token's page, and its index there


class Vectors:
    """A layer's keys or its values. They come and go as float32, [token, head, channel]."""

    def __init__(self, layout: PageLayout, data: Tensor, scales: Tensor) -> None:
        self._layout, self._scales = layout, scales
        self._data = data if layout.bits else data.view(TORCH_DTYPES[layout.format])

    @classmethod
    def of(cls, layout: PageLayout, pages: Array) -> tuple["Vectors", "Vectors"]:
        views = PageViews.of(layout, tensor(pages))
        keys = cls(layout, views.keys, views.key_scales)
        return keys, cls(layout, views.values, views.value_scales) if layout.has_values else keys

    def __setitem__(self, places: Places, x: Tensor) -> None:
        shape, x = (len(x), *self._data.shape[2:]), functional.pad(x, (0, -x.shape[2] % PAGE_TOKENS))
        if bits := self._layout.bits:
            data, scales = quantize(x.unflatten(2, (-1, PAGE_TOKENS)), bits)
            self._scales[places] = scales.view(torch.uint8)
        else:
            data = narrow(x, self._data.dtype)
        self._data[places] = data.flatten(2)[..., : shape[2] * shape[3]].reshape(shape)

    def __getitem__(self, places: Places) -> Tensor:
        x = self._data[places]
        if bits := self._layout.bits:
            x = dequantize(x.flatten(3), self._scales[places].contiguous().view(torch.float16), bits)
        return x.flatten(2)[..., : self._layout.head_dim].float()


def spread(x: Tensor, layout: PageLayout) -> Tensor:
    """The Hadamard transform of a compressed cache, along the last axis. A second one undoes the first."""
    if not layout.bits:
        return x
    for step in range(layout.hadamard_order):
        a, b = x.unflatten(-1, (-1, 2, 1 << step)).unbind(-2)
        x = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return x * float(layout.hadamard_size**-0.5)


def quantize(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The bytes and the scale of each group, which is the last axis."""
    most, least = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    extreme = torch.where(most >= -least, most, least)
    y = groups / extreme.masked_fill(extreme == 0, 1)
    tries = torch.stack([y * reach for reach in REACHES[bits]])
    if bits == 8:
        levels = tries[0].round()
        data = levels.to(torch.int8).view(torch.uint8)
    else:
        table = _levels(y)
        codes = torch.bucketize(tries, (table[:-1] + table[1:]) / 2)
        fits = (table[codes] * y).sum(-1, keepdim=True).square() / table[codes].square().sum(-1, keepdim=True)
        codes = codes.gather(0, fits.argmax(0).expand_as(y)[None])[0]
        levels, (low, high) = table[codes], codes.chunk(2, -1)
        data = (low | high << 4).to(torch.uint8)
    overlap = (y * levels).sum(-1, keepdim=True).clamp(min=1)  # only zeros have less
    return data.contiguous(), narrow(extreme * y.square().sum(-1, keepdim=True) / overlap, torch.float16)


def dequantize(data: Tensor, scales: Tensor, bits: int) -> Tensor:
    scales = scales.float()
    if bits == 8:
        return data.view(torch.int8) * scales
    return _levels(scales)[torch.cat([data & 15, data >> 4], dim=-1).long()] * scales


def _levels(like: Tensor) -> Tensor:
    """Made where they are used: an upload would wait for the GPU."""
    return torch.stack([like.new_full((), level) for level in LEVELS])
