"""The package where torch is not installed, as on ARM."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]

CHILD = """
import sys
sys.modules["torch"] = None  # Importing it now fails.
from offload.backends.cuda import cards
if sys.argv.pop(1) == "card":
    cards.nvidia_cards = lambda: {"GPU-0": cards.Card("GB10", 1 << 36, 1 << 36)}
if sys.argv[1] == "doctor":  # One format is measured, on a small file.
    from offload.backends.selftest.run import KernelNeeds
    from offload.loader import calibration
    KernelNeeds.kinds = property(lambda needs, kinds=KernelNeeds.kinds: kinds.fget(needs)[:1])
    calibration._OWN_FILE_NBYTES = calibration._MIN_FILE_NBYTES
from offload.entrypoints.cli.main import main
main()
"""


def offload(*arguments, has_card=False, **variables):
    command = [sys.executable, "-c", CHILD, "card" if has_card else "none", *map(str, arguments)]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", env=os.environ | variables
    )
    assert "Traceback" not in result.stderr
    return result


@pytest.mark.parametrize(
    ("system", "machine", "is_required"),
    [
        ("linux", "x86_64", True),
        ("win32", "AMD64", True),
        ("linux", "aarch64", False),
        ("win32", "ARM64", False),
        ("darwin", "arm64", False),
        ("darwin", "x86_64", False),
    ],
)
def test_torch_is_required_only_on_pcs_and_by_the_triton_extra(system, machine, is_required):
    def has_torch(requirements):
        environment = {"sys_platform": system, "platform_machine": machine}
        wanted = [each for each in map(Requirement, requirements) if each.name == "torch"]
        return any(not each.marker or each.marker.evaluate(environment) for each in wanted)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert has_torch(project["dependencies"]) == is_required
    assert has_torch(project["optional-dependencies"]["triton"])


def test_a_card_is_passed_over_with_a_notice_unless_it_was_asked_for(llama_folder):
    command = "generate", llama_folder, "Hello", "--max-tokens", 3, "--ignore-eos", "--ram", "4G", "--json"
    result = offload(*command, has_card=True)
    assert result.returncode == 0 and len(json.loads(result.stdout)["token_ids"]) == 3
    assert "Found GB10, but torch is not installed" in result.stderr and "CPU alone" in result.stderr

    result = offload(*command, "--device", "cuda", has_card=True)
    assert result.returncode == 2 and "pip install torch" in result.stderr and not result.stdout


@pytest.mark.full
def test_the_doctor_measures_and_says_that_it_checked_no_kernel(tmp_path):
    result = offload("doctor", "--offload-dir", tmp_path)
    assert result.returncode == 0 and "GB/s of direct reads" in result.stdout
    assert "Kernels  not checked" in result.stdout and "pip install torch" in result.stdout
