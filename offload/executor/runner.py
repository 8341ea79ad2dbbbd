"""One sweep: from a batch to its logits."""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from offload.executor.forward.decoder import Decoder
from offload.executor.forward.hidden import Hidden, HiddenBuffer
from offload.executor.forward.sweep import Sweep
from offload.executor.logits import Logits
from offload.executor.machine import Machine, Parts
from offload.layers.base import Unit, UnitWeights
from offload.memory.activations import ActivationStore, AuxHiddenStates
from offload.memory.context import DeviceContexts
from offload.memory.embeddings import EmbeddingReader
from offload.memory.experts import ExpertCache
from offload.memory.kv_cache import KVCache
from offload.memory.kv_layout import KVCapacity
from offload.memory.kv_manager import KVCacheManager
from offload.memory.placement import ComputePlacement
from offload.memory.weights import WeightStore
from offload.ops.batch import Batch, Segment, micro_batches
from offload.ops.device import Tier
from offload.planner.cost import CostModel
from offload.planner.hardware import Hardware
from offload.planner.plan import Plan
from offload.planner.work import ONE_TOKEN, BatchShape

GPU, CPU, DISK = Tier


class SweepCancelled(Exception):
    """Nobody wants the rest of this sweep."""


class Runner:
    """Lays the plan out in one arena for each tier. Weights at home in RAM start loading at once."""

    def __init__(
        self, plan: Plan, hardware: Hardware, machine: Machine, host: "Runner | None" = None
    ) -> None:
        """A draft model's arenas lie inside those of its `host`."""
        self.plan, self._hardware, self._machine = plan, hardware, machine
        self._sweep_name = "draft" if host else "sweep"  # in a trace
        self._devices, self._tiers = machine.devices, machine.open_tiers(plan, host._parts if host else None)
        parts = {
            tier: {name: self._tiers.arenas[tier][span.start : span.stop] for name, span in ledger.items()}
            for tier, ledger in plan.ledgers.items()
        }
        self._parts: Parts = parts
        self._sites = DeviceContexts(
            {
                tier: machine.open_site(tier, plan.spec, self._tiers.arenas[tier], parts)
                for tier in self._devices
            }
        )
        spec, kernels = plan.spec, machine.kernels[CPU]
        self.embeddings = EmbeddingReader(machine.reader, kernels, parts[CPU]["rows"])
        self.embeddings.load_vectors(spec, self._sites[CPU].floats["vectors"])
        self._decoder = Decoder(spec, self._sites)
        self._draft_head = spec.draft_head and Decoder(
            spec.draft_head.spec, self._sites, spec.draft_head_layers.start
        )
        tables = KVCacheManager(plan.layout, plan.placer.max_capacity, plan.tuning.sweep_tokens)
        self.kv_manager = tables
        self.kv_cache = KVCache(plan.layout, tables, self._tiers, self._sites, parts[CPU]["inner"])
        self._taps = AuxHiddenStates(spec, tables, self._sites[CPU].floats["taps"], plan.tuning.sweep_tokens)
        self._weights = WeightStore(spec, self._tiers, self._sites, machine.reader, machine.reads)
        self.experts = ExpertCache(spec, self._tiers, machine.reader, machine.fetches, kernels, machine.trace)
        self._cost_models: dict[int, CostModel] = {}
        with self.working():
            if machine.gpu:
                machine.gpu.queue.copy(parts[GPU]["vectors"], parts[CPU]["vectors"])
            self._arrange()

    @property
    def nbytes_read(self) -> int:
        return self._machine.reader.nbytes_read + self._machine.spills.nbytes_read

    @property
    def costs(self) -> CostModel:
        return self.costs_of(self.plan)

    @property
    def reproducible_costs(self) -> CostModel:
        return self.costs_of(self.plan.reproducible)

    def costs_of(self, plan: Plan) -> CostModel:
        """With its placement for the pages now in use."""
        placement = plan.place(*map(min, self.kv_manager.used_capacity, plan.placer.max_capacity))
        known = self._cost_models.get(id(plan))  # which keeps that plan alive
        if not known or known.placement is not placement:
            known = self._cost_models[id(plan)] = CostModel(plan, self._hardware, placement)
        return known

    def evict_draft(self) -> None:
        """Its runner must not be used again. The weights are laid out anew before the next sweep."""
        self.plan = self.plan.without_draft

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around all use of the stores. After an error, no queue touches their memory."""
        for tier, kernels in self._machine.kernels.items():  # which a draft model uses too
            kernels.use_scratch(self._parts[tier]["scratch"])
        with self._machine.gpu.active() if self._machine.gpu else contextlib.nullcontext():
            try:
                yield
            except BaseException:
                self._tiers.drain()
                raise

    def slowdown(self, smaller: KVCapacity, larger: KVCapacity) -> float:
        """Of decoding, with the larger cache. Infinite if that would put more of it on disk."""
        if smaller == larger:
            return 1.0
        before, after = (
            CostModel(self.plan, self._hardware, self.plan.placer.place(each)) for each in (smaller, larger)
        )
        if after.placement.cache.num_layers(DISK) > before.placement.cache.num_layers(DISK):
            return math.inf
        return after.cost(ONE_TOKEN).seconds / before.cost(ONE_TOKEN).seconds

    def copy_on_write(self, sequence: Hashable) -> None:
        """Give it a last page that it may write to."""
        if self.kv_manager[sequence].shares_last_page:
            with self.working():
                if moves := self.kv_manager.copy_on_write_moves(sequence):
                    self._arrange()
                self.kv_cache.copy_on_write(sequence, moves)

    def compact(self) -> None:
        """Close the holes in the cache, if they take the room of weights."""
        tables = self.kv_manager
        if self.kv_cache.intact and self.plan.round_up_capacity(
            tables.compacted_capacity()
        ) != self.plan.round_up_capacity(tables.used_capacity):
            with self.working():
                self.kv_cache.compact()

    def prepare(self, timeout_s: float) -> tuple[int, int] | None:
        """Give the weights what the KV cache leaves. While they are loading, return bytes read and in all."""
        with self.working():
            self._arrange()
            deadline = time.monotonic() + timeout_s
            if self._weights.settle(deadline) and self.experts.settle(deadline):
                return None
            done, total = map(sum, zip(self._weights.progress, self.experts.progress, strict=True))
            return done, total

    def run(self, whole: Batch, abandoned: Callable[[], bool] = lambda: False, num_done: int = 0) -> Logits:
        """The logits of each output. The sequences' pages must be grown; nothing is committed.

        The first `num_done` tokens of a tree were in the sweep before, and the cache has not moved since.
        """
        self.kv_manager.begin_sweep(whole)
        self._taps.begin(whole)
        while self.prepare(timeout_s=0.1):
            if abandoned():
                raise SweepCancelled
        batch, route = whole.after(num_done), self.costs.compute_placement(BatchShape.of(whole))
        size = self.plan.micro_batch_tokens(route)
        with self.working(), self._machine.trace.span("sweep", self._sweep_name, tokens=len(batch)):
            cache = self.kv_cache.sweep(whole, route.attention, num_done=num_done)
            hidden, leases = self._hidden(len(batch), size, route), self._leases(route, abandoned)
            sweep = Sweep(batch, size, hidden, cache, leases, *self._stores)
            with self.experts.sweep(len(batch), route.weights):
                logits = self._decoder.run(sweep)
            if self._draft_head and self.plan.spec.aux_units:
                cache.finish()  # the GPU may still be sending the taps
                self._draft_head.absorb(sweep._replace(micro_batch_tokens=self._sidecar_tokens))
            cache.finish()
        return logits

    @property
    def max_draft_tokens(self) -> int:
        """In one pass through the sidecar."""
        return min(self._sidecar_tokens, self.plan.max_outputs)

    def draft(self, segment: Segment, num_done: int) -> Logits:
        """The sidecar's logits for a tree, whose first `num_done` tokens have been through it already."""
        assert self._draft_head
        whole, spec, site = Batch.pack([segment]), self.plan.spec, self.plan.request.draft_head_tier
        self.kv_manager.begin_sweep(whole)
        while self.prepare(timeout_s=1):
            pass
        batch, resident = whole.after(num_done), self._weights.resident
        with self.working(), self._machine.trace.span("sweep", "draft", tokens=len(batch)):
            cache = self.kv_cache.sweep(whole, CPU, spec.draft_head_layers, num_done)
            hidden = HiddenBuffer(self._sites, "hidden", [range(len(batch))], spec.residual_size, CPU)
            leases = (resident[unit] for unit in spec.draft_units)
            sweep = Sweep(batch, self.max_draft_tokens, hidden, cache, leases, *self._stores)
            with self.experts.sweep(len(batch), site):
                logits = self._draft_head.run(sweep)
            cache.finish()
        return logits

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        with self.working():
            self._taps.commit(sequence, path)
            self.kv_cache.commit(sequence, path)

    @property
    def _sidecar_tokens(self) -> int:
        return self.plan.micro_batch_tokens(ComputePlacement(self.plan.request.draft_head_tier, CPU))

    @property
    def _stores(self) -> tuple[Mapping[Unit, UnitWeights], ExpertCache, EmbeddingReader, AuxHiddenStates]:
        return self._weights.resident, self.experts, self.embeddings, self._taps

    def _arrange(self) -> None:
        placement = self.costs.placement
        self._weights.arrange(placement.weights)
        self.experts.arrange(placement.experts)
        self.kv_cache.arrange(placement.cache)
        self._weights.start()

    def _hidden(self, num_tokens: int, micro_batch_tokens: int, route: ComputePlacement) -> Hidden:
        spec, ledgers = self.plan.spec, self.plan.ledgers
        parts = micro_batches(num_tokens, micro_batch_tokens)
        if len(parts) == 1:
            return HiddenBuffer(self._sites, "hidden", parts, spec.residual_size, CPU)
        weights = self.costs.placement.weights
        visitors = (unit for unit in spec.body for _ in range(unit.num_visits))
        sites = [GPU if weights.tier(unit) is GPU else route.weights for unit in visitors]
        return ActivationStore(
            self._tiers,
            starts={tier: ledger["activations"].start for tier, ledger in ledgers.items()},
            rings={tier: ledgers[tier]["hidden"] for tier in self._devices},
            floats={tier: device.floats for tier, device in self._devices.items()},
            split=self.plan.tuning.activations,
            micro_batches=parts,
            width=spec.residual_size,
            itinerary=[CPU, *sites],
        )

    def _leases(self, route: ComputePlacement, abandoned: Callable[[], bool]) -> Iterator[UnitWeights]:
        for lease in self._weights.sweep(route.weights):
            if abandoned():
                raise SweepCancelled
            yield lease
