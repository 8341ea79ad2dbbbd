"""A model as frozen data. Every difference between families is a value here, not a branch elsewhere."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from offload.layers.attention import Attention
from offload.layers.base import Unit, find
from offload.layers.deltanet import DeltaNet
from offload.layers.experts import SlotOrder
from offload.layers.head import HeadBlock, Projection
from offload.layers.mla import MLA
from offload.layers.moe import MoE
from offload.layers.mtp import MTPInput
from offload.layers.ngram_memory import NgramMemory, NgramTable
from offload.layers.residual import StreamMerge
from offload.ops.attention import Indexer, Rope
from offload.ops.linear import Linear, Norm, Vector, WeightKind
from offload.ops.moe import Experts
from offload.quant.formats import TensorInfo
from offload.sizes import round_up

Mixer = Attention | MLA | DeltaNet | NgramMemory


@dataclass(frozen=True, eq=False)
class DraftHead:
    """A drafter whose units stay resident, and whose state lies in the model's own pages."""

    spec: "ModelSpec"
    usual_hit_rate: float  # how often its first choice is taken to be right, until it has been tried
    shares_cache: bool = False  # it attends over the model's layers. Otherwise its own come after those
    # The model's layers whose results it absorbs in each sweep. The last's has been through `final_norm`.
    aux_layers: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class ModelSpec:
    hidden_size: int
    vocab_size: int
    max_context: int
    token_embedding: TensorInfo
    position_embedding: TensorInfo | None
    project_in: Unit | None  # where embeddings are narrower than the hidden state, or a sidecar reads taps
    layers: tuple[tuple[Unit, ...], ...]  # each ends with a feed-forward block or a mixture
    final_norm: Norm | None
    project_out: Projection | StreamMerge | None
    head: tuple[HeadBlock, ...]
    num_streams: int = 1
    embedding_gain: float = 1.0
    logit_gain: float = 1.0
    logit_cap: float | None = None  # logits = cap * tanh(logits / cap)
    draft_head: DraftHead | None = None

    @property
    def residual_size(self) -> int:
        """Of the hidden state between two blocks."""
        return self.num_streams * self.hidden_size

    @cached_property
    def stages(self) -> tuple[tuple[Unit, ...], ...]:
        """The units in sweep order, with those of a layer together."""
        before = [(self.project_in,)] if self.project_in else []
        after = [(unit,) for unit in (self.project_out, *self.head) if unit]
        return (*before, *self.layers, *after)

    @cached_property
    def units(self) -> tuple[Unit, ...]:
        return tuple(unit for stage in self.stages for unit in stage)

    @cached_property
    def draft_units(self) -> tuple[Unit, ...]:
        """The sidecar's units, some of which may be the model's too."""
        return self.draft_head.spec.units if self.draft_head else ()

    @cached_property
    def all_units(self) -> tuple[Unit, ...]:
        return tuple(dict.fromkeys((*self.units, *self.draft_units)))

    @cached_property
    def mixers(self) -> tuple[Mixer, ...]:
        """Each has a layer of the cache."""
        units = self.units if self.draft_head and self.draft_head.shares_cache else self.all_units
        return tuple(unit for unit in units if isinstance(unit, Mixer))

    @cached_property
    def draft_head_layers(self) -> range:
        """Of the cache."""
        assert self.draft_head
        return range(len(self.mixers) - len(self.draft_head.spec.mixers), len(self.mixers))

    @cached_property
    def moe_layers(self) -> tuple[MoE, ...]:
        return tuple(unit for unit in self.all_units if isinstance(unit, MoE))

    @cached_property
    def indexers(self) -> tuple[Indexer, ...]:
        return tuple(find(Indexer, self.mixers))

    @cached_property
    def slots(self) -> SlotOrder:
        return SlotOrder(self.moe_layers)

    @cached_property
    def aux_units(self) -> tuple[Unit, ...]:
        """The units after which every token's state is kept. A prediction head reads its own as it drafts."""
        if isinstance(self.project_in, MTPInput):
            return (self.layers[-1][-1],)
        return (
            tuple(self.layers[index][-1] for index in self.draft_head.aux_layers) if self.draft_head else ()
        )

    @cached_property
    def tail(self) -> tuple[Unit, ...]:
        """The units after the last mixer or tap, which only tokens whose logits are wanted pass through."""
        last = self.layers[-1][-1]
        return self.units[self.units.index(last) + (last in self.aux_units) :]

    @cached_property
    def body(self) -> tuple[Unit, ...]:
        """The units before the tail, which every token passes through."""
        return self.units[: -len(self.tail)]

    @cached_property
    def kinds(self) -> tuple[WeightKind, ...]:
        return tuple(dict.fromkeys(linear.kind for linear in self.linears))

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        """Of the units, and of one expert of each mixture."""
        parts: tuple[Unit | Experts, ...] = (
            *self.all_units,
            *(mixture.experts for mixture in self.moe_layers),
        )
        return tuple(linear for part in parts for linear in part.linears)

    @cached_property
    def vectors(self) -> tuple[Vector, ...]:
        own = find(Vector, (self.final_norm, self.units, self.linears))
        return tuple(dict.fromkeys((*own, *(self.draft_head.spec.vectors if self.draft_head else ()))))

    @cached_property
    def vector_spans(self) -> dict[Vector | Rope, range]:
        """Where each vector, and each table of RoPE's frequencies, lies in one array of floats."""
        sizes: dict[Vector | Rope, int] = {
            vector: len(vector.tensors) * math.prod(vector.tensor.shape) for vector in self.vectors
        }
        sizes |= {rope: len(rope.frequencies) for rope in find(Rope, self.all_units)}
        starts = itertools.accumulate((round_up(size, 16) for size in sizes.values()), initial=0)
        return {key: range(start, start + sizes[key]) for key, start in zip(sizes, starts, strict=False)}

    @cached_property
    def row_tensors(self) -> tuple[TensorInfo, ...]:
        """Those that are read a row at a time: the embeddings and the vectors."""
        shards = (shard for table in find(NgramTable, self.mixers) for shard in table.shards)
        tables = self.token_embedding, self.position_embedding, *shards
        return (
            *(table for table in tables if table),
            *(each for vector in self.vectors for each in vector.tensors),
            *(self.draft_head.spec.row_tensors if self.draft_head else ()),
        )

    @property
    def own_paths(self) -> frozenset[Path]:
        """Without the sidecar's, which never streams."""
        return replace(self, draft_head=None).paths

    @cached_property
    def paths(self) -> frozenset[Path]:
        stored = (part for mixture in self.moe_layers for parts in mixture.experts.stored for part in parts)
        tensors = *self.row_tensors, *find(TensorInfo, self.all_units)
        return frozenset({each.path for each in tensors}.union(*(part.paths for part in stored)))
