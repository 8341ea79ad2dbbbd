"""What a plan is asked to fit, and the choices that make one plan differ from another."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from offload.layers.base import find
from offload.layers.mla import MLA
from offload.layers.model import Mixer, ModelSpec
from offload.limits import HostLimits
from offload.memory.kv_layout import KVLayout
from offload.memory.placement import Split, footprint
from offload.ops.attention import Heads
from offload.ops.device import Tier
from offload.ops.moe import MAX_EXPERT_GROUPS
from offload.planner.policy import USUAL_PROMPT_TOKENS, Policy
from offload.sizes import GIB, MIB, format_size

# From what the user asked for and what the machine has, to the memory that a plan may use.


logger = logging.getLogger(__name__)

_MARGIN_SHARE, _MAX_MARGIN_NBYTES = 0.1, 2 * GIB  # of the free memory, left for other programs
_DESKTOP_SHARE, _MIN_DESKTOP_NBYTES, _MAX_DESKTOP_NBYTES = (
    0.05,
    512 * MIB,
    GIB,
)  # of a card's, for new windows


def ram_budget(asked_nbytes: int | None, limits: HostLimits, process_nbytes: int) -> int:
    """A ceiling on the whole process, which holds `process_nbytes` already."""
    if asked_nbytes is None:
        return (
            process_nbytes
            + limits.free_nbytes
            - min(int(limits.free_nbytes * _MARGIN_SHARE), _MAX_MARGIN_NBYTES)
        )
    if asked_nbytes <= limits.total_nbytes:
        return asked_nbytes
    budget = ram_budget(None, limits, process_nbytes)
    logger.warning(
        "--ram is more than the %s that this process can have; using at most %s.",
        format_size(limits.total_nbytes),
        format_size(budget),
    )
    return budget


def vram_budget(asked_nbytes: int | None, free_nbytes: int, process_nbytes: int) -> int:
    """The same for a GPU, which has no swap: more than is free can never be had."""
    margin = min(max(int(free_nbytes * _DESKTOP_SHARE), _MIN_DESKTOP_NBYTES), _MAX_DESKTOP_NBYTES)
    budget = max(process_nbytes + free_nbytes - margin, 0)
    if asked_nbytes is None:
        return budget
    if asked_nbytes <= process_nbytes + free_nbytes:
        return asked_nbytes
    logger.warning(
        "--vram is more than the %s that is free on the GPU; using at most %s.",
        format_size(process_nbytes + free_nbytes),
        format_size(budget),
    )
    return budget


_REPLY_TOKENS = 128  # of a workload that the policy does not describe
_PINNED_SHARE = 0.7


class Budget(NamedTuple):
    nbytes: int
    process_nbytes: int  # of those, held outside the arena: libraries, kernels, the tokenizer
    usual_nbytes: int | None = None  # if that was measured, an estimate of it that is the same in every run


class Workload(NamedTuple):
    num_sequences: int
    prompt_tokens: int
    max_tokens: int


class MatmulKind(NamedTuple):
    num_inputs: int
    quantized: bool
    rows_per_token: int
    num_matrices: int  # that those rows are shared out among, at most


@dataclass(frozen=True)
class Tuning:
    num_sequences: int  # in flight
    micro_batch_tokens: int  # on the GPU, if there is one
    sweep_tokens: int  # at most
    read_ahead: int  # the ring in RAM, in layers
    upload_ahead: int  # the one on the GPU
    activations: Split
    gpu_cache_share: float  # the most of the KV cache's layers that may displace weights from the GPU


@dataclass(frozen=True)
class PlanRequest:
    spec: ModelSpec
    layout: KVLayout
    exact: bool
    budgets: Mapping[Tier, Budget]  # the CPU's, and the GPU's if there is one
    spill_nbytes: int  # the room on disk
    policy: Policy = field(default_factory=Policy)
    context: int | None = None  # None is the most that fits, up to the model's limit and `context_cap`
    context_cap: int | None = None
    min_running: int = 8  # sequences in one sweep
    wanted_outputs: int = 0  # rows of logits in one sweep, if it has that many tokens
    draft_nbytes: Mapping[Tier, int] = field(default_factory=dict)  # the arenas of a draft model

    def max_running(self, tuning: Tuning) -> int:
        return max(1 if self.policy.gpu_batch_size else self.min_running, tuning.num_sequences)

    def max_outputs(self, tuning: Tuning) -> int:
        return max(self.max_running(tuning), min(self.wanted_outputs, tuning.sweep_tokens))

    @cached_property
    def draft_head_tier(self) -> Tier:
        """Where a sidecar's units stay: on the GPU, if they leave it room for the model's."""
        gpu = self.budgets.get(Tier.GPU)
        fits = gpu and footprint(*self.spec.draft_units) <= _PINNED_SHARE * (gpu.nbytes - gpu.process_nbytes)
        return Tier.GPU if fits and self.policy.weights_site is not Tier.CPU else Tier.CPU

    def workload(self, tuning: Tuning, context: int) -> Workload:
        reply = self.policy.max_tokens or min(_REPLY_TOKENS, context // 4)
        prompt = self.policy.prompt_tokens or min(USUAL_PROMPT_TOKENS, context - reply)
        prompt = max(min(prompt, context - 1), 1)
        return Workload(tuning.num_sequences, prompt, max(min(reply, context - prompt), 1))

    @cached_property
    def num_unmasked(self) -> int:
        """Of the layers, those in which a token sees later ones."""
        return sum(not heads.causal for heads in find(Heads, self.spec.mixers))

    @cached_property
    def widths(self) -> dict[tuple[str, bool], int]:
        """The most floats for one token in each working buffer, for mixers and for other units."""
        widths: dict[tuple[str, bool], int] = {}
        for unit in self.spec.all_units:
            for name, width in unit.widths:
                key = name, isinstance(unit, Mixer)
                widths[key] = max(widths.get(key, 0), width)
        return widths

    @cached_property
    def product_kinds(self) -> set[MatmulKind]:
        groups = [(unit.linears, 1, 1) for unit in self.spec.all_units]
        groups += [
            (each.experts.linears, each.routing.top_k, MAX_EXPERT_GROUPS) for each in self.spec.moe_layers
        ]
        for each in self.spec.mixers:
            if isinstance(each, MLA):
                groups.append(
                    ((each.keys.linear, each.values.linear), each.heads.num_heads, each.heads.num_heads)
                )
        return {
            MatmulKind(linear.num_inputs, linear.weight.format.block_size > 1, *counts)
            for linears, *counts in groups
            for linear in linears
        }
