"""A plan: one tuning laid out in the budgets, so that it holds however full the KV cache gets."""

import bisect
import contextlib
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
from offload.spec.pages import CacheLayout, Fill, pages_for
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
                stop = request.budgets[tier].nbytes - ledger.outside_nbytes(request, tuning, tier, context)
            rooms[tier] = range(sum(parts[tier].values()), stop // IO_ALIGNMENT * IO_ALIGNMENT)
            if rooms[tier].stop < rooms[tier].start:
                raise NoRoom(tier)
        placer = _roomiest(request, tuning, context, rooms)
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
    def layout(self) -> CacheLayout:
        return self.request.layout

    @property
    def max_pages(self) -> int:
        """For all sequences together. At least a full context."""
        return self.placer.most.num_pages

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

    def place(self, num_pages: int, num_sequences: int = 1) -> Placement:
        """With room for at least that many pages. The cache moves whenever it grows, so it grows in steps."""
        assert num_pages <= self.max_pages and num_sequences <= self.placer.most.num_sequences
        step = max((1 << num_pages.bit_length()) // 16, 2)
        capacity = self._free_pages if num_pages <= self._free_pages else round_up(num_pages, step)
        fill = Fill(min(capacity, self.max_pages), num_sequences)
        if fill not in self._last_placed:
            self._last_placed.clear()
            self._last_placed[fill] = self.placer.place(fill)
        return self._last_placed[fill]

    @functools.cached_property
    def _last_placed(self) -> dict[Fill, Placement]:
        return {}

    @functools.cached_property
    def _free_pages(self) -> int:
        """The most that displace nothing."""

        def rest(num_pages: int) -> object:
            weights, cache, experts = self.placer.place(Fill(num_pages))
            return (
                weights,
                experts,
                [home.tier for home in cache.homes],
                [len(ring) // max(cache.sizes) for ring in cache.rings.values()],
            )

        first = rest(1)
        return bisect.bisect(range(1, self.max_pages + 1), False, key=lambda count: rest(count) != first)


def _roomiest(request: Request, tuning: Tuning, context: int, rooms: Mapping[Tier, range]) -> Placer:
    """Where each sequence holds state of its own, fewer may overlap, down to the workload's number."""
    most = Fill(_max_pages(request, tuning, context, rooms), request.max_outputs(tuning))
    while request.layout.counts_sequences and most.num_sequences > tuning.num_sequences:
        with contextlib.suppress(NoRoom):
            return _trimmed(Placer(request, tuning, rooms, most))
        most = Fill(
            _needed_pages(request, tuning, context), max(most.num_sequences // 2, tuning.num_sequences)
        )
    return _trimmed(Placer(request, tuning, rooms, most))


def _needed_pages(request: Request, tuning: Tuning, context: int) -> int:
    """For the workload or a full context."""
    count, prompt, reply = request.workload(tuning, context)
    return max(pages_for(context), count * pages_for(prompt + reply))


def _max_pages(request: Request, tuning: Tuning, context: int, rooms: Mapping[Tier, range]) -> int:
    """More than are needed, for overlapping requests, if the best tier has room."""
    needed, count = _needed_pages(request, tuning, context), request.max_outputs(tuning)
    if request.policy.weights or request.policy.kv_cache:
        return needed
    placer, order = Placer(request, tuning, rooms, Fill(needed)), request.spec.slots
    room = len(next(iter(rooms.values()))) - 2 * placer.stage_nbytes - order.nbytes(order.least)
    counts = range(1, count * pages_for(context) + 1)
    return max(needed, bisect.bisect(counts, room, key=lambda pages: sum(placer.sizes(Fill(pages, count)))))


def _trimmed(placer: Placer) -> Placer:
    """Without the memory that no placement would use."""
    used = {tier: placer.used_nbytes(tier, placer.most) for tier in placer.rooms}
    return replace(placer, rooms={tier: room[: used[tier]] for tier, room in placer.rooms.items()})
