"""The arithmetic, the launches and the traffic in a sweep, by kind of work."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from offload.layers.base import LayerLayout, Unit, find, parts_of
from offload.layers.model import ModelSpec, cached_per_model
from offload.layers.moe import MoE
from offload.layers.outline import outline
from offload.memory.kv_layout import KVLayout
from offload.ops.attention import Heads
from offload.ops.batch import Batch
from offload.ops.device import Tier
from offload.ops.fused import InputGates, InputNorm, ResidualSum, SharedExpert
from offload.ops.linear import Linear, Matrix, PerHeadLinear, WeightKind
from offload.ops.moe import MAX_EXPERT_GROUPS
from offload.ops.pages import PAGE_TOKENS
from offload.ops.program import Call, Copy, Launch, Program, Record, RunExperts, Wait
from offload.ops.recurrent import RecurrentLayout
from offload.ops.sparse import SparseLayout
from offload.planner.hardware import DeviceRates
from offload.quant.packings import Order

MAX_DECODE_CATCH_UP = 16  # A sweep with more tokens than this whose logits are not wanted is prefill.
# Any other kernel is one launch.
_GPU_LAUNCHES = {"attend": 3, "select_tokens": 3, "select_entries": 2, "attend_sparse": 2}
# A 4-bit matrix in safetensors is joined each time that it is read. These times were measured through the
# drive's queue on one machine, and are not calibrated.
_JOIN_CORE_S_PER_BYTE = {Order.ROWS: 0.17e-9, Order.GPTQ: 0.27e-9, Order.AWQ: 0.41e-9}


class BatchShape(NamedTuple):
    """A sweep's batch, as if its sequences were alike."""

    num_sequences: int
    num_tokens: int  # in all
    num_past: float  # of each sequence
    num_outputs: int

    @classmethod
    def of(cls, batch: Batch) -> Self:
        context_lens = [segment.num_past for segment in batch.segments]
        return cls(len(context_lens), len(batch), sum(context_lens) / len(context_lens), len(batch.outputs))

    @property
    def is_decode(self) -> bool:
        return self.num_outputs > 0 and self.num_tokens - self.num_outputs <= MAX_DECODE_CATCH_UP


ONE_TOKEN = BatchShape(num_sequences=1, num_tokens=1, num_past=0, num_outputs=1)


def bucket_length(context_len: float) -> float:
    """Return the middle of the length's power-of-two bucket, so that few batch shapes are ever costed."""
    return 0.75 * (1 << int(context_len).bit_length())


class MatmulKind(NamedTuple):
    """What decides how much room the CPU needs for a matmul's packed input."""

    num_inputs: int
    quantized: bool
    rows_per_token: int
    num_matrices: int  # the most that those rows are shared out among


@dataclass(frozen=True, eq=False, kw_only=True)
class OpCounts:
    """What one micro-batch of a unit emits.

    An MoE layer's experts, copies and waits are left out, as they depend on where the experts are cached.
    """

    linears: tuple[Linear, ...]
    overlapped_linears: tuple[Linear, ...]  # those that are queued behind what the host waits for
    num_ops: int
    num_gpu_launches: int  # for one token
    num_unfused_launches: int  # what several tokens add to those
    num_cpu_launches: int
    num_copies: int
    copied_floats: int  # for each token
    num_waits: int
    num_calls: int  # of Python
    num_query_heads: int

    @classmethod
    def of(cls, ops: Program) -> Self:
        linears: list[Linear] = []
        overlapped_linears: list[Linear] = []
        num_launches: Counter[Tier] = Counter()
        target = linears
        for op in ops:
            if isinstance(op, Record | Wait):
                target = overlapped_linears if isinstance(op, Record) else linears
            elif isinstance(op, Launch):
                own = [matrix.spec for matrix in find(Matrix, op.arguments)]
                target += own
                is_on_gpu = op.device is Tier.GPU
                num_launches[op.device] += _GPU_LAUNCHES.get(op.kernel, 1) if is_on_gpu else max(len(own), 1)
        heads = [heads for op in ops if isinstance(op, Launch) for heads in find(Heads, op.arguments)]
        transfers = () if any(isinstance(op, RunExperts) for op in ops) else ops
        copies = [op for op in transfers if isinstance(op, Copy)]
        return cls(
            linears=tuple(linears),
            overlapped_linears=tuple(overlapped_linears),
            num_ops=len(ops),
            num_gpu_launches=num_launches[Tier.GPU],
            num_unfused_launches=sum(_num_unfused(op) for op in ops if isinstance(op, Launch)),
            num_cpu_launches=num_launches[Tier.CPU],
            num_copies=len(copies),
            copied_floats=sum(math.prod(op.source.shape) for op in copies),
            num_waits=sum(isinstance(op, Wait) for op in transfers),
            num_calls=sum(isinstance(op, Call) for op in ops),
            num_query_heads=max((spec.num_heads for spec in heads), default=0),
        )


