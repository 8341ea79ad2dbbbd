"""How fast zstd packs are decompressed here, and whether that pays."""

import time

import numpy as np
import zstandard

from offload import system
from offload.checkpoint import frames
from offload.checkpoint.pack_file import MAX_CHUNK_NBYTES
from offload.checkpoint.reader import NUM_DECOMPRESSORS
from offload.device.limits import host_limits
from offload.plan.hardware import Unpacking
from offload.startup import memo

_NUM_FRAMES = 100
_ASSUMED_CORE_BYTES_PER_S, _ASSUMED_CORES = 1.5e9, 6  # of a described machine
_CLEAR_CHANGE = 0.05


def measured_unpacking(stored_share: float) -> Unpacking:
    key = "zstd", system.processor_name(), zstandard.ZSTD_VERSION
    if not (figures := memo.recall(key, 0)):
        memo.remember(key, MAX_CHUNK_NBYTES, figures := [_core_bytes_per_s()])
    num_cores = host_limits().num_cores
    return Unpacking(stored_share, figures[0], num_cores, min(num_cores, NUM_DECOMPRESSORS))


def assumed_unpacking(stored_share: float) -> Unpacking:
    return Unpacking(stored_share, _ASSUMED_CORE_BYTES_PER_S, _ASSUMED_CORES, _ASSUMED_CORES)


def verdict(speedup: float) -> str:
    """`speedup` is of decoding, against the same weights without zstd."""
    if speedup > 1 + _CLEAR_CHANGE:
        return f"zstd helps on this drive: decoding should be {speedup:.2f} times as fast as without it"
    if speedup < 1 - _CLEAR_CHANGE:
        return (
            f"zstd hurts on this drive, which is too fast for it: decoding should be {1 / speedup:.2f} times "
            "as fast without it"
        )
    return "zstd saves disk space here, but neither helps nor hurts the speed of decoding"


def _core_bytes_per_s() -> float:
    """Of bfloat16 weights that are normally distributed."""
    floats = np.random.default_rng(0).standard_normal(MAX_CHUNK_NBYTES // 2, np.float32)
    weights = (floats.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    frame, seconds = memoryview(frames.compress(weights, 2)), []
    decompressor = frames.Decompressor(np.empty(2 * MAX_CHUNK_NBYTES, np.uint8))
    for _ in range(_NUM_FRAMES):
        start = time.perf_counter()
        decompressor.decompress(frame, 2, weights)
        seconds.append(time.perf_counter() - start)
    return len(weights) / float(np.median(seconds))
