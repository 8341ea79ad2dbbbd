"""The kernels compile for consumer cards, which needs no driver. Only `make test-triton` runs this file."""

import json
import os
import subprocess
import sys

import pytest

SHARED_KIB = {86: 99, 75: 64, 89: 99}  # the most for one block
LARGEST = {"multiply", "dequantize", "store_tokens", "attend", "join_shares"}
OTHERS = {
    "multiply_experts",
    "combine",
    "normalize",
    "activate",
    "convolve",
    "keep",
    "delta_rule",
    "spread_in_place",
}


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_within_shared_memory(capability, real, request):
    """In a process of its own, since the interpreter is chosen as Triton is imported."""
    everything = real or request.config.getoption("--full")
    if capability == 89 and not everything:
        pytest.skip("as for sm_86; `--full` compiles every variant for every card")
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.gpu.compile_for", str(capability), *["all"] * everything]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    kernels = json.loads(result.stdout)
    expected = LARGEST if capability < 80 else (LARGEST | OTHERS) - {"dequantize"}
    assert {kernel["name"] for kernel in kernels} >= expected
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[capability] * 1024] == []
    halves = [kernel for kernel in kernels if kernel.get("DTYPE") in ("fp16", "bf16")]
    assert halves and (capability < 80 or all(kernel["tensor_cores"] for kernel in halves))
