"""A request's mutable state."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property

from offload.engine.chooser import Chooser
from offload.engine.gate import Gate
from offload.engine.options import Extras
from offload.events import Event
from offload.text.adoption import Transcript


@dataclass(eq=False)
class Sequence:
    """It leaves the engine once: with `Finished` or an exception last in its outbox, or cancelled."""

    prompt: Transcript
    num_lasting: int  # of the prompt's tokens, that the conversation's next prompt will also start with
    chooser: Chooser
    gate: Gate
    extras: Extras
    cached: bool  # whether it takes from the prefix cache and adds to it
    outbox: deque[Event | Exception] = field(default_factory=deque)
    cancelled: bool = False
    started_at: float | None = None
    first_token_at: float = 0.0
    nbytes_read_before: int = 0
    experts_before: tuple[int, int] = (0, 0)  # needed and held, up to its first token
    decode_sweeps: int = 0

    @cached_property
    def prompt_ids(self) -> list[int]:
        token_ids: list[int] = self.prompt.token_ids.tolist()
        return token_ids

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.gate.token_ids)

    @property
    def max_total_tokens(self) -> int:
        return len(self.prompt_ids) + self.gate.stopping.max_tokens
