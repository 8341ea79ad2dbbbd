"""The result of a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

from offload.layers.model import ModelSpec


@dataclass(frozen=True, eq=False)
class Logits(Sequence[np.ndarray]):
    """A row for each output, put together only if it is asked for. They last until the next sweep."""

    spec: ModelSpec
    blocks: Sequence[np.ndarray]  # for each block of the LM head: [outputs, the block's tokens]

    def __len__(self) -> int:
        return len(self.blocks[0])

    @overload
    def __getitem__(self, rows: int) -> np.ndarray: ...

    @overload
    def __getitem__(self, rows: slice) -> "Logits": ...

    def __getitem__(self, rows: int | slice) -> "np.ndarray | Logits":
        blocks = [block[rows] for block in self.blocks]
        if isinstance(rows, slice):
            return Logits(self.spec, blocks)
        logits = np.concatenate(blocks)
        if self.spec.logit_gain != 1:
            logits *= self.spec.logit_gain
        if cap := self.spec.logit_cap:
            logits /= cap
            np.tanh(logits, out=logits)
            logits *= cap
        return logits
