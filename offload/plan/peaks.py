"""The most that a plan will hold in each tier."""

from offload.plan import ledger
from offload.plan.plan import Plan
from offload.sizes import MIB
from offload.spec.pages import Fill, pages_for
from offload.spec.placement import Tier, footprint

_HUGE_PAGE_NBYTES = 2 * MIB


def peak_nbytes(plan: Plan, tier: Tier) -> int:
    """With the context of every sequence of the workload full, as far as there are pages."""
    if tier not in plan.ledgers:
        return 0
    shared = plan.ledgers[tier]["shared"]
    count = plan.tuning.num_sequences
    fill = Fill(min(count * pages_for(plan.context), plan.max_pages), count)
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
    nbytes[plan.request.pinned_tier] += footprint(*set(plan.spec.pinned).difference(plan.spec.units))
    return nbytes
