"""The quantizer's blocks, as the `gguf` package reads them."""

import contextlib
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from offload.backends.cpu.target import target
from offload.pack.quantize import CANDIDATES, Quantizer, largest_weight
from offload.quant.formats import MXFP4, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0

every_format = pytest.mark.parametrize("format", CANDIDATES, ids=str)


@pytest.fixture(scope="module")
def quantizer():
    with contextlib.closing(Quantizer(1)) as quantizer:
        yield quantizer


def normal(num_rows, width=512):
    return np.random.default_rng(0).normal(0, 0.02, (num_rows, width)).astype(np.float32)


def encoded(quantizer, floats, format, importance=None):
    """Quantize, and check that nothing is written around the result."""
    padded = np.full((len(floats) + 2, format.nbytes(floats.shape[1])), 0xA5, np.uint8)
    quantizer.encode(floats, format, padded[1:-1], importance)
    assert (padded[[0, -1]] == 0xA5).all()
    return padded[1:-1]


def decoded(blocks, format):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.name])


def error(found, floats):
    return np.linalg.norm(found.astype(np.float64) - floats) / np.linalg.norm(floats.astype(np.float64))


@pytest.mark.parametrize("format", [Q8_0, Q4_0, Q5_0], ids=str)
def test_is_closer_than_the_gguf_packages_quantizer(quantizer, format):
    floats = normal(37)
    theirs = gguf.quantize(floats, gguf.GGMLQuantizationType[format.name])
    ours = encoded(quantizer, floats, format)
    assert error(decoded(ours, format), floats) < 0.96 * error(decoded(theirs, format), floats)


# These are the errors of llama.cpp's `ggml_quantize_chunk` on the same numbers.
@pytest.mark.parametrize(("format", "theirs"), [(Q4_K, 0.0714), (Q5_K, 0.0362), (Q6_K, 0.0178)], ids=str)
def test_is_closer_than_llama_cpp(quantizer, format, theirs):
    floats = normal(100)
    assert error(decoded(encoded(quantizer, floats, format), format), floats) < theirs


@every_format
def test_bytes_depend_on_neither_threads_nor_slices(quantizer, format):
    floats = normal(150)
    with contextlib.closing(Quantizer(3)) as threaded:
        whole = encoded(threaded, floats, format)
    slices = [encoded(quantizer, part, format) for part in np.split(floats, [0, 1, 20, 83])]
    assert np.array_equal(whole, np.concatenate(slices))


@every_format
def test_awkward_rows_stay_close(quantizer, format):
    row = normal(1)[0]
    largest = row / abs(row).max() * np.float32(largest_weight(format))
    spike = np.where(np.arange(len(row)) == 77, 50, row)
    rows = [row * 0 + 0.3, row * 0 - 0.3, abs(row), -abs(row), row + 1, row / 100, spike, largest, -largest]
    floats = np.array([*rows, abs(largest), -abs(largest)], np.float32)
    for found, expected in zip(decoded(encoded(quantizer, floats, format), format), floats, strict=True):
        assert error(found, expected) < 0.1


@every_format
def test_zeros_and_what_is_too_small_to_store_become_zeros(quantizer, format):
    floats = normal(3) * np.array([[0], [1e-12], [1e-38]], np.float32)
    assert not decoded(encoded(quantizer, floats, format), format).any()


def test_important_columns_get_less_of_the_error(quantizer):
    floats, chosen = normal(64), np.arange(512) % 16 == 3
    plain, weighted = (
        decoded(encoded(quantizer, floats, Q4_K, importance), Q4_K)[:, chosen]
        for importance in (None, np.where(chosen, -8, 1).astype(np.float32))
    )
    assert error(weighted, floats[:, chosen]) < 0.8 * error(plain, floats[:, chosen])


@pytest.mark.parametrize(
    ("weight", "message"), [(np.nan, "NaN"), (-np.inf, "infinite"), (-1e7, "too large for Q4_K")]
)
def test_refuses_weights_that_cannot_be_stored(quantizer, weight, message):
    floats = normal(3)
    floats[2, 300] = weight
    with pytest.raises(ValueError, match=message):
        encoded(quantizer, floats, Q4_K)


def test_refuses_what_it_would_read_or_write_wrongly(quantizer):
    with pytest.raises(ValueError, match="rows of 96"):
        encoded(quantizer, normal(2, 96), Q4_K)
    with pytest.raises(ValueError, match="MXFP4"):
        encoded(quantizer, normal(2), MXFP4)
    with pytest.raises(TypeError, match="contiguous"):
        encoded(quantizer, normal(2)[:, :256], Q4_K)
    with pytest.raises(TypeError, match="uint8"):
        quantizer.encode(normal(2), Q4_K, np.empty((1, 288), np.uint8))


@pytest.mark.full
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma,+f16c"), ("generic", "")])
def test_other_targets(cpu, features):
    if features and "avx2" not in target().features:
        pytest.skip("this processor cannot run AVX2")
    env = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "not full", __file__]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
