"""What a plan should do for a workload: its speed, and its peak in each tier."""

from dataclasses import replace
from typing import NamedTuple

from offload.plan import ledger
from offload.plan.cost import Cost, CostModel
from offload.plan.hardware import Hardware
from offload.plan.plan import Plan
from offload.plan.request import Workload
from offload.plan.work import Shape
from offload.sizes import MIB, ceil_div
from offload.spec.pages import Fill, pages_for
from offload.spec.placement import Placement, Tier

_HUGE_PAGE_NBYTES = 2 * MIB


class Forecast(NamedTuple):
    workload: Workload
    placement: Placement  # halfway through the replies
    prefill: Cost  # of the middle sweep
    prefill_s: float
    decode: Cost

    @property
    def seconds(self) -> float:
        return self.prefill_s + (self.workload.max_tokens - 1) * self.decode.seconds

    @property
    def prefill_tokens_per_s(self) -> float:
        return self.workload.num_sequences * self.workload.prompt_tokens / self.prefill_s

    @property
    def decode_tokens_per_s(self) -> float:
        """Of all sequences together."""
        return self.workload.num_sequences / self.decode.seconds


def forecast(plan: Plan, hardware: Hardware, workload: Workload) -> Forecast:
    count, prompt, reply = workload
    num_pages = min(count * pages_for(prompt + reply // 2), plan.max_pages)
    costs = CostModel(plan, hardware, plan.placer.place(Fill(num_pages, count)))
    num_sweeps = ceil_div(count * prompt, costs.chunk_tokens)
    num_tokens = ceil_div(count * prompt, num_sweeps)
    sharing = ceil_div(num_tokens, prompt)
    prefill = costs.cost(Shape(sharing, num_tokens, max(prompt - num_tokens, 0) / 2, sharing))
    decode = costs.cost(Shape(count, count, prompt + reply / 2, count))
    return Forecast(workload, costs.placement, prefill, num_sweeps * prefill.seconds, decode)


def zstd_speedup(plan: Plan, hardware: Hardware) -> float | None:
    """Of decoding, against the same plan with plain weights. None if they are plain."""
    if not hardware.unpacking:
        return None
    plain = forecast(plan, replace(hardware, unpacking=None), plan.workload)
    return plain.decode.seconds / forecast(plan, hardware, plan.workload).decode.seconds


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
