"""How long a sweep takes: the longest of disk, bus and compute, and a little more for uneven steps."""

import bisect
import functools
import itertools
from collections import Counter
from typing import NamedTuple

from offload.layers.attention import Attention
from offload.layers.deltanet import DeltaNet
from offload.layers.mla import MLA
from offload.layers.model import Mixer
from offload.layers.moe import MoE
from offload.memory.placement import ComputePlacement, Placement
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Tier
from offload.ops.pages import PAGE_TOKENS
from offload.planner.hardware import Hardware
from offload.planner.plan import Plan
from offload.planner.work import ONE_TOKEN, BatchShape, ExpertWork, MatmulWork, StateWork, absorbing
from offload.sizes import ceil_div

GPU, CPU, DISK = Tier

_WRITE_COST = 2  # of a byte, in reads
_EVENNESS = 4  # of reads and compute, against the exponential times of a textbook queue
# One virtual drive measures anything from 0.2 to 1. Taking 1 at its word would plan no read-ahead at all.
_MOST_CONTENTION = 0.7
_EXPERT_TOKENS = 64  # for each expert in a chunk. With fewer, decoding its weights outweighs multiplying them
_CHUNK_SAFETY = 1.5  # a short chunk wastes transfers; a long one only delays the next report of progress
_SHARED_SLOWDOWN, _SHARED_STEP = 2, 32  # of the replies under way, while a prompt is read in such steps


class Cost(NamedTuple):
    seconds: float
    disk_s: float
    bus_s: float
    cpu_s: float
    gpu_s: float
    uploaded_nbytes: int  # of weights
    route: ComputePlacement

    @property
    def bottleneck(self) -> str:
        if max(self.disk_s, self.bus_s) > self.cpu_s + self.gpu_s:
            return "disk" if self.disk_s > self.bus_s else "bus"
        return "cpu" if self.cpu_s > self.gpu_s else "gpu"


