"""What only OpenAI's Responses has."""

import json

import openai
import pytest
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent
from pydantic import BaseModel

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.responses.output import ResponsesBuilder
from offload.entrypoints.protocols.responses.request import responses_request
from offload.entrypoints.protocols.responses.tools import CustomInputDecoder, custom_input
from offload.entrypoints.reply_defaults import ReplyDefaults
from tests.entrypoints.server.agents import CALL, SCHEMA, ResponsesAgent, call_of, named_events

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN" /(.|\\n)*/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def asked(local, **options):
    agent = ResponsesAgent(local, **options)
    agent.history.append({"role": "user", "content": "Go."})
    return agent


def test_the_events_of_a_stream_come_in_openais_order(local):
    local.script_reply(f"<think>Hm</think>Ok{CALL}")
    events = named_events(local.post(PATH, {"input": "Hi", "tools": [WEATHER], "stream": True})[2])
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done", "output_item.added"),
        *("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    assert events[-1]["response"]["usage"]["output_tokens_details"] == {"reasoning_tokens": 3}
    with local.client.responses.stream(model="any", input="Hi", tools=[WEATHER]) as stream:
        assert stream.get_final_response().output_text == "Ok"


@whole_and_streamed
def test_a_custom_tool_takes_free_text(local, stream):
    agent = asked(local, stream=stream)
    text = 'BEGIN\n+ "a" \\ 🦊'
    local.script_reply(call_of("patch", input=text))
    first = agent.respond(tools=[PATCH, {"type": "web_search"}])
    (item,) = first.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", text)
    assert "BEGIN" in local.last_prompt() and "web_search" not in local.last_prompt()
    if stream:
        pieces = [each.delta for each in agent.events if each.type == "response.custom_tool_call_input.delta"]
        assert "".join(pieces) == text and len(pieces) > 5

    agent.history.append({"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Applied."})
    second = agent.respond(tools=[PATCH, {"type": "web_search"}])
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert "Applied." in local.last_prompt()


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_custom_tools_text_is_decoded_wherever_it_is_cut(ensure_ascii):
    text = 'a\\u"\n🦊é\\'
    arguments = json.dumps({"input": text, "other": "x"}, ensure_ascii=ensure_ascii)
    decoder = CustomInputDecoder()
    pieces = [decoder.advance(arguments[:end]) for end in range(len(arguments) + 1)]
    assert list(filter(None, pieces)) == list(text) and custom_input(arguments) == text
    assert custom_input('{"patch": "x"}') == "x"
    assert custom_input('{"a": "x", "b": "y"}') == '{"a": "x", "b": "y"}'


def test_a_custom_tool_follows_its_regex(local):
    tool = {"type": "custom", "name": "pick", "format": GRAMMAR | {"syntax": "regex", "definition": "a|b"}}
    local.prefer_reply(call_of("pick", input="c"))
    for choice in "auto", {"type": "custom", "name": "pick"}:
        assert asked(local).respond(tools=[tool], tool_choice=choice).output[0].input in ("a", "b")


@pytest.mark.parametrize("escape", [r"\uZZZZ", r"\udc00", r"\ud83d"])
def test_a_bad_escape_in_a_custom_tools_text_fails_the_stream(local, escape):
    local.script_reply(call_of("patch", input="a?bcdefgh").replace("?", escape))
    events = named_events(local.post(PATH, {"input": "Hi", "tools": [PATCH], "stream": True})[2])
    assert events[-1]["type"] == "response.failed"
    assert [item["type"] for item in events[-1]["response"]["output"]] == ["custom_tool_call"]
    assert "malformed call of patch" in events[-1]["response"]["error"]["message"]


def test_a_call_that_is_cut_off_is_never_done(local):
    agent = asked(local, stream=True)
    local.script_reply(call_of("patch", input="x" * 90))
    assert agent.respond(tools=[PATCH], max_output_tokens=80).incomplete_details.reason == "max_output_tokens"
    assert not any(each.type.endswith(".done") for each in agent.events)


@whole_and_streamed
def test_a_tool_in_a_namespace_keeps_it(local, stream):
    agent = asked(local, stream=stream)
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]}, WEATHER]
    local.script_reply(call_of("sky__weather", city="Oslo") + CALL)
    first = agent.respond(tools=tools)
    assert [(item.namespace, item.name) for item in first.output] == [("sky", "weather"), (None, "weather")]
    agent.history += [
        {"type": "function_call_output", "call_id": each.call_id, "output": "1"} for each in first.output
    ]
    assert agent.respond(tools=tools).usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_tool_that_a_search_finds_can_be_called_and_keeps_the_cache(local):
    agent = asked(local, stream=True)
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    local.script_reply(call_of("tool_search", query="rain"))
    first = agent.respond(tools=tools)
    (search,) = first.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "rain"})

    agent.history.append({"type": "tool_search_output", "call_id": search.call_id, "tools": [WEATHER]})
    local.prefer_reply(CALL)
    second = agent.respond(tools=tools, tool_choice="required")
    assert second.output[0].name == "weather" and '"city"' in local.last_prompt()
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_only_an_allowed_tool_is_called_and_all_are_listed(local):
    tools = [WEATHER, {"type": "function", "name": "another"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "another"}]}
    local.prefer_reply(CALL)
    assert (
        asked(local).respond(tools=tools, tool_choice=choice, parallel_tool_calls=False).output[0].name
        == "another"
    )
    assert "weather" in local.last_prompt()


