"""A request's mutable state."""

from collections import deque
from dataclasses import dataclass, field

from offload.engine.gate import Gate
from offload.engine.sampling import Sampler
from offload.events import Event


@dataclass(eq=False)
class Sequence:
    """It leaves the engine once: with `Finished` or an exception last in its outbox, or cancelled."""

    prompt_ids: list[int]
    sampler: Sampler
    gate: Gate
    outbox: deque[Event | Exception] = field(default_factory=deque)
    cancelled: bool = False
    started_at: float | None = None
    first_token_at: float = 0.0
    nbytes_read_before: int = 0
    experts_before: tuple[int, int] = (0, 0)  # needed and held, up to its first token
    decode_sweeps: int = 0

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.gate.token_ids)

    @property
    def max_total_tokens(self) -> int:
        return len(self.prompt_ids) + self.gate.stopping.max_tokens
