"""Predicts the time that the host and the two devices take over a sweep whose operands are all at hand.

One thread runs the CPU's kernels, issues the GPU's work and waits for it. The GPU works while that thread is
issuing, but only up to the next wait, so the CPU's kernels and the waits add to the GPU's time. The one
exception is an MoE layer, in which both devices run their experts at once.

Launches, copies and waits are counted in the operations that the layers emit. For a decoded token, the
launches and waits equal those that `make gpu-host` counts, or are within 4% for Qwen4.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from offload.layers.base import Mixer, Unit
from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.memory.placement import ComputePlacement, Placement, Split
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Tier
from offload.ops.pages import PageLayout
from offload.planner.hardware import Hardware
from offload.planner.plan import Plan
from offload.planner.work import BatchShape, ExpertWork, MatmulWork, OpCounts, StateWork, count_unit_ops
from offload.sizes import ceil_div

GPU, CPU, DISK = Tier

# Python's time is counted in launches from Python, so that it follows the speed of the host. A sweep's
# is the limit of 1,000 Python calls, at the 48 that a launch took. An MoE layer's is an estimate of 0.3 ms,
# and in prefill the 0.7 ms that it took over a driver that does nothing. The others are assumed.
_SWEEP_LAUNCHES = 20  # scheduling a sweep, filling its tables and handing out its tokens
_DECODE_MOE_LAUNCHES = 7  # uploading the experts of one layer
_PREFILL_MOE_LAUNCHES = 16
_CALL_LAUNCHES = 2  # a return to Python, such as for an embedding or a unit from disk
_KV_MOVE_LAUNCHES = 8  # bringing a layer of the KV cache to its device, and taking it back
_COMMIT_LAUNCHES = 3  # advancing a recurrent layer along a tree's accepted path

_EVENTS_PER_UPLOAD = 4  # records and waits that order a unit's upload with its kernels
_GPU_EXPERT_LAUNCHES = 2  # gate and up with the activation, and down
_CPU_EXPERT_LAUNCHES = 14  # Finding the chosen experts and running them takes as long as this many launches.
_SAMPLING_S_PER_WORD = 4e-9  # measured by the `sampling` benchmark, with no filter


class Executor(NamedTuple):
    """What driving the GPU costs."""

    is_native: bool
    issue_s: float  # the host's time to queue a launch or a copy
    wait_s: float  # from the GPU's last kernel before a wait to its first one after
    kernel_s: float  # the GPU's time for a launch or a copy with nothing to do

    @classmethod
    def of(cls, hardware: Hardware, *, is_native: bool) -> Self:
        if not hardware.gpu:
            return cls(is_native, issue_s=0, wait_s=0, kernel_s=0)
        if is_native:
            return cls(is_native, hardware.driver.call_s, hardware.driver.wait_s, hardware.gpu.kernel_s)
        return cls(is_native, hardware.gpu.call_s, hardware.bus_latency_s, hardware.gpu.kernel_s)


class ComputeCost(NamedTuple):
    seconds: float
    cpu_s: float  # in the CPU's kernels
    gpu_s: float
    host_s: float  # issuing, waiting, sampling and other Python
    num_launches: int  # on the GPU
    num_waits: int


@dataclass(kw_only=True)
class Phase:
    """The sum of stretches of a sweep that are alike, such as the mixers of all its layers."""

    cpu_s: float = 0
    gpu_s: float = 0  # apart from each kernel's fixed time
    num_launches: int = 0
    num_copies: int = 0  # small ones, in order with the kernels
    num_waits: int = 0
    feeding_s: float = 0  # other work of the host, during which the GPU has work queued
    stalling_s: float = 0  # other work of the host, during which it has none
    cpu_overlaps: bool = False  # whether the GPU has work queued during the CPU's kernels

    def cost(self, executor: Executor) -> ComputeCost:
        num_issued = self.num_launches + self.num_copies
        feeding_s = self.feeding_s + num_issued * executor.issue_s
        stalling_s = self.stalling_s + self.num_waits * executor.wait_s
        gpu_s = self.gpu_s + num_issued * executor.kernel_s
        if self.cpu_overlaps:
            seconds = stalling_s + max(feeding_s + self.cpu_s, gpu_s)
        else:
            seconds = stalling_s + self.cpu_s + max(feeding_s, gpu_s)
        return ComputeCost(
            seconds, self.cpu_s, gpu_s, feeding_s + stalling_s, self.num_launches, self.num_waits
        )


class ComputeModel:
    """The kernels of a model, or of its draft head, under one placement and one compute placement."""

    def __init__(
        self, plan: Plan, hardware: Hardware, placement: Placement, spec: ModelSpec, compute: ComputePlacement
    ) -> None:
        self._plan = plan
        self._hardware = hardware
        self._placement = placement
        self._spec = spec
        self._compute = compute
        self._is_draft = spec is not plan.spec
        homes = placement.cache.homes
        self._kv_homes = {mixer: homes[layer].tier for mixer, layer in plan.spec.kv_layer_of.items()}
        self._rates = {CPU: hardware.cpu, GPU: hardware.gpu or hardware.cpu}
        self._has_gpu = GPU in plan.ledgers
        self._python_s = self._rates[GPU].call_s if self._has_gpu else 0.0
        self._expert_shares = placement.expert_shares(len(plan.spec.slots))
        self._fetches_experts = bool(spec.moe_layers) and self._lacks_experts(self._expert_shares)
        self._count_ops = functools.cache(functools.partial(count_unit_ops, plan.spec, plan.layout))
        self._body = self._count(spec.body, previous=CPU)
        self._tail = self._count(spec.tail, previous=self._device(spec.body[-1]))
        self._state_work = Counter(
            (self._kv_device(unit), self._state_work_of(unit))
            for unit in spec.body
            if isinstance(unit, Mixer)
        )

    def cost(self, shape: BatchShape) -> ComputeCost:
        micro_batch_tokens = self._plan.micro_batch_tokens(self._compute)
        is_replayed = shape.is_decode and shape.num_tokens <= micro_batch_tokens
        executor = Executor.of(self._hardware, is_native=is_replayed and self._hardware.is_native)
        experts = Phase(cpu_overlaps=True)
        phases = [experts]
        for part, num_tokens in (self._body, shape.num_tokens), (self._tail, shape.num_outputs):
            if num_tokens:
                phases.append(self._units_phase(part, num_tokens, micro_batch_tokens, executor))
                if part.experts.num_layers:
                    self._add_experts(experts, part, num_tokens, micro_batch_tokens, is_replayed)
        body = phases[1]
        for (device, layer), count in self._state_work.items():
            _add_kernels(body, device, count * layer.seconds(self._rates[device], shape))
        if self._spec.aux_units and self._plan.request.draft_units and not self._is_draft:
            phases.append(self._units_phase(self._draft_kv, shape.num_tokens, micro_batch_tokens, executor))
        if self._has_gpu:
            num_sampled = shape.num_outputs if self._is_draft else min(shape.num_outputs, shape.num_sequences)
            body.stalling_s += num_sampled * self._spec.vocab_size * _SAMPLING_S_PER_WORD
            body.stalling_s += _SWEEP_LAUNCHES * self._python_s
            body.num_waits += 1
        return ComputeCost(*map(sum, zip(*[phase.cost(executor) for phase in phases], strict=True)))

    def _units_phase(
        self, part: "_Part", num_tokens: int, micro_batch_tokens: int, executor: Executor
    ) -> Phase:
        """Return the work of some units, apart from their state and their experts."""
        count = ceil_div(num_tokens, micro_batch_tokens)
        num_launches = part.num_gpu_launches + (part.num_unfused_launches if num_tokens > 1 else 0)
        phase = Phase(
            num_launches=count * num_launches,
            num_copies=count * part.num_copies + part.num_sweep_copies,
            num_waits=count * part.num_waits + part.num_sweep_waits,
        )
        for device, matmuls in part.matmuls.items():
            _add_kernels(phase, device, matmuls.seconds(self._rates[device], num_tokens, micro_batch_tokens))
        phase.cpu_s += count * part.num_cpu_launches * self._rates[CPU].call_s
        if self._has_gpu:
            phase.stalling_s += 4 * num_tokens * part.copied_floats / self._hardware.bus_bytes_per_s
            phase.stalling_s += 0 if executor.is_native else count * part.num_cpu_launches * self._python_s
            phase.feeding_s += part.num_upload_calls * executor.issue_s
            phase.feeding_s += (
                count * part.num_calls * _CALL_LAUNCHES + part.python_launches
            ) * self._python_s
        return phase

    def _add_experts(
        self, phase: Phase, part: "_Part", num_tokens: int, micro_batch_tokens: int, is_replayed: bool
    ) -> None:
        experts, rates = part.experts, self._rates
        cached = self._expert_shares.gpu
        gpu_share = 1 if self._compute.weights is GPU else cached
        phase.gpu_s += part.shared_experts.seconds(rates[GPU], num_tokens, micro_batch_tokens)
        if gpu_share:
            count = experts.num_layers * ceil_div(num_tokens, micro_batch_tokens)
            phase.gpu_s += gpu_share * experts.seconds(rates[GPU], num_tokens, MAX_CPU_TOKENS)
            phase.num_launches += count * _GPU_EXPERT_LAUNCHES
            phase.num_copies += count  # which experts to run
        if gpu_share < 1:
            count = experts.num_layers * ceil_div(num_tokens, MAX_CPU_TOKENS)
            phase.cpu_s += (1 - gpu_share) * experts.seconds(rates[CPU], num_tokens, MAX_CPU_TOKENS)
            phase.cpu_s += count * _CPU_EXPERT_LAUNCHES * rates[CPU].call_s
        if not is_replayed or (self._fetches_experts and self._compute.weights is GPU):
            num_launches = _DECODE_MOE_LAUNCHES if is_replayed else _PREFILL_MOE_LAUNCHES
            phase.stalling_s += experts.num_layers * num_launches * self._python_s
        num_uploads = (gpu_share - cached) * experts.num_matrices(num_tokens)
        driver = self._hardware.driver
        phase.feeding_s += num_uploads * (driver.call_s if self._hardware.is_native else self._python_s)

    @functools.cached_property
    def _draft_kv(self) -> "_Part":
        """The writing of the draft head's keys and values, for which the host first waits."""
        device = self._plan.request.draft_head_tier
        assert self._spec.draft_head
        kv_device = self._kv_device(self._spec.draft_head.spec.mixers[0])
        ops = count_unit_ops(self._spec, self._plan.layout, device, kv_device, False).draft_kv
        part = _Part(ExpertWork(()), num_sweep_waits=1 if self._has_gpu else 0)
        part.add(device, ops, count=1)
        return part

    def _count(self, units: Sequence[Unit], previous: Tier) -> "_Part":
        """Add up what the units emit. `previous` is the device that has the hidden state before them."""
        part = _Part(ExpertWork(units))
        kinds: Counter[tuple[Tier, OpCounts]] = Counter()
        for unit in units:
            device = self._device(unit)
            kinds[device, self._ops(unit)] += 1
            if not self._has_gpu:
                continue
            if device is not previous:
                part.num_copies += 1
                part.copied_floats += self._spec.residual_size
                part.num_waits += 1 if device is CPU else 0  # Uploads are not waited for.
            previous = device
            self._count_transfers(unit, device, part)
        for (device, ops), count in kinds.items():
            part.add(device, ops, count)
        return part

    def _count_transfers(self, unit: Unit, device: Tier, part: "_Part") -> None:
        """Count what the placement adds to a unit's own operations."""
        home = self._placement.weights.tier(unit)
        if device is GPU and home is not GPU:
            part.num_upload_calls += len(unit.linears) + _EVENTS_PER_UPLOAD
        if home is DISK:
            part.python_launches += 2 * _CALL_LAUNCHES
        if isinstance(unit, Mixer) and self._kv_homes[unit] is not self._kv_device(unit):
            part.python_launches += _KV_MOVE_LAUNCHES
        if not isinstance(unit, MoE):
            return
        cached = self._expert_shares.gpu
        uses_other_device = cached < 1 and self._compute.weights is CPU if device is GPU else cached > 0
        if device is GPU:  # The scores come down, with the input if the CPU needs that.
            part.num_sweep_waits += 1
            part.num_sweep_copies += 1
            part.copied_floats += unit.routing.num_experts
        elif uses_other_device:  # The input goes up, and the CPU waits for that and for the GPU's sum.
            part.num_sweep_waits += 2
            part.num_sweep_copies += 1
        if uses_other_device:
            part.num_sweep_copies += 1
            part.copied_floats += 2 * unit.experts.mlp.output.num_outputs

    def _lacks_experts(self, shares: Split) -> bool:
        """Return whether a sweep has to fetch experts, which takes a prediction in each layer."""
        return shares.share(DISK) > 0 or (self._compute.weights is GPU and shares.gpu < 1)

    def _ops(self, unit: Unit) -> OpCounts:
        device = self._device(unit)
        kv_device = self._kv_device(unit) if isinstance(unit, Mixer) else device
        return self._count_ops(device, kv_device, self._fetches_experts).units[unit]

    def _state_work_of(self, mixer: Mixer) -> StateWork:
        layout = self._plan.layout.layers[self._plan.spec.kv_layer_of[mixer]]
        return StateWork(layout, self._ops(mixer).num_query_heads)

    def _device(self, unit: Unit) -> Tier:
        home = self._placement.weights.tier(unit)
        return home if home is GPU or self._is_draft else self._compute.weights

    def _kv_device(self, mixer: Unit) -> Tier:
        return GPU if self._kv_homes[mixer] is GPU else self._compute.attention


