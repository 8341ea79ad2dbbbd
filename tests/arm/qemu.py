"""Runs 64-bit ARM's Python on this checkout under QEMU, after setting it up in `.venv-arm`.

    python -m tests.arm.qemu neon-i8mm -m offload generate MODEL "Hello"

The first argument is the target, which chooses the emulated processor. No binfmt handler is needed, so the
emulated Python cannot start another. Compiling is slow there, and times mean nothing.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests import foreign

FOLDER = foreign.ROOT / ".venv-arm"
PYTHON = FOLDER / f"python/bin/python{foreign.PYTHON_VERSION}"
C_LIBRARY = Path("/usr/aarch64-linux-gnu")
PROCESSORS = {
    "neon-i8mm": "max,sve=off,pauth=off",  # Those two are very slow to emulate.
    "neon-dotprod": "neoverse-n1",
    "neon": "cortex-a72",
}
# llguidance's wheel needs a later glibc than the others.
PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 36))]


def find_qemu():
    qemu = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
    if not (qemu and (C_LIBRARY / "lib/libc.so.6").exists()):
        sys.exit(
            "Install QEMU and ARM's C library. On Debian or Ubuntu:\n"
            "    sudo apt-get install --no-install-recommends qemu-user-static libc6-arm64-cross"
        )
    return qemu


def set_up():
    find_qemu()
    stamp = FOLDER / "stamp"
    wanted = foreign.fingerprint(foreign.requirements())
    if stamp.exists() and stamp.read_text("ascii") == wanted:
        return
    print(f"Setting up Python for ARM in {FOLDER}.", file=sys.stderr)
    if not PYTHON.exists():
        foreign.install_python(FOLDER, "linux-aarch64", "libstdcxx")
    site_packages = FOLDER / f"python/lib/python{foreign.PYTHON_VERSION}/site-packages"
    foreign.install_wheels(site_packages, PLATFORMS, foreign.requirements())
    stamp.write_text(wanted, "ascii")


def run(target, *arguments):
    """Run Python with these arguments, and return its exit status."""
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NUMBA"))
    }
    variables["OFFLOAD_CACHE"] = str(FOLDER / "cache")
    command = [find_qemu(), "-L", C_LIBRARY, "-cpu", PROCESSORS[target], PYTHON, *arguments]
    return subprocess.run(command, env=variables).returncode


if __name__ == "__main__":
    set_up()
    if len(sys.argv) > 1:
        if sys.argv[1] not in PROCESSORS:
            sys.exit(f"The first argument is one of {', '.join(PROCESSORS)}.")
        sys.exit(run(*sys.argv[1:]))
