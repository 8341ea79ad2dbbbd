"""How far the fast path, and llama.cpp, stray from float32 arithmetic on the same file."""

import contextlib
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.bench import MEDIUM, SMALL, TEXT, Bench
from benchmarks.measure import run
from benchmarks.rows import Row
from offload import LLM
from offload.ops.batch import Batch, Segment

_CONTEXT = 512
_FIRST = _CONTEXT // 2  # llama-perplexity scores the second half of each chunk
_RANGE = 16  # and stores no log-probability further than this below the best
_FILES = [
    (SMALL, "Q4_K_M", 8),
    (SMALL, "Q8_0", 8),
    (SMALL, "BF16", 8),
    (MEDIUM, "Q4_K_M", 4),
]  # with their chunks


def fidelity(bench: Bench) -> Iterator[Row]:
    """Mean KL divergence from the float32 path, on real text."""
    for model, quant, num_chunks in _FILES:
        path = bench.gguf(model, quant)
        chunks, peer = _peer_log_probabilities(bench, path, num_chunks)
        exact, fast = (_log_probabilities(path, dtype, chunks) for dtype in ("float32", "auto"))
        ours, theirs = (float((np.exp(exact) * (exact - other)).sum(-1).mean()) for other in (fast, peer))
        name = f"{path.stem}, {len(exact):,} tokens"
        yield Row(name, "nats", ours, "llama.cpp", theirs, (None, 1.2))


def _peer_log_probabilities(bench: Bench, model: Path, num_chunks: int) -> tuple[np.ndarray, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        text, saved = Path(folder, "text"), Path(folder, "logits")
        text.write_text(TEXT, "utf-8")
        options = [
            "-c",
            _CONTEXT,
            "--chunks",
            num_chunks,
            "-t",
            bench.peer.num_threads,
            "--kl-divergence-base",
            saved,
        ]
        run([bench.peer.tool("llama-perplexity"), "-m", model, "-f", text, *options])
        data = saved.read_bytes()
    _, _, vocab_size, _ = struct.unpack_from("<8s3i", data)
    chunks = np.frombuffer(data, np.int32, num_chunks * _CONTEXT, 20).reshape(num_chunks, _CONTEXT)
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("codes", "<u2", vocab_size + vocab_size % 2)])
    rows = np.frombuffer(data, row, offset=20 + chunks.nbytes)
    return chunks, _normalized(rows["codes"][:, :vocab_size] * rows["step"][:, None])


def _log_probabilities(model: Path, dtype: str, chunks: np.ndarray) -> np.ndarray:
    with contextlib.closing(LLM(model, device="cpu", dtype=dtype, context=_CONTEXT)) as llm:
        scored = ([row.copy() for row in logits_of(llm, chunk[:-1], _FIRST)] for chunk in chunks)
        return np.concatenate([_normalized(np.array(rows)) for rows in scored])


def logits_of(llm: LLM, token_ids: np.ndarray, first_scored: int = 0) -> Iterator[np.ndarray]:
    """After each token from `first_scored` on. A row is good until the next is taken."""
    runner = llm._runtime.engine._runner
    assert runner.kv_manager.admit("text", len(token_ids))
    runner.kv_manager.allocate("text", len(token_ids))
    for first in range(0, len(token_ids), runner.plan.max_outputs):
        part = token_ids[first : first + runner.plan.max_outputs].tolist()
        outputs = [index for index in range(len(part)) if first + index >= first_scored]
        yield from runner.execute(Batch.pack([Segment("text", first, part, outputs)]))
        runner.commit("text", range(len(part)))
    runner.kv_manager.release("text")


def _normalized(logits: np.ndarray) -> np.ndarray:
    """Every side is clipped as llama.cpp's file is."""
    clipped = np.maximum(logits.astype(np.float64) - logits.max(-1, keepdims=True), -_RANGE)
    return np.asarray(clipped - np.log(np.exp(clipped).sum(-1, keepdims=True)))
