"""`offload serve` in a process of its own, and a client that takes little from the cores that they share."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.measure import memory_cap
from offload.sizes import parse_size

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_PATIENCE_S = 120  # with a silent server

Json = dict[str, Any]


def settings_of(bench: Bench, **changes: object) -> Json:
    """`LLM`'s keywords, from which every server's flags are made too."""
    return {"device": "cpu", "threads": bench.peer.num_threads, "context": 1024, "draft": "none", **changes}


class Refused(Exception):
    """By a status other than 200, or by an error chunk, which has none."""

    def __init__(self, status: int | None, content: bytes) -> None:
        super().__init__(status, content)
        self.status = status


@dataclass(frozen=True)
class Streamed:
    text: str
    usage: Json
    first_token_s: float
    seconds: float


@dataclass(frozen=True)
class Served:
    address: str
    process_id: int
    log: Path

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(self.address, timeout=_PATIENCE_S))

    def call(self, path: str, body: Json | bytes | None = None) -> Any:
        with self._response(path, body) as response:
            return json.load(response)

    def chunks(self, path: str, body: Json) -> Iterator[Json]:
        """Leaving the loop closes the connection."""
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        with self._response(path, body | streaming) as response:
            for line in filter(bytes.strip, response):
                if line == b"data: [DONE]\n":
                    return
                if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                    raise Refused(None, line)
                yield chunk
        raise ConnectionError("The stream ended without [DONE].")

    def chat(self, messages: list[Json], **fields: object) -> Streamed:
        start, pieces, times = time.perf_counter(), [], []
        for chunk in self.chunks(CHAT, {"messages": messages, **fields}):
            if piece := "".join(map(text_of, chunk["choices"])):
                pieces.append(piece)
                times.append(time.perf_counter() - start)
        seconds = time.perf_counter() - start
        return Streamed("".join(pieces), chunk["usage"], min(times, default=seconds), seconds)

    def memory_nbytes(self, field: str) -> int:
        """VmRSS is what is resident, and VmHWM its peak."""
        status = Path(f"/proc/{self.process_id}/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])

    @contextmanager
    def _response(self, path: str, body: Json | bytes | None) -> Iterator[http.client.HTTPResponse]:
        with self.connect() as link:
            link.request(
                "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body
            )
            with link.getresponse() as response:
                if response.status != 200:
                    raise Refused(response.status, response.read())
                yield response


def text_of(choice: Json) -> str:
    """From either route, whole or streamed."""
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""


@contextmanager
def serve(model: Path, settings: Mapping[str, Any]) -> Iterator[Served]:
    """`ram` is both the budget and the cap. Raises unless SIGTERM ends the server cleanly."""
    command: list[object] = [sys.executable, "-m", "offload", "serve", model, "--port", 0]
    for name, value in settings.items():
        command += [f"--{name.replace('_', '-')}", *(value if isinstance(value, tuple) else [value])]
    with ExitStack() as stack:
        if ram := settings.get("ram"):
            members = stack.enter_context(memory_cap(parse_size(ram)))
            command = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', members, *command]
        stderr = stack.enter_context(tempfile.NamedTemporaryFile())
        process = stack.enter_context(subprocess.Popen(list(map(str, command)), stderr=stderr))
        stack.callback(process.kill)
        log = Path(stderr.name)
        while not (ready := re.search(r" at http://(\S+)\n", log.read_text())) and process.poll() is None:
            time.sleep(0.01)
        try:
            if ready:
                yield Served(ready[1], process.pid, log)
        finally:
            process.terminate()
            if status := process.wait(_PATIENCE_S):
                raise RuntimeError(f"The server ended with status {status}:\n{log.read_text()[-2000:]}")
