"""Who gets which model, and when. The offered models share one runtime, whose loads are only recorded."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from offload.entrypoints.reserves import HEADROOM_NBYTES
from offload.entrypoints.server import routes
from offload.entrypoints.server.models import OfferedModel
from offload.entrypoints.server.service import Service
from offload.errors import BudgetError
from tests.entrypoints.server.in_process import CHAT, HELLO, TEXT, InProcessServer, parse_sse
from tests.entrypoints.server.processes import wait_until
from tests.reciter import ANSWER

SHORT = {"prompt": "x", "max_tokens": 2}
POLLED = (
    "/status",
    "/health",
    "/metrics",
    "/v1/models",
    "/v1/models/b",
    "/v1/internal/model/info",
    "/props",
    "/",
)


class SwitchingServer(InProcessServer):
    def __init__(self, runtime, monkeypatch, names, idle_unload_s):
        self.loads = []
        self.broken = {}  # the error of each
        self.may_load = threading.Event()
        self.may_load.set()
        self.runtime = runtime
        offered = [OfferedModel(name, lambda name=name: self._open(name)) for name in names]
        service = Service(offered, idle_unload_s)
        service.models.load_now(offered[0])
        service.models.start()
        super().__init__(runtime, monkeypatch, service=service)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

    def _open(self, name):
        self.loads.append(name)
        assert self.may_load.wait(60)
        if name in self.broken:
            raise self.broken[name]
        return contextlib.nullcontext(self.runtime)

    @property
    def status(self):
        return self.get("/status")[2]

    def wait_for_waiting(self, count):
        wait_until(lambda: self.service.models.num_waiting == count, 60)


@pytest.fixture
def serve(runtime, monkeypatch):
    with contextlib.ExitStack() as stack:

        def start(names="abc", idle_unload_s=None):
            server = stack.enter_context(SwitchingServer(runtime, monkeypatch, names, idle_unload_s))
            stack.enter_context(server.anthropic)
            stack.callback(server.may_load.set)
            return server

        yield start


def test_the_name_chooses_and_no_name_keeps_the_last(serve):
    local = serve()
    assert local.client.chat.completions.create(model="b", messages=HELLO).model == "b"
    assert [(each.id, each.loaded, each.max_model_len) for each in local.client.models.list()] == [
        ("a", False, 1024),
        ("b", True, 1024),
        ("c", False, None),
    ]
    assert local.post("/completion", SHORT)[2]["model"] == "b"
    assert local.post("/tokenize", {"content": "xy"})[2]["count"] == 2
    assert local.get("/props?model=a")[2]["default_generation_settings"] == {"n_ctx": 1024}
    assert local.loads == ["a", "b"]
    assert local.get("/props?model=c")[2]["default_generation_settings"] == {"n_ctx": 1024}
    assert local.anthropic.messages.count_tokens(model="a", messages=HELLO).input_tokens > 5
    assert local.loads == ["a", "b", "c", "a"]


def test_an_unknown_name_gets_a_404_that_lists_the_names(serve):
    local = serve()
    message = "There is no model 'd'. This server has: a, b, c."
    with pytest.raises(openai.NotFoundError) as refusal:
        local.client.responses.create(model="d", input="Hello", stream=True)
    assert (refusal.value.body["message"], refusal.value.code) == (message, "model_not_found")
    with pytest.raises(anthropic.NotFoundError) as refusal:
        local.anthropic.messages.create(model="d", messages=HELLO, max_tokens=9)
    assert refusal.value.body["error"] == {"type": "not_found_error", "message": message}
    assert local.post("/completion", SHORT | {"model": "d"})[2]["error"]["type"] == "not_found_error"
    assert local.post("/tokenize", {"content": "x", "model": ["a"]})[0] == 404
    assert local.get("/v1/models/d")[0] == local.get("/props?model=d")[0] == 404
    assert local.loads == ["a"]


def test_a_malformed_request_is_refused_without_a_load(serve):
    local = serve()
    for path, body in (CHAT, {"messages": HELLO, "stream": True, "top_p": 7}), ("/tokenize", {}):
        assert local.post(path, body | {"model": "b"})[0] == 400
    assert local.loads == ["a"]


def test_turns_come_in_order_and_share_loads(serve):
    local = serve()
    released = local.block_sweeps()
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(local.post, TEXT, SHORT | {"model": "a"})]
        wait_until(lambda: local.engine.status.num_running)
        for count, name in enumerate("bacba", start=1):
            replies.append(pool.submit(local.post, TEXT, SHORT | {"model": name}))
            local.wait_for_waiting(count)
        assert local.loads == ["a"] and local.status["waiting_for_model"] == 5
        released.set()
        assert [reply.result()[2]["model"] for reply in replies] == list("abacba")
    assert local.loads == list("abac")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_it_waits_causes_no_load(serve, stream):
    local = serve()
    released = local.block_sweeps()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(local.post, TEXT, SHORT)
        wait_until(lambda: local.engine.status.num_running)
        with local.send_unread(TEXT, SHORT | {"model": "b", "stream": stream}):
            local.wait_for_waiting(1)
            behind = pool.submit(local.post, TEXT, SHORT | {"model": "a"})
            local.wait_for_waiting(2)
        wait_until(lambda: local.engine.status.num_waiting == 1)  # It joins the first.
        released.set()
        assert first.result()[0] == behind.result()[0] == 200
    assert local.loads == ["a"]


def until_loaded(local, stream):
    """Return a stream's events. Its model may load only once three of them have arrived."""
    events = []
    for event in stream:
        events.append(event)
        if len(events) == 3:
            assert local.status["state"] == "loading"
            local.may_load.set()
    return events


