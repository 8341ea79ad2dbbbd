"""TODO."""

from dataclasses import dataclass

from offload.layers.base import Unit
from offload.ops.linear import Activation, Linear, Norm, Vector, Widths
from offload.ops.recurrent import Convolution
from offload.quant.formats import TensorInfo


@dataclass(frozen=True, eq=False)
class NgramTable:
    """Rows that are found by hashing a token with those before it. It is never loaded."""

    shards: tuple[TensorInfo, ...]
    ngram_size: int  # the longest; the shortest is two
    num_rows: int  # for each token
    end_id: int  # no n-gram reaches back past it
    # The multipliers of the hash, and each lookup's modulus and first row: the numbers, or their tensors.
    constants: tuple[TensorInfo | tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class NgramMemory(Unit):
    """Adds to each stream a value from the table, as far as its key agrees with that stream."""

    table: NgramTable
    key: Linear
    value: Linear
    norm: Norm  # of one stream, without the weights that follow
    key_weight: Vector
    query_weight: Vector
    value_weight: Vector
    convolution: Convolution

    @property
    def widths(self) -> Widths:
        wide = [(name, self.convolution.width) for name in ("inner", "spare", "mixed", "gate")]
        return [("normed", self.key.num_inputs), *wide]

    @property
    def activations(self) -> list[Activation]:
        return [*super().activations, Activation.ROOT_SIGMOID]
