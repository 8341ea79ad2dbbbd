"""One running sweep, which executes operations one at a time from Python, and the logits that it leaves."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import cast, overload

import numpy as np

from offload.layers.builder import DeviceContext
from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.memory.activations import AuxHiddenStates
from offload.memory.arena import Staging, Tiers
from offload.memory.embeddings import EmbeddingReader
from offload.memory.experts import ExpertCache
from offload.memory.kv_cache import KVCache
from offload.memory.kv_sweep import BatchTables, KVLayerAccess
from offload.memory.weights import WeightStore
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Array, Tier
from offload.ops.moe import MAX_EXPERT_GROUPS, ExpertBatch
from offload.ops.program import Call, Copy, Launch, Op, Poll, RunExperts, Wait


@dataclass(frozen=True, eq=False)
class Logits(Sequence[np.ndarray]):
    """A row for each output, put together only if it is asked for. They last until the next sweep."""

    spec: ModelSpec
    blocks: Sequence[np.ndarray]  # for each block of the LM head: [outputs, the block's tokens]

    def __len__(self) -> int:
        return len(self.blocks[0])

    @overload
    def __getitem__(self, rows: int) -> np.ndarray: ...

    @overload
    def __getitem__(self, rows: slice) -> "Logits": ...

    def __getitem__(self, rows: int | slice) -> "np.ndarray | Logits":
        blocks = [block[rows] for block in self.blocks]
        if isinstance(rows, slice):
            return Logits(self.spec, blocks)
        logits = np.concatenate(blocks)
        if self.spec.logit_gain != 1:
            logits *= self.spec.logit_gain
        if cap := self.spec.logit_cap:
            logits /= cap
            np.tanh(logits, out=logits)
            logits *= cap
        return logits


Pairs = Mapping[int, list[int]]  # by expert: `token * top_k + choice`


class SweepCancelled(Exception):
    """Nobody wants the rest of this sweep."""


@dataclass(frozen=True)
class Stores:
    """The memory of a runner, which all its sweeps share."""

    tiers: Tiers
    devices: Mapping[Tier, DeviceContext]
    index_staging: Mapping[Tier, Staging]  # for what lasts a sweep
    expert_staging: Mapping[Tier, Staging]  # for what lasts an MoE layer
    weights: WeightStore
    experts: ExpertCache
    kv_cache: KVCache
    embeddings: EmbeddingReader
    aux_states: AuxHiddenStates


class RunningSweep:
    def __init__(
        self, stores: Stores, tables: BatchTables, kv_access: KVLayerAccess, is_cancelled: Callable[[], bool]
    ) -> None:
        self.stores = stores
        self.tables = tables
        self.batch = tables.batch
        self.kv_access = kv_access
        self.read_rows = stores.embeddings.read_rows
        self.read_integers = stores.embeddings.read_integers
        self._is_cancelled = is_cancelled
        self._contexts: list[AbstractContextManager[object]] = []

    def execute(self, op: Op) -> None:
        match op:
            case Call(action):
                action(self)
            case Poll():
                if self._is_cancelled():
                    raise SweepCancelled
            case Launch(device, kernel, arguments, keywords):
                getattr(self.stores.devices[device].kernels, kernel)(*arguments, **keywords)
            case Copy(target, source):
                self.stores.tiers.queue(Tier.GPU).copy(target, source)
            case Wait():
                self.stores.tiers.wait_for_gpu()
            case RunExperts():
                self._run_experts(op)

    def enter(self, context: AbstractContextManager[object]) -> None:
        """Enter a context that lasts over several operations, until the matching `exit`."""
        context.__enter__()
        self._contexts.append(context)

    def exit(self) -> None:
        self._contexts.pop().__exit__(None, None, None)

    def unwind(self, error: BaseException) -> None:
        while self._contexts:
            self._contexts.pop().__exit__(type(error), error, error.__traceback__)

    def recent_ids(self, sequence: Hashable) -> Sequence[int]:
        return self.stores.kv_cache.manager[sequence].recent_ids

    def preceding_states(self, first: int, out: np.ndarray) -> None:
        self.stores.aux_states.preceding(self.batch, first, out)

    def _run_experts(self, op: RunExperts) -> None:
        """Run the chosen experts as they arrive, each on the device that the cache names.

        Each device sums its own results in a fixed order, so the order of arrival changes no bit.
        """
        stores = self.stores
        unit = cast(MoE, op.layer)
        home = stores.devices[op.device]
        pairs: Pairs = defaultdict(list)
        for pair, expert in enumerate(op.topk_ids.ravel().tolist()):
            pairs[expert].append(pair)
        device_of = stores.experts.request(unit, {expert: len(own) for expert, own in pairs.items()})
        if op.prefetch:
            following, likely_ids = op.prefetch
            likeliest_first = list(dict.fromkeys(likely_ids.T.ravel().tolist()))
            stores.experts.prefetch(cast(MoE, following), likeliest_first)

        # The inputs cross before any work is queued, since a crossing would wait for that work.
        inputs = {}
        for tier in set(device_of.values()):
            inputs[tier] = self._to_device(op.x, home, stores.devices[tier], "routed")
            stores.expert_staging[tier].clear()
        for tier, offsets in stores.experts.arrivals():
            device = stores.devices[tier]
            weights = op.weights if device is home else unit.expert_weights(device)
            results = device.scratch("results", *op.results.shape)
            for groups, members in _expert_batches(pairs, offsets, len(op.inner)):
                inner = device.scratch("inner", len(members), op.inner.shape[1])
                mixed = device.scratch("mixed", len(members), op.mixed.shape[1])
                batch = ExpertBatch(groups, *stores.expert_staging[tier].put(groups, members))
                device.kernels.experts(inputs[tier], weights, batch, inner, mixed, results)

        if len(inputs) == 1:
            device = stores.devices[next(iter(inputs))]
            self._to_device(self._combine(op, device, op.topk_weights), device, home, "sums")
            return
        is_home = np.isin(op.topk_ids, [expert for expert, tier in device_of.items() if tier is home.tier])
        other = next(device for device in stores.devices.values() if device is not home)
        self._combine(op, home, np.where(is_home, op.topk_weights, 0))
        others = self._combine(op, other, np.where(is_home, 0, op.topk_weights))
        home.kernels.add(op.out, self._to_device(others, other, home, "results"))

    def _combine(self, op: RunExperts, device: DeviceContext, topk_weights: np.ndarray) -> Array:
        sums = device.scratch("sums", *op.out.shape)
        (placed,) = self.stores.expert_staging[device.tier].put(topk_weights)
        device.kernels.combine(device.scratch("results", *op.results.shape), placed, sums)
        return sums

    def _to_device(self, x: Array, source: DeviceContext, target: DeviceContext, name: str) -> Array:
        if source is target:
            return x
        copy = target.scratch(name, *x.shape)
        self.execute(Copy(copy, x))
        self.execute(Wait())
        return copy


def _expert_batches(
    pairs: Pairs, offsets: Mapping[int, Sequence[int]], max_pairs: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the groups and pairs of as few `ExpertBatch`es as hold these experts."""
    groups: list[tuple[int, ...]] = []
    members: list[int] = []
    group_size = min(max_pairs, MAX_CPU_TOKENS)
    for expert, matrix_offsets in offsets.items():
        for start in range(0, len(pairs[expert]), group_size):
            group = pairs[expert][start : start + group_size]
            if len(members) + len(group) > max_pairs or len(groups) == MAX_EXPERT_GROUPS:
                yield np.array(groups, np.int64), np.array(members, np.int32)
                groups = []
                members = []
            groups.append((expert, len(members), len(members) + len(group), *matrix_offsets))
            members += group
    yield np.array(groups, np.int64), np.array(members, np.int32)
