"""A request's mutable state."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property

from offload.engine.sampling.sampler import Sampler
from offload.engine.sampling.stopping import StopChecker
from offload.outputs import Event
from offload.sampling_params import InternalParams
from offload.tokenizer.token_reuse import Transcript


@dataclass(eq=False)
class Sequence:
    """It leaves the engine once: with `Finished` or an exception last in its outbox, or cancelled."""

    prompt: Transcript
    num_lasting: int  # of the prompt's tokens, that the conversation's next prompt will also start with
    sampler: Sampler
    stop_checker: StopChecker
    extras: InternalParams
    cached: bool  # whether it takes from the prefix cache and adds to it
    outbox: deque[Event | Exception] = field(default_factory=deque)
    cancelled: bool = False
    due: int = 0  # the sweep by which it should have its turn
    marks: set[int] = field(default_factory=set)  # the lengths at which its state is to be cached
    awaited: "tuple[Sequence, int] | None" = None  # another that will compute so many of its tokens
    num_scored: int = 0  # of the prompt's tokens
    cached_tokens: int = 0
    started_at: float | None = None
    first_token_at: float | None = None
    nbytes_read_before: int = 0
    experts_before: tuple[int, int] = (0, 0)  # needed and held, up to its first token
    decode_sweeps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @cached_property
    def prompt_ids(self) -> list[int]:
        token_ids: list[int] = self.prompt.token_ids.tolist()
        return token_ids

    @property
    def transcript(self) -> Transcript:
        return self.prompt.continued(list(self.stop_checker.token_ids))  # a copy, as other threads ask too

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.stop_checker.token_ids)

    @property
    def num_settled(self) -> int:
        return len(self.prompt_ids) + self.stop_checker.num_settled

    @property
    def num_reusable(self) -> int:
        """Of its lasting tokens, those that can spare a request work: a prompt's last is computed."""
        return min(self.num_lasting, len(self.prompt_ids) - 1)

    @property
    def max_total_tokens(self) -> int:
        return len(self.prompt_ids) + self.stop_checker.stopping.max_tokens

    @property
    def first_output(self) -> int:
        """The position of the first token whose logits it still needs."""
        scoring = self.extras.score_prompt and self.first_token_at is None
        return self.num_scored if scoring else self.num_tokens - 1

    def token_ids(self, start: int, stop: int) -> list[int]:
        count = len(self.prompt_ids)
        return (
            self.prompt_ids[start:stop]
            + self.stop_checker.token_ids[max(start - count, 0) : max(stop - count, 0)]
        )
