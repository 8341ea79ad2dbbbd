"""Tools, calls and reasoning in a chat's history."""

import json
import re

import pytest

from offload.chat import sandbox
from offload.errors import UsageError
from tests.text.chats import (
    ARGUMENTS,
    DEEPSEEK,
    RESULT,
    TOOL_CHAT,
    TOOLS,
    WITH_TOOLS,
    WITHOUT_TOOLS,
    call,
    reference,
    say,
    tool,
)

ARGUMENTS_TEXT = json.dumps(ARGUMENTS, ensure_ascii=False)
EFFORTS = {"qwen3_8": "low", "gptoss": "low"}
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def history(key, arguments, blank):
    calling = say("assistant", blank, tool_calls=[call(arguments)], **{key: "Look it up."})
    answer = say("assistant", "No rain.", **{key: "It is dry."})
    return [say("system", "Be brief."), TOOL_CHAT[0], calling, RESULT, answer, TOOL_CHAT[0], calling, RESULT]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_and_reasoning_equal_transformers(name, templates, render):
    native = history("thinking" if name == "gptoss" else "reasoning_content", ARGUMENTS, "")
    for key, variables in [
        ("reasoning_content", {}),
        ("reasoning", {"enable_thinking": True, "reasoning_effort": EFFORTS.get(name, "high")}),
        ("thinking", {"enable_thinking": False}),
    ]:
        sent = history(key, ARGUMENTS_TEXT, None)
        for count in 2, 6, 8:
            expected = reference(templates[name], native[:count], tools=TOOLS, **variables)
            assert render(name, sent[:count], TOOLS, **variables) == expected


@pytest.mark.parametrize("name", DEEPSEEK)
def test_deepseek_takes_arguments_as_text_and_is_told_its_own_syntax(name, templates, render):
    native = history("reasoning_content", ARGUMENTS_TEXT, None if name == "deepseekv3_v3" else "")
    assert render(name, history("reasoning", ARGUMENTS, None)) == reference(templates[name], native)
    text = render(name, TOOL_CHAT[:1], TOOLS)
    assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in text
    assert "\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>" in text


@pytest.mark.parametrize("name", WITHOUT_TOOLS)
def test_a_template_that_ignores_tools_does_not_lose_them(name, render):
    text = render(name, [say("system", "Be brief."), *TOOL_CHAT], TOOLS)
    assert "Be brief.\n\nYou can call these tools" in text
    assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in text
    assert f'<tool_call>{{"name": "weather", "arguments": {ARGUMENTS_TEXT}}}</tool_call>' in text
    assert "<tool_response>Sunny</tool_response>" in text


def test_granite_gets_calls_as_it_asks_for_them(tiny_gguf):
    source = "{% if tools %}Reply with <|tool_call|> and a list. {{ tools | tojson }}{% endif %}" + TURNS
    tokenizer = tiny_gguf({"<|tool_call|>": 3}, template=source)
    ids, _ = tokenizer.encode_chat(TOOL_CHAT, max_tokens=999, tools=TOOLS)
    assert ids.count(256) == 2
    assert tokenizer.decode(ids).endswith(
        f'<assistant><|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS_TEXT}}}]<tool>Sunny'
    )


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_parallel_calls_get_a_turn_each_where_they_must(name, templates, render):
    calls = [call(ARGUMENTS), call({"zone": "CET"}, "clock", "other")]
    noon = say("tool", "Noon", tool_call_id="other")
    first, second = (say("assistant", "", tool_calls=[each]) for each in calls)
    expected = reference(templates[name], [TOOL_CHAT[0], second, noon, first, RESULT])
    assert render(name, [TOOL_CHAT[0], say("assistant", "", tool_calls=calls), noon, RESULT]) == expected


def test_gpt_oss_keeps_content_beside_reasoning_and_takes_a_bare_tool(render):
    chat = [TOOL_CHAT[0], TOOL_CHAT[1] | {"content": "One moment.", "reasoning": "Hm."}, RESULT]
    text = render("gptoss", chat, [{"type": "function", "function": {"name": "ping", "description": None}}])
    assert "analysis<|message|>Hm.\n\nOne moment.<|end|><|start|>assistant to=functions.weather" in text
    assert "type ping = () => any" in text


def test_reasoning_as_a_part(render):
    source = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}({{ part.type }} {{ part[part.type] }}){% endfor %}"
        "{% endif %}{% endfor %}"
    )
    chat = [say("user", "A"), say("assistant", "B", reasoning_content="C"), say("user", "D")]
    assert render(source, chat) == "A(thinking C)(text B)D"


def test_results_get_names_and_short_ids(render):
    source = (
        "{% macro short(id) %}{{ id if id | length == 9 else raise_exception('Too long') }}{% endmacro %}"
        "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function | tojson }} {{ short(c.id) }}\n"
        "{% endfor %}{% if m.role == 'tool' %}{{ m.name }} {{ short(m.tool_call_id) }}\n{% endif %}"
        "{{ m.content }}{% endfor %}"
    )
    calls = [call({}, "first", "call_" + "0" * 24), call({}, "second", None)]
    results = [say("tool", "", tool_call_id=calls[0]["id"]), say("tool", "")]
    text = render(source, [TOOL_CHAT[0], say("assistant", "", tool_calls=calls), *results])
    first, second = re.findall(r"} (\w{9})\n", text)
    assert first != second
    assert text.endswith(f"first {first}\nsecond {second}\n")


@pytest.mark.parametrize(("name", "expected"), [("qwen3_5_think", "<function=weather>"), ("qwen3", '"Os}\n')])
def test_a_malformed_call_leaves_the_history_in_the_templates_form(name, expected, render):
    assert expected in render(
        name, [TOOL_CHAT[0], say("assistant", None, tool_calls=[call('{"city": "Os')]), RESULT]
    )


@pytest.mark.parametrize("name", ["gemma4_v10", "mistral_medium_3_5", "gptoss", "qwen3_5_think"])
def test_many_tools_and_turns(name, templates, render, monkeypatch):
    ticks, tick = [], sandbox.Meter.tick
    monkeypatch.setattr(sandbox.Meter, "tick", lambda self: ticks.append(tick(self)))
    tools = [tool(f"tool_{i}") for i in range(26)]
    answer = say("assistant", "No rain.")
    chat = [*[*TOOL_CHAT, answer, *[TOOL_CHAT[0], answer] * 4] * 30, TOOL_CHAT[0]]
    assert render(name, chat, tools) == reference(templates[name], chat, tools=tools)
    assert len(ticks) < 300 * len(chat)  # no message scans all the others


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (TOOLS[0], "type dict"),
        (["weather"], r"tools\[0\] is not a function"),
        ([TOOLS[0], {"type": "web_search"}], r"tools\[1\] is not a function"),
        ([tool("")], "has no name"),
        (TOOLS * 2, "2 tools are named 'weather'"),
        ([{"type": "function", "function": {"name": "a", "description": 1}}], "description"),
        ([{"type": "function", "function": {"name": "a", "parameters": []}}], "parameters"),
        ([{"type": "function", "function": {"name": "a", "parameters": {"properties": 1}}}], "parameters"),
        ([{"type": "function", "function": {"name": "a", "parameters": {"type": str}}}], "only JSON"),
    ],
)
def test_bad_tools(smollm, tools, message):
    with pytest.raises(UsageError, match=message):
        smollm.encode_chat(TOOL_CHAT, max_tokens=999, tools=tools)
