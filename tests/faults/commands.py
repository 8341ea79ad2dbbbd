"""Each command in a process of its own, in a folder that shows what it leaves behind."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.entrypoints.server.processes import restore_default_signals

CHILD = Path(__file__).with_name("child.py")
ARGUMENTS = {
    "generate": "MODEL Hi --draft none",
    "chat": "MODEL --draft none",
    "serve": "MODEL --port 0",
    "batch": "MODEL -i in.txt -o out.jsonl --draft none --json",
    "pack": "MODEL --compress zstd -o pack --json",
    "plan": "MODEL",
    "doctor": "",
    "cache": "list",
    "--help": "",
}


class Place:
    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.env = os.environ | {"OFFLOAD_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
        (folder / "cache").mkdir()
        for name in ("kernels", "calibration"):
            (shared := Path(os.environ["OFFLOAD_CACHE"], name).absolute()).mkdir(parents=True, exist_ok=True)
            (folder / "cache" / name).symlink_to(shared)
        (folder / "in.txt").write_text("Hi\n")
        self._before = set(folder.rglob("*"))

    def forget(self, name):
        """The kernels or the calibration."""
        (self.folder / "cache" / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def started(self, command, *flags, fault="", before=lambda: None, **streams):
        """`fault` is for `child.py`, and `before` runs in the new process."""
        if command == "doctor":  # which would replace the figures of other tests
            self.forget("calibration")
        arguments = [self.model if each == "MODEL" else each for each in ARGUMENTS[command].split()]
        paths = str(CHILD.parents[2]), self.env.get("PYTHONPATH")
        with (
            (self.folder / "in.txt").open() as messages,
            subprocess.Popen(
                [sys.executable, CHILD, fault, command, *arguments, *flags],
                **{"stdin": messages, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
                cwd=self.folder,
                env=self.env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                encoding="utf-8",
                start_new_session=True,
                preexec_fn=lambda: (restore_default_signals(), before()),
            ) as process,
        ):
            try:
                yield process
            finally:
                process.kill()
        assert not any(_is_in_session(pid, process.pid) for pid in psutil.pids())

    def run(self, *arguments, **options):
        with self.started(*arguments, **options) as process:
            out, said = process.communicate(timeout=600)
        assert not any(word in (said or "") for word in ("Traceback", "Exception", "Warning")), said
        return subprocess.CompletedProcess(process.args, process.returncode, out, said)

    def left(self):
        """New files, but for finished kernels and figures."""
        new = (path for path in set(self.folder.rglob("*")) - self._before if not path.is_dir())
        paths = (path.relative_to(self.folder) for path in new)
        return {
            path.as_posix()
            for path in paths
            if not (path.match("cache/calibration/*.json") or path.suffix in (".nbi", ".nbc"))
        }


def _is_in_session(pid, session):
    with contextlib.suppress(OSError):
        return os.getsid(pid) == session
