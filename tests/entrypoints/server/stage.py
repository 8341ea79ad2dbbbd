"""The server in the test's own process, where its model can be scripted, held up or broken."""

import contextlib
import http.client
import json
import socket
import threading
from dataclasses import replace

from offload.config import EngineConfig
from offload.engine.sampling.sampler import Sampler
from offload.entrypoints.server.access import Access
from offload.entrypoints.server.app import Server, listen, url_of
from offload.entrypoints.server.service import Service
from offload.executor.runner import Runner, SweepCancelled
from offload.runtime import Runtime
from tests.entrypoints.server.processes import client_of, until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def small_runtime(folder):
    return contextlib.closing(
        Runtime(folder, replace(EngineConfig.checked(dtype="float32", draft="none"), with_extras=True))
    )


def call(url, method, path, body=None, headers=None):
    """Status, headers and content, with nothing added or checked on the way."""
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)) as link:
        link.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = link.getresponse()
        content = response.read()
    if response.headers["content-type"] == "application/json" and content:
        content = json.loads(content, parse_constant=_not_json)
    return response.status, response.headers, content


def chunks_in(content):
    *lines, done, rest = content.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "") and all(line.startswith("data: {") for line in lines)
    return [json.loads(line.removeprefix("data: "), parse_constant=_not_json) for line in lines]


def _not_json(word):
    raise AssertionError(f"{word} is not JSON")


class Stage:
    def __init__(self, runtime, monkeypatch, access=None):
        self.engine, self._tokenizer, self._patch = (
            runtime.engine,
            runtime.input_processor.tokenizer,
            monkeypatch,
        )
        self.service = Service(runtime, "reciter")
        self._server, self._listener = Server(self.service, access or Access()), listen("127.0.0.1", 0)
        self.url, self._address = url_of(self._listener), self._listener.getsockname()
        self.client = client_of(self.url)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.settle()
        finally:
            self.client.close()
            self._server.should_exit = True
            self._thread.join()
            self.service.close()

    def settle(self):
        """However requests ended, they come to hold nothing."""
        service = self.service
        until(lambda: self.engine.idle and not service.num_requests and not service.allowance.held_nbytes, 60)

    def script(self, text):
        token_ids = self._tokenizer.encode(text + "<|end|>", max_tokens=1000)
        self._patch.setattr(
            Sampler, "__call__", lambda _, logits, stop_checker: token_ids[len(stop_checker.token_ids)]
        )

    def hold(self, after=0):
        """After so many more sweeps, the next lasts until the event is set, or until nobody needs it."""
        released, run, passes = threading.Event(), Runner.run, iter(range(1, after + 1))

        def held(runner, batch, abandoned=lambda: False):
            if not next(passes, 0):
                while not released.wait(0.002):
                    if abandoned():
                        raise SweepCancelled
            return run(runner, batch, abandoned)

        self._patch.setattr(Runner, "run", held)
        return released

    def post(self, path, body, headers=None):
        return call(self.url, "POST", path, body, headers)

    def get(self, path, headers=None):
        return call(self.url, "GET", path, None, headers)

    def connect(self):
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.settimeout(60)
        link.connect(self._address)
        return link

    def begin(self, path, body):
        """A request whose response nobody reads."""
        link, data = self.connect(), json.dumps(body).encode()
        link.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
        return link