@whole_and_streamed
@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_reasoning_comes_back_in_whichever_field_a_client_keeps(local, stream, kept):
    agent = asked(local, stream=stream)
    local.script_reply("<think>Hm é.</think>Yes.")
    options = {"reasoning": {"summary": "auto" if kept == "summary" else None}}
    agent.respond(include=["reasoning.encrypted_content"], **options)
    agent.history[1] = {"type": "reasoning", kept: agent.history[1][kept]}
    agent.say("And?")
    assert "<think>Hm é.</think>Yes." in local.last_prompt()


def test_a_final_reply_is_not_continued_and_any_effort_is_taken(local):
    local.script_reply("Yes.")
    for effort in "none", "low", "xhigh":
        local.client.responses.create(
            model="any",
            input=[{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}],
            reasoning={"effort": effort},
        )
        assert "B<|end|>" in local.last_prompt()


@pytest.mark.parametrize(("system", "start"), [("Be kind.", "Be kind.\n\nKeep your"), ("", "Keep your")])
def test_verbosity_becomes_an_instruction(local, system, start):
    local.script_reply("Yes.")
    asked(local, system=system).respond(text={"verbosity": "low"})
    assert local.last_prompt().startswith(f"system: {start} answers brief.")
    asked(local, system=system).respond(text={"verbosity": "medium"})
    assert "answers" not in local.last_prompt()


def test_reasoning_can_be_kept_to_the_current_turn(local):
    agent = asked(local)
    local.script_reply("<think>Old.</think>Yes.")
    agent.respond()
    local.script_reply(f"<think>New.</think>{CALL}")
    agent.say("And?")
    agent.answer_calls("Wet", reasoning={"context": "current_turn"})
    assert "New." in local.last_prompt() and "Old." not in local.last_prompt()


def test_a_response_repeats_the_tool_that_was_forced(local):
    local.prefer_reply(CALL)
    choice = {"type": "function", "name": "weather"}
    assert asked(local).respond(tool_choice=choice).tool_choice.to_dict() == choice


def test_asking_for_plain_text_overrules_the_servers_schema():
    def constraint(**fields):
        request = responses_request({"input": "Hi", **fields}, ())
        return ReplyDefaults(schema=SCHEMA).apply(request).extras.constraint

    assert constraint().content == SCHEMA and constraint(text={"format": {"type": "text"}}) is None


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (APIError(500, "No.", "model_load_failed"), "server_error"),
        (APIError(429, "No."), "rate_limit_exceeded"),
    ],
)
def test_a_failed_response_has_one_of_openais_codes(error, code):
    event, failed = ResponsesBuilder(responses_request({"input": "Hi"}, ()), "any").error_chunks(error)
    assert ResponseErrorEvent.model_validate(event, strict=True).code == (error.code or code)
    assert ResponseFailedEvent.model_validate(failed, strict=True).response.error.code == code


def test_structured_output(local):
    class Flag(BaseModel):
        on: bool

    local.prefer_reply('{"on": true, "more": 1}')
    assert local.client.responses.parse(model="any", input="Hi", text_format=Flag).output_parsed == Flag(
        on=True
    )


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"conversation": "conv_1"}, "conversation", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "stores no responses"),
        ({"input": [{"type": "compaction"}]}, "input", "type 'compaction'"),
        ({"input": [{"type": "function_call"}]}, "input[0].name", "is missing"),
        ({"input": []}, "input", "is missing"),
        ({"tools": [{"type": "web_search"}]}, "tools", "runs none"),
        ({"tools": [WEATHER, {"type": "file_search"}]}, "tools", "runs none"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search_preview"}}, "tools", "runs none"),
        ({"tools": [WEATHER, WEATHER | {"description": "Other."}]}, "tools", "Two tools"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools", "has no name"),
        ({"extra_body": {"prompt_cache_options": {"prewarm": True}}}, "prompt_cache_options", "prewarm"),
        (
            {"reasoning": {"effort": "low"}, "extra_body": {"reasoning_effort": "high"}},
            "reasoning_effort",
            "contradicts reasoning.effort",
        ),
        ({"reasoning": {"mode": "pro"}}, "reasoning", "reasoning.mode"),
        ({"tools": [WEATHER | {"allowed_callers": ["programmatic"]}]}, "tools", "only from code"),
        ({"top_logprobs": 2}, "top_logprobs", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1 or more"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(local, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        local.client.responses.create(**{"model": "any", "input": "Hi"} | fields)
    assert caught.value.param == param
