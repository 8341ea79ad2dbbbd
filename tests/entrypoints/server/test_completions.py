"""The shape of replies, with a scripted model."""

import json
import re

import pytest

from offload.engine.sampling import grammar
from offload.engine.sampling.sampler import SamplerChain
from offload.entrypoints.protocols import builder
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

    choice = streamed_and_whole(local, tools=TOOLS, tool_choice="none")
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", CALLS, None)


def test_without_parallel_calls_the_reply_ends_at_the_first(local):
    local.prefer_reply(f"Hi.{CALLS}")
    assert len(streamed_and_whole(local, tools=TOOLS).message.tool_calls) == 2
    request = {"model": "", "messages": HELLO, "tools": TOOLS, "parallel_tool_calls": False}
    reply = local.client.chat.completions.create(**request, logprobs=True).choices[0]
    assert (reply.message.content, [each.function.name for each in reply.message.tool_calls]) == (
        "Hi.",
        ["f"],
    )
    assert "".join(each.token for each in reply.logprobs.content).count("<tool_call>") == 1


def test_a_strict_tool_is_held_to_its_schema_when_the_model_chooses_it(local):
    parameters = {"type": "object", "properties": {"x": {"const": 2}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in "fg"]
    tools[1]["function"]["strict"] = True
    local.prefer_reply(CALLS)
    calls = local.client.chat.completions.create(model="", messages=HELLO, tools=tools).choices[0].message
    assert [json.loads(each.function.arguments) for each in calls.tool_calls] == [{"x": 1}, {"x": 2}]
    local.prefer_reply("No call.")
    reply = local.client.chat.completions.create(model="", messages=HELLO, tools=tools).choices[0]
    assert (reply.message.content, reply.finish_reason) == ("No call.", "stop")


def test_functions_are_answered_in_their_own_form(local):
    local.prefer_reply(CALLS)
    request = {"model": "", "messages": HELLO, "functions": [each["function"] for each in TOOLS]}
    whole = local.client.chat.completions.create(**request).choices[0]
    with local.client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    for choice in whole, streamed:
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert choice.message.function_call.to_dict() == {"name": "f", "arguments": '{"x": 1}'}
    turns = [whole.message.to_dict(), {"role": "function", "name": "f", "content": "3"}]
    assert local.post(CHAT, request | {"messages": HELLO + turns})[0] == 200


@pytest.mark.parametrize(
    "form",
    [{"guided_choice": ["yes", "no"]}, {"guided_regex": "y[e]s"}, {"grammar": 'root ::= "y" [e] "s"'}],
)
def test_a_choice_a_regex_and_a_grammar_are_obeyed(local, form):
    local.prefer_reply("yay and more")
    assert streamed_and_whole(local, extra_body=form).message.content == "yes"
    assert local.post(TEXT, {"prompt": "x"} | form)[2]["choices"][0]["text"] == "yes"


def test_special_tokens_are_shown_on_request(local):
    local.script_reply("a<|reply|>b")
    for skip, expected in (True, "ab"), (False, "a<|reply|>b"):
        assert (
            local.post(TEXT, {"prompt": "x", "skip_special_tokens": skip})[2]["choices"][0]["text"]
            == expected
        )


def test_sillytaverns_default_order_of_filters_reaches_the_sampler(local, monkeypatch):
    orders = set()
    monkeypatch.setattr(SamplerChain, "__call__", lambda chain, *_: orders.add(chain.filter_order) or 0)
    order = ["dry", "temperature", "top_n_sigma", "top_k", "top_p", "typical_p", "tfs", "min_p", "xtc"]
    body = {"prompt": "x", "max_tokens": 1, "sampler_priority": order, "typical_p": 0.9, "min_p": 0.05}
    assert local.post(TEXT, body)[0] == 200
    assert orders == {("top_p", "typical_p", "min_p", "xtc_probability")}


def test_an_effort_that_the_model_cannot_follow_gets_a_400(local):
    status, _, reply = local.post(CHAT, {"messages": HELLO, "reasoning_effort": "low"})
    assert (status, reply["error"]["param"]) == (400, "reasoning_effort")


def test_a_reply_that_outgrows_its_grammar_keeps_its_text(local, monkeypatch):
    monkeypatch.setattr(grammar, "GRAMMARS_NBYTES", 2**19)
    local.prefer_reply("a" * 900)
    (choice,) = local.post(TEXT, {"prompt": "x", "guided_regex": "a{900}"})[2]["choices"]
    assert choice["finish_reason"] == "length" and 100 < len(choice["text"]) < 900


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
    monkeypatch.setattr(builder, "STATUS_INTERVAL_S", 0.02)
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


@pytest.mark.parametrize("field", ["add_bos_token", "add_special_tokens"])
def test_a_raw_prompt_can_do_without_its_bos(local, monkeypatch, field):
    tokenizer = local.tokenizer
    encode = type(tokenizer).encode

    def with_bos(self, text, *, add_bos=True, **options):
        return encode(self, "<|reply|>" + text if add_bos else text, **options)

    monkeypatch.setattr(type(tokenizer), "encode", with_bos)
    replies = [local.post(TEXT, {"prompt": "x", field: wanted})[2] for wanted in (True, False)]
    assert [reply["usage"]["prompt_tokens"] for reply in replies] == [2, 1]
