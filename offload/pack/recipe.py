"""Which tensors a level of compression quantizes, and to which formats. It goes by what each one does."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from offload.spec.mixers import Attention, DeltaNet, LatentAttention, NgramMemory
from offload.spec.mixture import Mixture
from offload.spec.model import ModelSpec
from offload.spec.parts import Linear, Norm, Vector
from offload.spec.tensors import Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format
from offload.spec.units import Block, FeedForward, HeadBlock, Mlp, Unit


class Need(Enum):
    """For precision."""

    USUAL = auto()
    MORE = auto()
    MOST = auto()
    ALL = auto()  # the tensor stays as it is


# For each need, the format for rows that are a multiple of 256, then for those that are a multiple of 32.
LEVELS: dict[str, dict[Need, tuple[Format, ...]]] = {
    "q8": dict.fromkeys((Need.USUAL, Need.MORE, Need.MOST), (Q8_0,)),
    "q6": dict.fromkeys((Need.USUAL, Need.MORE, Need.MOST), (Q6_K, Q8_0)),
    "q4": {Need.USUAL: (Q4_K, Q5_0), Need.MORE: (Q5_K, Q5_0), Need.MOST: (Q6_K, Q8_0)},
}


class _Use(NamedTuple):
    linear: Linear
    need: Need
    norm: Norm | None = None  # whose result it multiplies
    names: tuple[str, ...] = ()  # of the stored tensors, where there is one for each expert


def choose_formats(spec: ModelSpec, level: str) -> dict[str, Format]:
    """By stored name, for only the tensors that are to be quantized."""
    chosen = {}
    for name, use in _uses_by_name(spec).items():
        weight = use.linear.weight
        fitting = [
            each for each in LEVELS[level].get(use.need, ()) if weight.shape[-1] % each.block_size == 0
        ]
        if fitting and not use.linear.transposed and weight.format.block_size == 1:
            chosen[name] = fitting[0]
    return chosen


def choose_importance(spec: ModelSpec) -> dict[str, Vector]:
    """By stored name, the vector whose values, once adjusted, are `Quantizer.encode`'s `importance`."""
    return {
        name: use.norm.weight for name, use in _uses_by_name(spec).items() if use.norm and use.norm.weight
    }


def _uses_by_name(spec: ModelSpec) -> dict[str, _Use]:
    """A tensor with several uses goes by the one that needs most."""
    uses = [_Use(Linear(spec.token_embedding), Need.USUAL)]
    uses += (use for unit in spec.units for use in _uses(spec, unit))
    uses.sort(key=lambda use: use.need.value)
    return {name: use for use in uses for name in use.names or (use.linear.weight.name,)}


def _uses(spec: ModelSpec, unit: Unit) -> Iterator[_Use]:
    norm = unit.junction.norm if isinstance(unit, Block) and not unit.junction.post_norm else None
    match unit:
        case Attention():
            yield from (_Use(each, Need.USUAL, norm) for each in unit.inputs[:-1])
            yield _Use(unit.inputs[-1], Need.MORE, norm)
            yield _Use(unit.output, Need.USUAL)
        case LatentAttention():
            yield _Use(unit.query, Need.USUAL)
            yield _Use(unit.output, Need.USUAL)
        case DeltaNet():
            yield from (_Use(each, Need.MORE) for each in (unit.inputs[0], unit.gate, unit.output))
        case NgramMemory():
            yield from (_Use(Linear(shard), Need.USUAL) for shard in unit.table.shards)
        case FeedForward():
            yield from _mlp_uses(unit.mlp, norm)
        case Mixture():
            count = unit.routing.num_experts
            for use, (stored, *_) in zip(_mlp_uses(unit.experts.mlp, norm), unit.experts.stored, strict=True):
                yield use._replace(names=tuple({stored.name.replace("*", str(n)) for n in range(count)}))
        case HeadBlock():
            yield _Use(unit.linear, Need.MOST)


def _mlp_uses(mlp: Mlp, norm: Norm | None) -> Iterator[_Use]:
    yield from (_Use(each, Need.USUAL, norm) for each in mlp.inputs)
    yield _Use(mlp.output, Need.MORE)
