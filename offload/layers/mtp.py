"""TODO."""

from dataclasses import dataclass

from offload.layers.base import Unit
from offload.ops.linear import Linear, Norm, Vector, Widths


@dataclass(frozen=True, eq=False)
class MTPInput(Unit):
    """Makes a prediction head's input from a token's embedding and each stream of the state before it."""

    embedding_norm: Norm
    norm: Norm  # of one stream, without the weight that follows
    weight: Vector
    matrices: tuple[Linear, ...]  # one for the embedding and a stream side by side, or one for each

    @property
    def widths(self) -> Widths:
        size = self.matrices[0].num_outputs
        return [("inner", 2 * size), ("mixed", size)]
