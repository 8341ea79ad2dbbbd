"""Every request has one way out, whether its client leaves, the model fails or the server is full."""

import contextlib
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from offload.engine.engine import Engine
from offload.engine.sampling.sampler import Sampler
from offload.entrypoints.server import app, completions, jobs, memory, service
from offload.errors import OffloadError
from offload.executor.runner import Runner
from tests import sampling
from tests.entrypoints.server.processes import until
from tests.entrypoints.server.stage import CHAT, HELLO, TEXT, call, chunks_in

ENDLESS = {"prompt": "x", "ignore_eos": True, "temperature": 0, "cache_prompt": False}
SHORT = {"prompt": "x", "max_tokens": 2, "temperature": 0}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("num_sweeps", [0, 3], ids=["prefill", "decode"])
def test_a_client_that_leaves_takes_its_work_along(stage, stream, num_sweeps):
    expected = stage.post(TEXT, SHORT)[2]["choices"]
    released, before = stage.hold(after=num_sweeps), stage.engine.status.num_sweeps
    with stage.begin(TEXT, ENDLESS | {"stream": stream}):
        until(
            lambda: stage.engine.status.num_running and stage.engine.status.num_sweeps == before + num_sweeps
        )
        with stage.begin(TEXT, ENDLESS | {"stream": stream, "n": 2}):
            until(lambda: stage.engine.status.num_waiting == 2)
        until(lambda: stage.service.num_requests == 1)
    stage.settle()
    assert stage.engine.status.num_sweeps == before + num_sweeps
    released.set()
    assert stage.post(TEXT, SHORT)[2]["choices"] == expected


def test_a_failed_sweep_reaches_the_client_and_the_health_check(stage, monkeypatch, caplog):
    def broken(*_):
        raise OffloadError("Cannot read /home/some one/model.safetensors: Input/output error.")

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", broken)
        status, headers, body = stage.post(TEXT, SHORT)
        assert (status, headers["x-should-retry"]) == (500, "false")
        assert body["error"]["message"] == "Cannot read model.safetensors: Input/output error."
        with pytest.raises(openai.APIError, match="Cannot read model"):
            list(stage.client.chat.completions.create(model="", messages=HELLO, stream=True))
        assert stage.get("/health")[::2] == (503, body)
    assert "/home/some one" in caplog.text
    assert stage.post(TEXT, SHORT)[0] == stage.get("/health")[0] == 200


def test_text_before_a_failure_is_not_lost(stage, monkeypatch):
    monkeypatch.setattr(
        Sampler, "__call__", lambda _, logits, stop_checker: [64, 65][len(stop_checker.token_ids)]
    )
    *chunks, last = chunks_in(stage.post(TEXT, ENDLESS | {"stream": True})[2])
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "ab"
    assert last["error"]["type"] == "server_error"


def test_a_dead_engine_leaves_nobody_waiting(stage, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda _: 1 / 0)
        assert stage.post(TEXT, SHORT)[0] == 503
    status, _, body = stage.get("/health")
    assert status == stage.post(TEXT, SHORT)[0] == 503 and "ZeroDivisionError" in body["error"]["message"]
    stage.engine.step()


@pytest.mark.parametrize(
    ("module", "name", "limit", "status"),
    [
        (completions, "MAX_REQUESTS", 2, 429),
        (memory, "ALLOWANCE_NBYTES", memory._GROWTH_NBYTES + 40_000, 429),
        (app, "MAX_CONNECTIONS", 2, 503),
    ],
)
def test_a_full_server_says_when_to_come_back(stage, monkeypatch, module, name, limit, status):
    monkeypatch.setattr(module, name, limit)
    released = stage.hold()
    with stage.begin(TEXT, ENDLESS), stage.begin(TEXT, ENDLESS):
        until(lambda: stage.engine.status.num_running + stage.engine.status.num_waiting == 2)
        refusal = stage.post(TEXT, SHORT)
        assert (refusal[0], refusal[1]["retry-after"]) == (status, "5") and refusal[2]["error"]["message"]
    stage.settle()
    released.set()
    assert stage.post(TEXT, SHORT)[0] == 200


def test_a_client_that_does_not_read_stalls_nobody_and_is_cut_off(stage, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_BACKLOG_NBYTES", 2**20)
    stage._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    generated = stage.engine.status.generated_tokens
    with stage.begin(TEXT, ENDLESS | {"stream": True, "logprobs": 20}) as link:
        until(lambda: stage.engine.status.generated_tokens > generated and stage.engine.idle)
        assert stage.engine.status.generated_tokens < generated + 1000
        assert stage.post(TEXT, SHORT)[0] == 200
        received = b""
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += link.recv(2**16)
    assert b"not read as fast" in received


def test_silent_connections_are_closed(stage, monkeypatch):
    monkeypatch.setattr(app, "STALL_S", 0.02)
    monkeypatch.setattr(service, "BODY_TIMEOUT_S", 0.1)
    with stage.connect() as mute, stage.connect() as halting:
        halting.sendall(f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode())
        assert halting.recv(12) == b"HTTP/1.1 408"
        with contextlib.suppress(ConnectionResetError):
            assert mute.recv(1) == b""


def test_mixed_traffic_leaves_each_reply_its_own(stage):
    def one(seed):
        kind, mark = random.Random(seed).choice("wsxm"), f"<{seed}>"
        request = {"prompt": mark, "echo": True, "temperature": 30, "seed": seed, "max_tokens": 8}
        if kind == "x":
            stage.begin(TEXT, ENDLESS | {"stream": bool(seed % 2)}).close()
        elif kind == "m":
            assert call(stage.url, "POST", CHAT, b'{"messages": [')[0] == 400
        elif kind == "w":
            return request, stage.post(TEXT, request)[2]["choices"][0]["text"]
        else:
            chunks = chunks_in(stage.post(TEXT, request | {"stream": True})[2])
            return request, "".join(chunk["choices"][0]["text"] for chunk in chunks)
        return None

    with ThreadPoolExecutor(12) as pool:
        results = [each for each in pool.map(one, range(sampling.examples(100))) if each]
    stage.settle()
    assert len({text.partition(">")[2] for _, text in results}) > len(results) / 2 > 15
    for request, text in results:
        assert stage.post(TEXT, request)[2]["choices"][0]["text"] == text
