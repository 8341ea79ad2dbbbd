"""Starting and ending `offload serve`."""

import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests.entrypoints.server.in_process import TEXT, call
from tests.entrypoints.server.processes import SMOL, ServerProcess, client_of, wait_until

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_open_streams_and_closes_the_model(reciter, tmp_path, sent, status):
    trace, env = tmp_path / "trace.json", os.environ | {"OFFLOAD_API_KEY": "sesame"}
    with (
        ServerProcess(reciter, "--trace", trace, env=env) as served,
        client_of(served.url, "sesame") as client,
    ):
        assert call(served.url, "GET", "/status")[0] == 401
        assert client.models.list().data[0].id == reciter.name
        request = {"prompt": ["x"] * 8, "n": 16, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = client.completions.create(model="", **request)
        next(chunk for chunk in stream if chunk.choices[0].text)
        served.process.send_signal(sent)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert served.wait() == status and "Traceback" not in served.log and "warning" not in served.log
    assert trace.read_text().rstrip().endswith(("]", "}"))


def test_sigterm_while_loading(reciter):
    with ServerProcess(reciter) as served:
        wait_until(lambda: psutil.Process(served.process.pid).net_connections())
        served.process.terminate()
        assert served.wait() == 0 and "Traceback" not in served.log


def test_a_taken_port_is_found_before_the_model():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with ServerProcess("/no/such/model", "--port", port) as served:
            assert served.wait() == 2 and f"Cannot listen on 127.0.0.1:{port}" in served.log


@pytest.mark.full
def test_listening_beyond_loopback_without_a_key_is_warned_of():
    with ServerProcess("/no/such/model", "--host", "0.0.0.0") as served:
        assert served.wait() == 2 and "Set --api-key" in served.log


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_budget_holds_under_large_requests():
    heavy = [
        {"prompt": "x", "max_tokens": 1, "unknown": [{"": 0}] * 50_000},
        {"prompt": "🦊" + " " * 1_900_000},
        {"prompt": "word " * 900, "echo": True, "logprobs": 20, "max_tokens": 1, "n": 2},
        {
            "prompt": ["a", "b"],
            "n": 16,
            "max_tokens": 4,
            "logprobs": 20,
            "response_format": {"type": "json_object"},
        },
    ]
    with ServerProcess(SMOL, "--ram", "400M", "--context", "1024") as served:
        url = served.url
        with ThreadPoolExecutor(12) as pool:
            statuses = set(pool.map(lambda body: call(url, "POST", TEXT, body)[0], heavy * 6))
        statuses |= {call(url, "POST", TEXT, body)[0] for body in heavy}
        assert {200, 400, 429} <= statuses <= {200, 400, 413, 429}
        assert call(url, "GET", "/status")[2]["tiers"]["disk"]["weight_bytes"]
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{served.process.pid}/status").read_text())
        assert int(peak[1]) <= 400 * 1024
