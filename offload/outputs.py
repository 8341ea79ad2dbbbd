"""What a caller gets back: a reply, and the events of a stream."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Stats:
    load_s: float  # opening the model and reading its resident weights
    prefill_s: float  # up to the first token
    decode_s: float  # the rest
    decode_sweeps: int
    disk_bytes: int  # read during prefill and decoding
    peak_ram_bytes: int  # of the whole process so far
    # Of the experts that decoding needed, the share that was cached, without prefetching. None if none was.
    expert_hit_rate: float | None
    drafted_tokens: int  # guesses that were checked
    accepted_tokens: int  # of those, the ones that the model chose too


@dataclass(frozen=True)
class ToolCall:
    """A whole call, as an event and in `Reply.tool_calls`."""

    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Reply:
    text: str  # without an end token, a stop string, reasoning or tool calls
    token_ids: list[int]  # up to and including the token that ended the reply
    finish_reason: FinishReason
    usage: Usage
    stats: Stats
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Text:
    """More of the reply. Never empty."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """More of the model's reasoning. Never empty."""

    text: str


class Logprob(NamedTuple):
    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest ids with theirs, the best first


@dataclass(frozen=True)
class Logprobs:
    """Only where they were asked for. A prompt's start at its second token, and come before the reply's."""

    of_prompt: bool
    scores: tuple[Logprob, ...]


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


Part = Text | Reasoning | ToolCall
Event = Part | Logprobs | Progress | Finished