def _num_unfused(launch: Launch) -> int:
    """Return the small steps of a fused kernel that are launched by themselves for several tokens."""
    count = 1 if launch.kernel == "convolve_and_shift" else 0
    for operand in (*launch.arguments, *launch.keywords.values()):
        match operand:
            case InputNorm():
                count += 1 if operand.num_streams == 1 else 2
            case InputGates():
                count += 2 if operand.head_norm else 1
            case ResidualSum() if launch.kernel == "add_projection" and operand.scratch is not None:
                count += 1
            case SharedExpert():
                count += 1
    return count if launch.device is Tier.GPU else 0


class UnitCounts(NamedTuple):
    units: dict[Unit, OpCounts]  # units of one kind share theirs
    draft_kv: OpCounts


@cached_per_model
def count_unit_ops(
    spec: ModelSpec, layout: KVLayout, weights_device: Tier, kv_device: Tier, prefetches: bool
) -> UnitCounts:
    """Count each unit's operations on those devices. With `prefetches`, MoE layers route the next too."""
    emitted = outline(spec, layout.layers, weights_device, kv_device, prefetches=prefetches)
    distinct = {id(ops): ops for ops in emitted.unit_ops.values()}
    counts = {key: OpCounts.of(ops) for key, ops in distinct.items()}
    units = {unit: counts[id(ops)] for unit, ops in emitted.unit_ops.items()}
    return UnitCounts(units, OpCounts.of(emitted.draft_kv_ops))


class SweepCounts(NamedTuple):
    num_ops: int  # the most in the program of one decode sweep
    kernels: set[str]
    matmul_kinds: set[MatmulKind]


@cached_per_model
def count_ops(spec: ModelSpec, layout: KVLayout) -> SweepCounts:
    emitted = outline(spec, layout.layers, weights_device=Tier.GPU, kv_device=Tier.CPU)
    matmuls: list[tuple[Linear, int, int]] = []
    for op in emitted.ops:
        if isinstance(op, RunExperts):
            matmuls += ((linear, op.weights.top_k, MAX_EXPERT_GROUPS) for linear in op.weights.spec.linears)
        elif isinstance(op, Launch) and (per_head := next(find(PerHeadLinear, op.arguments), None)):
            num_heads = op.arguments[0].shape[1]
            matmuls.append((per_head.linear, num_heads, num_heads))
        elif isinstance(op, Launch):
            matmuls += ((matrix.spec, 1, 1) for matrix in find(Matrix, op.arguments))
    on_cpu = count_unit_ops(spec, layout, Tier.CPU, Tier.CPU, True)  # The CPU runs a fused kernel's parts.
    num_ops = sum(max(len(emitted.unit_ops[unit]), on_cpu.units[unit].num_ops) for unit in spec.units)
    return SweepCounts(
        num_ops=num_ops + max(len(emitted.draft_kv_ops), on_cpu.draft_kv.num_ops),
        kernels={op.kernel for op in emitted.ops if isinstance(op, Launch)},
        matmul_kinds={MatmulKind(m.num_inputs, m.weight.format.block_size > 1, *n) for m, *n in matmuls},
    )


class MatmulWork:
    """Some matmuls, and the memory traffic of the small kernels between them."""

    def __init__(self) -> None:
        self._num_weights: Counter[WeightKind] = Counter()
        self._num_floats = 0

    def add(self, linears: Iterable[Linear], count: int) -> None:
        for linear in linears:
            self._num_weights[linear.kind] += count * linear.num_inputs * linear.num_outputs
            self._num_floats += count * 2 * linear.num_outputs

    def seconds(self, rates: DeviceRates, num_tokens: float, micro_batch_tokens: int) -> float:
        count = math.ceil(num_tokens / micro_batch_tokens)
        matmuls_s = sum(
            size * rates.matmuls[kind].at(num_tokens / count) for kind, size in self._num_weights.items()
        )
        return count * matmuls_s + 4 * num_tokens * self._num_floats / rates.memory_bytes_per_s


