"""A mutated request on any protocol is answered in its official client's types, or refused in its shape."""

import json

import anthropic.types
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from offload.entrypoints.server import media
from offload.entrypoints.server.media import BodyWithoutMedia
from offload.sizes import KIB, MIB
from tests.entrypoints.protocols.test_any_value import MESSAGES, RESPONSES
from tests.entrypoints.server.agents import CALL, call_of, named_events
from tests.entrypoints.server.in_process import InProcessServer, small_runtime
from tests.entrypoints.server.test_llama_cpp import SILLY_TAVERN
from tests.fuzz.harness import capped, fuzz
from tests.fuzz.mutations import damaged, mutated
from tests.reciter import save_reciter

BODIES = {
    "/v1/responses": RESPONSES
    | {
        "max_output_tokens": 80,
        "text": {"verbosity": "low"},
        "reasoning": {"effort": "low", "summary": "auto", "context": "current_turn"},
        "tool_choice": "auto",
        "think_budget": 9,
    },
    "/v1/messages": MESSAGES
    | {"max_tokens": 80, "tool_choice": {"type": "auto"}, "output_config": {}, "stop_sequences": ["!"]},
    "/completion": json.loads(json.dumps(SILLY_TAVERN)) | {"prompt": "Story:"},
}
MORE_KEYS = [
    *("type", "role", "content", "status", "clear_at", "output_config", "allowed_callers", "container"),
    *("mode", "format", "namespace", "tool_choice", "include", "temperature", "top_p", "seed", "samplers"),
    *("n_cmpl", "return_tokens", "return_progress", "json_schema", "max_tokens", "source", "thread"),
]
REPLIES = [
    "",
    "<think>Hm 🦊.</think>Yes! No.",
    f"Looking.\n{call_of('f')}",
    call_of("c", input="a"),
    call_of("n__f", x=1)[:-16] + " oops",
    CALL,
]
_RESPONSES_EVENT = TypeAdapter(ResponseStreamEvent)
_MESSAGES_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with small_runtime(save_reciter(tmp_path_factory.mktemp("reciter"))) as runtime:
        yield runtime


def check_responses(status, content):
    if status != 200:
        assert content["error"].keys() == {"message", "type", "param", "code"}
    elif isinstance(content, dict):
        Response.model_validate(content, strict=True)
    else:
        events = [_RESPONSES_EVENT.validate_python(each, strict=True) for each in named_events(content)]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[0].type == "response.created"
        assert events[-1].response.status in ("completed", "incomplete", "failed")


def check_messages(status, content):
    if status != 200:
        anthropic.types.ErrorResponse.model_validate(content, strict=True)
    elif isinstance(content, dict):
        anthropic.types.Message.model_validate(content, strict=True)
    else:
        *events, last = (each for each in named_events(content) if each["type"] != "ping")
        parsed = [_MESSAGES_EVENT.validate_python(each, strict=True) for each in events]
        starts = [event.index for event in parsed if event.type == "content_block_start"]
        assert parsed[0].type == "message_start" and starts == list(range(len(starts)))
        if last != {"type": "message_stop"}:
            anthropic.types.ErrorResponse.model_validate(last, strict=True)


def check_llama_cpp(status, content):
    if status != 200:
        assert content["error"]["code"] == status
        return
    if isinstance(content, bytes):
        content = json.loads(content.rpartition(b"\ndata: ")[2])
    for result in content if isinstance(content, list) else [content]:
        assert result["stop"] and result["stop_type"] in ("eos", "limit", "word")


CHECKS = {"/v1/responses": check_responses, "/v1/messages": check_messages, "/completion": check_llama_cpp}


@pytest.mark.parametrize("path", BODIES)
def test_a_request(runtime, monkeypatch, path):
    statuses = set()

    def attempt(rng):
        local.script_reply(rng.choice(REPLIES))
        body = mutated(rng, BODIES[path] | {"stream": rng.random() < 0.5}, MORE_KEYS)
        data = json.dumps(body).encode()
        status, _, content = local.post(path, damaged(rng, data) if rng.random() < 0.1 else data)
        assert status in (200, 400), content
        CHECKS[path](status, content)
        statuses.add(status)

    with InProcessServer(runtime, monkeypatch) as local:
        assert local.post(path, BODIES[path])[0] == 200  # Kernels compile here, outside the caps.
        fuzz(attempt, 25)
    assert statuses == {200, 400}


def without_media(pieces):
    body = BodyWithoutMedia()
    for piece in pieces:
        body.append(piece)
    return bytes(body.data)


def test_media_is_dropped_alike_wherever_a_body_is_cut(monkeypatch):
    monkeypatch.setattr(media, "MAX_KEPT_NBYTES", 20)
    starts = ["data:image/png;base64,", "iVBORw0KGgo", "/9j/", "data:", ""]
    words = ["AAAAAAAAAAAA", "+/=", "\n", "\\", '"', "🦊", " ", '"url":"UklGR']

    def attempt(rng):
        values = [
            {rng.choice(["url", "data", "text"]): rng.choice(starts) + "".join(rng.choices(words, k=6))}
            for _ in range(4)
        ]
        data = json.dumps(values, ensure_ascii=rng.random() < 0.5).replace("/", rng.choice(["/", r"\/"]))
        for before, after in zip(values, json.loads(without_media([data.encode()])), strict=True):
            assert before == after or ("text" not in after and media.OMISSION.decode() in str(after))
        data = rng.choice([data.encode(), damaged(rng, data.encode())])
        cuts = sorted(rng.choices(range(len(data) + 1), k=rng.choice([1, 9, 99])))
        pieces = [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        assert without_media(pieces) == without_media([data])

    fuzz(attempt, 300)


@pytest.mark.parametrize(
    "unit",
    [b'"url":"data:', b'"data":"UklGR', b'"url" ', b"\\u", b'"data":"/9j/' + b"A" * 17 * KIB + b'"'],
    ids=range(5),
)
def test_the_search_for_media_takes_linear_time(unit):
    piece = b'"data":"/9j/' + unit * (64 * KIB // len(unit))
    with capped(seconds=5, nbytes=64 * MIB):
        assert len(without_media([piece] * 32)) <= 32 * len(piece)
