"""Runs Windows' Python on this checkout under Wine, after setting both up in `.venv-windows`.

    python tests/windows/wine.py -m pytest tests/windows
    python tests/windows/wine.py -m offload generate MODEL "Hello"

It needs only the standard library and pip. Python is conda-forge's, and the wheels are PyPI's.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".venv-windows"
PYTHON = FOLDER / "python"
PYTHON_VERSION = "3.11"
COMPILER = "x86_64-w64-mingw32-gcc"
# pip picks dependencies for the system that it runs on, so it would miss colorama.
TEST_PACKAGES = ["colorama", "hypothesis", "pytest", "safetensors"]

WINE_VARIABLES = {
    "WINEPREFIX": str(FOLDER / "wine"),
    "WINEDEBUG": "-all",
    # Wine's own C and C++ runtimes lack functions that numpy and llvmlite call. Without Mono and Gecko,
    # Wine offers to download neither, and without its menu builder it writes nothing to the home folder.
    "WINEDLLOVERRIDES": (
        "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml,winemenubuilder.exe="
    ),
    "LC_ALL": "C.UTF-8",  # Wine encodes file names by it.
}


def find_tools():
    """Return the program that installs conda-forge's packages, or exit with what to install."""
    missing = []
    if not (shutil.which("wine") and shutil.which(COMPILER)):
        missing.append(
            "Wine and mingw. On Debian or Ubuntu:\n"
            "    sudo apt-get install --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32"
        )
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not conda and not (PYTHON / "python.exe").exists():
        missing.append(
            "micromamba, mamba or conda, to fetch Python for Windows. The first is a single file:\n"
            "    https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
        )
    if missing:
        sys.exit("\n".join(f"Install {each}" for each in missing))
    return conda


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return [name for name in project["dependencies"] if not name.startswith("torch")] + TEST_PACKAGES


def set_up():
    conda = find_tools()
    stamp = FOLDER / "stamp"
    wanted = hashlib.sha256(repr((PYTHON_VERSION, requirements())).encode()).hexdigest()
    if stamp.exists() and stamp.read_text("ascii") == wanted:
        return
    print(f"Setting up Wine and Python for Windows in {FOLDER}.", file=sys.stderr)
    if not (PYTHON / "python.exe").exists():
        create = [conda, "create", "--yes", "--quiet", "--prefix", PYTHON, f"python={PYTHON_VERSION}"]
        variables = os.environ | {"CONDA_SUBDIR": "win-64", "CONDA_PKGS_DIRS": str(FOLDER / "downloads")}
        subprocess.run([*create, "--override-channels", "--channel=conda-forge"], env=variables, check=True)
    shim = Path(__file__).with_name("bcryptprimitives.c")
    subprocess.run([COMPILER, "-shared", "-o", PYTHON / "bcryptprimitives.dll", shim], check=True)

    packages = PYTHON / "Lib/site-packages"
    shutil.rmtree(packages, ignore_errors=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    install += ["--platform=win_amd64", f"--python-version={PYTHON_VERSION}", "--only-binary=:all:"]
    subprocess.run([*install, "--target", packages, *requirements()], check=True)
    (packages / "offload.pth").write_text(os.path.relpath(ROOT, packages), "utf-8")

    # Wine 8 claims to be Windows 7 unless it is told otherwise.
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=os.environ | WINE_VARIABLES, check=True)
    stamp.write_text(wanted, "ascii")


def main(arguments):
    set_up()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables |= WINE_VARIABLES
    variables["OFFLOAD_CACHE"] = f"Z:{FOLDER / 'cache'}"  # Z: is Wine's drive for the whole file system.
    variables["WINEPATH"] = f"Z:{PYTHON};Z:{PYTHON / 'Library/bin'}"
    sys.exit(subprocess.run(["wine", PYTHON / "python.exe", *arguments], env=variables).returncode)


if __name__ == "__main__":
    main(sys.argv[1:])