class CostModel:
    def __init__(self, plan: Plan, hardware: Hardware, placement: Placement) -> None:
        self.placement, self._plan, self._hardware = placement, plan, hardware
        spec, weights, policy = plan.spec, placement.weights, plan.request.policy
        self._on_gpu = {unit for unit in spec.units if weights.tier(unit) is GPU}
        self._num_body_on_gpu = len(self._on_gpu.intersection(spec.body))
        self._work = {
            (on_gpu, is_tail): MatmulWork(unit for unit in units if (unit in self._on_gpu) == on_gpu)
            for on_gpu in (False, True)
            for is_tail, units in enumerate((spec.body, spec.tail))
        }
        self._nbytes = weights.tensor_nbytes(spec.units)
        self._routed = ExpertWork(spec.body), ExpertWork(spec.tail)
        self._cached = placement.expert_shares(len(spec.slots))
        tiers = (home.tier for home in placement.cache.homes)
        layers = list(zip(tiers, map(StateWork.of, spec.mixers, plan.layout.layers), strict=True))
        self._layers = Counter(layers)
        self._sidecar_layers = Counter(layers[spec.draft_head_layers.start :] if spec.draft_head else ())
        self._attending = self._layers - self._sidecar_layers if spec.aux_units else self._layers
        self._absorbing = absorbing(spec)
        self._routes = [ComputePlacement(CPU, CPU)]
        if GPU in plan.ledgers:
            weights_away = len(self._on_gpu) < len(spec.units) or placement.experts[GPU].count < len(
                spec.slots
            )
            away = weights_away, placement.cache.num_layers(GPU) < len(spec.mixers)
            weight_sites, attention_sites = (
                ([site] if site else [CPU, GPU]) if any_away else [GPU]
                for site, any_away in zip((policy.weights_site, policy.attention_site), away, strict=True)
            )
            if len(self._on_gpu) < len(spec.units) and not weights.rings[GPU]:
                weight_sites = [CPU]  # all that is away is what a sidecar keeps in RAM
            self._routes = list(
                itertools.starmap(ComputePlacement, itertools.product(weight_sites, attention_sites))
            )
        self._crossings = functools.cache(self._count_crossings)

    def route(self, shape: BatchShape) -> ComputePlacement:
        return self._routes[0] if len(self._routes) == 1 else self.cost(shape).route

    def cost(self, shape: BatchShape) -> Cost:
        """By the quickest route."""
        return min(self._cost(shape, route) for route in self._routes)

    def draft_s(self, num_tokens: int, num_past: float) -> float:
        """Of one pass through the sidecar."""
        plan, hardware, (products, routed) = self._plan, self._hardware, self._draft_head
        on_gpu = plan.request.draft_head_tier is GPU
        rates, shape = (
            hardware.gpu if hardware.gpu and on_gpu else hardware.cpu,
            BatchShape(1, num_tokens, num_past, 0),
        )
        busy_s, calling_s = products.seconds(rates, num_tokens, MAX_CPU_TOKENS)
        read = routed.nbytes(num_tokens) * self._cached.share(DISK)
        for (tier, state), count in self._sidecar_layers.items():
            read += count * state.traffic(shape)[0] * (tier is DISK)
            kernel_s, call_s = state.seconds(rates, shape, MAX_CPU_TOKENS)
            busy_s, calling_s = busy_s + count * kernel_s, calling_s + count * call_s
        busy_s += routed.seconds(rates, num_tokens, MAX_CPU_TOKENS)
        busy_s += read / hardware.disk.bytes_per_s
        busy_s += on_gpu * routed.nbytes(num_tokens) * (1 - self._cached.gpu) / hardware.bus_bytes_per_s
        return max(busy_s, calling_s) if on_gpu else busy_s + calling_s

    @functools.cached_property
    def _draft_head(self) -> tuple[MatmulWork, ExpertWork]:
        return MatmulWork(self._plan.spec.draft_units), ExpertWork(self._plan.spec.draft_units)

    @functools.cached_property
    def chunk_tokens(self) -> int:
        """Of a prompt in one sweep. For latency, just enough that computing them hides the transfers."""
        tuning = self._plan.tuning
        if self._plan.request.policy.goal == "throughput":
            return tuning.sweep_tokens
        num_past = (
            self.placement.cache.fill.num_pages
            * PAGE_TOKENS
            / 2
            * bool(self.placement.cache.num_layers(DISK))
        )
        return self.hiding_tokens(1, num_past)

    def hiding_tokens(self, num_sequences: int, num_past: float) -> int:
        """The fewest in a sweep of so many sequences, in whole micro-batches, that hide its transfers."""
        most, routed = self._plan.tuning.sweep_tokens, self._routed[0]
        route = self.route(BatchShape(num_sequences, most, num_past, 0))
        least = _EXPERT_TOKENS * routed.num_experts / routed.top_k * bool(self._plan.spec.moe_layers)

        def hides(num_tokens: int) -> bool:
            cost = self._cost(BatchShape(num_sequences, num_tokens, num_past, 0), route)
            transfers_s = _CHUNK_SAFETY * max(cost.disk_s, cost.bus_s)
            return num_tokens >= max(least, num_sequences) and cost.cpu_s + cost.gpu_s >= transfers_s

        step = self._plan.micro_batch_tokens(route)
        counts = [*range(step, most, step), most]
        return counts[bisect.bisect_left(counts, True, hi=len(counts) - 1, key=hides)]

    @functools.cached_property
    def shared_chunk_tokens(self) -> int:
        """The same, while others wait for their next token."""
        if self._plan.request.policy.goal == "throughput":
            return self.chunk_tokens
        most_s = _SHARED_SLOWDOWN * self.cost(ONE_TOKEN).seconds
        counts = [*range(_SHARED_STEP, self.chunk_tokens, _SHARED_STEP), self.chunk_tokens]
        return counts[
            bisect.bisect(counts, most_s, lo=1, key=lambda n: self.cost(BatchShape(1, n, 0, 1)).seconds) - 1
        ]

    def _cost(self, shape: BatchShape, route: ComputePlacement) -> Cost:
        plan, hardware = self._plan, self._hardware
        busy, calling = self._compute_s(shape, route)
        cpu_s, gpu_s = busy[CPU] + calling[CPU], max(busy[GPU], calling[GPU])  # the GPU runs behind its calls

        # A layer's pages travel in and the written ones back. So does each micro-batch, for every unit.
        bus = disk = 0.0
        for (tier, state), count in self._layers.items():
            read, written = state.traffic(shape)
            bus += count * read * (tier is not GPU and route.attention is GPU)
            disk += count * (read + _WRITE_COST * written) * (tier is DISK)
        num_parts = ceil_div(shape.num_tokens, plan.micro_batch_tokens(route))
        hidden, split = (
            4 * plan.spec.residual_size * shape.num_tokens * (num_parts > 1),
            plan.tuning.activations,
        )
        num_units = len(plan.spec.body)
        on_gpu = num_units if route.weights is GPU else self._num_body_on_gpu

        routed = self._routed[0].nbytes(shape.num_tokens) + self._routed[1].nbytes(shape.num_outputs)
        uploaded = self._nbytes[CPU] + self._nbytes[DISK] + round(routed * (1 - self._cached.gpu))
        uploaded *= route.weights is GPU
        bus += uploaded
        bus += hidden * (on_gpu * (1 - split.gpu) + (num_units - on_gpu) * split.gpu)
        streamed, unpacking = self._nbytes[DISK] + routed * self._cached.share(DISK), hardware.unpacking
        disk += streamed * (unpacking.stored_share if unpacking else 1)
        disk += hidden * split.share(DISK) * num_units * (1 + _WRITE_COST)
        disk_s, bus_s = disk / hardware.disk.bytes_per_s, bus / hardware.bus_bytes_per_s
        if unpacking:  # the readers do it, on cores that would otherwise multiply
            core_s = streamed / unpacking.core_bytes_per_s
            disk_s = max(disk_s, core_s / unpacking.num_threads)
            cpu_s += core_s / unpacking.num_cores * (route.weights is CPU)

        num_crossings, num_floats = self._crossings(route)
        cpu_s += num_parts * num_crossings * hardware.crossing_s
        cpu_s += 4 * shape.num_tokens * num_floats / hardware.bus_bytes_per_s
        cpu_s += bus / hardware.cpu.memory_bytes_per_s * (route.weights is CPU)  # they share RAM's bandwidth
        seconds = _overlapped(disk_s, _overlapped(bus_s, cpu_s + gpu_s, self._depth(GPU)), self._depth(CPU))
        contended_s = min(disk_s, max(cpu_s, bus_s))  # reads write the RAM that the CPU and uploads read
        seconds += min(hardware.disk.contention, _MOST_CONTENTION) * contended_s
        seconds = min(seconds, disk_s + bus_s + cpu_s + gpu_s)
        return Cost(seconds, disk_s, bus_s, cpu_s, gpu_s, uploaded, route)

    def _compute_s(
        self, shape: BatchShape, route: ComputePlacement
    ) -> tuple[dict[Tier, float], dict[Tier, float]]:
        busy, calling = dict.fromkeys((CPU, GPU), 0.0), dict.fromkeys((CPU, GPU), 0.0)
        rates = {CPU: self._hardware.cpu, GPU: self._hardware.gpu or self._hardware.cpu}
        size = self._plan.micro_batch_tokens(route)
        for (on_gpu, is_tail), work in self._work.items():
            site = GPU if on_gpu else route.weights
            kernel_s, call_s = work.seconds(
                rates[site], shape.num_outputs if is_tail else shape.num_tokens, size
            )
            busy[site] += kernel_s
            calling[site] += call_s
        for routed, num_tokens in zip(self._routed, (shape.num_tokens, shape.num_outputs), strict=True):
            for site, share in ((GPU, self._cached.gpu), (route.weights, 1 - self._cached.gpu)):
                busy[site] += share * routed.seconds(rates[site], num_tokens, MAX_CPU_TOKENS)
            if route.weights is GPU:
                calling[GPU] += (1 - self._cached.gpu) * routed.num_copies(num_tokens) * rates[GPU].call_s
        site = self._plan.request.draft_head_tier
        kernel_s, call_s = self._absorbing.seconds(rates[site], shape.num_tokens, size)
        busy[site] += kernel_s
        calling[site] += call_s
        for (tier, state), count in self._attending.items():
            site = GPU if tier is GPU else route.attention
            kernel_s, call_s = state.seconds(rates[site], shape, size)
            busy[site] += count * kernel_s
            calling[site] += count * call_s
        return busy, calling

    def _count_crossings(self, route: ComputePlacement) -> tuple[int, int]:
        """How often a micro-batch changes site, and the floats of one token that cross inside a block."""
        count, num_floats, last, homes = 0, 0, CPU, iter(self.placement.cache.homes)
        for unit in self._plan.spec.units:
            site = GPU if unit in self._on_gpu else route.weights
            count, last = count + (site is not last), site
            if isinstance(unit, Mixer) and site is not (GPU if next(homes).tier is GPU else route.attention):
                count, num_floats = count + 2, num_floats + _crossing_floats(unit)
            elif isinstance(unit, MoE):
                shared_out = (
                    self._cached.gpu < 1 and route.weights is CPU if site is GPU else self._cached.gpu > 0
                )
                count += (site is GPU) + 2 * shared_out
                num_floats += 2 * unit.router.num_inputs * shared_out
        return count, num_floats

    def _depth(self, tier: Tier) -> float:
        """Of the ring that weights pass through, or failing that, of the two buffers that the cache does."""
        ring = self.placement.weights.rings.get(tier)
        return max(len(ring) / self._plan.placer.stage_nbytes, 1) if ring else 2


def _crossing_floats(mixer: Mixer) -> int:
    if isinstance(mixer, Attention | MLA):
        return mixer.heads.input_size + mixer.heads.output_size
    return (
        mixer.rule.input_size + mixer.rule.output_size
        if isinstance(mixer, DeltaNet)
        else 2 * mixer.convolution.width
    )


def _overlapped(first_s: float, second_s: float, depth: float) -> float:
    """Two stages as a queue with `depth` buffers: their sum with one buffer, the longer with many."""
    longer, shorter = max(first_s, second_s), min(first_s, second_s)
    if not shorter:
        return longer
    load, room = min(shorter / longer, 0.999), 1 + _EVENNESS * (depth - 1)
    return float(longer * (1 - load ** (room + 1)) / (1 - load**room))
