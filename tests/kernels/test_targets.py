"""The kernel tests again, compiled for other instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from offload.kernels.cpu.target import target

AVX2 = "+avx,+avx2,+fma,+f16c"


@pytest.mark.parametrize(
    ("name", "cpu", "features", "selection"),
    [
        ("avx2", "haswell", AVX2, "test_"),
        ("avx2-vnni", "haswell", AVX2 + ",+avxvnni", "integer_sums"),  # nothing else differs from AVX2
        ("portable", "generic", "", "not (exact- or transposed)"),
    ],
)
def test_other_targets(name, cpu, features, selection):
    if not {feature[1:] for feature in features.split(",") if feature} <= target().features:
        pytest.skip(f"this processor cannot run {name}")
    if name == target().name:
        pytest.skip("the other tests run on it")
    files = [Path(__file__).with_name(file) for file in ("test_products.py", "test_layers.py")]
    env = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "EXPECTED_TARGET": name}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-k", selection, *files]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
