"""What only Anthropic's Messages has."""

from types import SimpleNamespace

import anthropic
import pytest

from offload.entrypoints.protocols.messages.request import messages_request
from offload.entrypoints.protocols.reasoning import with_reasoning
from offload.parsers.dialect import Dialect
from tests.entrypoints.server.agents import (
    CALL,
    SCHEMA,
    MessagesAgent,
    anthropic_client,
    call_of,
    named_events,
)
from tests.entrypoints.server.in_process import HELLO
from tests.replies import tokenizer

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": SCHEMA}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def texts(*strings):
    return [{"type": "text", "text": text} for text in strings]


def test_the_events_of_a_stream_come_in_anthropics_order(local):
    local.script_reply(f"<think>Hm</think>Ok{CALL}")
    body = {"messages": HELLO, "tools": [WEATHER], "stream": True}
    events = named_events(local.post(f"{PATH}?beta=true", body)[2])
    kinds = [
        event.get("delta", {}).get("type", event["type"]).removeprefix("content_block_") for event in events
    ]
    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == [
        *("message_start", "start", "thinking_delta", "signature_delta", "stop"),
        *(
            "start",
            "text_delta",
            "stop",
            "start",
            "input_json_delta",
            "stop",
            "message_delta",
            "message_stop",
        ),
    ]


@whole_and_streamed
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_is_signed_and_comes_back(local, stream, display):
    agent = MessagesAgent(local, stream=stream)
    local.script_reply("<think>Hm é.</think>Yes.")
    turn = agent.say("Hi", thinking={"type": "adaptive", "display": display})
    assert turn.reasoning == ("" if display == "omitted" else "Hm é.")
    assert agent.history[-1]["content"][0].signature
    agent.say("And?")
    assert "<think>Hm é.</think>Yes." in local.last_prompt()


@pytest.mark.parametrize("family", ["qwen3", "smollm2", "gptoss", "deepseekv3"])
def test_any_model_takes_what_agents_ask_of_thinking(family):
    model = SimpleNamespace(tokenizer=tokenizer(family), dialect=Dialect.detect(tokenizer(family)))

    def params(**fields):
        return with_reasoning(messages_request({"messages": HELLO, **fields}, ()), model).params

    asked = params(thinking={"type": "adaptive"}, output_config={"effort": "low"})
    assert asked["chat_template_kwargs"]["enable_thinking"] and "think_budget" not in asked
    assert not params()["chat_template_kwargs"]["enable_thinking"]
    assert params(thinking={"type": "disabled"})["think_budget"] == 0


@whole_and_streamed
def test_stop_reasons(local, stream):
    def ending(**fields):
        agent = MessagesAgent(local, stream=stream)
        agent.history += HELLO
        reply = agent.respond(**fields)
        return reply.content[-1].text[:5], reply.stop_reason, reply.stop_sequence

    local.script_reply("<think>END</think>a b END")
    assert ending(stop_sequences=["x", "END", " b"]) == ("a", "stop_sequence", " b")
    local.script_reply("<think>END</think>a")
    assert ending(stop_sequences=["END", "end"]) == ("a", "end_turn", None)
    local.script_reply("a" * 200)
    assert ending(system="s" * 900, tools=[]) == ("aaaaa", "model_context_window_exceeded", None)


def test_blocks_become_a_chat(local):
    header = "x-anthropic-billing-header: cc_version=2.1.1.e51; cc_entrypoint=cli;"
    failure = {
        "type": "tool_result",
        "tool_use_id": "toolu_1",
        "content": texts("No", "sky"),
        "is_error": True,
    }
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
    messages = [
        {"role": "user", "content": texts("One", "Two")},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        {"role": "user", "content": [failure, *texts("Three")]},
        {"role": "assistant", "content": "Four"},
    ]
    assert local.post(PATH, {"system": texts(header, "Be", "kind"), "messages": messages})[0] == 200
    prompt = local.last_prompt()
    assert prompt.startswith("system: Be\n\nkind") and "user: One\n\nTwo" in prompt
    assert prompt.index("Oslo") < prompt.index("The tool failed.\n\nNo\n\nsky") < prompt.index("Three")
    assert prompt.endswith("Four")


def test_tool_choice_and_a_hosted_tool_beside_the_clients(local):
    def calls(**choice):
        return MessagesAgent(local).say("Hi", tools=[WEATHER, SEARCH], tool_choice=choice).calls

    local.prefer_reply(f"{CALL}\n{CALL}")
    assert len(calls(type="auto")) == len(calls(type="any")) == 2
    assert "web_search" not in local.last_prompt()
    assert (
        len(calls(type="auto", disable_parallel_tool_use=True))
        == len(calls(type="tool", name="weather"))
        == 1
    )
    assert calls(type="none") == []


def test_a_deferred_tool_is_described_where_it_is_found_so_the_cache_is_kept(local):
    agent = MessagesAgent(local)
    find = {"name": "find", "input_schema": {"type": "object"}}
    local.script_reply(call_of("find"))
    first = agent.say("Rain?", tools=[find])
    local.prefer_reply(CALL)
    found = [{"type": "tool_reference", "tool_name": "weather"}] * 2
    second = agent.answer_calls(
        found, tools=[WEATHER | {"defer_loading": True}, find], tool_choice={"type": "any"}
    )
    assert second.calls == [("weather", {"city": "Oslo"})] and local.last_prompt().count('"properties"') == 1
    assert second.num_cached == first.num_prompt + first.num_generated - 1


