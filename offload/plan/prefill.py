"""How much of a prompt to take in one sweep."""

import math

from offload.plan.memory import Plan
from offload.sizes import round_up

_SAFETY = 1.25  # a short chunk wastes reads; a long one only delays the next report of progress


def chunk_tokens(plan: Plan, read_s: float, token_s: float) -> int:
    """Just enough tokens that computing them, at `token_s` each, hides a sweep's `read_s` of reading."""
    hiding = round_up(max(math.ceil(_SAFETY * read_s / token_s), 1), plan.micro_batch_tokens)
    return min(hiding, plan.max_sweep_tokens)
