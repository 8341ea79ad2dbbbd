"""What a caller gets back: a reply, and the events of a stream."""

from dataclasses import dataclass
from typing import Literal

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


@dataclass(frozen=True)
class Reply:
    text: str  # without an end token or a stop string
    token_ids: list[int]  # up to and including the token that ended the reply
    finish_reason: FinishReason
    usage: Usage
    stats: Stats


@dataclass(frozen=True)
class Text:
    """More of the reply. Never empty."""

    text: str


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


Event = Text | Progress | Finished
