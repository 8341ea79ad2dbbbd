"""What the engine is doing, for those who watch it from other threads."""

from collections.abc import Mapping
from typing import NamedTuple

from offload.spec.placement import Tier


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
