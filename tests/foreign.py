"""Sets up conda-forge's Python and PyPI's wheels for another platform. It needs only Python and pip."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON_VERSION = "3.11"


def requirements():
    """Return what the package needs, without torch."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return [name for name in project["dependencies"] if not name.startswith("torch")]


def fingerprint(packages):
    """Return a text that changes when the set-up must be made again."""
    return hashlib.sha256(repr((PYTHON_VERSION, packages)).encode()).hexdigest()


def install_python(folder, subdir, *packages):
    """Install Python for conda's platform `subdir` in `folder`/python, or exit with what is missing."""
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not conda:
        sys.exit(
            f"Install micromamba, mamba or conda, to fetch Python for {subdir}. The first is a single file:\n"
            "    https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
        )
    command = [conda, "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    command += ["--prefix", folder / "python", f"python={PYTHON_VERSION}", *packages]
    variables = {"CONDA_SUBDIR": subdir, "CONDA_PKGS_DIRS": str(folder / "downloads")}
    subprocess.run(command, env=os.environ | variables, check=True)


def install_wheels(site_packages, platforms, packages):
    """Replace what `site_packages` holds with wheels for those platforms, and with this checkout."""
    shutil.rmtree(site_packages, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    command += ["--only-binary=:all:", f"--python-version={PYTHON_VERSION}", "--target", site_packages]
    subprocess.run([*command, *(f"--platform={each}" for each in platforms), *packages], check=True)
    (site_packages / "offload.pth").write_text(os.path.relpath(ROOT, site_packages), "utf-8")
