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

_NUM_ROUNDS = 16
_READER_SHARE = 0.55  # of the bare rate, once system calls, checksums and switching threads have had theirs
_ASSUMED_CORE_BYTES_PER_S, _ASSUMED_CORES = 1.2e9, 6  # of a described machine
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
    """Of normally distributed bfloat16. As in a sweep, no buffer is still in the core's caches."""
    floats = np.random.default_rng(0).standard_normal(MAX_CHUNK_NBYTES // 2, np.float32)
    frame = frames.compress((floats.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8), 2)
    memory = np.frombuffer(system.map_memory(NUM_DECOMPRESSORS * 4 * MAX_CHUNK_NBYTES), np.uint8)
    turns = []  # in less memory than the reader's workspaces, which are not in use yet
    for buffers in memory.reshape(NUM_DECOMPRESSORS, 4, -1):
        (stored := buffers[0, : len(frame)].data)[:] = frame
        turns.append((frames.Decompressor(buffers[2:].ravel()), stored, buffers[1]))
    seconds = []
    for decompressor, stored, out in turns * _NUM_ROUNDS:
        start = time.perf_counter()
        decompressor.decompress(stored, 2, out)
        seconds.append(time.perf_counter() - start)
    return _READER_SHARE * MAX_CHUNK_NBYTES / float(np.median(seconds))
