"""The arithmetic and the traffic in a sweep, by kind of part."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from offload.layers.attention import Attention
from offload.layers.base import Unit
from offload.layers.head import Projection
from offload.layers.mla import MLA
from offload.layers.model import Mixer, ModelSpec
from offload.layers.moe import MoE
from offload.layers.residual import ResidualBlock
from offload.memory.kv_layout import LayerLayout
from offload.ops.batch import Batch
from offload.ops.linear import WeightKind
from offload.ops.moe import Experts
from offload.ops.pages import PAGE_TOKENS
from offload.ops.recurrent import RecurrentLayout
from offload.planner.hardware import DeviceRates
from offload.sizes import ceil_div

_MIXTURE_CALLS = 16  # routing, finding the experts and running them take as long as so many


class BatchShape(NamedTuple):
    """A sweep's batch, as if its sequences were alike."""

    num_sequences: int
    num_tokens: int  # in all
    num_past: float  # of each
    num_outputs: int

    @classmethod
    def of(cls, batch: Batch) -> Self:
        context_lens = [segment.num_past for segment in batch.segments]
        return cls(len(context_lens), len(batch), sum(context_lens) / len(context_lens), len(batch.outputs))


ONE_TOKEN = BatchShape(1, 1, 0, 1)


class MatmulWork:
    """Those of some units, and the small kernels between them."""

    def __init__(self, parts: Iterable[Unit | Experts]) -> None:
        self._weights: Counter[WeightKind] = Counter()
        self._num_calls = self._num_floats = 0
        for part in parts:
            for linear in part.linears:
                self._weights[linear.kind] += linear.num_inputs * linear.num_outputs
                self._num_floats += 2 * linear.num_outputs
            self._num_calls += len(part.linears) + 2 * isinstance(part, ResidualBlock)
            self._num_calls += _MIXTURE_CALLS * isinstance(part, MoE)

    def seconds(self, rates: DeviceRates, num_tokens: float, micro_batch_tokens: int) -> tuple[float, float]:
        """In the kernels, and in calling them."""
        if not (count := -(-num_tokens // micro_batch_tokens)):
            return 0.0, 0.0
        products = sum(
            size * rates.matmuls[kind].at(num_tokens / count) for kind, size in self._weights.items()
        )
        between = 4 * num_tokens * self._num_floats / rates.memory_bytes_per_s
        return count * products + between, count * self._num_calls * rates.call_s


def absorbing(spec: ModelSpec) -> MatmulWork:
    """What a sidecar that has taps multiplies each of the model's tokens by."""
    if not (spec.draft_head and spec.aux_units and spec.draft_head.spec.project_in):
        return MatmulWork(())
    mixers = spec.draft_head.spec.mixers
    linears = [each.latent for each in mixers if isinstance(each, MLA)]
    linears += (kv for each in mixers if isinstance(each, Attention) for kv in each.inputs[-2:])
    return MatmulWork((spec.draft_head.spec.project_in, *(Projection("keys", each) for each in linears)))


class ExpertWork:
    """The experts of some mixtures, if tokens choose evenly among them. That is the worst for a cache."""

    def __init__(self, units: Iterable[Unit]) -> None:
        moe_layers = [unit for unit in units if isinstance(unit, MoE)]
        self._one_of_each = MatmulWork(mixture.experts for mixture in moe_layers)
        self._nbytes = sum(mixture.experts.nbytes for mixture in moe_layers)
        self._num_copies = sum(len(mixture.experts.linears) + 1 for mixture in moe_layers)
        routings = ((each.routing.num_experts, each.routing.top_k) for each in moe_layers)
        self.num_experts, self.top_k = max(routings, default=(1, 1))

    def num_copies(self, num_tokens: int) -> float:
        """To upload all that are needed: one for each matrix, and one's worth for the events."""
        return self._num_needed(num_tokens) * self._num_copies

    def nbytes(self, num_tokens: int) -> float:
        return self._num_needed(num_tokens) * self._nbytes

    def seconds(self, rates: DeviceRates, num_tokens: int, micro_batch_tokens: int) -> float:
        if not (self._nbytes and num_tokens):
            return 0.0
        count = self._num_needed(num_tokens)
        return (
            count * self._one_of_each.seconds(rates, num_tokens * self.top_k / count, micro_batch_tokens)[0]
        )

    def _num_needed(self, num_tokens: int) -> float:
        return self.num_experts * (1 - (1 - self.top_k / self.num_experts) ** num_tokens)


class StateWork(NamedTuple):
    """One layer of the cache, and the work on it."""

    layout: LayerLayout
    num_heads: int

    @classmethod
    def of(cls, mixer: Mixer, layout: LayerLayout) -> Self:
        return cls(layout, mixer.heads.num_heads if isinstance(mixer, Attention | MLA) else 0)

    def traffic(self, shape: BatchShape) -> tuple[float, float]:
        """The bytes that a sweep reads and writes, if they must travel."""
        layout = self.layout
        if isinstance(layout, RecurrentLayout):
            return (shape.num_sequences * layout.page_nbytes,) * 2
        read = shape.num_sequences * min(shape.num_past, layout.window or shape.num_past)
        written = shape.num_tokens + shape.num_sequences * PAGE_TOKENS
        return read * layout.page_nbytes / PAGE_TOKENS, written * layout.page_nbytes / PAGE_TOKENS

    def seconds(self, rates: DeviceRates, shape: BatchShape, micro_batch_tokens: int) -> tuple[float, float]:
        """In the kernels, and in calling them."""
        layout, each = self.layout, shape.num_tokens / shape.num_sequences
        if isinstance(layout, RecurrentLayout):  # as if its state were keys and values, in twice the bytes
            numbers, num_queries, num_calls = 4.0 * layout.state_size, each, 6
        else:
            num_keys = min(shape.num_past + (each + 1) / 2, layout.window or float("inf"))
            numbers, num_calls = num_keys * 2 * layout.num_kv_heads * layout.head_dim, 2
            num_queries = each * self.num_heads / layout.num_kv_heads
        calling_s = num_calls * ceil_div(shape.num_tokens, micro_batch_tokens) * rates.call_s
        return shape.num_sequences * numbers * rates.attention.at(num_queries), calling_s
