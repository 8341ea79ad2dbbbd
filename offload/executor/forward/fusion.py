"""The input of a prediction head: a token's embedding, fused with the final state of the token before it."""

from collections.abc import Iterator, Mapping

from offload.executor.forward import attention
from offload.executor.forward.step import Step
from offload.executor.forward.sweep import Sweep
from offload.layers.attention import Attention
from offload.layers.base import Unit
from offload.layers.mla import MLA
from offload.layers.model import ModelSpec
from offload.layers.mtp import MTPInput
from offload.memory.context import DeviceContexts
from offload.ops.batch import micro_batches
from offload.ops.device import Array, Tier


def fuse(step: Step, unit: MTPInput, embedded: Array, x: Array) -> None:
    """In place: `x` comes as the earlier tokens' states. Overwrites `embedded`."""
    (count, size), num_matrices = embedded.shape, len(unit.matrices)
    step.normalize(embedded, unit.embedding_norm, embedded)
    step.normalize(x, unit.norm, x, size)
    x *= step.site.vectors[unit.weight]
    inputs = step.buffer("inner", count, 2 * size).reshape(num_matrices, count, -1)
    for start in range(0, x.shape[1], size):
        inputs[0, :, :size] = embedded
        inputs[-1, :, -size:] = x[:, start : start + size]
        result = step.buffer("mixed", count, size)
        for index, matrix in enumerate(unit.matrices):
            step.linear(inputs[index], (matrix,), result, add=index > 0)
        x[:, start : start + size] = result


def absorb(sweep: Sweep, sites: DeviceContexts, spec: ModelSpec, layers: Mapping[Unit, int]) -> None:
    """The head has one layer, so its keys and values need nothing but the input."""
    unit, (mixer,) = spec.project_in, spec.mixers
    assert isinstance(unit, MTPInput) and isinstance(mixer, Attention | MLA)
    fusing, attending = (Step(sweep, sites, sweep.resident[each]) for each in (unit, mixer))
    host = sites[Tier.CPU]

    def inputs() -> Iterator[tuple[int, Array]]:
        for tokens in micro_batches(len(sweep.batch), sweep.micro_batch_tokens):
            x = host.buffer("hidden", len(tokens), spec.residual_size)
            sweep.taps.preceding(sweep.batch, tokens.start, x)
            x = sites.bring(x, host, fusing.site, "hidden")
            fuse(fusing, unit, fusing.embedded(spec.token_embedding, tokens.start, len(x)), x)
            yield tokens.start, attending.enter(mixer.residual, tokens.start, x)

    attention.store(attending, mixer, layers[mixer], inputs())
