"""`offload pull` in processes of its own, with real signals, against the mock hub."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from offload.checkpoint.hub import fetch
from offload.sizes import MIB
from tests.checkpoint.mock_hub import REPO, MockHub
from tests.checkpoint.test_hub import GGUF_DRAFTS, hub  # noqa: F401
from tests.entrypoints.server.processes import restore_default_signals

posix = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")

NAME = "m-Q8_0.gguf"
MODEL = f"{REPO}:Q8_0"
HEADER_NBYTES = MIB  # more than the listings and the header, which are read before the weights


def padded_model(nbytes):
    return (GGUF_DRAFTS.parent / "qwen2.gguf").read_bytes().ljust(nbytes, b"\1")


@pytest.fixture
def server(tmp_path):
    """Give a hub whose `start` begins a pull, and whose `stall` lets one run until it has that many bytes."""
    processes = []

    def start(model=MODEL):
        command = [sys.executable, "-m", "offload", "pull", model]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        before = None if sys.platform == "win32" else restore_default_signals
        processes.append(
            subprocess.Popen(command, env=mock.environment(mock.cache), preexec_fn=before, **pipes)
        )
        return processes[-1]

    def stall(nbytes):
        wanted = kept_nbytes(mock) + nbytes - MIB // 4  # The last bytes may still be in a buffer.
        mock.may_hang_up.clear()
        mock.cuts = [nbytes]
        process = start()
        while kept_nbytes(mock) < wanted:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        return process

    with MockHub({NAME: padded_model(16 * MIB)}) as mock:
        mock.cache, mock.start, mock.stall = tmp_path / "hub", start, stall
        yield mock
        for process in processes:
            process.kill()
            process.communicate()


def kept_nbytes(server):
    return sum(path.stat().st_size for path in server.cache.glob("*/blobs/*.incomplete"))


def finish(server, process):
    """Check that a pull succeeds with the right bytes and no leftovers, and return its stderr."""
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert Path(stdout.strip()).read_bytes() == server.files[NAME]
    assert not list(server.cache.rglob("*.incomplete"))
    return stderr


@posix
def test_it_resumes_after_ctrl_c_and_after_a_kill(server):
    process = server.stall(5 * MIB)
    process.send_signal(signal.SIGINT)
    assert "Run the command again to resume" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    process = server.stall(5 * MIB)
    process.kill()
    assert process.wait() == -signal.SIGKILL and not list(server.cache.rglob(NAME))
    stderr = finish(server, server.start(f"https://huggingface.co/{REPO}/resolve/main/{NAME}?download=true"))
    assert "resuming after" in stderr and "is ready" in stderr
    assert 16 * MIB < server.sent_nbytes < 16 * MIB + 2 * HEADER_NBYTES


@pytest.mark.full
def test_two_pulls_at_once_download_once(server):
    first = server.stall(5 * MIB)
    second = server.start()
    assert any("Waiting for another process" in line for line in second.stderr)
    server.may_hang_up.set()
    for process in (first, second):
        finish(server, process)
    assert server.sent_nbytes < 16 * MIB + 2 * HEADER_NBYTES


@pytest.mark.full
def test_it_updates_only_what_changed(server):
    finish(server, server.start())
    server.push({"README.md": b"new"})
    assert "is up to date" in finish(server, server.start())
    server.push({NAME: padded_model(2 * MIB)})
    assert "is updated, with 2.0 MiB of new files" in finish(server, server.start())
    assert server.downloads == [NAME, NAME]


@pytest.mark.full
def test_memory_does_not_grow_with_the_file(server):
    server.files[NAME] = padded_model(256 * MIB)
    assert psutil.Process(server.stall(250 * MIB).pid).memory_info().rss < 200 * MIB


def test_what_cannot_be_pulled_is_refused_before_its_weights(hub, refused, tmp_path):  # noqa: F811
    assert "is on this machine already" in refused("pull", tmp_path)
    hub.files = {NAME: padded_model(0).replace(b"qwen2", b"other")}
    assert f"`offload plan {REPO}` compares" in refused("pull", REPO)
    assert "other" in refused("pull", MODEL) and hub.downloads == []


def test_a_damaged_download_is_not_called_up_to_date(hub, refused):  # noqa: F811
    hub.files = {NAME: padded_model(0)}
    fetch(REPO, "Q8_0").write_bytes(padded_model(0)[:-99])
    message = refused("pull", MODEL)
    assert "truncated" in message and f"`offload rm {MODEL}`" in message


def test_a_draft_head_can_be_pulled(hub, capsys):  # noqa: F811
    from offload.entrypoints.cli.pull import pull

    hub.files = {"mtp-m.gguf": (GGUF_DRAFTS / "mtp-qwen3_5.gguf").read_bytes()}
    pull(f"{REPO}:mtp-m.gguf")
    assert Path(capsys.readouterr().out.strip()).read_bytes() == hub.files["mtp-m.gguf"]
