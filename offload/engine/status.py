"""What the engine is doing, for those who watch it from other threads."""

from collections.abc import Mapping
from typing import NamedTuple

from offload.plan import Plan
from offload.spec.placement import Placement, Tier
from offload.store.table import Pool, pool_of


class TierUse(NamedTuple):
    budget_nbytes: int | None  # the disk has none
    weight_nbytes: int
    cache_nbytes: int  # KV and recurrent state in use, by requests and by cached prefixes


class Status(NamedTuple):
    num_running: int
    num_waiting: int
    max_running: int
    num_prefixes: int  # cached
    tiers: Mapping[Tier, TierUse]
    failure: str | None  # of the last sweep
    # Since the start:
    num_sweeps: int
    computed_tokens: int  # of prompts
    cached_tokens: int  # of prompts
    generated_tokens: int
    nbytes_read: int
    drafted_tokens: int
    accepted_tokens: int


def tier_uses(plan: Plan, placement: Placement, num_pages: Mapping[Pool, int]) -> dict[Tier, TierUse]:
    weights, cache, budgets = placement.weight_nbytes(plan.spec), dict.fromkeys(Tier, 0), plan.request.budgets
    for layout, home in zip(plan.layout.layers, placement.cache.homes, strict=True):
        cache[home.tier] += num_pages[pool_of(layout)] * layout.page_nbytes
    return {
        tier: TierUse(budgets[tier].nbytes if tier in budgets else None, weights[tier], cache[tier])
        for tier in plan.ledgers
    }
