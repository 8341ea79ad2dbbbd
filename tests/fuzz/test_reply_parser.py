"""The reader of reasoning and tool calls takes any text with any schema, in linear time."""

import json

import pytest

from offload.outputs import ToolCall, ToolCallDelta
from offload.parsers.dialect import Dialect
from tests.fuzz.harness import fuzz
from tests.fuzz.mutations import damaged, mutated
from tests.replies import FAMILIES, rendered_reply, summary, template, tokenizer, tool
from tests.text.written_templates import WRITTEN

pytestmark = pytest.mark.filterwarnings("ignore:invalid .*(escape|literal)")  # in Python's literals

NAMES = list(dict.fromkeys([*FAMILIES, *WRITTEN]))
SCHEMAS = {
    "s": {"type": "string"},
    "n": {"anyOf": [{"type": ["number", "array"]}, {"$ref": "#"}, {"enum": [1]}]},
}
TOOLS = [tool("f", **SCHEMAS)]
CALL = '<tool_call>{"name": "f", "arguments": {"n": 4321}}</tool_call>'
VALUES = [
    *("1e999", "NaN", "-", "1" * 5000, '"\\ud800"', "['\\ud800']", "[" * 300, "[" * 60 + "]" * 60, "{1: 2}"),
    *("{(1,): 2}", "{[]: 1}", "[b'']", "[...]", "[{1}]", f"[{10**400}+1j]", "[" + "-" * 9000 + "1]", "[\0]"),
    f"[0x{'f' * 5000}]",
]


def call_of(name):
    if "tool_calls" not in template(name) or name == "kimi":
        return CALL
    return rendered_reply(name, TOOLS, "hmm", "", [("f", {"s": "a\n", "n": 4321})])[1]


def parse(name, text, step, tools=TOOLS, **options):
    parser = Dialect.detect(tokenizer(name)).parser([], tools, **options)
    parts = [part for at in range(0, len(text), step) for part in parser.feed(text[at : at + step])]
    return parts + parser.finish()


@pytest.mark.parametrize("name", NAMES)
def test_calls_can_be_sent_on(name):
    call = call_of(name)

    def attempt(rng):
        text = call.replace("4321", rng.choice(VALUES)) if rng.random() < 0.7 else call
        text = damaged(rng, 2 * text.encode()).decode(errors="replace") if rng.random() < 0.5 else text
        tools = [tool("f", **mutated(rng, SCHEMAS))] if rng.random() < 0.5 else TOOLS
        parts = parse(name, text, rng.choice([7, 100]), tools)
        assert summary(parts) == summary(parse(name, text, len(text) + 1, tools))
        for part in (part for part in parts if isinstance(part, ToolCall)):
            assert json.dumps(dict(json.loads(part.arguments)), ensure_ascii=False, allow_nan=False).encode()
        streamed = ""
        for part in parse(name, text, 5, tools, stream_calls=True):
            if isinstance(part, ToolCallDelta):
                streamed = part.arguments if part.is_first else streamed + part.arguments
            elif isinstance(part, ToolCall):
                assert part.arguments == streamed

    fuzz(attempt, 12)


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_a_model_that_is_stuck_in_a_loop_takes_linear_time(name):
    call = call_of(name)

    def attempt(rng):
        cut = rng.randrange(len(call))
        loop = rng.choice([" ", call[cut : cut + rng.randint(1, 60)]])
        assert parse(name, call[:cut] + loop * (100_000 // len(loop)) + "a", 4)

    fuzz(attempt, 1, seconds=5)
