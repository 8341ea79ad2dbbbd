"""A plan: one tuning laid out in the budgets, so that it holds however full the KV cache gets."""

import bisect
import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from offload.plan import ledger
from offload.plan.placer import NoRoom, Placer
from offload.plan.request import Budget, Request, Tuning, Workload
from offload.sizes import round_up
from offload.spec.batch import MAX_CPU_TOKENS
from offload.spec.model import ModelSpec
from offload.spec.pages import CacheLayout, Fill, pages_for
from offload.spec.placement import Placement, Route, Tier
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

    def micro_batch_tokens(self, route: Route) -> int:
        most = self.tuning.micro_batch_tokens
        return most if route.weights is Tier.GPU else min(most, MAX_CPU_TOKENS)

    def capacity(self, fill: Fill) -> Fill:
        """What is laid out for that much. The cache moves whenever it grows, so it grows in steps."""
        (num_pages, num_sequences), free = fill, self._free
        assert num_pages <= self.max_pages and num_sequences <= self.placer.most.num_sequences
        if num_pages <= free.num_pages and num_sequences <= free.num_sequences:
            return free
        step = max((1 << num_pages.bit_length()) // 16, 2)
        return Fill(min(round_up(max(num_pages, 1), step), self.max_pages), num_sequences)

    def place(self, num_pages: int, num_sequences: int = 1) -> Placement:
        """With room for at least that many."""
        if (fill := self.capacity(Fill(num_pages, num_sequences))) not in self._last_placed:
            self._last_placed.clear()
            self._last_placed[fill] = self.placer.place(fill)
        return self._last_placed[fill]

    @functools.cached_property
    def _last_placed(self) -> dict[Fill, Placement]:
        return {}

    @functools.cached_property
    def _free(self) -> Fill:
        """The most that displaces nothing. Pages come before sequences."""

        def rest(*fill: int) -> object:
            weights, cache, experts = self.placer.place(Fill(*fill))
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
        return Fill(bisect.bisect(counts, False, key=lambda pages: rest(pages, count) != first), count)


def _roomiest(request: Request, tuning: Tuning, context: int, rooms: Mapping[Tier, range]) -> Placer:
    """Where each sequence holds state of its own, fewer may overlap, down to the workload's number."""
    most = _most(request, tuning, context, rooms)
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


def _most(request: Request, tuning: Tuning, context: int, rooms: Mapping[Tier, range]) -> Fill:
    """More than is needed, for overlapping requests and cached prefixes, if the best tier has room."""
    needed, running = _needed_pages(request, tuning, context), request.max_running(tuning)
    if request.policy.weights or request.policy.kv_cache:
        return Fill(needed, running)
    placer, order = Placer(request, tuning, rooms, Fill(needed)), request.spec.slots
    room = len(placer.free(next(iter(rooms)))) - 2 * placer.stage_nbytes - order.nbytes(order.least)
    count = running + _SNAPSHOTS * request.layout.counts_sequences
    if 2 * sum(placer.sizes(Fill(needed, count))) > room:
        count = running
    counts = range(1, running * pages_for(context) + 1)
    num_pages = bisect.bisect(counts, room, key=lambda pages: sum(placer.sizes(Fill(pages, count))))
    return Fill(max(needed, num_pages), count)


def _trimmed(placer: Placer) -> Placer:
    """Without the memory that no placement would use."""
    used = {tier: placer.used_nbytes(tier, placer.most) for tier in placer.rooms}
    return replace(placer, rooms={tier: room[: used[tier]] for tier, room in placer.rooms.items()})
