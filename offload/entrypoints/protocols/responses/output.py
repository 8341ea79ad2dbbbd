"""Words a reply as a Responses object, or as the events that build one."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from offload.entrypoints.protocols.blocks import Block, BlockBuilder, pack_reasoning
from offload.entrypoints.protocols.builder import Chunk, new_id
from offload.entrypoints.protocols.errors import CONTEXT_EXCEEDED, APIError
from offload.entrypoints.protocols.responses.request import ResponsesRequest
from offload.entrypoints.protocols.responses.tools import CustomInputDecoder, custom_input
from offload.outputs import Reply

_ID_PREFIXES = {
    "message": "msg_",
    "reasoning": "rs_",
    "function_call": "fc_",
    "custom_tool_call": "ctc_",
    "tool_search_call": "tsc_",
}


class _PartKind(NamedTuple):
    """How the text of a message or of reasoning is kept in its item, and what its events are called."""

    list_name: str
    blank: dict[str, Any]
    part_event: str
    text_event: str


_OUTPUT_TEXT = _PartKind("content", {"type": "output_text", "annotations": []}, "content_part", "output_text")
_REASONING_TEXT = _PartKind("content", {"type": "reasoning_text"}, "content_part", "reasoning_text")
_SUMMARY = _PartKind("summary", {"type": "summary_text"}, "reasoning_summary_part", "reasoning_summary_text")


class ResponsesBuilder(BlockBuilder):
    _request: ResponsesRequest

    def __init__(self, request: ResponsesRequest, model: str) -> None:
        super().__init__(request, model)
        self._id = new_id("resp_")
        self._created_at = int(time.time())
        self._has_begun = False
        self._sequence_numbers = itertools.count()
        self._custom_input = CustomInputDecoder()  # of the last block

    def waiting_chunks(self) -> list[Chunk]:
        return self.first_chunks()

    def first_chunks(self) -> list[Chunk]:
        created = [] if self._has_begun else [self._event("created", response=self._response(None))]
        self._has_begun = True
        return [*created, self.keep_alive_chunk()]

    def keep_alive_chunk(self) -> Chunk:
        # Codex times out a stream that has only comments.
        return self._event("in_progress", response=self._response(None))

    def error_chunks(self, error: APIError) -> list[Chunk]:
        details = error.body["error"]
        code = _failure_code(error)
        response = self._response(None) | {"status": "failed", "error": details | {"code": code}}
        details["code"] = error.code or code
        # OpenAI's Python client raises on the first event, and Codex reads the second.
        event = self._event("error", **details | {"type": "error", "error": details})
        return [event, self._event("failed", response=response)]

    def _opened(self, block: Block) -> Iterator[Chunk]:
        self._custom_input = CustomInputDecoder()
        yield self._event("output_item.added", output_index=block.index, item=self._item(block))
        if block.kind != "call":
            kind = self._part_kind(block)
            yield self._part_event(block, f"{kind.part_event}.added", part=kind.blank | {"text": ""})

    def _extended(self, block: Block, text: str) -> Iterator[Chunk]:
        match self._item_type(block):
            case "message":
                yield self._part_event(block, "output_text.delta", delta=text, logprobs=[])
            case "reasoning":
                yield self._part_event(block, f"{self._part_kind(block).text_event}.delta", delta=text)
            case "function_call":
                yield self._item_event(block, "function_call_arguments.delta", delta=text)
            case "custom_tool_call" if delta := self._custom_input.advance(block.text):
                yield self._item_event(block, "custom_tool_call_input.delta", delta=delta)

    def _closed(self, block: Block) -> Iterator[Chunk]:
        item = self._item(block)
        if block.kind != "call":
            kind = self._part_kind(block)
            logprobs: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
            yield self._part_event(block, f"{kind.text_event}.done", text=block.text, **logprobs)
            yield self._part_event(block, f"{kind.part_event}.done", part=item[kind.list_name][0])
        elif item["type"] == "function_call":
            yield self._item_event(
                block, "function_call_arguments.done", name=item["name"], arguments=block.text
            )
        elif item["type"] == "custom_tool_call":
            if rest := item["input"].removeprefix(self._custom_input.text):
                yield self._item_event(block, "custom_tool_call_input.delta", delta=rest)
            yield self._item_event(block, "custom_tool_call_input.done", input=item["input"])
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _last_chunks(self, reply: Reply) -> Iterator[Chunk]:
        response = self._response(reply)
        yield self._event(response["status"], response=response)

    def _response(self, reply: Reply | None) -> dict[str, Any]:
        response = self._request.settings | {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in self._blocks],
            "tools": [],  # An agent's take tens of kilobytes, which each keep-alive would repeat.
            "store": False,
            "usage": None,
        }
        if not reply:
            return response
        response |= {"status": "completed", "usage": self._usage(reply), "timings": self.timings()}
        if reply.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def _usage(self, reply: Reply) -> dict[str, Any]:
        usage = reply.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens(reply)},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _item(self, block: Block) -> dict[str, Any]:
        item: dict[str, Any] = {
            "type": self._item_type(block),
            "id": self._item_id(block),
            "status": block.status,
        }
        if block.kind == "call":
            return item | self._call_fields(block)
        item |= (
            {"role": "assistant", "content": []} if block.kind == "text" else {"summary": [], "content": []}
        )
        if block.text:
            kind = self._part_kind(block)
            item[kind.list_name] = [kind.blank | {"text": block.text}]
        if block.kind == "reasoning" and self._request.packs_reasoning and block.status != "in_progress":
            item["encrypted_content"] = pack_reasoning(block.text)
        return item

    def _call_fields(self, block: Block) -> dict[str, Any]:
        tool = self._request.tool_set.client_name(block.name)
        is_whole = block.status == "completed"
        if tool.item_type == "tool_search_call":
            arguments = json.loads(block.text) if is_whole else {}
            return {"call_id": block.id, "execution": "client", "arguments": arguments}
        fields = {"call_id": block.id, "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.item_type == "custom_tool_call":
            return fields | {"input": custom_input(block.text) if is_whole else ""}
        return fields | {"arguments": block.text}

    def _item_type(self, block: Block) -> str:
        if block.kind == "call":
            return self._request.tool_set.client_name(block.name).item_type
        return "message" if block.kind == "text" else "reasoning"

    def _item_id(self, block: Block) -> str:
        return _ID_PREFIXES[self._item_type(block)] + block.id

    def _part_kind(self, block: Block) -> _PartKind:
        if block.kind == "text":
            return _OUTPUT_TEXT
        return _SUMMARY if self._request.reasons_in_summary else _REASONING_TEXT

    def _part_event(self, block: Block, event: str, /, **fields: Any) -> Chunk:
        return self._item_event(block, event, **{f"{self._part_kind(block).list_name}_index": 0}, **fields)

    def _item_event(self, block: Block, event: str, /, **fields: Any) -> Chunk:
        return self._event(event, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, event: str, /, **fields: Any) -> Chunk:
        return {"type": f"response.{event}", "sequence_number": next(self._sequence_numbers), **fields}


def _failure_code(error: APIError) -> str:
    """Return one of the few codes that a failed response may have."""
    if error.code == CONTEXT_EXCEEDED:  # OpenAI's client does not list it, but Codex looks for it.
        return CONTEXT_EXCEEDED
    if error.status == 429:
        return "rate_limit_exceeded"
    return "server_error" if error.status >= 500 else "invalid_prompt"
