"""Words a reply as an Anthropic message, or as the events that build one."""

import json
from collections.abc import Iterator
from typing import Any

from offload.entrypoints.protocols.blocks import Block, BlockBuilder, pack_reasoning
from offload.entrypoints.protocols.builder import Chunk, new_id
from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.messages.request import MessagesRequest
from offload.outputs import Reply


class MessagesBuilder(BlockBuilder):
    _request: MessagesRequest

    def __init__(self, request: MessagesRequest, model: str) -> None:
        super().__init__(request, model)
        self._id = new_id("msg_")

    def first_chunks(self) -> list[Chunk]:
        return [{"type": "message_start", "message": self._response(None)}]

    def keep_alive_chunk(self) -> Chunk:
        return {"type": "ping"}

    def error_chunks(self, error: APIError) -> list[Chunk]:
        return [error.anthropic_body]

    def _opened(self, block: Block) -> Iterator[Chunk]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _extended(self, block: Block, text: str) -> Iterator[Chunk]:
        if block.kind == "text":
            yield _delta(block, type="text_delta", text=text)
        elif block.kind == "call":
            yield _delta(block, type="input_json_delta", partial_json=text)
        else:  # An empty delta shows that the model is at work.
            yield _delta(block, type="thinking_delta", thinking=text if self._request.shows_thinking else "")

    def _closed(self, block: Block) -> Iterator[Chunk]:
        if block.kind == "reasoning":
            yield _delta(block, type="signature_delta", signature=self._content(block)["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def _last_chunks(self, reply: Reply) -> Iterator[Chunk]:
        yield {"type": "message_delta", "delta": self._ending(reply), "usage": self._usage(reply)}
        yield {"type": "message_stop"}

    def _response(self, reply: Reply | None) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [self._content(block) for block in self._blocks],
            **self._ending(reply),
            "usage": self._usage(reply),
        }

    def _content(self, block: Block) -> dict[str, Any]:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            arguments = json.loads(block.text) if block.status == "completed" else {}
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
        shown, hidden = (block.text, "") if self._request.shows_thinking else ("", block.text)
        # Clients send a block back as thinking only if it has a signature.
        signature = "" if block.status == "in_progress" else pack_reasoning(hidden)
        return {"type": "thinking", "thinking": shown, "signature": signature}

    def _ending(self, reply: Reply | None) -> dict[str, str | None]:
        stop_string = None
        if not reply:
            reason = None
        elif reply.finish_reason == "length":
            reason = "model_context_window_exceeded" if self._has_filled_context(reply) else "max_tokens"
        elif reply.tool_calls:
            reason = "tool_use"
        else:
            stop_string = self._stop_string(reply)
            reason = "stop_sequence" if stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self, reply: Reply | None) -> dict[str, Any]:
        """Unlike OpenAI's, Anthropic's `input_tokens` leaves out the cached ones."""
        num_cached = reply.usage.cached_tokens if reply else 0
        return {
            "input_tokens": len(self._prompt_ids[0]) - num_cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": num_cached,
            "output_tokens": reply.usage.completion_tokens if reply else 0,
            "output_tokens_details": {"thinking_tokens": self._num_reasoning_tokens(reply) if reply else 0},
        }


def _delta(block: Block, **delta: str) -> Chunk:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