def joining_core_s(linears: Iterable[Linear]) -> float:
    """Return the core-seconds that the drive's threads spend joining these matrices as they read them."""
    weights = (linear.weight for linear in linears)
    return sum(
        each.nbytes * _JOIN_CORE_S_PER_BYTE[each.joined.packing.order] for each in weights if each.joined
    )


class ExpertWork:
    """The experts of some MoE layers, if tokens choose evenly among them. That is the worst for a cache."""

    def __init__(self, units: Iterable[Unit]) -> None:
        layers = [unit for unit in units if isinstance(unit, MoE)]
        linears = [linear for moe in layers for linear in moe.experts.linears]
        self.num_layers = len(layers)
        self._one_of_each = MatmulWork()
        self._one_of_each.add(linears, count=1)
        self._nbytes = sum(moe.experts.nbytes for moe in layers)
        self._joining_core_s = joining_core_s(linears)
        self._num_matrices = len(linears)
        routings = ((moe.routing.num_experts, moe.routing.top_k) for moe in layers)
        self.num_experts, self.top_k = max(routings, default=(1, 1))

    def needed_share(self, num_tokens: int) -> float:
        return 1 - (1 - self.top_k / self.num_experts) ** num_tokens

    def num_matrices(self, num_tokens: int) -> float:
        return self.num_experts * self.needed_share(num_tokens) * self._num_matrices

    def nbytes(self, num_tokens: int) -> float:
        return self.num_experts * self.needed_share(num_tokens) * self._nbytes

    def joining_core_s(self, num_tokens: int) -> float:
        return self.num_experts * self.needed_share(num_tokens) * self._joining_core_s

    def seconds(self, rates: DeviceRates, num_tokens: int, micro_batch_tokens: int) -> float:
        count = self.num_experts * self.needed_share(num_tokens)
        return count * self._one_of_each.seconds(rates, num_tokens * self.top_k / count, micro_batch_tokens)


class StateWork(NamedTuple):
    """The work on one layer of the KV cache."""

    layout: LayerLayout
    num_heads: int

    def seconds(self, rates: DeviceRates, shape: BatchShape) -> float:
        layout = self.layout
        num_queries = shape.num_tokens / shape.num_sequences
        if isinstance(layout, RecurrentLayout):  # It counts like keys and values of twice its size.
            num_values = 4.0 * layout.state_size
        elif isinstance(layout, SparseLayout):  # Each token gathers its own rows, which only its heads share.
            spec = layout.spec
            length = int(shape.num_past + (num_queries + 1) / 2)
            seconds = spec.max_keys(length) * 2 * spec.head_dim * rates.attention.at(spec.num_heads)
            if spec.index_heads and (num_groups := length // spec.group_tokens) > spec.top_k:
                seconds += num_groups * spec.index_dim * rates.attention.at(spec.index_heads)
            return shape.num_tokens * seconds
        else:
            num_keys = min(shape.num_past + (num_queries + 1) / 2, layout.window or math.inf)
            num_values = num_keys * 2 * layout.num_kv_heads * layout.head_dim
            num_queries *= self.num_heads / layout.num_kv_heads
        return shape.num_sequences * num_values * rates.attention.at(num_queries)


def state_traffic(layout: LayerLayout, shape: BatchShape) -> tuple[float, float]:
    """Return the bytes of a layer of the KV cache that a sweep reads and writes, if the layer must move."""
    if isinstance(layout, RecurrentLayout):
        return (shape.num_sequences * layout.page_nbytes,) * 2
    read = written = 0.0
    for part in parts_of(layout):
        assert not isinstance(part, RecurrentLayout)
        token_nbytes = part.page_nbytes / PAGE_TOKENS
        read += shape.num_sequences * min(shape.num_past, part.window or shape.num_past) * token_nbytes
        written += (shape.num_tokens + shape.num_sequences * PAGE_TOKENS) * token_nbytes
    return read, written