def commit_s(plan: Plan, hardware: Hardware) -> float:
    """Return the time to keep a draft tree's accepted path, which Python does layer by layer on a GPU."""
    if not hardware.gpu or GPU not in plan.ledgers:
        return 0.0
    num_launches = sum(
        1 if isinstance(layer, PageLayout) else _COMMIT_LAUNCHES for layer in plan.layout.layers
    )
    return num_launches * hardware.gpu.call_s


@dataclass
class _Part:
    """The sums over units that take the same tokens: a model's body, or its tail."""

    experts: ExpertWork
    matmuls: dict[Tier, MatmulWork] = field(default_factory=dict)
    shared_experts: MatmulWork = field(default_factory=MatmulWork)  # those that the GPU runs beside the CPU's
    copied_floats: int = 0  # for each token
    # These recur in each micro-batch.
    num_gpu_launches: int = 0
    num_unfused_launches: int = 0
    num_cpu_launches: int = 0
    num_copies: int = 0
    num_waits: int = 0
    num_calls: int = 0
    # These come once in a sweep.
    num_sweep_copies: int = 0
    num_sweep_waits: int = 0
    num_upload_calls: int = 0
    python_launches: int = 0

    def add(self, device: Tier, ops: OpCounts, count: int) -> None:
        self.matmuls.setdefault(device, MatmulWork()).add(ops.linears, count)
        self.shared_experts.add(ops.overlapped_linears, count)
        self.copied_floats += count * ops.copied_floats
        self.num_gpu_launches += count * ops.num_gpu_launches
        self.num_unfused_launches += count * ops.num_unfused_launches
        self.num_cpu_launches += count * ops.num_cpu_launches
        self.num_copies += count * ops.num_copies
        self.num_waits += count * ops.num_waits
        self.num_calls += count * ops.num_calls


def _add_kernels(phase: Phase, device: Tier, seconds: float) -> None:
    if device is GPU:
        phase.gpu_s += seconds
    else:
        phase.cpu_s += seconds
