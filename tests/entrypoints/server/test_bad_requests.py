"""Bad input and unwelcome callers get an error in OpenAI's shape, never a 500."""

import contextlib
import json

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from offload.entrypoints.protocols.intake import MAX_BODY_NBYTES
from offload.entrypoints.request_memory import MemoryShare
from offload.entrypoints.server.access import AccessControl
from offload.entrypoints.server.routes import MAX_EXTRA_TOKENS, MIN_TOKEN_LIMIT
from offload.errors import UsageError
from offload.sampling_params import RULES
from offload.sizes import MIB
from tests import sampling
from tests.entrypoints.server.in_process import CHAT, HELLO, TEXT, InProcessServer, call, parse_sse
from tests.entrypoints.server.processes import client_of

ORIGIN = "https://app.example"


def status_of(response):
    status, _, body = response
    assert status < 400 or (body["error"]["message"] and body["error"]["type"])
    return status


def test_bodies_that_are_not_a_json_object(local):
    nested = b'{"prompt": "x", "unknown": %s}'
    for body in (
        *(b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}'),
        *(b'{"prompt": "x", "top_p": %s}' % each for each in (b"NaN", b"1e999", b"9" * 400, b"9" * 5000)),
        *(nested % (b"[" * depth + b"]" * depth) for depth in (64, 50_000)),
    ):
        assert status_of(local.post(TEXT, body)) == 400, body[:50]
    assert status_of(local.post(TEXT, nested % (b"[" * 63 + b"]" * 63))) == 200


