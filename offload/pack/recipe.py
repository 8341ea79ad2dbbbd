"""Which tensors a level of compression quantizes, and to which formats. It goes by what each one does.

Whatever is not named here stays as it is: every vector, the position embedding, and the small matrices that
choose or gate, which are routers, indexers, a shared expert's gate and the delta rule's rates.
"""

from collections.abc import Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from offload.sizes import ceil_div
from offload.spec.mixers import Attention, DeltaNet, LatentAttention, NgramMemory
from offload.spec.mixture import Mixture
from offload.spec.model import ModelSpec
from offload.spec.parts import Linear, Norm, Vector
from offload.spec.tensors import Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format
from offload.spec.units import Block, FeedForward, Fusion, Mlp, Streams, Unit, find


class _Need(IntEnum):
    """For precision. A step is worth its bit where an error costs about four times as much."""

    USUAL = auto()
    MORE = auto()
    MOST = auto()
    FULL = auto()


USUAL, MORE, MOST, FULL = _Need

# The first format whose blocks divide a tensor's rows.
_FOUR, _FIVE, _SIX, _EIGHT = (Q4_K, Q5_0), (Q5_K, Q5_0), (Q6_K, Q8_0), (Q8_0,)
LEVELS: dict[str, dict[_Need, tuple[Format, ...]]] = {
    "q8": dict.fromkeys(_Need, _EIGHT),
    "q6": {USUAL: _SIX, MORE: _SIX, MOST: _EIGHT, FULL: _EIGHT},
    "q4": {USUAL: _FOUR, MORE: _FIVE, MOST: _SIX, FULL: _EIGHT},
}


class _Use(NamedTuple):
    linear: Linear
    need: _Need
    norm: Norm | None = None  # whose result it multiplies
    names: tuple[str, ...] = ()  # of an expert's matrix: the tensors that hold every expert's


def choose_formats(spec: ModelSpec, level: str) -> dict[str, Format]:
    """By stored name, for only the tensors that are to be quantized. None that is in blocks already is."""
    chosen = {}
    for name, (linear, need, *_) in _uses_by_name(spec).items():
        fitting = [each for each in LEVELS[level][need] if linear.num_inputs % each.block_size == 0]
        # Kernels cannot multiply by the transpose of a matrix in blocks.
        if fitting and not linear.transposed and linear.weight.format.block_size == 1:
            chosen[name] = fitting[0]
    return chosen


def choose_importance(spec: ModelSpec) -> dict[str, Vector]:
    """By stored name, the vector whose values, once adjusted, are `Quantizer.encode`'s `importance`."""
    uses = _uses_by_name(spec).items()
    return {name: use.norm.weight for name, use in uses if use.norm and use.norm.weight}


def _uses_by_name(spec: ModelSpec) -> dict[str, _Use]:
    """A tensor with several uses, such as a tied embedding, goes by the one that needs most."""
    uses = sorted(_uses(spec), key=lambda use: use.need)
    return {name: use for use in uses for name in use.names or (use.linear.weight.name,)}


def _uses(spec: ModelSpec) -> Iterator[_Use]:
    if spec.sidecar:  # first, so that the model has the last word on what they share
        yield from _uses(spec.sidecar.spec)
    if isinstance(spec.project_in, Fusion):
        yield from (_Use(each, MOST) for each in spec.project_in.matrices)
    yield _Use(Linear(spec.token_embedding), USUAL)
    for streams in find(Streams, spec.units):
        yield from (_Use(each, FULL) for each in (streams.down, streams.up))
    # Beside experts, what every token passes through is little of the size and much of the error.
    least = MORE if spec.mixtures else USUAL
    for index, (*mixers, last) in enumerate(spec.layers):
        for mixer in mixers:
            yield from _mixer_uses(mixer, least)
        yield from _feed_forward_uses(last, least, index, len(spec.layers))
    for block in spec.head:
        yield _Use(block.linear, MOST, None if spec.project_out else spec.final_norm)


def _mixer_uses(mixer: Unit, least: _Need) -> Iterator[_Use]:
    norm = _input_norm(mixer)
    match mixer:
        case Attention(heads=heads, inputs=(*others, values)):  # one matrix may give all three
            yield from (_Use(each, least, norm) for each in others)
            yield _Use(values, MOST if others and heads.num_kv_heads < heads.num_heads else MORE, norm)
            yield _Use(mixer.output, least)
        case LatentAttention():
            if mixer.query_down:
                yield _Use(mixer.query_down, MORE, norm)
            yield _Use(mixer.query, least, mixer.query_norm or norm)
            yield _Use(mixer.latent, MOST, norm)
            if not mixer.keys.transposed:  # otherwise the values share their tensor
                yield from (_Use(each.stack, MOST) for each in (mixer.keys, mixer.values))
            yield _Use(mixer.output, least)
        case DeltaNet():
            yield _Use(mixer.inputs[0], MORE, norm)
            yield _Use(mixer.gate, least, norm)
            yield _Use(mixer.output, MORE)
        case NgramMemory():
            yield from (_Use(Linear(shard), USUAL) for shard in mixer.table.shards)
            yield from (_Use(each, MOST) for each in (mixer.key, mixer.value))


def _feed_forward_uses(block: Unit, least: _Need, index: int, num_layers: int) -> Iterator[_Use]:
    """Early layers write a few huge activations, and the last ones cancel them. Both magnify errors."""
    norm, num_after = _input_norm(block), num_layers - 1 - index
    is_outer = min(index, num_after) < ceil_div(num_layers, 8)
    needs = MORE if num_after < 2 else least, MOST if is_outer else MORE
    match block:
        case FeedForward():
            yield from _mlp_uses(block.mlp, norm, *needs)
        case Mixture(experts=experts):
            if block.shared:
                yield from _mlp_uses(block.shared, block.shared_norm or norm, *needs)
            # Only the last layer's differ, since slots of one size cannot hold experts of another.
            uses = _mlp_uses(experts.mlp, norm, USUAL if num_after else MORE, MORE)
            for use, (stored, *_) in zip(uses, experts.stored, strict=True):
                names = (stored.name.replace("*", str(n)) for n in range(block.routing.num_experts))
                yield use._replace(names=tuple(names))


def _mlp_uses(mlp: Mlp, norm: Norm | None, inputs: _Need, output: _Need) -> Iterator[_Use]:
    yield from (_Use(each, inputs, norm) for each in mlp.inputs)
    yield _Use(mlp.output, output)


def _input_norm(unit: Unit) -> Norm | None:
    return unit.junction.norm if isinstance(unit, Block) and not unit.junction.post_norm else None
