"""The cost model: a sweep takes the longest of its disk, bus and compute times, and a little more."""

import bisect
import functools
import itertools
from collections import Counter
from typing import NamedTuple

from offload.layers.base import Mixer
from offload.layers.moe import MoE
from offload.memory.placement import ComputePlacement, Placement
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Tier
from offload.ops.pages import PAGE_TOKENS
from offload.planner.hardware import Hardware
from offload.planner.plan import Plan
from offload.planner.work import ONE_TOKEN, BatchShape, ExpertWork, MatmulWork, StateWork, count_ops
from offload.sizes import ceil_div

GPU, CPU, DISK = Tier
_ByDevice = dict[Tier, float]

_WRITE_COST = 2  # bytes that a drive reads in the time that it writes one
_EVENNESS = 4  # how much more regular reads and compute are than the exponential times of a textbook queue
# One virtual drive measures anything from 0.2 to 1. Taking 1 at its word would plan no read-ahead at all.
_MAX_CONTENTION = 0.7
_MIN_TOKENS_PER_EXPERT = 64  # With fewer in a prefill chunk, dequantizing an expert outweighs its matmul.
_CHUNK_SAFETY = 1.5  # A short chunk wastes transfers, but a long one only delays the next progress report.
_MAX_DECODE_SLOWDOWN = 2  # while a prefill chunk shares the sweep
_MIXED_CHUNK_STEP = 32  # tokens


class SweepCost(NamedTuple):
    """The predicted time of one sweep, and how long each resource is busy in it."""

    seconds: float
    disk_s: float
    bus_s: float
    cpu_s: float
    gpu_s: float
    uploaded_nbytes: int  # weights only
    compute_placement: ComputePlacement

    @property
    def bottleneck(self) -> str:
        if max(self.disk_s, self.bus_s) > self.cpu_s + self.gpu_s:
            return "disk" if self.disk_s > self.bus_s else "bus"
        return "cpu" if self.cpu_s > self.gpu_s else "gpu"


