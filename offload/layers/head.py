"""TODO."""

from dataclasses import dataclass

from offload.layers.base import Unit
from offload.ops.linear import Linear


@dataclass(frozen=True, eq=False)
class Projection(Unit):
    linear: Linear


@dataclass(frozen=True, eq=False)
class HeadBlock(Projection):
    """A block of rows of the output head."""

    first_token_id: int
