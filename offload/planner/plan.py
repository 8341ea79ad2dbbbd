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
from offload.planner.placer import NoRoom, Placer
from offload.planner.request import Budget, PlanRequest, Tuning, Workload
from offload.sizes import MIB, round_up
from offload.system import IO_ALIGNMENT

_PLAIN_READ_AHEAD = 2
_SNAPSHOTS = 24  # of windows and recurrent state, beside those of the running sequences


@dataclass(frozen=True)
class Plan:
    context: int
    # Each arena's parts in order. Weights and KV cache both lie in the last, "shared".
    ledgers: Mapping[Tier, Mapping[str, range]]
    placer: Placer

    @classmethod
    def lay_out(cls, request: PlanRequest, tuning: Tuning, context: int) -> Self:
        """Raises `NoRoom` if it does not fit."""
        parts, rooms = {}, {}
        for tier in (*(site for site in Tier if site in request.budgets), Tier.DISK):
            parts[tier], stop = ledger.fixed_parts(request, tuning, tier, context), request.spill_nbytes
            if tier is not Tier.DISK:
                stop = request.budgets[tier].nbytes - ledger.outside_nbytes(request, tuning, tier, context)
            rooms[tier] = range(sum(parts[tier].values()), stop // IO_ALIGNMENT * IO_ALIGNMENT)
            if rooms[tier].stop < rooms[tier].start:
                raise NoRoom(tier)
        placer = _roomiest(request, tuning, context, rooms)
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
        """For all sequences together. At least a full context."""
        return self.placer.most.num_pages

    @property
    def max_running(self) -> int:
        return min(self.placer.most.num_sequences, self.request.max_running(self.tuning))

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
    def steady(self) -> "Plan":
        """Without the noise of measuring the process, for choices that should be the same in every run."""
        budgets = {
            tier: Budget(each.nbytes, each.usual_nbytes or each.process_nbytes)
            for tier, each in self.request.budgets.items()
        }
        with contextlib.suppress(NoRoom):
            if budgets != self.request.budgets:
                return Plan.lay_out(replace(self.request, budgets=budgets), self.tuning, self.context)
        return self

    @functools.cached_property
    def without_draft(self) -> "Plan":
        """In the same arenas, with a draft model's memory, and that of reading ahead, left to weights."""
        rooms = {tier: range(each["draft"].start, each["shared"].stop) for tier, each in self.ledgers.items()}
        ledgers = {
            tier: {**self.ledgers[tier], "draft": room[:0], "shared": room} for tier, room in rooms.items()
        }
        read_ahead = self.request.policy.read_ahead or min(self.tuning.read_ahead, _PLAIN_READ_AHEAD)
        request, tuning = replace(self.request, draft_nbytes={}), replace(self.tuning, read_ahead=read_ahead)
        return Plan(self.context, ledgers, Placer(request, tuning, rooms, self.placer.most))

    def arena_nbytes(self, tier: Tier) -> int:
        return self.ledgers[tier]["shared"].stop

    def micro_batch_tokens(self, route: ComputePlacement) -> int:
        most = self.tuning.micro_batch_tokens
        return most if route.weights is Tier.GPU else min(most, MAX_CPU_TOKENS)

    def capacity(self, fill: KVCapacity) -> KVCapacity:
        """What is laid out for that much. The cache moves whenever it grows, so it grows in steps."""
        (num_pages, num_sequences), free = fill, self._free
        assert num_pages <= self.max_pages and num_sequences <= self.placer.most.num_sequences
        if num_pages <= free.num_pages and num_sequences <= free.num_sequences:
            return free
        step = max((1 << num_pages.bit_length()) // 16, 2)
        return KVCapacity(min(round_up(max(num_pages, 1), step), self.max_pages), num_sequences)

    def place(self, num_pages: int, num_sequences: int = 1) -> Placement:
        """With room for at least that many."""
        if (fill := self.capacity(KVCapacity(num_pages, num_sequences))) not in self._last_placed:
            self._last_placed.clear()
            self._last_placed[fill] = self.placer.place(fill)
        return self._last_placed[fill]

    @functools.cached_property
    def _last_placed(self) -> dict[KVCapacity, Placement]:
        return {}

    @functools.cached_property
    def _free(self) -> KVCapacity:
        """The most that displaces nothing. Pages come before sequences."""

        def rest(*fill: int) -> object:
            weights, cache, experts = self.placer.place(KVCapacity(*fill))
            return (
                weights,
                experts,
                [home.tier for home in cache.homes],
                [len(ring) // max(cache.sizes) for ring in cache.rings.values()],
            )

        first, count = rest(1), self.placer.most.num_sequences
        if self.layout.counts_sequences and rest(*self.placer.most) != first:
            count = bisect.bisect(range(1, count + 1), False, key=lambda n: rest(self.max_pages, n) != first)
        count, counts = max(count, 1), range(1, self.max_pages + 1)
        return KVCapacity(bisect.bisect(counts, False, key=lambda pages: rest(pages, count) != first), count)


def _roomiest(request: PlanRequest, tuning: Tuning, context: int, rooms: Mapping[Tier, range]) -> Placer:
    """Where each sequence holds state of its own, fewer may overlap, down to the workload's number."""
    most = _most(request, tuning, context, rooms)
    while request.layout.counts_sequences and most.num_sequences > tuning.num_sequences:
        with contextlib.suppress(NoRoom):
            return _trimmed(Placer(request, tuning, rooms, most))
        most = KVCapacity(
            _needed_pages(request, tuning, context), max(most.num_sequences // 2, tuning.num_sequences)
        )
    return _trimmed(Placer(request, tuning, rooms, most))


def _needed_pages(request: PlanRequest, tuning: Tuning, context: int) -> int:
    """For the workload or a full context."""
    count, prompt, reply = request.workload(tuning, context)
    return max(pages_for(context), count * pages_for(prompt + reply))


def _most(request: PlanRequest, tuning: Tuning, context: int, rooms: Mapping[Tier, range]) -> KVCapacity:
    """More than is needed, for overlapping requests and cached prefixes, if the best tier has room."""
    needed, running = _needed_pages(request, tuning, context), request.max_running(tuning)
    if request.policy.weights or request.policy.kv_cache:
        return KVCapacity(needed, running)
    placer, order = Placer(request, tuning, rooms, KVCapacity(needed)), request.spec.slots
    room = len(placer.free(next(iter(rooms)))) - 2 * placer.stage_nbytes - order.nbytes(order.least)
    count = running + _SNAPSHOTS * request.layout.counts_sequences
    if 2 * sum(placer.sizes(KVCapacity(needed, count))) > room:
        count = running
    counts = range(1, running * pages_for(context) + 1)
    num_pages = bisect.bisect(counts, room, key=lambda pages: sum(placer.sizes(KVCapacity(pages, count))))
    return KVCapacity(max(needed, num_pages), count)


def _trimmed(placer: Placer) -> Placer:
    """Without the memory that no placement would use."""
    used = {tier: placer.used_nbytes(tier, placer.most) for tier in placer.rooms}
    return replace(placer, rooms={tier: room[: used[tier]] for tier, room in placer.rooms.items()})


# The most that a plan will hold in each tier.


_HUGE_PAGE_NBYTES = 2 * MIB


def peak_nbytes(plan: Plan, tier: Tier) -> int:
    """With the context of every sequence of the workload full, as far as there are pages."""
    if tier not in plan.ledgers:
        return 0
    shared = plan.ledgers[tier]["shared"]
    count = plan.tuning.num_sequences
    fill = KVCapacity(min(count * pages_for(plan.context), plan.max_pages), count)
    if (grown := plan.place(*fill)) is not plan.place(0, count):  # it has room to spare
        fill = grown.cache.fill
    used = plan.placer.used_nbytes(tier, fill)
    if tier is Tier.DISK:
        return shared.start + used
    # The GPU's arena is held whole. RAM is held once written, by the huge page.
    used = len(shared) if tier is Tier.GPU else used + (2 * len(plan.layout.layers) + 4) * _HUGE_PAGE_NBYTES
    return (
        ledger.outside_nbytes(plan.request, plan.tuning, tier, plan.context)
        + shared.start
        + min(used, len(shared))
    )


def draft_nbytes(plan: Plan) -> dict[Tier, int]:
    """What a draft model or a sidecar's own units hold in each arena."""
    nbytes = {tier: plan.request.draft_nbytes.get(tier, 0) for tier in (Tier.GPU, Tier.CPU)}
    nbytes[plan.request.draft_head_tier] += footprint(*set(plan.spec.draft_units).difference(plan.spec.units))
    return nbytes