class CostModel:
    """Predicts the cost of a sweep for one placement of the weights and the KV cache."""

    def __init__(self, plan: Plan, hardware: Hardware, placement: Placement) -> None:
        self.placement, self._plan, self._hardware = placement, plan, hardware
        spec = plan.spec
        counts = count_ops(spec, plan.layout)
        self._ops = counts.units
        self._on_gpu = {unit for unit in spec.units if placement.weights.tier(unit) is GPU}
        self._num_body_on_gpu = len(self._on_gpu.intersection(spec.body))
        self._matmuls = {
            (on_gpu, is_tail): MatmulWork.of(self._ops[u] for u in units if (u in self._on_gpu) == on_gpu)
            for on_gpu in (False, True)
            for is_tail, units in ((False, spec.body), (True, spec.tail))
        }
        self._weight_nbytes = placement.weights.tensor_nbytes(spec.units)
        self._body_experts, self._tail_experts = ExpertWork(spec.body), ExpertWork(spec.tail)
        self._expert_shares = placement.expert_shares(len(spec.slots))
        layers = []
        for mixer, layout, home in zip(spec.mixers, plan.layout.layers, placement.cache.homes, strict=True):
            ops = self._ops[mixer]
            layers.append((home.tier, StateWork(layout, ops.num_query_heads, ops.num_kv_launches)))
        self._kv_layers = Counter(layers)
        self._draft_kv_layers = Counter(layers[spec.draft_head_layers.start :] if spec.draft_head else ())
        self._attending = self._kv_layers - self._draft_kv_layers if spec.aux_units else self._kv_layers
        self._draft_kv_matmuls = MatmulWork.of([counts.draft_kv])
        self._candidates = self._compute_placements()
        self._crossings = functools.cache(self._count_crossings)

    def compute_placement(self, shape: BatchShape) -> ComputePlacement:
        """Return the fastest compute placement for a batch of that shape."""
        return self._candidates[0] if len(self._candidates) == 1 else self.cost(shape).compute_placement

    def cost(self, shape: BatchShape) -> SweepCost:
        """Return the cost of a sweep with the fastest compute placement."""
        return min(self._cost(shape, compute) for compute in self._candidates)

    def draft_head_s(self, num_tokens: int, context_len: float) -> float:
        """Return the time of one forward pass of the draft head."""
        hardware = self._hardware
        matmuls, experts = self._draft_head_work
        on_gpu = self._plan.request.draft_head_tier is GPU
        rates = hardware.gpu if hardware.gpu and on_gpu else hardware.cpu
        shape = BatchShape(1, num_tokens, context_len, num_outputs=0)
        busy_s, launching_s = matmuls.seconds(rates, num_tokens, MAX_CPU_TOKENS)
        expert_nbytes = experts.nbytes(num_tokens)
        read_nbytes = expert_nbytes * self._expert_shares.share(DISK)
        for (tier, layer), count in self._draft_kv_layers.items():
            if tier is DISK:
                read_nbytes += count * layer.traffic(shape)[0]
            kernel_s, call_s = layer.seconds(rates, shape, MAX_CPU_TOKENS)
            busy_s += count * kernel_s
            launching_s += count * call_s
        busy_s += experts.seconds(rates, num_tokens, MAX_CPU_TOKENS)
        busy_s += read_nbytes / hardware.disk.bytes_per_s
        if not on_gpu:
            return busy_s + launching_s
        busy_s += expert_nbytes * (1 - self._expert_shares.gpu) / hardware.bus_bytes_per_s
        return max(busy_s, launching_s)

    @functools.cached_property
    def chunk_tokens(self) -> int:
        """The size of a prefill chunk. For latency, it is just enough that compute hides the transfers."""
        if self._plan.request.policy.goal == "throughput":
            return self._plan.tuning.sweep_tokens
        cache = self.placement.cache
        return self.min_chunk_tokens(
            1, cache.capacity.num_pages * PAGE_TOKENS / 2 if cache.num_layers(DISK) else 0
        )

    @functools.cached_property
    def mixed_chunk_tokens(self) -> int:
        """The size of a prefill chunk while other sequences wait for their next token."""
        if self._plan.request.policy.goal == "throughput":
            return self.chunk_tokens
        max_s = _MAX_DECODE_SLOWDOWN * self.cost(ONE_TOKEN).seconds
        counts = [*range(_MIXED_CHUNK_STEP, self.chunk_tokens, _MIXED_CHUNK_STEP), self.chunk_tokens]
        stop = bisect.bisect(counts, max_s, lo=1, key=lambda n: self.cost(BatchShape(1, n, 0, 1)).seconds)
        return counts[stop - 1]

    def min_chunk_tokens(self, num_sequences: int, context_len: float) -> int:
        """Return the fewest tokens, in whole micro-batches, whose compute hides a sweep's transfers."""
        max_tokens = self._plan.tuning.sweep_tokens
        compute = self.compute_placement(BatchShape(num_sequences, max_tokens, context_len, 0))
        experts = self._body_experts
        to_fill_experts = _MIN_TOKENS_PER_EXPERT * experts.num_experts / experts.top_k
        min_tokens = max(to_fill_experts, num_sequences) if self._plan.spec.moe_layers else num_sequences

        def is_enough(num_tokens: int) -> bool:
            cost = self._cost(BatchShape(num_sequences, num_tokens, context_len, 0), compute)
            transfers_s = _CHUNK_SAFETY * max(cost.disk_s, cost.bus_s)
            return num_tokens >= min_tokens and cost.cpu_s + cost.gpu_s >= transfers_s

        step = self._plan.micro_batch_tokens(compute)
        counts = [*range(step, max_tokens, step), max_tokens]
        return counts[bisect.bisect_left(counts, True, hi=len(counts) - 1, key=is_enough)]

    @functools.cached_property
    def _draft_head_work(self) -> tuple[MatmulWork, ExpertWork]:
        return MatmulWork.of(self._ops[unit] for unit in self._plan.spec.draft_units), ExpertWork(
            self._plan.spec.draft_units
        )

    def _compute_placements(self) -> list[ComputePlacement]:
        """Return the compute placements that the policy allows and that would differ in practice."""
        if GPU not in self._plan.ledgers:
            return [ComputePlacement(CPU, CPU)]
        spec, policy, placement = self._plan.spec, self._plan.request.policy, self.placement
        has_units_away = len(self._on_gpu) < len(spec.units)
        for_weights, for_attention = [GPU], [GPU]
        if has_units_away and not placement.weights.rings[GPU]:
            for_weights = [CPU]  # Only the units that a draft head keeps in RAM are off the GPU.
        elif has_units_away or placement.experts[GPU].count < len(spec.slots):
            for_weights = [policy.weights_site] if policy.weights_site else [CPU, GPU]
        if placement.cache.num_layers(GPU) < len(spec.mixers):
            for_attention = [policy.attention_site] if policy.attention_site else [CPU, GPU]
        return list(itertools.starmap(ComputePlacement, itertools.product(for_weights, for_attention)))

    def _cost(self, shape: BatchShape, compute: ComputePlacement) -> SweepCost:
        plan, hardware, shares = self._plan, self._hardware, self._expert_shares
        busy, launching = self._compute_s(shape, compute)
        cpu_s = busy[CPU] + launching[CPU]
        gpu_s = max(busy[GPU], launching[GPU])  # Launches are asynchronous.

        # A layer's KV pages travel to the device that attends, and the written ones travel back.
        bus_nbytes = disk_nbytes = 0.0
        for (tier, layer), count in self._kv_layers.items():
            read, written = layer.traffic(shape)
            if tier is not GPU and compute.attention is GPU:
                bus_nbytes += count * read
            if tier is DISK:
                disk_nbytes += count * (read + _WRITE_COST * written)

        # Weights are read from disk, and are uploaded if the GPU multiplies them.
        routed = self._body_experts.nbytes(shape.num_tokens) + self._tail_experts.nbytes(shape.num_outputs)
        uploaded = 0
        if compute.weights is GPU:
            uploaded = self._weight_nbytes[CPU] + self._weight_nbytes[DISK] + round(routed * (1 - shares.gpu))
        bus_nbytes += uploaded
        streamed = self._weight_nbytes[DISK] + routed * shares.share(DISK)
        disk_nbytes += streamed * (hardware.decompression.stored_share if hardware.decompression else 1)

        # If there are several micro-batches, each travels from its home and back for every unit.
        num_micro_batches = ceil_div(shape.num_tokens, plan.micro_batch_tokens(compute))
        if num_micro_batches > 1:
            hidden_nbytes = 4 * plan.spec.residual_size * shape.num_tokens
            split = plan.tuning.activations
            num_units = len(plan.spec.body)
            on_gpu = num_units if compute.weights is GPU else self._num_body_on_gpu
            bus_nbytes += hidden_nbytes * (on_gpu * (1 - split.gpu) + (num_units - on_gpu) * split.gpu)
            disk_nbytes += hidden_nbytes * split.share(DISK) * num_units * (1 + _WRITE_COST)

        disk_s = disk_nbytes / hardware.disk.bytes_per_s
        bus_s = bus_nbytes / hardware.bus_bytes_per_s
        if zstd := hardware.decompression:  # The readers decompress on cores that would otherwise multiply.
            core_s = streamed / zstd.core_bytes_per_s
            disk_s = max(disk_s, core_s / zstd.num_threads)
            cpu_s += core_s / zstd.num_cores if compute.weights is CPU else 0
        num_crossings, num_floats = self._crossings(compute)
        cpu_s += num_micro_batches * num_crossings * hardware.bus_latency_s
        cpu_s += 4 * shape.num_tokens * num_floats / hardware.bus_bytes_per_s
        if compute.weights is CPU:  # Uploads and the CPU's matmuls share RAM's bandwidth.
            cpu_s += bus_nbytes / hardware.cpu.memory_bytes_per_s

        after_disk_s = _pipelined_s(bus_s, cpu_s + gpu_s, self._ring_depth(GPU))
        seconds = _pipelined_s(disk_s, after_disk_s, self._ring_depth(CPU))
        contended_s = min(disk_s, max(cpu_s, bus_s))  # Reads write to the RAM that the CPU and uploads read.
        seconds += min(hardware.disk.contention, _MAX_CONTENTION) * contended_s
        seconds = min(seconds, disk_s + bus_s + cpu_s + gpu_s)
        return SweepCost(seconds, disk_s, bus_s, cpu_s, gpu_s, uploaded, compute)

    def _compute_s(self, shape: BatchShape, compute: ComputePlacement) -> tuple[_ByDevice, _ByDevice]:
        """Return the time that each device spends in kernels, and the time spent launching them."""
        busy, launching = {CPU: 0.0, GPU: 0.0}, {CPU: 0.0, GPU: 0.0}
        rates = {CPU: self._hardware.cpu, GPU: self._hardware.gpu or self._hardware.cpu}
        micro_batch = self._plan.micro_batch_tokens(compute)
        for (on_gpu, is_tail), matmuls in self._matmuls.items():
            device = GPU if on_gpu else compute.weights
            num_tokens = shape.num_outputs if is_tail else shape.num_tokens
            kernel_s, call_s = matmuls.seconds(rates[device], num_tokens, micro_batch)
            busy[device] += kernel_s
            launching[device] += call_s
        cached = self._expert_shares.gpu
        for experts, count in (self._body_experts, shape.num_tokens), (self._tail_experts, shape.num_outputs):
            for device, share in (GPU, cached), (compute.weights, 1 - cached):
                busy[device] += share * experts.seconds(rates[device], count, MAX_CPU_TOKENS)
            if compute.weights is GPU:
                launching[GPU] += (1 - cached) * experts.num_copies(count) * rates[GPU].call_s
        device = self._plan.request.draft_head_tier
        kernel_s, call_s = self._draft_kv_matmuls.seconds(rates[device], shape.num_tokens, micro_batch)
        busy[device] += kernel_s
        launching[device] += call_s
        for (tier, layer), count in self._attending.items():
            device = GPU if tier is GPU else compute.attention
            kernel_s, call_s = layer.seconds(rates[device], shape, micro_batch)
            busy[device] += count * kernel_s
            launching[device] += count * call_s
        return busy, launching

    def _count_crossings(self, compute: ComputePlacement) -> tuple[int, int]:
        """Return how often a micro-batch changes device, and a token's floats that cross inside blocks."""
        count = num_floats = 0
        previous = CPU
        kv_homes = iter(self.placement.cache.homes)
        cached = self._expert_shares.gpu
        for unit in self._plan.spec.units:
            device = GPU if unit in self._on_gpu else compute.weights
            if device is not previous:
                count += 1
            previous = device
            if isinstance(unit, Mixer):
                kv_device = GPU if next(kv_homes).tier is GPU else compute.attention
                if kv_device is not device:
                    count += self._ops[unit].num_crossings
                    num_floats += self._ops[unit].crossing_floats
            elif isinstance(unit, MoE):
                count += 1 if device is GPU else 0  # The host reads the router's scores.
                uses_both_devices = (cached < 1 and compute.weights is CPU) if device is GPU else cached > 0
                if uses_both_devices:
                    count += 2
                    num_floats += 2 * unit.router.num_inputs
        return count, num_floats

    def _ring_depth(self, tier: Tier) -> float:
        """Return the stages that the weights' ring holds, or without one, the KV cache's two buffers."""
        ring = self.placement.weights.rings.get(tier)
        return max(len(ring) / self._plan.placer.stage_nbytes, 1) if ring else 2


def _pipelined_s(first_s: float, second_s: float, depth: float) -> float:
    """Return the time of two steps that share `depth` buffers: their sum with one, the longer with many."""
    longer, shorter = max(first_s, second_s), min(first_s, second_s)
    if not shorter:
        return longer
    load = min(shorter / longer, 0.999)
    queue_size = 1 + _EVENNESS * (depth - 1)
    return float(longer * (1 - load ** (queue_size + 1)) / (1 - load**queue_size))