@pytest.mark.parametrize(("max_tokens", "last"), [(99, "error"), (62, "message_stop")], ids=["broken", "cut"])
def test_a_call_that_is_not_whole_is_never_stopped(local, max_tokens, last):
    local.script_reply('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 12 oops')
    body = {"messages": HELLO, "tools": [WEATHER], "stream": True, "max_tokens": max_tokens}
    kinds = [event["type"] for event in named_events(local.post(PATH, body)[2])]
    assert "content_block_delta" in kinds and "content_block_stop" not in kinds and kinds[-1] == last


def test_the_model_reads_the_text_in_any_block(local):
    blocks = [
        {"type": "search_result", "title": "A", "source": "B", "content": texts("C", "D")},
        {"type": "document", "title": "E", "context": "F", "source": {"type": "text", "data": "G"}},
        {"type": "document", "source": {"type": "content", "content": texts("H")}},
    ]
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far"}]}
    assert local.post(PATH, {"messages": [*HELLO, summary, {"role": "user", "content": blocks}]})[0] == 200
    assert "So far" in local.last_prompt() and "\n\n".join("ABCDEFGH") in local.last_prompt()


@whole_and_streamed
@pytest.mark.parametrize("reply", ["Yes.", "<think>Hm"])
def test_a_limit_of_zero_only_warms_the_cache(local, stream, reply, request):
    local.script_reply(reply)
    agent = MessagesAgent(local, stream=stream, system=request.node.callspec.id)
    agent.history += HELLO
    warming = agent.respond(max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    agent.history.pop()
    turn = agent.step()
    assert turn.num_cached == turn.num_prompt - 1


def test_thinking_is_counted(local):
    local.script_reply("<think>Hm</think>Yes.")
    assert local.post(PATH, {"messages": HELLO})[2]["usage"]["output_tokens_details"] == {
        "thinking_tokens": 3
    }


def test_a_result_can_fail_by_its_status(local):
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No sky", "status": "failed"}
    assert local.post(PATH, {"messages": [*HELLO, {"role": "user", "content": [result]}]})[0] == 200
    assert "The tool failed.\n\nNo sky" in local.last_prompt()


def test_a_system_message_can_expire_or_set_the_effort(local):
    def reminder(text):
        return {"role": "system", "content": text, "clear_at": "next_user_message"}

    effort = {"role": "system", "output_config": {"effort": "low"}}
    messages = [
        *HELLO,
        reminder("Old"),
        {"role": "assistant", "content": "A"},
        effort,
        *HELLO,
        reminder("New"),
    ]
    body = {"messages": messages, "output_config": {"effort": "high"}, "max_tokens": 1}
    assert local.post(PATH, body)[0] == 200
    assert "New" in local.last_prompt() and "Old" not in local.last_prompt()
    assert messages_request(body, ()).params["chat_template_kwargs"]["reasoning_effort"] == "low"


def test_a_chats_fields_are_honoured(local):
    local.prefer_reply(f"{CALL}\n{CALL}")
    assert len(MessagesAgent(local).say("Hi", extra_body={"parallel_tool_calls": False}).calls) == 1
    request = messages_request({"messages": HELLO, "reasoning_effort": "high"}, ())
    assert request.params["chat_template_kwargs"] == {"reasoning_effort": "high"}


def test_structured_output(local):
    local.prefer_reply("no")
    form = {"type": "json_schema", "schema": {"const": 7}}
    assert MessagesAgent(local).say("Hi", tools=[], output_config={"format": form}).text == "7"


def test_tokens_are_counted_as_a_request_would_and_past_the_context(local):
    agent = MessagesAgent(local)
    agent.history.append({"role": "user", "content": "x"})
    with anthropic_client(local.url) as client:
        count = client.messages.count_tokens(**agent.request()).input_tokens
        longer = agent.request() | {"messages": [{"role": "user", "content": "x" * 9001}]}
        assert client.messages.count_tokens(**longer).input_tokens == count + 9000
    assert agent.step().num_prompt == count


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [SEARCH]}, "runs none"),
        ({"tools": [WEATHER, {"type": "code_execution_20250825", "name": "code_execution"}]}, "runs none"),
        ({"tools": [{"name": "f"}]}, r"tools\[0\].input_schema is missing"),
        ({"messages": [{"role": "tool", "content": "x"}]}, r"messages\[0\].role must be"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking must be"),
        ({"tools": [WEATHER | {"allowed_callers": ["code_execution_20250825"]}]}, "only from code"),
        ({"container": "container_1"}, "container is not supported"),
        ({"extra_body": {"resumption": {"type": "enabled"}}}, "resumption is not supported"),
        ({"extra_body": {"n": 2}}, "n is not supported"),
        ({"extra_body": {"thread": {"type": "continue", "previous_message_id": "1"}}}, "stores no messages"),
        ({"extra_body": {"compaction": {"type": "summarize"}}}, "compaction is not supported"),
        ({"extra_body": {"enable_thinking": False}}, "enable_thinking contradicts thinking"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(local, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words):
        MessagesAgent(local).say("Hi", **fields)
