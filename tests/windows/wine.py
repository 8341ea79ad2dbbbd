"""Runs Windows' Python on this checkout under Wine, after setting both up in `.venv-windows`.

    python -m tests.windows.wine -m pytest tests/windows
    python -m tests.windows.wine -m offload generate MODEL "Hello"

It needs only the standard library and pip.
"""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

from tests import foreign

FOLDER = foreign.ROOT / ".venv-windows"
PYTHON = FOLDER / "python"
PACKAGES = PYTHON / "Lib/site-packages"
COMPILER = "x86_64-w64-mingw32-gcc"
# pip picks dependencies for the system that it runs on, so it would miss colorama.
TEST_PACKAGES = ["anthropic", "colorama", "hypothesis", "openai", "pytest", "safetensors"]

VARIABLES = {
    "WINEPREFIX": str(FOLDER / "wine"),
    "WINEDEBUG": "-all",
    # Wine's own C and C++ runtimes are incomplete. Without Mono and Gecko, Wine offers to download neither,
    # and without its menu builder it writes nothing to the home folder.
    "WINEDLLOVERRIDES": (
        "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml,winemenubuilder.exe="
    ),
    "LC_ALL": "C.UTF-8",  # Wine encodes file names by it.
    # Z: is Wine's drive for the whole file system.
    "WINEPATH": f"Z:{PYTHON};Z:{PYTHON / 'Library/bin'}",
    "OFFLOAD_CACHE": f"Z:{FOLDER / 'cache'}",
    "NVCUDA_FOLDER": f"Z:{FOLDER / 'nvcuda'}",
}


def require_tools():
    if not (shutil.which("wine") and shutil.which(COMPILER)):
        sys.exit(
            "Install Wine and mingw. On Debian or Ubuntu:\n"
            "    sudo apt-get install --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32"
        )


def run_in_wine(*command):
    # Settings of Python and of the hub name folders of this system.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "HF_"))}
    with contextlib.ExitStack() as relays:
        # Python does not start under Wine 8 if its output is a file, so `cat` stands between them.
        pipes = {
            name: relays.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=stream)).stdin
            for name, stream in {"stdout": sys.stdout, "stderr": sys.stderr}.items()
            if stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
        }
        return subprocess.run(["wine", *command], env=inherited | VARIABLES, **pipes).returncode


def set_up():
    packages = foreign.requirements() + TEST_PACKAGES
    stamp = FOLDER / "stamp"
    if stamp.exists() and stamp.read_text("ascii") == foreign.fingerprint(packages):
        return
    print(f"Setting up Wine and Python for Windows in {FOLDER}.", file=sys.stderr)
    if not (PYTHON / "python.exe").exists():
        foreign.install_python(FOLDER, "win-64")
    foreign.install_wheels(PACKAGES, ["win_amd64"], packages)
    if run_in_wine("winecfg", "-v", "win10"):  # Wine 8 would claim to be Windows 7.
        sys.exit("Wine does not start.")
    stamp.write_text(foreign.fingerprint(packages), "ascii")


def build_library(name, folder):
    source = Path(__file__).with_name(f"{name}.c")
    library = folder / f"{name}.dll"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        folder.mkdir(exist_ok=True)
        subprocess.run([COMPILER, "-O2", "-Wall", "-shared", "-o", library, source], check=True)


def describe_checkout():
    """Write the metadata that installing the package would, for `offload --version`."""
    version = tomllib.loads((foreign.ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    (folder := PACKAGES / "offload.dist-info").mkdir(exist_ok=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: offload\nVersion: {version}\n", "ascii")


def main(arguments):
    require_tools()
    set_up()
    describe_checkout()
    shutil.copy(Path(__file__).with_name("sitecustomize.py"), PACKAGES)
    build_library("bcryptprimitives", PYTHON)
    build_library("nvcuda", FOLDER / "nvcuda")
    sys.exit(run_in_wine(PYTHON / "python.exe", *arguments))


if __name__ == "__main__":
    main(sys.argv[1:])
