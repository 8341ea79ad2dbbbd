"""The shape of replies, with a scripted model."""

import json
import re

import pytest

from offload.entrypoints.protocols import responses
from offload.entrypoints.server import routes
from tests.entrypoints.server.in_process import CHAT, HELLO, TEXT, parse_sse

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {{"x": 1}}}}\n</tool_call>' for name in "fg"
)


def streamed_and_whole(local, **request):
    """Return the unstreamed choice, after checking that the client makes the same one from a stream."""
    request = {"model": "", "messages": HELLO, **request}
    with local.client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    whole = local.client.chat.completions.create(**request).choices[0]

    def summary(choice):
        message = choice.message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
        assert all(re.fullmatch("[A-Za-z0-9]{9}", each.id) for each in message.tool_calls or ())
        return choice.finish_reason, message.content or "", getattr(message, "reasoning_content", None), calls

    assert summary(streamed) == summary(whole)
    return whole


def test_reasoning_and_calls(local):
    local.script_reply(f"<think>hmm</think>{CALLS}")
    choice = streamed_and_whole(local, tools=TOOLS)
    message = choice.message
    assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", "hmm", None)
    assert [each.function.name for each in message.tool_calls] == ["f", "g"]
    assert json.loads(message.tool_calls[0].function.arguments) == {"x": 1}
    assert message.tool_calls[0].id != message.tool_calls[1].id

    assert len(streamed_and_whole(local, tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1
    choice = streamed_and_whole(local, tools=TOOLS, tool_choice="none")
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", CALLS, None)


def test_stop_strings_limits_and_split_characters(local):
    local.script_reply("a🦊.\nYou: b")
    assert streamed_and_whole(local, stop="\nYou:").message.content == "a🦊."
    choice = streamed_and_whole(local, stop="\nYou:", max_completion_tokens=8, logprobs=True)
    assert (choice.message.content, choice.finish_reason) == ("a🦊.\nY", "length")
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode() == "a🦊.\nY"
    assert "reasoning_content" not in choice.message.to_dict()


@pytest.mark.parametrize("max_tokens", [0, 9])
@pytest.mark.parametrize("prompt", ["x", "é, x"])
def test_a_streamed_echo_adds_up_to_the_whole(local, prompt, max_tokens):
    local.script_reply("ab")
    request = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "n": 2}
    whole, chunks = local.post(TEXT, request)[2], parse_sse(local.post(TEXT, request | {"stream": True})[2])
    num_generated = 3 * bool(max_tokens)
    assert whole["usage"]["completion_tokens"] == chunks[-1]["timings"]["predicted_n"] == 2 * num_generated
    assert not any("usage" in chunk for chunk in chunks) and sum("timings" in chunk for chunk in chunks) == 1
    for choice in whole["choices"]:
        pieces = [each for chunk in chunks for each in chunk["choices"] if each["index"] == choice["index"]]
        assert "".join(each["text"] for each in pieces) == choice["text"] == prompt + "ab" * bool(max_tokens)
        assert len(choice["logprobs"]["tokens"]) == len(prompt.encode()) + num_generated
        for name in ("tokens", "text_offset"):
            assert [x for each in pieces if each["logprobs"] for x in each["logprobs"][name]] == choice[
                "logprobs"
            ][name]


def test_a_silent_model_is_kept_alive_and_the_other_routes_answer(local, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.01)
    monkeypatch.setattr(responses, "STATUS_INTERVAL_S", 0.02)
    released = local.block_sweeps()
    stream = local.client.chat.completions.create(
        model="", messages=HELLO, stream=True, extra_body={"return_progress": True, "cache_prompt": False}
    )
    assert next(stream).choices[0].delta.role == "assistant"
    early = []
    while sum("event" in chunk for chunk in early) < 2:
        early.append(next(stream).to_dict())
    assert all([each["delta"] for each in chunk["choices"]] == [{}] for chunk in early)
    assert [local.get(path)[0] for path in ("/health", "/v1/models", "/status", "/metrics")] == [200] * 4
    assert local.post("/tokenize", {"content": "abc"})[2]["count"] == 3

    released.set()
    chunks = early + [chunk.to_dict() for chunk in stream]
    progress = next(chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk)
    assert (progress["cache"], progress["processed"], progress["total"]) == (
        0,
        0,
        chunks[-1]["timings"]["prompt_n"],
    )
    closed = [chunk["event"]["data"]["done"] for chunk in chunks if "event" in chunk]
    assert closed == [False] * (len(closed) - 1) + [True]


def test_a_quick_reply_has_only_openais_fields_and_the_timings(local):
    chunks = parse_sse(local.post(CHAT, {"messages": HELLO, "stream": True})[2])
    assert set().union(*chunks) == {"id", "object", "created", "model", "choices", "timings"}
