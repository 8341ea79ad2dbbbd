"""The one decoder: units outside, micro-batches inside."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from offload.executor.forward import attention, block, fusion, recurrent
from offload.executor.forward.hidden import Hidden, HiddenBuffer, Watched, keeper
from offload.executor.forward.mixture import Mixing
from offload.executor.forward.step import Step
from offload.executor.forward.sweep import Sweep
from offload.executor.logits import Logits
from offload.layers.attention import Attention
from offload.layers.base import Unit
from offload.layers.deltanet import DeltaNet
from offload.layers.dflash import DFlashInput
from offload.layers.head import HeadBlock
from offload.layers.mla import MLA
from offload.layers.mlp import FeedForward
from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.layers.mtp import MTPInput
from offload.layers.ngram_memory import NgramMemory
from offload.layers.residual import StreamMerge
from offload.memory.context import DeviceContexts
from offload.ops.batch import micro_batches
from offload.ops.device import Array, Tier

_MIXERS: dict[type, Callable[[Step, Any, int, Hidden], None]] = {
    Attention: attention.attention,
    MLA: attention.latent_attention,
    DeltaNet: recurrent.delta_net,
    NgramMemory: recurrent.ngram_memory,
}
# By the type of a sidecar's input unit. Each is given the sidecar's spec and its mixers' layers of the cache.
_ABSORBERS: dict[type, Callable[[Sweep, DeviceContexts, ModelSpec, Mapping[Unit, int]], None]] = {
    MTPInput: fusion.absorb,
    DFlashInput: block.absorb,
}


class Decoder:
    def __init__(self, spec: ModelSpec, sites: DeviceContexts, first_layer: int = 0) -> None:
        """Its mixers have the cache's layers from `first_layer` on."""
        self._spec, self._sites = spec, sites
        self._layers: dict[Unit, int] = {mixer: layer for layer, mixer in enumerate(spec.mixers, first_layer)}
        self._mixings = {unit: Mixing(unit, sites) for unit in spec.units if isinstance(unit, MoE)}
        self._following = {
            unit: self._mixings[other]
            for unit, other in itertools.pairwise(self._mixings)
            if other.routing.num_experts == unit.routing.num_experts
        }

    def run(self, sweep: Sweep) -> Logits:
        """Queue all the work. The result may be read once that is done."""
        with np.errstate(all="ignore"):  # what is not finite is reported once it reaches the logits
            return Logits(self._spec, list(self._blocks(sweep)))

    def absorb(self, sweep: Sweep) -> None:
        """As a sidecar, store keys and values for every token that the model has just run, from its taps."""
        with np.errstate(all="ignore"):
            _ABSORBERS[type(self._spec.project_in)](sweep, self._sites, self._spec, self._layers)

    def _blocks(self, sweep: Sweep) -> Iterator[np.ndarray]:
        spec, hidden, outputs = self._spec, sweep.hidden, sweep.batch.outputs
        parts = micro_batches(len(outputs), sweep.micro_batch_tokens)
        self._embed(sweep)
        for lease in sweep.leases:
            unit, step = lease.unit, Step(sweep, self._sites, lease)
            with step.site.queue.traced("compute", unit.name):
                if unit is spec.body[-1]:  # after it, only tokens whose logits are wanted matter
                    final = HiddenBuffer(self._sites, "final", parts, spec.residual_size, lease.site)
                    keep = keeper(outputs.tolist(), step.site.queue, final.rows[lease.site])
                    self._apply(step, unit, Watched(hidden, unit.num_visits, keep))
                    hidden = final
                elif isinstance(unit, HeadBlock):
                    yield self._head(step, unit, hidden)
                elif unit is spec.project_out:
                    projected = HiddenBuffer(
                        self._sites, "projected", parts, spec.head[0].linear.num_inputs, lease.site
                    )
                    _project(step, unit, hidden, projected.rows[lease.site])
                    hidden = projected
                else:
                    self._apply(step, unit, hidden)
                if unit is spec.layers[-1][-1] and spec.final_norm:
                    for _, x in hidden.visit(lease.site):
                        step.normalize(x, spec.final_norm, x)

    def _apply(self, step: Step, unit: Unit, hidden: Hidden) -> None:
        """Change the hidden state in place."""
        if unit in self._spec.aux_units:
            hidden = Watched(hidden, unit.num_visits, functools.partial(self._tap, step, unit))
        if isinstance(unit, FeedForward):
            for first, x in hidden.visit(step.site.tier):
                mixed = step.expand(step.enter(unit.residual, first, x), unit.mlp)
                step.leave(unit.residual, first, x, mixed, unit.mlp.output)
        elif isinstance(unit, MoE):
            self._mixture(step, unit, hidden)
        elif unit in self._layers:
            _MIXERS[type(unit)](step, unit, self._layers[unit], hidden)
        elif not isinstance(unit, DFlashInput):  # which only absorbs
            self._project_in(step, unit, hidden)

    def _tap(self, step: Step, unit: Unit, first: int, x: Array) -> None:
        spec, first = self._spec, first + step.sweep.num_done
        if unit is spec.layers[-1][-1] and spec.final_norm:
            x = step.normalize(x, spec.final_norm, "normed")
        for rows, tapped in zip(step.sweep.taps.rows, spec.aux_units, strict=True):
            if tapped is unit:
                step.site.queue.copy(rows[first : first + len(x)], x)

    def _mixture(self, step: Step, unit: MoE, hidden: Hidden) -> None:
        batch, last, following = step.sweep.batch, self._spec.tail[0], self._following.get(unit)
        if following and following.unit is last and len(batch.outputs) < len(batch):
            following = None
        if num_tokens := len(batch.outputs if unit is last else batch):
            self._mixings[unit].run(step, hidden, num_tokens, following)

    def _embed(self, sweep: Sweep) -> None:
        """The tokens' own embeddings are left to `project_in`, if there is one."""
        spec, batch, host = self._spec, sweep.batch, self._sites[Tier.CPU]
        for first, x in sweep.hidden.visit(Tier.CPU):
            tokens, rows = slice(first, first + len(x)), host.buffer("normed", len(x), spec.hidden_size)
            if isinstance(spec.project_in, MTPInput):
                sweep.taps.preceding(sweep.cache.batch, first + sweep.num_done, x)
            elif spec.project_in and not isinstance(spec.project_in, DFlashInput):
                x[:] = 0
            else:
                sweep.rows.fetch(spec.token_embedding, batch.token_ids[tokens].tolist(), rows)
                np.multiply(rows[:, None], spec.embedding_gain, out=x.reshape(len(x), spec.num_streams, -1))
            if spec.position_embedding:
                sweep.rows.fetch(spec.position_embedding, batch.positions[tokens].tolist(), rows)
                x += rows

    def _project_in(self, step: Step, unit: Unit, hidden: Hidden) -> None:
        for first, x in hidden.visit(step.site.tier):
            embedded = step.embedded(self._spec.token_embedding, first, len(x))
            if isinstance(unit, MTPInput):
                fusion.fuse(step, unit, embedded, x)
            else:
                step.linear(embedded, unit.linears, x, add=True)

    def _head(self, step: Step, unit: HeadBlock, hidden: Hidden) -> np.ndarray:
        """Each block's logits lie together in RAM, so that those from the GPU come in one copy."""
        num_rows, width = len(step.sweep.batch.outputs), unit.linear.num_outputs
        block: np.ndarray = self._sites[Tier.CPU].floats["logits"][num_rows * unit.first_token_id :]
        block = block[: num_rows * width].reshape(num_rows, width)
        if step.site.tier is Tier.CPU:
            _project(step, unit, hidden, block)
        elif num_rows:
            _project(step, unit, hidden, logits := step.buffer("logits", num_rows, width))
            step.site.queue.copy(block, logits)
        return block


def _project(step: Step, unit: Unit, hidden: Hidden, out: Array) -> None:
    for first, x in hidden.visit(step.site.tier):
        if isinstance(unit, StreamMerge):
            step.enter(unit.residual, first, x, out[first : first + len(x)])
        else:
            step.linear(x, unit.linears, out[first : first + len(x)])
