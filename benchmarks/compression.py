"""What each setting of `--compress` and `--compress-kv` saves, and how far it moves a model's predictions."""

import contextlib
import hashlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.bench import GRANITE, MEDIUM, TEXT, Bench
from benchmarks.fidelity import logits_of
from benchmarks.measure import run
from benchmarks.rows import Row
from offload import LLM
from offload.checkpoint.locate import open_checkpoint
from offload.memory.kv_layout import KVCapacity, KVLayout
from offload.ops.pages import pages_for
from offload.quant.formats import F16
from offload.tokenizer.loading import load_tokenizer

_NUM_CHUNKS, _CHUNK_TOKENS = 8, 1024
_MOST_KV_KL = 0.005  # with 8 bits
# A sweep has room for the logits of as many tokens as the plan has sequences.
_POLICY = "version = 1\n[workload]\nsequences = 256\nprompt_tokens = 1\nmax_tokens = 1\n"


class _Score(NamedTuple):
    nbytes: int
    divergence: float  # mean KL from the original
    agreement: float  # on the most likely token


def compression_1_7b(bench: Bench) -> Iterator[Row]:
    """The size, KL and top token of every weight and KV setting, on the 1.7B."""
    return _compression(bench, MEDIUM)


def compression_granite(bench: Bench) -> Iterator[Row]:
    """The size, KL and top token of every weight and KV setting, on Granite 1B-A400M."""
    return _compression(bench, GRANITE)


def _compression(bench: Bench, model: str) -> Iterator[Row]:
    """offload runs llama.cpp's file too, so that only the weights differ."""
    judge = _Judge(bench, model)
    path = bench.gguf(model)
    peer = judge.score(path, path.stat().st_size)
    yield _row("llama.cpp's Q4_K_M", peer)

    for level in ("q4", "q6", "q8"):
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            pack = Path(folder, level)
            run([sys.executable, "-m", "offload", "pack", model, "--compress", level, "-o", pack])
            score = judge.score(pack, sum(file.stat().st_size for file in pack.iterdir()))
        yield _row(f"`{level}` weights", score)
        if level == "q4":
            yield Row("`q4` weights: KL", "of Q4_K_M's", score.divergence / peer.divergence, target=(None, 1))
            yield Row("`q4` weights: size", "of Q4_K_M's", score.nbytes / peer.nbytes, target=(None, 1.02))

    spec = open_checkpoint(model).spec()
    chunk = KVCapacity(pages_for(_CHUNK_TOKENS))
    for bits, most in ((8, _MOST_KV_KL), (4, None)):
        nbytes = sum(KVLayout.of(spec, F16, bits=bits).sizes(chunk, _CHUNK_TOKENS))
        yield _row(f"`q{bits}` KV cache", judge.score(model, nbytes, compress_kv=f"q{bits}"), most)


def _row(name: str, score: _Score, most: float | None = None) -> Row:
    note = f"{score.nbytes / 1e6:,.0f} MB, same top token {score.agreement:.1%}"
    return Row(name, "nats", score.divergence, target=(None, most), note=note)


class _Judge:
    """The original's predictions in exact mode, which are kept in the bench's folder: 0.8 GB a model."""

    def __init__(self, bench: Bench, model: str) -> None:
        tokenizer = load_tokenizer(open_checkpoint(model).path, None)
        token_ids = tokenizer.encode(TEXT, max_tokens=len(TEXT))[: _NUM_CHUNKS * _CHUNK_TOKENS]
        self._chunks = np.reshape(token_ids, (_NUM_CHUNKS, _CHUNK_TOKENS))
        digest = hashlib.sha256(self._chunks.tobytes()).hexdigest()[:8]
        self._path = bench.folder / f"{model.split('/')[1]}-{digest}.logits"
        if not self._path.exists():
            self._save(model, partial := self._path.with_suffix(".partial"))
            partial.rename(self._path)

    def score(self, model: str | Path, nbytes: int, compress_kv: str = "none") -> _Score:
        divergences, agreements = [], []
        with self._path.open("rb") as saved:
            for logits in self._logits(model, "auto", compress_kv):
                original = np.fromfile(saved, np.float16, len(logits)).astype(np.float32)
                expected, found = _normalized(original), _normalized(logits)
                divergences.append(np.sum(np.exp(expected) * (expected - found), dtype=np.float64))
                agreements.append(original.argmax() == logits.argmax())
        return _Score(nbytes, float(np.mean(divergences)), float(np.mean(agreements)))

    def _save(self, model: str, path: Path) -> None:
        with path.open("wb") as saved:
            for logits in self._logits(model, "float32", "none"):
                saved.write(logits.astype(np.float16).tobytes())

    def _logits(self, model: str | Path, dtype: str, compress_kv: str) -> Iterator[np.ndarray]:
        """Of every position, less their largest, so that float16 is finest for the tokens that count most."""
        with tempfile.TemporaryDirectory() as folder:
            (policy := Path(folder, "policy.toml")).write_text(_POLICY)
            llm = LLM(
                model,
                device="cpu",
                dtype=dtype,
                context=_CHUNK_TOKENS,
                policy=policy,
                compress_kv=compress_kv,
            )
        with contextlib.closing(llm):
            for chunk in self._chunks:
                yield from (logits - logits.max() for logits in logits_of(llm, chunk))


def _normalized(logits: np.ndarray) -> np.ndarray:
    return np.asarray(logits - np.float32(np.log(np.exp(logits).sum(dtype=np.float64))))
