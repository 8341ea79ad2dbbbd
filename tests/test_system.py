"""What Linux can check of the code for other systems. `tests/windows` runs on Windows, or under Wine."""

import ast
import errno
import mmap
import os
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from offload import LLM, system
from offload.entrypoints.cli import commands, signals
from tests.entrypoints.batch import jobs

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the other tests run the real code paths there"
)


PACKAGE = Path(system.__file__).parent
# What Windows or macOS lacks, or gives another meaning.
UNPORTABLE_MODULES = {"fcntl", "grp", "msvcrt", "pty", "pwd", "resource", "select", "tempfile", "termios"}
PORTABLE = {
    "os": {
        *(
            "DirEntry",
            "O_RDONLY",
            "PathLike",
            "SEEK_CUR",
            "SEEK_END",
            "SEEK_SET",
            "_exit",
            "close",
            "devnull",
        ),
        *(
            "environ",
            "link",
            "walk",
            "fsdecode",
            "fsencode",
            "fspath",
            "fstat",
            "getpid",
            "open",
            "path",
            "scandir",
            "stat_result",
            "truncate",
            "urandom",
        ),
        *("utime", "fsync", "walk", "link", "set_blocking"),  # The last two are tried, and may fail.
    },
    "signal": {"SIGINT", "SIGTERM", "SIG_IGN", "default_int_handler", "getsignal", "signal"},
    "mmap": set(),
    "psutil": {"virtual_memory"},
}


def without_proc(monkeypatch):
    def open_(path, *arguments, open_=Path.open, **options):
        if path.is_relative_to("/proc") or path.is_relative_to("/sys"):
            raise FileNotFoundError(errno.ENOENT, "No such file", str(path))
        return open_(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_)


@pytest.fixture
def macos(monkeypatch):
    calls = []
    monkeypatch.setattr(system, "_PLATFORM", "darwin")
    monkeypatch.setattr(system, "_sysctl", lambda _: 0)
    monkeypatch.setattr("fcntl.fcntl", lambda _, *arguments: calls.append(arguments))
    for name in ("F_NOCACHE", "F_FULLFSYNC"):
        monkeypatch.setattr(f"fcntl.{name}", name, raising=False)
    for name in ("posix_fadvise", "O_DIRECT", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE")
    without_proc(monkeypatch)
    return calls


def test_macos_turns_caching_off_and_syncs_past_the_drives_cache(macos, tmp_path):
    with (tmp_path / "file").open("wb") as file:
        file.write(b"abc")
        system.sync(file)
    with system.open_direct(tmp_path / "file") as file:
        assert file.read() == b"abc" and macos == [("F_FULLFSYNC",), ("F_NOCACHE", 1)]


def test_everything_that_writes_to_disk_on_macos(llama_folder, tmp_path, monkeypatch, request, caplog):
    """Exercise packs, the spill file, the prompt cache and a batch job's results."""

    def reply(**keywords):
        with LLM(llama_folder, dtype="float32", threads=1, context=256, **keywords) as llm:
            return llm.generate("Hello. " * 20, max_tokens=4)

    expected, source = reply(), jobs.write_lines(tmp_path / "in", ["{", *jobs.prompts(2)])
    request.getfixturevalue("macos")
    monkeypatch.setattr("offload.loader.packing.packs_folder", lambda: tmp_path / "packs")
    keywords = {"compress": "zstd", "percent": (0, 0, 0, 0, 0, 100), "prompt_cache": tmp_path / "prompts"}
    first, second = reply(**keywords), reply(**keywords)
    assert first.token_ids == second.token_ids == expected.token_ids and second.usage.cached_tokens > 100
    assert first.stats.peak_ram_bytes and system.processor_name()
    assert jobs.run(source, tmp_path / "out").num_failed == 1
    jobs.run(jobs.write_lines(source, jobs.prompts(2)), tmp_path / "out")  # which replaces the file
    assert jobs.texts(tmp_path / "out").keys() == {"p0", "p1"} and "annot" not in caplog.text


def test_windows_has_its_own_signals(monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP")
    monkeypatch.setattr(signal, "SIGBREAK", 21, raising=False)
    assert runpy.run_path(signals.__file__)["EXIT_SIGNALS"] == [signal.SIGINT, signal.SIGTERM, 21]


def test_windows_expands_no_argument(monkeypatch, capsys):
    monkeypatch.setattr("typer.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["offload", "cache", "clear", "$PATH"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which typer replaces
    with pytest.raises(SystemExit):
        commands.run()
    assert "nothing named '$PATH'" in capsys.readouterr().err


def test_no_other_module_makes_unportable_calls():
    found = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "system.py", PACKAGE / "win32.py"}:
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names) if UNPORTABLE_MODULES.intersection(alias.name for alias in names):
                    found.append((path.name, node.lineno))
                case ast.ImportFrom(module) if module in UNPORTABLE_MODULES or module in PORTABLE:
                    found.append((path.name, node.lineno))
                case ast.Attribute(ast.Name(module), name) if name not in PORTABLE.get(module, [name]):
                    found.append((path.name, node.lineno))
                case ast.Call(ast.Attribute(_, "read_text"), [], []):  # in the locale's encoding
                    found.append((path.name, node.lineno))
    assert found == []
