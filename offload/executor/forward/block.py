"""What a block drafter knows of the tokens before its block: keys and values made from the model's taps."""

from collections.abc import Iterator, Mapping

from offload.executor.forward import attention
from offload.executor.forward.step import Step
from offload.executor.forward.sweep import Sweep
from offload.layers.attention import Attention
from offload.layers.base import Unit
from offload.layers.dflash import DFlashInput
from offload.layers.model import ModelSpec
from offload.memory.context import DeviceContexts
from offload.ops.batch import micro_batches
from offload.ops.device import Array, Tier


def absorb(sweep: Sweep, sites: DeviceContexts, spec: ModelSpec, layers: Mapping[Unit, int]) -> None:
    """Every layer takes the same summaries. With several micro-batches, they wait in the first tap's rows."""
    unit, host, taps = spec.project_in, sites[Tier.CPU], sweep.taps.rows
    assert isinstance(unit, DFlashInput)
    step = Step(sweep, sites, sweep.resident[unit])
    parts = micro_batches(len(sweep.batch), sweep.micro_batch_tokens)
    for tokens in parts:
        rows = taps[:, tokens.start : tokens.stop]
        joined = host.buffer("inner", len(tokens), unit.linear.num_inputs)
        joined.reshape(len(tokens), len(taps), -1)[:] = rows.swapaxes(0, 1)
        summary = step.linear(sites.bring(joined, host, step.site, "inner"), unit.linears, "normed")
        step.normalize(summary, unit.norm, summary)
        if len(parts) > 1:
            rows[0] = sites.bring(summary, step.site, host, "normed")

    def fetched() -> Iterator[tuple[int, Array]]:
        for tokens in parts:
            yield tokens.start, sites.bring(taps[0, tokens.start : tokens.stop], host, step.site, "normed")

    for mixer in spec.mixers:
        assert isinstance(mixer, Attention)
        inputs = fetched() if len(parts) > 1 else [(0, summary)]
        attention.store(Step(sweep, sites, sweep.resident[mixer]), mixer, layers[mixer], inputs)
