"""Standard streams that are closed, full or unread."""

import contextlib
import errno
import io
import json
import os
import socket
import sys
from types import SimpleNamespace

import pytest

from offload import OffloadError
from offload.entrypoints.cli import commands, streams
from offload.entrypoints.cli import streams as stdin
from tests.entrypoints.server.in_process import TEXT, call
from tests.entrypoints.server.processes import wait_until
from tests.faults.commands import ARGUMENTS
from tests.sampling import sampled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")

FAULTS = "unread", "full", "closed"
CASES = [(command, fault) for command in ARGUMENTS if command != "serve" for fault in FAULTS]


def breaking(descriptor, fault):
    """For the new process."""

    def before():
        if fault == "closed":
            os.close(descriptor)
        elif fault == "full":
            os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)
        else:
            unread, written = os.pipe()
            os.close(unread)
            os.dup2(written, descriptor)

    return before


def assert_only_results(place):
    assert all(
        each == "out.jsonl" or (each.startswith("pack/") and "/." not in each) for each in place.left()
    )


@pytest.mark.parametrize(
    ("command", "fault"), sampled(CASES, ("cache", "full"), ("--help", "unread"), ("--help", "closed"))
)
def test_lost_output_is_status_1(place, command, fault):
    result = place.run(command, before=breaking(1, fault))
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert result.returncode == 1 and len(errors) == (fault != "unread"), result.stderr
    assert all("Standard output cannot be written" in line for line in errors)
    assert_only_results(place)


@pytest.mark.parametrize(("command", "fault"), sampled(CASES, ("pack", "unread")))
def test_lost_notices_stop_nothing(place, command, fault):
    result = place.run(command, before=breaking(2, fault))
    assert result.returncode == 0 and result.stdout.endswith("\n")
    assert_only_results(place)
    if command == "batch":
        assert json.loads((place.folder / "out.jsonl").read_text())["error"] is None


@pytest.mark.parametrize(
    ("command", "fault"), sampled([("cache", each) for each in FAULTS], ("cache", "full"))
)
def test_an_error_that_cannot_be_shown_keeps_its_status(place, command, fault):
    assert place.run(command, "--no-such-flag", before=breaking(2, fault)).returncode == 2


@pytest.mark.full
@pytest.mark.parametrize("fault", ["closed", "full"])  # the latter is open for writing only, as under nohup
@pytest.mark.parametrize("command", [each for each in ARGUMENTS if each != "serve"])
def test_input_that_is_not_there_is_empty(place, command, fault):
    assert place.run(command, before=breaking(0, fault)).returncode == 0


@pytest.mark.full
@pytest.mark.parametrize("fault", FAULTS)
def test_a_server_needs_none_of_them(place, fault):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def is_healthy():
        assert process.poll() is None
        with contextlib.suppress(ConnectionError):
            return call(url, "GET", "/health")[0] == 200

    url, faults = f"http://127.0.0.1:{port}", [breaking(descriptor, fault) for descriptor in range(3)]
    with place.started("serve", "--port", port, before=lambda: [each() for each in faults]) as process:
        wait_until(is_healthy)
        assert [call(url, "POST", TEXT, {"prompt": "Hi"})[0] for _ in range(2)] == [200, 200]
        process.terminate()
        assert process.wait(120) == 0


@pytest.fixture
def guarded(monkeypatch):
    """From a raw stream to the stdout that is made of it."""

    def guard(raw):
        for name in ("stdout", "stderr"):
            monkeypatch.setattr(sys, name, SimpleNamespace(buffer=raw))
        streams.guard_standard_streams()
        return sys.stdout

    return guard


def test_short_writes_and_a_full_pipe_that_does_not_block_lose_nothing(guarded):
    counts, written = iter([2, None, 1, 3]), bytearray()

    def write(data):
        written.extend(data[: (count := next(counts)) or 0])
        return count

    guarded(SimpleNamespace(write=write)).write("a\n🦊")
    assert written.decode() == "a\n🦊"


def test_input_that_fails_does_not_pass_for_empty(monkeypatch):
    class Failing(io.BytesIO):
        def read(self, _):
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=Failing(), isatty=lambda: False))
    with pytest.raises(OffloadError, match="Standard input cannot be read: Input/output"):
        stdin.read_stdin()


def test_input_that_does_not_block_is_waited_for(monkeypatch):
    ours, theirs = os.pipe2(os.O_NONBLOCK)
    with io.FileIO(ours) as raw, io.FileIO(theirs, "w"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(raw)))
        with stdin.binary_stdin() as stream:
            assert os.get_blocking(stream.fileno())


def test_a_system_out_of_memory_is_one_message(monkeypatch):
    monkeypatch.setattr(commands, "app", lambda **_: bytes(1 << 60))
    with pytest.raises(SystemExit, match=r"error: .* lower --ram"):
        commands.run()
