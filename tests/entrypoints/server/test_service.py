"""Every request ends cleanly, whether its client leaves, the model fails or the server is full."""

import contextlib
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from offload.engine.engine import Engine
from offload.engine.sampling.sampler import Sampler
from offload.entrypoints.server import memory, routes, service, transport
from offload.errors import OffloadError
from offload.executor.runner import Runner
from tests import sampling
from tests.entrypoints.server.processes import until
from tests.entrypoints.server.stage import CHAT, HELLO, TEXT, call, parse_sse

ENDLESS = {"prompt": "x", "ignore_eos": True, "temperature": 0, "cache_prompt": False}
SHORT = {"prompt": "x", "max_tokens": 2, "temperature": 0}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("num_sweeps", [0, 3], ids=["prefill", "decode"])
def test_a_disconnect_cancels_the_request(stage, stream, num_sweeps):
    expected = stage.post(TEXT, SHORT)[2]["choices"]
    released = stage.block_sweeps(after=num_sweeps)
    before = stage.engine.status.num_sweeps
    with stage.send_unread(TEXT, ENDLESS | {"stream": stream}):
        until(
            lambda: stage.engine.status.num_running and stage.engine.status.num_sweeps == before + num_sweeps
        )
        with stage.send_unread(TEXT, ENDLESS | {"stream": stream, "n": 2}):
            until(lambda: stage.engine.status.num_waiting == 2)
        until(lambda: stage.service.num_requests == 1)
    stage.wait_until_idle()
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
    *chunks, last = parse_sse(stage.post(TEXT, ENDLESS | {"stream": True})[2])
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
        (routes, "MAX_REQUESTS", 2, 429),
        (memory, "ALLOWANCE_NBYTES", memory._HEADROOM_NBYTES + 40_000, 429),
        (transport, "MAX_CONNECTIONS", 2, 503),
    ],
)
def test_a_full_server_sends_retry_after(stage, monkeypatch, module, name, limit, status):
    monkeypatch.setattr(module, name, limit)
    released = stage.block_sweeps()
    with stage.send_unread(TEXT, ENDLESS), stage.send_unread(TEXT, ENDLESS):
        until(lambda: stage.engine.status.num_running + stage.engine.status.num_waiting == 2)
        response = stage.post(TEXT, SHORT)
        assert (response[0], response[1]["retry-after"]) == (status, "5") and response[2]["error"]["message"]
    stage.wait_until_idle()
    released.set()
    assert stage.post(TEXT, SHORT)[0] == 200


def test_a_client_that_does_not_read_stalls_nobody_and_is_cut_off(stage, monkeypatch):
    monkeypatch.setattr(service, "MAX_UNSENT_NBYTES", 2**20)
    stage._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    generated = stage.engine.status.generated_tokens
    with stage.send_unread(TEXT, ENDLESS | {"stream": True, "logprobs": 20}) as connection:
        until(lambda: stage.engine.status.generated_tokens > generated and stage.engine.idle)
        assert stage.engine.status.generated_tokens < generated + 1000
        assert stage.post(TEXT, SHORT)[0] == 200
        received = b""
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += connection.recv(2**16)
    assert b"not read as fast" in received


def test_silent_connections_are_closed(stage, monkeypatch):
    monkeypatch.setattr(transport, "STALL_S", 0.02)
    monkeypatch.setattr(service, "BODY_TIMEOUT_S", 0.1)
    with stage.connect() as silent, stage.connect() as stalled:
        stalled.sendall(f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode())
        assert stalled.recv(12) == b"HTTP/1.1 408"
        with contextlib.suppress(ConnectionResetError):
            assert silent.recv(1) == b""


def test_mixed_traffic_does_not_change_any_reply(stage):
    def one(seed):
        kind = random.Random(seed).choice(["whole", "streamed", "abandoned", "malformed"])
        request = {"prompt": f"<{seed}>", "echo": True, "temperature": 30, "seed": seed, "max_tokens": 8}
        if kind == "abandoned":
            stage.send_unread(TEXT, ENDLESS | {"stream": bool(seed % 2)}).close()
        elif kind == "malformed":
            assert call(stage.url, "POST", CHAT, b'{"messages": [')[0] == 400
        elif kind == "whole":
            return request, stage.post(TEXT, request)[2]["choices"][0]["text"]
        else:
            chunks = parse_sse(stage.post(TEXT, request | {"stream": True})[2])
            return request, "".join(chunk["choices"][0]["text"] for chunk in chunks)
        return None

    with ThreadPoolExecutor(12) as pool:
        results = [each for each in pool.map(one, range(sampling.examples(100))) if each]
    stage.wait_until_idle()
    assert len({text.partition(">")[2] for _, text in results}) > len(results) / 2 > 15
    for request, text in results:
        assert stage.post(TEXT, request)[2]["choices"][0]["text"] == text
