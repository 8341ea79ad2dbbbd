"""The units that every model has, and the way that a block joins the hidden state."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

from offload.ops.device import Tier
from offload.ops.linear import Activation, Linear, Matrix, Widths
from offload.quant.formats import TensorInfo

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Unit:
    """What is placed and moved as one: the matrices in `linears`. Its vectors are always resident."""

    name: str
    num_visits: ClassVar[int] = 1  # to the hidden state, in a sweep

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(dict.fromkeys(find(Linear, self)))

    @cached_property
    def weight_nbytes(self) -> int:
        return sum(linear.weight.nbytes for linear in self.linears)

    @property
    def widths(self) -> Widths:
        return []

    @property
    def activations(self) -> list[Activation]:
        """Those that it names, and those of its gates."""
        return list(find(Activation, self))


def find(kind: type[T], part: object) -> Iterator[T]:
    """Everything of that type among a part's fields, however deep, in their order."""
    if isinstance(part, kind):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from find(kind, item)
    elif dataclasses.is_dataclass(part) and not isinstance(part, TensorInfo):
        for field in dataclasses.fields(part):
            if field.metadata.get("own", True):
                yield from find(kind, getattr(part, field.name))


class UnitWeights(NamedTuple):
    """The use of a unit's matrices at the site that will multiply them."""

    unit: Unit
    site: Tier
    matrices: Mapping[Linear, Matrix]
