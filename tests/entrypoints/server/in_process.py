"""The server in the test's own process, where its model can be scripted, held up or broken."""

import contextlib
import http.client
import json
import socket
import threading
from dataclasses import replace

import numpy as np

from offload.config import EngineConfig
from offload.engine.sampling.sampler import Sampler
from offload.entrypoints.server.access import AccessControl
from offload.entrypoints.server.app import Server
from offload.entrypoints.server.models import ModelSwitcher, OfferedModel
from offload.entrypoints.server.service import Service
from offload.entrypoints.server.transport import listen, url_of
from offload.executor.runner import Runner
from offload.executor.sweep import SweepCancelled
from offload.runtime import Runtime
from tests.entrypoints.server.processes import client_of, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
_SAMPLE = Sampler.__call__


def small_runtime(folder):
    return contextlib.closing(
        Runtime(folder, replace(EngineConfig.from_keywords(dtype="float32", draft="none"), with_extras=True))
    )


def service_of(runtime, name):
    """Serve a runtime that outlives the service."""
    offered = OfferedModel(name, lambda: contextlib.nullcontext(runtime))
    service = Service([offered])
    service.models.load_now(offered)
    service.models.start()
    return service


def call(url, method, path, body=None, headers=None):
    """Send a raw request, and return the status, the headers and the content."""
    with contextlib.closing(
        http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
    ) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = connection.getresponse()
        content = response.read()
    if response.headers["content-type"] == "application/json" and content:
        content = json.loads(content, parse_constant=_not_json)
    return response.status, response.headers, content


def parse_sse(content):
    *lines, done, rest = content.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "") and all(line.startswith("data: {") for line in lines)
    return [json.loads(line.removeprefix("data: "), parse_constant=_not_json) for line in lines]


def _not_json(word):
    raise AssertionError(f"{word} is not JSON")


class InProcessServer:
    def __init__(self, runtime, monkeypatch, access=None, service=None):
        self.runtime = runtime
        self.engine = runtime.engine
        self.tokenizer = runtime.input_processor.tokenizer
        self._patch = monkeypatch
        self.service = service or service_of(runtime, "reciter")
        self.service.models.submit = self._submit
        self._server = Server(self.service, access or AccessControl())
        self._listener = listen("127.0.0.1", 0)
        self.url = url_of(self._listener)
        self._address = self._listener.getsockname()
        self.client = client_of(self.url)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.wait_until_idle()
        finally:
            self.client.close()
            self._server.should_exit = True
            self._thread.join()
            self.service.close()

    def wait_until_idle(self):
        """Wait until the engine is idle and no request holds memory, however the requests ended."""
        service = self.service
        wait_until(
            lambda: self.engine.idle and not service.num_requests and not service.memory.held_nbytes, 60
        )

    def script_reply(self, text):
        token_ids = self.tokenizer.encode(text + "<|end|>", max_tokens=1000)
        self._patch.setattr(
            Sampler, "__call__", lambda _, logits, stop_checker: token_ids[len(stop_checker.token_ids)]
        )

    def prefer_reply(self, text):
        """Make the model want this reply, and then to end. The sampler and its grammar still decide."""
        token_ids = self.tokenizer.encode(text + "<|end|>", max_tokens=1000)

        def sample(sampler, logits, stop_checker):
            logits = np.zeros_like(logits)
            logits[token_ids[min(len(stop_checker.token_ids), len(token_ids) - 1)]] = 1
            return _SAMPLE(sampler, logits, stop_checker)

        self._patch.setattr(Sampler, "__call__", sample)

    def last_prompt(self):
        return b"".join(map(self.tokenizer.token_to_piece, self._last_prompt_ids)).decode()

    def _submit(self, model, request):
        self._last_prompt_ids = request.sequences[0].prompt_ids
        ModelSwitcher.submit(self.service.models, model, request)

    def block_sweeps(self, after=0):
        """Let `after` sweeps pass, then block each until the returned event is set or it is cancelled."""
        released = threading.Event()
        run = Runner.execute
        passes = iter(range(1, after + 1))

        def held(runner, batch, abandoned=lambda: False):
            if not next(passes, 0):
                while not released.wait(0.002):
                    if abandoned():
                        raise SweepCancelled
            return run(runner, batch, abandoned)

        self._patch.setattr(Runner, "execute", held)
        return released

    def post(self, path, body, headers=None):
        return call(self.url, "POST", path, body, headers)

    def get(self, path, headers=None):
        return call(self.url, "GET", path, None, headers)

    def connect(self):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(self._address)
        return connection

    def send_unread(self, path, body):
        """Send a request and return its socket, without reading the response."""
        connection = self.connect()
        data = json.dumps(body).encode()
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
        return connection