@pytest.fixture
def slow(serve, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.01)
    local = serve()
    local.may_load.clear()
    with local.send_unread(TEXT, SHORT | {"model": "b"}):
        wait_until(lambda: local.status["state"] == "loading")
    local.wait_for_waiting(0)
    return local


def test_a_chat_is_kept_alive_during_a_load(slow):
    with slow.client.chat.completions.stream(model="b", messages=HELLO, n=2, temperature=0) as stream:
        chunks = [event.chunk for event in until_loaded(slow, stream) if event.type == "chunk"]
        choices = stream.get_final_completion().choices
    assert [(each.message.role, each.message.content) for each in choices] == [("assistant", ANSWER)] * 2
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_completion_is_kept_alive_during_a_load(slow):
    stream = slow.client.completions.create(model="b", prompt=[64, 65], echo=True, max_tokens=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in until_loaded(slow, stream)) == "ab"


def test_a_response_is_kept_alive_during_a_load(slow):
    with slow.client.responses.stream(model="b", input="Hello", temperature=0) as stream:
        kinds = [event.type for event in until_loaded(slow, stream)]
        assert stream.get_final_response().output_text == ANSWER
    assert kinds[:3] == ["response.created", "response.in_progress", "response.in_progress"]
    assert kinds.count("response.created") == 1


def test_a_message_is_kept_alive_during_a_load(slow):
    with slow.anthropic.messages.stream(model="b", messages=HELLO, max_tokens=99) as stream:
        slow.may_load.set()  # The headers have come, and the client skips the pings that came with them.
        start = next(stream)
        assert start.type == "message_start" and start.message.usage.input_tokens > 5
        assert stream.get_final_message().content[-1].text == ANSWER


@pytest.mark.parametrize(
    ("path", "body", "keep_alive", "refusal"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "x" * 2000}]}, b"ping", b"event: error"),
        ("/completion", {"prompt": "x" * 2000}, b'"content":""', b"exceed_context_size_error"),
        (TEXT, {"prompt": "x" * 2000}, b'"text":""', b"context_length_exceeded"),
    ],
)
def test_what_only_the_model_can_refuse_ends_a_stream_that_has_begun(slow, path, body, keep_alive, refusal):
    body = body | {"model": "b", "stream": True}
    with slow.send_unread(path, body) as connection:
        received = b""
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += connection.recv(2**16)
            if received.count(keep_alive) >= 3:
                slow.may_load.set()
    assert received.startswith(b"HTTP/1.1 200") and refusal in received and b"prompt is too long" in received
    assert slow.post(path, body)[0] == 400


