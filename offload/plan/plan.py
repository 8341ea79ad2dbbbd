"""A plan: one tuning laid out in the budgets, so that it holds however full the KV cache gets."""

import bisect
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from offload.plan import ledger
from offload.plan.placer import NoRoom, Placer
from offload.plan.request import Request, Tuning, Workload
from offload.sizes import round_up
from offload.spec.batch import MAX_CPU_TOKENS
from offload.spec.model import ModelSpec
from offload.spec.pages import PageLayout, pages_for
from offload.spec.placement import Placement, Route, Tier
from offload.system import IO_ALIGNMENT


@dataclass(frozen=True)
class Plan:
    context: int
    # Each arena's parts in order. Weights and KV cache both lie in the last, "shared".
    ledgers: Mapping[Tier, Mapping[str, range]]
    placer: Placer

    @classmethod
    def lay_out(cls, request: Request, tuning: Tuning, context: int) -> Self:
        """Raises `NoRoom` if it does not fit."""
        parts, rooms = {}, {}
        for tier in (*(site for site in Tier if site in request.budgets), Tier.DISK):
            parts[tier], stop = ledger.fixed_parts(request, tuning, tier, context), request.spill_nbytes
            if tier is not Tier.DISK:
                stop = request.budgets[tier].nbytes - ledger.outside_nbytes(request, tier, context)
            rooms[tier] = range(sum(parts[tier].values()), stop // IO_ALIGNMENT * IO_ALIGNMENT)
            if rooms[tier].stop < rooms[tier].start:
                raise NoRoom(tier)
        placer = _trimmed(Placer(request, tuning, rooms, _max_pages(request, tuning, context, rooms)))
        ledgers = {tier: ledger.laid_out(parts[tier] | {"shared": len(placer.rooms[tier])}) for tier in parts}
        return cls(context, ledgers, placer)

    @property
    def request(self) -> Request:
        return self.placer.request

    @property
    def tuning(self) -> Tuning:
        return self.placer.tuning

    @property
    def spec(self) -> ModelSpec:
        return self.request.spec

    @property
    def layout(self) -> PageLayout:
        return self.request.layout

    @property
    def max_pages(self) -> int:
        """For all sequences together. At least a full context."""
        return self.placer.max_pages

    @property
    def max_outputs(self) -> int:
        return self.request.max_outputs(self.tuning)

    @property
    def workload(self) -> Workload:
        return self.request.workload(self.tuning, self.context)

    def arena_nbytes(self, tier: Tier) -> int:
        return self.ledgers[tier]["shared"].stop

    def micro_batch_tokens(self, route: Route) -> int:
        most = self.tuning.micro_batch_tokens
        return most if route.weights is Tier.GPU else min(most, MAX_CPU_TOKENS)

    def place(self, num_pages: int) -> Placement:
        """With room for at least that many pages. The cache moves whenever it grows, so it grows in steps."""
        step = max((1 << num_pages.bit_length()) // 16, 2)
        capacity = self._free_pages if num_pages <= self._free_pages else round_up(num_pages, step)
        capacity = min(capacity, self.max_pages)
        if capacity not in self._last_placed:
            self._last_placed.clear()
            self._last_placed[capacity] = self.placer.place(capacity)
        return self._last_placed[capacity]

    @functools.cached_property
    def _last_placed(self) -> dict[int, Placement]:
        return {}

    @functools.cached_property
    def _free_pages(self) -> int:
        """The most that displace nothing."""

        def rest(num_pages: int) -> object:
            weights, cache = self.placer.place(num_pages)
            return (
                weights,
                [home.tier for home in cache.homes],
                [len(r) // num_pages for r in cache.rings.values()],
            )

        first = rest(1)
        return bisect.bisect(range(1, self.max_pages + 1), False, key=lambda count: rest(count) != first)


def _max_pages(request: Request, tuning: Tuning, context: int, rooms: Mapping[Tier, range]) -> int:
    """For the workload or a full context. More, for overlapping requests, if the best tier has room."""
    workload = request.workload(tuning, context)
    needed = max(
        pages_for(context), workload.num_sequences * pages_for(workload.prompt_tokens + workload.max_tokens)
    )
    if request.policy.weights or request.policy.kv_cache:
        return needed
    room = len(next(iter(rooms.values()))) - 2 * Placer(request, tuning, rooms, needed).stage_nbytes
    return max(
        needed, min(request.max_outputs(tuning) * pages_for(context), room // request.layout.nbytes(1))
    )


def _trimmed(placer: Placer) -> Placer:
    """Without the memory that no placement would use."""
    used = {tier: placer.used_nbytes(tier, placer.max_pages) for tier in placer.rooms}
    return replace(placer, rooms={tier: room[: used[tier]] for tier, room in placer.rooms.items()})
