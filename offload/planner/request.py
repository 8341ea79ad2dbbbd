"""The planner's inputs: memory budgets, the request that a plan must meet, and the tuning that it varies."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from offload.layers.model import ModelSpec
from offload.limits import HostLimits
from offload.memory.kv_layout import KVLayout
from offload.memory.placement import Split, footprint
from offload.ops.device import Tier
from offload.planner.policy import USUAL_PROMPT_TOKENS, Policy
from offload.sizes import GIB, MIB, format_size

logger = logging.getLogger(__name__)

# A default budget leaves this share of the free memory, within these bounds, to other programs.
_RAM_MARGIN_SHARE, _MAX_RAM_MARGIN = 0.1, 2 * GIB
_VRAM_MARGIN_SHARE, _MIN_VRAM_MARGIN, _MAX_VRAM_MARGIN = 0.05, 512 * MIB, GIB
_USUAL_REPLY_TOKENS = 128
_DRAFT_HEAD_GPU_SHARE = 0.7  # A draft head that would take more of the GPU's room stays in RAM.


class Budget(NamedTuple):
    nbytes: int
    process_nbytes: int  # the part that is held outside the arena: libraries, kernels, the tokenizer
    estimated_nbytes: int | None = None  # if that part was measured, an estimate that never varies

    @property
    def free_nbytes(self) -> int:
        return self.nbytes - self.process_nbytes

    def without_noise(self) -> "Budget":
        return Budget(self.nbytes, self.estimated_nbytes or self.process_nbytes)


class Workload(NamedTuple):
    num_sequences: int
    prompt_tokens: int
    max_tokens: int


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The choices that make one plan differ from another."""

    num_sequences: int = 1  # in flight
    micro_batch_tokens: int  # on the GPU, if there is one
    sweep_tokens: int  # the most in one sweep
    read_ahead: int = 1  # stages in RAM's ring
    upload_ahead: int = 1  # stages in the GPU's ring
    activations: Split
    gpu_cache_share: float = 1  # the largest share of the KV layers that may displace weights from the GPU


@dataclass(frozen=True)
class PlanRequest:
    spec: ModelSpec
    layout: KVLayout
    exact: bool
    budgets: Mapping[Tier, Budget]  # the CPU's, and the GPU's if there is one
    spill_nbytes: int  # the room on disk
    policy: Policy = field(default_factory=Policy)
    context: int | None = None  # None means the most that fits, up to the model's limit and `context_cap`.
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
        """Where the draft head's units stay: on the GPU, if they leave room there for the model's."""
        gpu = self.budgets.get(Tier.GPU)
        fits = gpu and footprint(*self.spec.draft_units) <= _DRAFT_HEAD_GPU_SHARE * gpu.free_nbytes
        return Tier.GPU if fits and self.policy.weights_site is not Tier.CPU else Tier.CPU

    def workload(self, tuning: Tuning, context: int) -> Workload:
        """Return the policy's workload, with usual lengths where it gives none, cut to fit the context."""
        reply = self.policy.max_tokens or min(_USUAL_REPLY_TOKENS, context // 4)
        prompt = self.policy.prompt_tokens or min(USUAL_PROMPT_TOKENS, context - reply)
        prompt = max(min(prompt, context - 1), 1)
        return Workload(tuning.num_sequences, prompt, max(min(reply, context - prompt), 1))


def ram_budget(asked_nbytes: int | None, limits: HostLimits, process_nbytes: int) -> int:
    """Return the ceiling on the RAM of the whole process, which already holds `process_nbytes`."""
    if asked_nbytes is not None and asked_nbytes <= limits.total_nbytes:
        return asked_nbytes
    margin = min(int(limits.free_nbytes * _RAM_MARGIN_SHARE), _MAX_RAM_MARGIN)
    budget = process_nbytes + limits.free_nbytes - margin
    if asked_nbytes is not None:
        message = "--ram is more than the %s that this process can have; using at most %s."
        logger.warning(message, format_size(limits.total_nbytes), format_size(budget))
    return budget


def vram_budget(asked_nbytes: int | None, free_nbytes: int, process_nbytes: int) -> int:
    """Return the ceiling on the process's VRAM. A GPU has no swap, so no more than is free can be had."""
    available = process_nbytes + free_nbytes
    if asked_nbytes is not None and asked_nbytes <= available:
        return asked_nbytes
    margin = min(max(int(free_nbytes * _VRAM_MARGIN_SHARE), _MIN_VRAM_MARGIN), _MAX_VRAM_MARGIN)
    budget = max(available - margin, 0)
    if asked_nbytes is not None:
        message = "--vram is more than the %s that is free on the GPU; using at most %s."
        logger.warning(message, format_size(available), format_size(budget))
    return budget