def test_a_failed_load_fails_only_its_own_requests(serve, caplog):
    local = serve()
    local.broken["b"] = BudgetError("/home/someone/model does not fit.")
    local.may_load.clear()
    with ThreadPoolExecutor(3) as pool:
        replies = []
        for count, name in enumerate("bcb", start=1):
            replies.append(pool.submit(local.post, TEXT, SHORT | {"model": name}))
            local.wait_for_waiting(count)
        local.may_load.set()
        assert [reply.result()[0] for reply in replies] == [500, 200, 500]
    error = replies[0].result()[2]["error"]
    assert (error["message"], error["code"]) == (
        "b cannot be loaded. model does not fit.",
        "model_load_failed",
    )
    assert local.loads == list("abc") and caplog.text.count("/home/someone/model") == 1
    assert local.get("/health")[0] == 200
    local.broken.clear()
    assert local.post(TEXT, SHORT | {"model": "b"})[0] == 200


class PanicException(BaseException):
    """What pyo3 raises."""


def test_a_panic_in_a_load_fails_only_that_load(serve):
    local = serve()
    local.broken["b"] = PanicException("index out of bounds")
    error = local.post(TEXT, SHORT | {"model": "b"})[2]["error"]
    assert error["message"] == "b cannot be loaded. PanicException: index out of bounds"
    assert local.post(TEXT, SHORT | {"model": "a"})[0] == 200


def test_a_load_serves_its_model_even_if_the_client_that_asked_has_left(slow):
    with ThreadPoolExecutor(2) as pool:
        replies = []
        for count, name in enumerate("cb", start=1):
            replies.append(pool.submit(slow.post, TEXT, SHORT | {"model": name}))
            slow.wait_for_waiting(count)
        slow.may_load.set()
        assert [reply.result()[2]["model"] for reply in replies] == list("cb")
    assert slow.loads == list("abc")


@pytest.mark.parametrize("stream", [False, True])
def test_requests_that_waited_for_a_load_then_wait_for_memory(slow, stream):
    slow.service.memory.nbytes = HEADROOM_NBYTES + 70_000  # It has room for the tokens of one.
    body = {"model": "b", "prompt": "x" * 500, "max_tokens": 2, "stream": stream}
    released = slow.block_sweeps()
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(slow.post, TEXT, body) for _ in range(3)]
        slow.wait_for_waiting(3)
        slow.may_load.set()
        wait_until(lambda: slow.engine.status.num_running)
        assert slow.post(TEXT, body)[0] == 429  # A new request can still be told to come back.
        released.set()
        contents = [reply.result()[2] for reply in replies]
    endings = [parse_sse(content)[-1] if stream else content for content in contents]
    assert [ending.get("error") or ending["choices"][0]["finish_reason"] for ending in endings] == [
        "length"
    ] * 3


def test_a_request_does_not_wait_for_memory_that_nothing_will_free(slow):
    slow.service.memory.nbytes = HEADROOM_NBYTES + 40_000
    with ThreadPoolExecutor(2) as pool:
        large = pool.submit(slow.post, TEXT, {"model": "b", "prompt": "x" * 500})
        slow.wait_for_waiting(1)
        other = pool.submit(slow.post, TEXT, SHORT | {"model": "c"})
        slow.wait_for_waiting(2)
        slow.may_load.set()
        assert (large.result()[0], other.result()[0]) == (429, 200)


def test_polls_neither_keep_a_model_nor_load_one(serve):
    local = serve("a", idle_unload_s=0.3)

    def poll():
        assert {local.get(path)[0] for path in POLLED} == {200}
        return local.status["state"] == "unloaded"

    wait_until(poll, 30)
    assert poll() and local.loads == ["a"]
    assert (local.status["model"], local.status["tiers"]) == (None, {})
    assert local.post(TEXT, SHORT | {"model": "any"})[2]["model"] == "a"
    assert local.loads == ["a", "a"]


def test_a_model_in_use_is_not_idle(serve):
    local = serve("a", idle_unload_s=0)
    wait_until(lambda: local.status["state"] == "unloaded")
    released = local.block_sweeps()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(local.post, TEXT, SHORT)
        wait_until(lambda: local.engine.status.num_running)
        assert local.status["state"] == "ready"
        released.set()
        assert reply.result()[0] == 200
    wait_until(lambda: local.status["state"] == "unloaded")
    assert local.loads == ["a", "a"]


def test_closing_does_not_wait_for_a_load(slow):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(slow.post, TEXT, SHORT | {"model": "b"})
        slow.wait_for_waiting(1)
        slow.service.close()
        assert reply.result()[0] == 503 and slow.status["state"] == "loading"
