"""The one decoder: units outside, micro-batches inside."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from offload.device import Array
from offload.kernels.site import Sites
from offload.models import attention, recurrent
from offload.models.hidden import Hidden, Keeping, Roaming
from offload.models.logits import Logits
from offload.models.mixture import Mixing
from offload.models.step import Step
from offload.models.sweep import Sweep
from offload.spec.batch import micro_batches
from offload.spec.mixers import Attention, DeltaNet, LatentAttention, NgramMemory
from offload.spec.mixture import Mixture
from offload.spec.model import ModelSpec
from offload.spec.placement import Tier
from offload.spec.units import FeedForward, HeadBlock, Merge, Projection, Unit

_MIXERS: dict[type, Callable[[Step, Any, int, Hidden], None]] = {
    Attention: attention.attention,
    LatentAttention: attention.latent_attention,
    DeltaNet: recurrent.delta_net,
    NgramMemory: recurrent.ngram_memory,
}


class Decoder:
    def __init__(self, spec: ModelSpec, sites: Sites, first_layer: int = 0) -> None:
        """Its mixers have the cache's layers from `first_layer` on."""
        self._spec, self._sites = spec, sites
        self._layers: dict[Unit, int] = {mixer: layer for layer, mixer in enumerate(spec.mixers, first_layer)}
        self._mixings = {unit: Mixing(unit, sites) for unit in spec.units if isinstance(unit, Mixture)}
        self._following = {
            unit: self._mixings[other]
            for unit, other in itertools.pairwise(self._mixings)
            if other.routing.num_experts == unit.routing.num_experts
        }

    def run(self, sweep: Sweep) -> Logits:
        """Queue all the work. The result may be read once that is done."""
        with np.errstate(all="ignore"):  # what is not finite is reported once it reaches the logits
            return Logits(self._spec, list(self._blocks(sweep)))

    def _blocks(self, sweep: Sweep) -> Iterator[np.ndarray]:
        spec, hidden, outputs = self._spec, sweep.hidden, sweep.batch.outputs
        parts = micro_batches(len(outputs), sweep.micro_batch_tokens)
        self._embed(sweep)
        for lease in sweep.leases:
            unit, step = lease.unit, Step(sweep, self._sites, lease)
            with step.site.queue.traced("compute", unit.name):
                if unit is spec.body[-1]:  # after it, only tokens whose logits are wanted matter
                    final = Roaming(self._sites, "final", parts, spec.residual_size, lease.site)
                    self._apply(
                        step, unit, Keeping(hidden, outputs.tolist(), step.site.queue, final.rows[lease.site])
                    )
                    hidden = final
                elif isinstance(unit, HeadBlock):
                    yield self._head(step, unit, hidden)
                elif unit is spec.project_out:
                    projected = Roaming(
                        self._sites, "projected", parts, spec.head[0].linear.num_inputs, lease.site
                    )
                    _project(step, unit, hidden, projected.rows[lease.site])
                    hidden = projected
                else:
                    self._apply(step, unit, hidden)
                if unit is spec.tail[0] and spec.final_norm:
                    for _, x in hidden.visit(lease.site):
                        step.normalize(x, spec.final_norm, x)

    def _apply(self, step: Step, unit: Unit, hidden: Hidden) -> None:
        """Change the hidden state in place."""
        if isinstance(unit, FeedForward):
            for first, x in hidden.visit(step.site.tier):
                mixed = step.expand(step.enter(unit.junction, first, x), unit.mlp)
                step.leave(unit.junction, first, x, mixed, unit.mlp.output)
        elif isinstance(unit, Mixture):
            self._mixture(step, unit, hidden)
        elif isinstance(unit, Projection):
            self._project_in(step, unit, hidden)
        else:
            _MIXERS[type(unit)](step, unit, self._layers[unit], hidden)

    def _mixture(self, step: Step, unit: Mixture, hidden: Hidden) -> None:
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
            if spec.project_in:
                x[:] = 0
            else:
                sweep.rows.fetch(spec.token_embedding, batch.token_ids[tokens].tolist(), rows)
                np.multiply(rows[:, None], spec.embedding_gain, out=x.reshape(len(x), spec.num_streams, -1))
            if spec.position_embedding:
                sweep.rows.fetch(spec.position_embedding, batch.positions[tokens].tolist(), rows)
                x += rows

    def _project_in(self, step: Step, unit: Projection, hidden: Hidden) -> None:
        table, host = self._spec.token_embedding, self._sites[Tier.CPU]
        for first, x in hidden.visit(step.site.tier):
            rows = host.buffer("normed", len(x), table.shape[1])
            step.sweep.rows.fetch(table, step.sweep.batch.token_ids[first : first + len(x)].tolist(), rows)
            step.linear(self._sites.bring(rows, host, step.site, "normed"), (unit.linear,), x, add=True)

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
        if isinstance(unit, Merge):
            step.enter(unit.junction, first, x, out[first : first + len(x)])
        else:
            step.linear(x, unit.linears, out[first : first + len(x)])
