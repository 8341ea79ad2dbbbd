"""A plan: one tuning laid out in the budgets, so that it holds however full the KV cache gets."""

import bisect
import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from offload.layers.model import ModelSpec
from offload.memory.kv_layout import KVCapacity, KVLayout
from offload.memory.placement import ComputePlacement, Placement, footprint
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Tier
from offload.ops.pages import pages_for
from offload.planner import ledger
from offload.planner.ledger import PlanRequest, Tuning, Workload
from offload.planner.placer import NoRoom, Placer
from offload.sizes import round_up
from offload.system import HUGE_PAGE_NBYTES, IO_ALIGNMENT

_READ_AHEAD_WITHOUT_DRAFT = 2
_NUM_SNAPSHOTS = 24  # cached copies of sliding windows and recurrent state, beside the running sequences'
_STEP_PAGES = (2, 4, 8, 16, 32)  # the choices for the KV cache's smallest step
_GPU_STEP_SHARE = 0.02  # of the GPU's room, which that step may take before it is needed


@dataclass(frozen=True)
class Plan:
    context: int
    # Each arena's parts in order. Weights and KV cache both lie in the last, "shared".
    ledgers: Mapping[Tier, Mapping[str, range]]
    placer: Placer

    @classmethod
    def lay_out(cls, request: PlanRequest, tuning: Tuning, context: int) -> Self:
        """Lay out an arena for each tier, or raise `NoRoom`."""
        parts, rooms = {}, {}
        for tier in (tier for tier in Tier if tier in request.budgets or tier is Tier.DISK):
            parts[tier] = ledger.fixed_parts(request, tuning, tier, context)
            if tier is Tier.DISK:
                stop = request.spill_nbytes
            else:
                stop = request.budgets[tier].nbytes - ledger.outside_nbytes(request, tuning, tier, context)
            rooms[tier] = range(sum(parts[tier].values()), stop // IO_ALIGNMENT * IO_ALIGNMENT)
            if rooms[tier].stop < rooms[tier].start:
                raise NoRoom(tier)
        placer = _make_placer(request, tuning, context, rooms)
        ledgers = {tier: ledger.laid_out(parts[tier] | {"shared": len(placer.rooms[tier])}) for tier in parts}
        return cls(context, ledgers, placer)

    @property
    def request(self) -> PlanRequest:
        return self.placer.request

    @property
    def tuning(self) -> Tuning:
        return self.placer.tuning

    @property
    def spec(self) -> ModelSpec:
        return self.request.spec

    @property
    def layout(self) -> KVLayout:
        return self.request.layout

    @property
    def max_pages(self) -> int:
        """The KV pages of all sequences together, which hold at least one full context."""
        return self.placer.max_capacity.num_pages

    @property
    def max_running(self) -> int:
        return min(self.placer.max_capacity.num_sequences, self.request.max_running(self.tuning))

    @property
    def max_outputs(self) -> int:
        return self.request.max_outputs(self.tuning)

    @property
    def backlog_nbytes(self) -> int:
        return ledger.backlog_nbytes(self.request, self.tuning)

    @property
    def workload(self) -> Workload:
        return self.request.workload(self.tuning, self.context)

    @functools.cached_property
    def reproducible(self) -> "Plan":
        """This plan without the noise of measuring the process, for choices that every run should share."""
        budgets = {tier: budget.without_noise() for tier, budget in self.request.budgets.items()}
        with contextlib.suppress(NoRoom):
            if budgets != self.request.budgets:
                return Plan.lay_out(replace(self.request, budgets=budgets), self.tuning, self.context)
        return self

    @functools.cached_property
    def without_draft(self) -> "Plan":
        """A plan for the same arenas that gives the drafter's memory and deep read-ahead to weights."""
        rooms = {tier: range(old["draft"].start, old["shared"].stop) for tier, old in self.ledgers.items()}
        ledgers = {
            tier: {**self.ledgers[tier], "draft": room[:0], "shared": room} for tier, room in rooms.items()
        }
        read_ahead = self.request.policy.read_ahead or min(self.tuning.read_ahead, _READ_AHEAD_WITHOUT_DRAFT)
        request = replace(self.request, draft_nbytes={}, is_head_evicted=bool(self.spec.draft_head))
        tuning = replace(self.tuning, read_ahead=read_ahead)
        placer = Placer(request, tuning, rooms, self.placer.max_capacity)
        try:
            placer.place(placer.max_capacity)
        except NoRoom:  # The units that a head shares with the model may have no other home.
            return self
        return Plan(self.context, ledgers, placer)

    def within(self, ram_nbytes: int) -> "Plan":
        """Return a plan for the same arenas that gives up weights to use only so much of the one in RAM."""
        withheld = self.arena_nbytes(Tier.CPU) - ram_nbytes
        return replace(self, placer=replace(self.placer, withheld_nbytes=withheld)) if withheld else self

    def min_ram_nbytes(self, capacity: KVCapacity) -> int:
        """Return how much of the arena in RAM that KV cache needs, once the weights have given way."""
        placer = self._leanest_placer
        placement = placer.place(KVCapacity(*map(min, capacity, placer.max_capacity)))
        return self.arena_nbytes(Tier.CPU) - len(placer.vacant(placement))

    def arena_nbytes(self, tier: Tier) -> int:
        return self.ledgers[tier]["shared"].stop

    def micro_batch_tokens(self, compute: ComputePlacement) -> int:
        limit = self.tuning.micro_batch_tokens
        return limit if compute.weights is Tier.GPU else min(limit, MAX_CPU_TOKENS)

    def round_up_capacity(self, needed: KVCapacity) -> KVCapacity:
        """Return the capacity to lay out for `needed`. Growing moves the KV cache, so it grows in steps.

        A step adds up to an eighth, or more with a GPU. Room that no weights need is laid out all at once.
        """
        num_pages, num_sequences = needed
        assert num_pages <= self.max_pages and num_sequences <= self.placer.max_capacity.num_sequences
        if self._min_step_pages > _STEP_PAGES[0]:  # Then an idle model keeps a step too, and its programs.
            num_pages = max(num_pages, min(self._min_step_pages, self.max_pages))
        if num_pages <= self._free_capacity.num_pages and num_sequences <= self._free_capacity.num_sequences:
            return self._free_capacity
        step = max((1 << num_pages.bit_length()) // 16, self._min_step_pages)
        return KVCapacity(min(round_up(max(num_pages, 1), step), self.max_pages), num_sequences)

    def place(self, num_pages: int, num_sequences: int = 1) -> Placement:
        """Return a placement with room for at least that many KV pages and sequences."""
        rounded = self.round_up_capacity(KVCapacity(num_pages, num_sequences))
        if rounded not in self._last_placement:
            self._last_placement.clear()
            self._last_placement[rounded] = self.placer.place(rounded)
        return self._last_placement[rounded]

    @functools.cached_property
    def _min_step_pages(self) -> int:
        """Each step drops the programs, and a GPU's take several tokens' time to record again."""
        if Tier.GPU not in self.ledgers:
            return _STEP_PAGES[0]
        one, two = (sum(self.placer.sizes(KVCapacity(num_pages))) for num_pages in (1, 2))
        max_nbytes = _GPU_STEP_SHARE * len(self.placer.rooms[Tier.GPU])
        affordable = [count for count in _STEP_PAGES if count * (two - one) <= max_nbytes]
        return max(affordable, default=_STEP_PAGES[0])

    @functools.cached_property
    def _leanest_placer(self) -> Placer:
        return self.within(0).placer

    @functools.cached_property
    def _last_placement(self) -> dict[KVCapacity, Placement]:
        return {}

    @functools.cached_property
    def _free_capacity(self) -> KVCapacity:
        """The largest KV capacity that displaces nothing. More pages are preferred to more sequences."""

        def homes(num_pages: int, num_sequences: int) -> object:
            placement = self.placer.place(KVCapacity(num_pages, num_sequences))
            weights, cache, experts = placement
            layers = zip(cache.homes, cache.sizes, strict=True)
            largest_away = max((size for home, size in layers if home.tier is not Tier.GPU), default=1)
            ring_depths = [len(ring) // largest_away for ring in cache.rings.values()]
            tiers = [home.tier for home in cache.homes]
            return weights, experts, tiers, ring_depths, self.placer.excess_nbytes(placement)

        empty = homes(1, 1)
        max_pages, count = self.placer.max_capacity
        if self.layout.counts_sequences and homes(max_pages, count) != empty:
            count = bisect.bisect(range(1, count + 1), False, key=lambda n: homes(max_pages, n) != empty)
        count = max(count, 1)
        num_pages = bisect.bisect(range(1, max_pages + 1), False, key=lambda n: homes(n, count) != empty)
        return KVCapacity(num_pages, count)


def peak_nbytes(plan: Plan, tier: Tier) -> int:
    """Return a tier's use when every sequence of the workload has a full context, as far as pages allow."""
    if tier not in plan.ledgers:
        return 0
    shared = plan.ledgers[tier]["shared"]
    count = plan.tuning.num_sequences
    needed = KVCapacity(min(count * pages_for(plan.context), plan.max_pages), count)
    grown = plan.place(*needed)
    if grown is not plan.place(0, count):  # The KV cache grew by a whole step, which is more than it needs.
        needed = grown.cache.capacity
    used = plan.placer.used_nbytes(tier, needed)
    if tier is Tier.DISK:
        return shared.start + used
    # The GPU's arena is held whole. RAM is held once written, by the huge page.
    used = len(shared) if tier is Tier.GPU else used + (2 * len(plan.layout.layers) + 4) * HUGE_PAGE_NBYTES
    outside = ledger.outside_nbytes(plan.request, plan.tuning, tier, plan.context)
    return outside + shared.start + min(used, len(shared))


def draft_nbytes(plan: Plan) -> dict[Tier, int]:
    """Return the bytes in each arena of a draft model, or of the units that only a draft head uses."""
    nbytes = {tier: plan.request.draft_nbytes.get(tier, 0) for tier in (Tier.GPU, Tier.CPU)}
    nbytes[plan.request.draft_head_tier] += footprint(*set(plan.spec.draft_units).difference(plan.spec.units))
    return nbytes


def _make_placer(request: PlanRequest, tuning: Tuning, context: int, rooms: Mapping[Tier, range]) -> Placer:
    """Return a placer for the largest KV capacity that fits, or raise `NoRoom`."""
    count, prompt, reply = request.workload(tuning, context)
    min_pages = max(pages_for(context), count * pages_for(prompt + reply))
    placer = Placer(request, tuning, rooms, KVCapacity(min_pages))
    capacity = _desired_capacity(placer, context)
    # Where each sequence holds state of its own, try fewer sequences, down to the workload's number.
    while request.layout.counts_sequences and capacity.num_sequences > count:
        with contextlib.suppress(NoRoom):
            return _trimmed(Placer(request, tuning, rooms, capacity))
        capacity = KVCapacity(min_pages, max(capacity.num_sequences // 2, count))
    return _trimmed(Placer(request, tuning, rooms, capacity))


def _desired_capacity(placer: Placer, context: int) -> KVCapacity:
    """Extend a placer's capacity for concurrent requests and cached prefixes, within the fastest tier."""
    request, min_pages = placer.request, placer.max_capacity.num_pages
    running = request.max_running(placer.tuning)
    if request.policy.weights or request.policy.kv_cache:
        return KVCapacity(min_pages, running)
    fastest = next(iter(placer.rooms))
    slots = request.spec.slots
    room = len(placer.room_after_draft_head(fastest)) - 2 * placer.stage_nbytes - slots.nbytes(slots.least)
    count = running + _NUM_SNAPSHOTS if request.layout.counts_sequences else running
    if 2 * sum(placer.sizes(KVCapacity(min_pages, count))) > room:
        count = running
    page_counts = range(1, running * pages_for(context) + 1)
    num_pages = bisect.bisect(page_counts, room, key=lambda n: sum(placer.sizes(KVCapacity(n, count))))
    return KVCapacity(max(min_pages, num_pages), count)


def _trimmed(placer: Placer) -> Placer:
    """Return the placer without the memory that none of its placements would use."""
    used = {tier: placer.used_nbytes(tier, placer.max_capacity) for tier in placer.rooms}
    return replace(placer, rooms={tier: room[: used[tier]] for tier, room in placer.rooms.items()})
