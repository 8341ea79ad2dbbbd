"""Splits a reply into blocks of reasoning, text and tool calls, as Responses and Messages report it."""

import base64
import itertools
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from offload.entrypoints.protocols.builder import (
    ChoiceEvent,
    Chunk,
    ResponseBuilder,
    malformed_call_error,
    new_call_id,
)
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.outputs import (
    Event,
    Finished,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    ToolCallAbandoned,
    ToolCallDelta,
)

BlockKind = Literal["reasoning", "text", "call"]

_PACKED_PREFIX = "offload:"


@dataclass
class Block:
    kind: BlockKind
    index: int
    name: str = ""  # of the tool that it calls
    text: str = ""  # or the call's arguments, as JSON
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    id: str = field(default_factory=new_call_id)


class BlockBuilder(ResponseBuilder):
    """Keeps one block open at a time. A subclass words the events of each block's life."""

    def __init__(self, request: ParsedRequest, model: str) -> None:
        super().__init__(request, model)
        self._blocks: list[Block] = []
        self._broken_call = ""  # the name in a streamed call that was never completed

    @abstractmethod
    def _opened(self, block: Block) -> Iterable[Chunk]: ...

    @abstractmethod
    def _extended(self, block: Block, text: str) -> Iterable[Chunk]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterable[Chunk]: ...

    @abstractmethod
    def _last_chunks(self, reply: Reply) -> Iterable[Chunk]: ...

    @abstractmethod
    def _response(self, reply: Reply | None) -> dict[str, Any]:
        """Return the response with its blocks so far. It has a `reply` once that is finished."""

    def chunks(self, events: Iterable[ChoiceEvent]) -> Iterator[Chunk]:
        for _, event in events:
            if not (self._broken_call or self._request.prompt_only) or isinstance(event, Finished):
                yield from self._chunks_of(event)

    def full_response(self, events: Iterable[ChoiceEvent]) -> dict[str, Any]:
        (finished,) = (event for _, event in events if isinstance(event, Finished))
        reply = self._finish(0, finished)
        parts: list[Event] = [Reasoning(reply.reasoning)] if reply.reasoning else []
        if reply.text:
            parts.append(Text(reply.text))
        for event in *parts, *reply.tool_calls, finished:
            list(self._chunks_of(event))
        return self._response(reply)

    @property
    def _open_block(self) -> Block | None:
        return self._blocks[-1] if self._blocks and self._blocks[-1].status == "in_progress" else None

    def _num_reasoning_tokens(self, reply: Reply) -> int:
        """Count the tokens up to the end of the reasoning, which starts a reply."""
        if not reply.reasoning:
            return 0
        pieces = list(map(self._tokenizer.token_to_piece, reply.token_ids))
        reasoning = reply.reasoning.encode()
        end = max(b"".join(pieces).find(reasoning), 0) + len(reasoning)
        return min(bisect_left(list(itertools.accumulate(map(len, pieces))), end) + 1, len(pieces))

    def _chunks_of(self, event: Event) -> Iterator[Chunk]:
        match event:
            case Reasoning(text):
                yield from self._write("reasoning", text)
            case Text(text):
                yield from self._write("text", text)
            case ToolCallDelta(name, arguments, is_first):
                if is_first:
                    yield from self._open("call", name)
                yield from self._write("call", arguments)
            case ToolCall(name, arguments):
                if not self._open_block or self._open_block.kind != "call":  # It came without deltas.
                    yield from self._chunks_of(ToolCallDelta(name, arguments, is_first=True))
                yield from self._close()
            case ToolCallAbandoned(name):
                self._broken_call = name
                yield from self._close(is_complete=False)
            case Finished():
                reply = self._finish(0, event)
                yield from self._close(is_complete=reply.finish_reason == "stop")
                if self._broken_call and reply.finish_reason == "stop":
                    yield from self.error_chunks(malformed_call_error(self._broken_call))
                else:
                    yield from self._last_chunks(reply)

    def _open(self, kind: BlockKind, name: str = "") -> Iterator[Chunk]:
        yield from self._close()
        self._blocks.append(Block(kind, len(self._blocks), name))
        yield from self._opened(self._blocks[-1])

    def _write(self, kind: BlockKind, text: str) -> Iterator[Chunk]:
        if not self._open_block or self._open_block.kind != kind:
            yield from self._open(kind)
        self._blocks[-1].text += text
        yield from self._extended(self._blocks[-1], text)

    def _close(self, *, is_complete: bool = True) -> Iterator[Chunk]:
        if block := self._open_block:
            block.status = "completed" if is_complete else "incomplete"
            # Agents run a call as soon as it is closed, whatever its status, and repair its JSON to do so.
            if is_complete or block.kind != "call":
                yield from self._closed(block)


def pack_reasoning(text: str) -> str:
    """Encode reasoning for a field that clients send back unread. It is not encrypted."""
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Return the reasoning, or nothing if another server wrote the field."""
    if not packed.startswith(_PACKED_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED_PREFIX)).decode()
    except ValueError:
        return ""