def test_what_is_too_large(local):
    assert status_of(local.post(TEXT, None, {"content-length": str(2**40)})) == 413
    assert status_of(local.post("/tokenize", iter([b" " * (MAX_BODY_NBYTES // 4)] * 5))) == 413
    assert status_of(local.post(TEXT, {"prompt": "x", "unknown": [{}] * 400_000})) == 413
    scored = {"prompt": "x" * 1000, "echo": True, "logprobs": 20, "n": 16, "max_tokens": 0}
    assert status_of(local.post(TEXT, scored)) == 413


def test_a_long_document_is_tokenized_with_memory_of_its_own(local):
    def tokenize(num_tokens):
        return local.post("/tokenize", {"content": "x" * num_tokens})

    planned = max(local.runtime.context, MIN_TOKEN_LIMIT)
    most = planned + MAX_EXTRA_TOKENS
    assert tokenize(most)[2]["count"] == most and status_of(tokenize(most + 1)) == 400
    local.wait_until_idle()
    with contextlib.closing(MemoryShare(local.service.memory)) as other:
        other.reserve(16 * MIB)
        assert (status_of(tokenize(planned)), status_of(tokenize(planned + 1))) == (200, 429)


def test_unknown_routes_and_methods(local):
    for path in ("/docs", "/redoc", "/openapi.json", "/page/../app.py", "/v1/embeddings", "/%ff%00"):
        assert status_of(local.get(path)) == 404
    response = local.get(CHAT)
    assert (status_of(response), response[1]["allow"]) == (405, "POST")


_KEYS = st.sampled_from(
    ["type", "function", "name", "parameters", "schema", "json_schema", "text", "properties", "required", "0"]
)
_NUMBERS = [0, 1, -1, 0.5, 1e308, 2**31, 2**70, -(2**70)]
_LEAVES = st.sampled_from([None, True, False, *_NUMBERS, "", "\0", "f", "function", "json_object"])
_VALUES = st.recursive(
    _LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=4,
)
_FIELDS = [
    *RULES,
    *("prompt", "messages", "n", "echo", "logprobs", "top_logprobs", "stream", "stream_options", "model"),
    *("tool_choice", "response_format", "json_schema", "custom_token_bans", "n_predict", "mirostat"),
    *("grammar", "guided_regex", "guided_choice", "guided_json", "structured_outputs", "samplers", "best_of"),
    *("functions", "function_call", "parallel_tool_calls", "tools.0.function.strict", "repeat_last_n"),
    *("messages.1.function_call", "continue_final_message", "max_completion_tokens"),
    *("reasoning_effort", "content", "tokens", "chat_template_kwargs.messages", "messages.2.tool_call_id"),
    *(f"messages.0.{each}" for each in ("role", "content", "name")),
    *(f"messages.1.{each}" for each in ("reasoning", "tool_calls", "tool_calls.0.id")),
    *("messages.1.tool_calls.0.function.arguments", "tools.0.function.name", "tools.0.function.parameters"),
    *("tools.0.function.parameters.properties", "tools.0.function.parameters.properties.x"),
]


@settings(
    max_examples=sampling.examples(150),
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(_FIELDS), _VALUES, st.sampled_from(["auto", "required"]))
def test_any_value_in_any_field(local, field, value, tool_choice):
    function = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "string"}}}}
    made = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    tools = {"tools": [{"type": "function", "function": function}], "tool_choice": tool_choice}
    body = {"prompt": "xx", "messages": HELLO + turns, "max_completion_tokens": 2, "chat_template_kwargs": {}}
    body = target = json.loads(
        json.dumps(body | tools | {"tokens": [1], "dry_multiplier": 1, "temperature": 1})
    )
    *path, last = (int(each) if each.isdigit() else each for each in field.split("."))
    for step in path:
        target = target[step]
    target[last] = value
    for route in (CHAT, TEXT, "/tokenize", "/detokenize"):
        response = local.post(route, body | {"tools": None} if route == TEXT else body)
        assert status_of(response) in (200, 400), response
        assert isinstance(response[2], dict) or not any("error" in each for each in parse_sse(response[2]))


def test_a_foreign_page_is_refused(local):
    own = local.url
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8000", "[::1]:8000", "192.0.2.1"):
        assert status_of(local.get("/v1/models", {"host": host})) == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.example", "a@localhost", "[", ""):
        assert status_of(local.get("/", {"host": host})) == 403
    for origin in (ORIGIN, "null", "http://localhost:3000", "http://192.0.2.1", own + ".example"):
        assert status_of(local.post(CHAT, {"messages": HELLO}, {"origin": origin})) == 403
    assert status_of(local.post(CHAT, {"messages": HELLO}, {"origin": own})) == 200
    policy = local.get("/")[1]["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_a_key_and_allowed_callers(runtime, monkeypatch):
    with InProcessServer(
        runtime, monkeypatch, AccessControl.checked("sesame", [ORIGIN.upper() + ":443/"], ["MyBox.lan"])
    ) as local:
        for path in ("/v1/models", "/status", "/metrics", "/props", "/tokenizer_info", "/tokenize", CHAT):
            assert status_of(local.get(path)) == 401
        assert [local.get(path)[0] for path in ("/", "/page.js", "/page.css", "/health")] == [200] * 4
        assert status_of(local.get("/status", {"authorization": "Bearer sésame"})) == 401
        assert status_of(local.get("/status", {"x-api-key": "sesame", "host": "mybox.lan:8000"})) == 200
        with client_of(local.url, "sesame") as right, client_of(local.url, "sesam") as wrong:
            assert right.models.list().data
            with pytest.raises(openai.AuthenticationError):
                wrong.models.list()

        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        status, headers, _ = call(local.url, "OPTIONS", CHAT, None, asking | {"origin": ORIGIN})
        assert (status, headers["access-control-allow-origin"]) == (200, ORIGIN)
        assert local.post(CHAT, {}, {"origin": ORIGIN})[1]["access-control-allow-origin"] == ORIGIN
        assert status_of(call(local.url, "OPTIONS", CHAT, None, asking | {"origin": ORIGIN + ".org"})) == 403


@pytest.mark.parametrize(
    "flags", [("", [], []), ("clé", [], []), (None, ["app.example"], []), (None, [], ["http://mybox"])]
)
def test_flags_that_could_not_work(flags):
    with pytest.raises(UsageError):
        AccessControl.checked(*flags)
