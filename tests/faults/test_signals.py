"""Ctrl-C and its like, in each phase of each command."""

import io
import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.checkpoint.test_hub import REPO, hub  # noqa: F401
from tests.entrypoints.cli.test_chat import EDITING, Screen
from tests.entrypoints.server.processes import restore_default_signals
from tests.faults.commands import CHILD
from tests.sampling import sampled

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")

PHASES = {
    "starting": "typer",
    "importing": "numpy",
    "downloading": "offload.checkpoint.download:HubFile._store 2",
    "packing": "offload.pack.pipeline:WeightsFile.finish",
    # Both are callbacks from LLVM, in which Python drops an exception.
    "compiling": "numba.core.codegen:CPUCodeLibrary._object_compiled_hook",
    "linking": "numba.core.codegen:CPUCodeLibrary._object_getbuffer_hook 2",
    "calibrating": "offload.loader.calibration:DeviceProbe._seconds",
    "timing the drive": "offload.loader.calibration:DriveProbe._read",
    "loading": "offload.memory.weights:WeightStore.load",
    "prefill": "offload.memory.weights:WeightStore.begin_sweep",
    "decoding": "offload.memory.weights:WeightStore.begin_sweep 3",
    "closing": "offload.backends.cpu.drive:DriveQueue.close",
    "reporting": "offload.entrypoints.cli.terminal:Terminal.write",
}
STARTING = "importing", "downloading", "packing", "compiling", "linking", "calibrating"
RUNNING = "loading", "prefill", "decoding"
PHASES_OF = {
    "generate": ("starting", *STARTING, *RUNNING, "closing"),
    "chat": (*STARTING, *RUNNING, "closing"),
    "serve": STARTING,  # once it serves, tests/entrypoints/server/test_process.py has it
    "batch": (*STARTING, *RUNNING, "closing"),
    "pack": ("importing", "downloading", "packing", "reporting"),
    "plan": ("importing", "downloading", "calibrating", "reporting"),
    "doctor": ("timing the drive", "calibrating", "reporting"),
}
CASES = sampled(
    [(c, phase, name) for c, own in PHASES_OF.items() for phase in own for name in ("SIGINT", "SIGTERM")]
    + [("pack", "packing", "SIGHUP")],
    ("generate", "starting", "SIGINT"),
    ("generate", "linking", "SIGINT"),
    ("chat", "decoding", "SIGTERM"),
    ("pack", "packing", "SIGTERM"),
)


@pytest.mark.parametrize(("command", "phase", "name"), CASES)
def test_a_signal_ends_it_quietly_and_leaves_nothing(place, request, tmp_path_factory, command, phase, name):
    downloads = tmp_path_factory.mktemp("downloads")
    if phase == "downloading":
        port, place.model = request.getfixturevalue("hub").server_port, REPO
        place.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(downloads)}
        place.env |= {"HF_HUB_CACHE": str(downloads), "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        place.env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    if stored := {"compiling": "kernels", "calibrating": "calibration"}.get(phase):
        place.forget(stored)
    flags = ["--compress", "zstd"] if phase == "packing" and command != "pack" else []
    result = place.run(command, *flags, fault=f"{name} {PHASES[phase]}")

    is_usual = (command, name) == ("serve", "SIGTERM") or (
        (command, name) == ("chat", "SIGINT") and phase in RUNNING
    )
    assert result.returncode == (0 if is_usual else 128 + getattr(signal, name)), result.stderr
    assert "error" not in result.stderr and not list(downloads.rglob("*.incomplete"))
    if (command, phase) == ("pack", "reporting"):
        assert "pack/offload-pack.json" in place.left() and not any("/." in each for each in place.left())
    else:
        assert place.left() == ({"out.jsonl"} if (command, phase) == ("batch", "closing") else set())
    if command == "batch" and phase in RUNNING:
        assert "0 of 1 are done. Run it again" in result.stderr


def test_a_signal_that_was_ignored_stays_so(place):
    fault, nohup = f"SIGHUP {PHASES['reporting']}", lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    result = place.run("cache", "--json", fault=fault, before=nohup)
    assert result.returncode == 0 and json.loads(result.stdout)["path"] == str(place.folder / "cache")


BODIES = {
    "turned into an error": """
        try:
            send()
        except KeyboardInterrupt:
            print("unwound", flush=True)
            raise ImportError
    """,
    "dropped in a callback": """
        try:
            ctypes.CFUNCTYPE(None)(send)()
            print("went on", flush=True)
        finally:
            print("unwound", flush=True)
    """,
    "sent twice": """
        try:
            send()
        finally:
            send()
            print("unwound", flush=True)
    """,
    "followed by a wait": """
        signals.UNWIND_TIMEOUT_S = 0.01
        print("unwound", flush=True)
        try:
            send()
        finally:
            time.sleep(1000)
    """,
}


@pytest.mark.parametrize("body", BODIES)
def test_whatever_becomes_of_the_interrupt(body):
    script = (
        "import ctypes, signal, time\nfrom offload.entrypoints.cli import signals\n"
        "signals.UNWIND_TIMEOUT_S = 1000\n"
        "send = lambda: signal.raise_signal(signal.SIGINT)\nwith signals.exit_on_signal():"
    ) + textwrap.indent(textwrap.dedent(BODIES[body]), "    ")
    env = os.environ | {"PYTHONPATH": str(CHILD.parents[2])}
    result = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        env=env,
        timeout=300,
        preexec_fn=restore_default_signals,
    )
    assert (result.returncode, result.stdout, result.stderr) == (130, b"unwound\n", b"")


@pytest.mark.full
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_the_editor_gives_the_terminal_back(place, name):
    import fcntl
    import pty
    import termios

    ours, theirs = pty.openpty()
    usual, terminal = termios.tcgetattr(theirs), {"stdin": theirs, "stdout": theirs}
    place.env |= {"TERM": "xterm-256color", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with (
        io.FileIO(ours) as window,
        io.FileIO(theirs),
        place.started("chat", before=lambda: fcntl.ioctl(0, termios.TIOCSCTTY), **terminal) as process,
    ):
        Screen(ours).until(EDITING)
        window.close() if name == "SIGHUP" else process.terminate()
        said = process.communicate(timeout=300)[1]
        assert process.returncode == 128 + getattr(signal, name) and "Traceback" not in said, said
        assert window.closed or termios.tcgetattr(ours) == usual
