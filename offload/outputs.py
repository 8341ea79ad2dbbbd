"""What a caller gets back: a reply, and the events of a stream."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Stats:
    load_s: float  # opening the model and reading its resident weights
    prefill_s: float  # until the first token
    decode_s: float  # after the first token
    decode_sweeps: int
    disk_bytes: int  # read during prefill and decoding
    peak_ram_bytes: int  # of the whole process so far
    # The share of the experts needed in decoding that were cached without a prefetch. None if it needed none.
    expert_hit_rate: float | None
    drafted_tokens: int  # draft tokens that were verified
    accepted_tokens: int  # draft tokens that the model sampled too


@dataclass(frozen=True)
class ToolCall:
    """A complete tool call, as a stream event and in `Reply.tool_calls`."""

    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class ToolCallDelta:
    """The next piece of a call's arguments, sent only on request. The pieces join to the whole call's."""

    name: str
    arguments: str
    is_first: bool  # whether it begins a call


@dataclass(frozen=True)
class ToolCallAbandoned:
    """Ends the deltas of a call that broke or was cut off. They lack its closing brace, so are no JSON."""

    name: str


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token_id: int
    bytes: bytes
    logprob: float  # before any penalty, filter, grammar or temperature
    top_logprobs: tuple["TokenLogprob", ...] = ()  # the likeliest tokens in its place, the best first

    @property
    def token(self) -> str:
        """This is the token's text. Part of a character shows as U+FFFD."""
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class Reply:
    text: str  # without an end token, a stop string, reasoning or tool calls
    token_ids: list[int]  # up to and including the token that ended the reply
    finish_reason: FinishReason
    usage: Usage
    stats: Stats
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    # `LLM` sets these two on request.
    parsed: Any = None  # the text as an instance of the `response_format` class, or else as JSON
    logprobs: tuple[TokenLogprob, ...] | None = None


@dataclass(frozen=True)
class Text:
    """The next piece of the reply's text. It is never empty."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the model's reasoning. It is never empty."""

    text: str


class Logprob(NamedTuple):
    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest token ids and their logprobs, the best first


@dataclass(frozen=True)
class Logprobs:
    """Logprobs, sent only on request. The prompt's come first, and start at its second token."""

    is_prompt: bool
    logprobs: tuple[Logprob, ...]


@dataclass(frozen=True)
class Progress:
    """Why there is no new text yet. `done` and `total` count bytes while loading, otherwise tokens."""

    stage: Literal["queue", "load", "prefill", "decode"]
    done: int
    total: int
    message: str


@dataclass(frozen=True)
class Finished:
    """The last event of every stream."""

    reply: Reply


ReplyPart = Text | Reasoning | ToolCall | ToolCallDelta | ToolCallAbandoned
Event = ReplyPart | Logprobs | Progress | Finished
