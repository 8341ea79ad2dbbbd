"""The kernel tests again, compiled for other instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from offload.backends.cpu.target import target

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
SUBJECTS = "matmul", "pointwise", "attention", "recurrent", "moe", "fp8_kernels"
# Compiling is slow, so this leaves out what adds no vector code to the other tests.
REPEATS = (
    "in_any_expert_batch or per_head or chosen or selection or bad_scores or (test_attention.py and BF16)"
)
FAST_PATHS = f"not ({REPEATS} or exact- or transposed or (test_attention.py and F32))"
DENSE_MODELS = f"{FAST_PATHS} and (test_matmul.py or (test_attention.py and not compress))"


@pytest.mark.parametrize(
    ("name", "cpu", "features", "selection"),
    [
        pytest.param("avx2", "haswell", AVX2, f"not ({REPEATS})", marks=pytest.mark.full),
        ("avx2", "haswell", AVX2, DENSE_MODELS),
        ("avx2-vnni", "haswell", AVX2 + ",+avxvnni", "integer_sums"),  # nothing else differs from AVX2
        pytest.param("avx512", "skylake-avx512", AVX512, FAST_PATHS, marks=pytest.mark.full),
        pytest.param("portable", "generic", "", FAST_PATHS, marks=pytest.mark.full),
        ("portable", "generic", "", "every_kind_of_edge and fast and Q4_K"),
        ("neon-dotprod", "generic", "+dotprod", "integer_sums"),
        ("neon", "generic", "+neon", "integer_sums"),
    ],
    ids=[
        "avx2",
        "avx2-sample",
        "avx2-vnni",
        "avx512",
        "portable",
        "portable-sample",
        "neon-dotprod",
        "neon",
    ],
)
def test_other_targets(name, cpu, features, selection, request):
    if not {feature[1:] for feature in features.split(",") if feature} <= target().features:
        pytest.skip(f"this processor cannot run {name}")
    if name == "portable" and target().is_neon:
        pytest.skip("every ARM processor has NEON")
    if name == target().name:
        pytest.skip("the other tests run on it")
    files = [Path(__file__).with_name(f"test_{subject}.py") for subject in SUBJECTS]
    env = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "EXPECTED_TARGET": name}
    full = ["--full"] if request.config.getoption("full", False) else []
    command = [sys.executable, "-m", "pytest", "-q", "-x", *full, "-k", selection, *files]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
