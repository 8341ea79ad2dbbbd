"""The cases of speculative decoding. Rates are of decoding, over all the replies of a run."""

import json
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import GRANITE, MEDIUM, SMALL, Bench
from benchmarks.measure import run
from benchmarks.replies import PROMPTS
from benchmarks.rows import Row, budget_used, headline
from offload.checkpoint.locate import open_checkpoint
from offload.sizes import GIB, parse_size
from offload.tokenizer.loading import load_tokenizer

_NUM_TOKENS, _PLAIN_TOKENS = 64, 9  # the first comes from prefill
_CONTEXT = 1024
_PEER_PROMPTS, _PEER_TOKENS = 3, 32  # llama.cpp reads the whole model in each sweep, which takes long.
_PEER_DRAFTED = 12
_ONE_OF_EACH = 4
_ON_DISK: dict[str, Any] = {"percent": [0, 0, 0, 100, 0, 100], "ram": "2G"}


class Replies(NamedTuple):
    replies: list[Any]
    peak_nbytes: int

    def rate(self, per: str = "decode_s", part: slice = slice(None)) -> float:
        num_tokens = sum(len(reply["token_ids"]) - 1 for reply in self.replies[part])
        return float(num_tokens / sum(reply["stats"][per] for reply in self.replies[part]))


class _PeerReplies(NamedTuple):
    rate: float
    tokens_per_sweep: float
    peak_nbytes: int


def drafted_peer(bench: Bench) -> Iterator[Row]:
    """The 32B under a cap of 8 GiB with the 135M drafting, beside llama.cpp with the same draft."""
    name = "32B in 8 GiB, decode, 135M drafting"
    model = bench.grown()
    draft = bench.gguf(SMALL, "Q8_0")
    _replies(bench, model, draft, 1, max_tokens=4, ram="8G")  # This compiles the kernels.
    ours = _replies(bench, model, draft, _PEER_PROMPTS, max_tokens=1 + _PEER_TOKENS, ram="8G")
    peer = _peer(bench, model, draft, [reply["token_ids"][0] for reply in ours.replies])
    yield headline(name, (ours.rate(), ours.peak_nbytes), (peer.rate, peer.peak_nbytes), least_ratio=10)
    yield budget_used(name, ours.peak_nbytes, "8G")
    yield Row(f"{name}: a sweep", "tokens", ours.rate("decode_sweeps"), "llama.cpp", peer.tokens_per_sweep)


def drafted(bench: Bench) -> Iterator[Row]:
    """The 32B under a cap of 8 GiB with the 135M drafting, beside no draft, on all the prompts."""
    name = "32B in 8 GiB, 135M drafting"
    model = bench.grown()
    plain_before = _plain(bench, model, ram="8G")
    ours = _replies(bench, model, bench.gguf(SMALL, "Q8_0"), ram="8G")
    plain = (plain_before + _plain(bench, model, ram="8G")) / 2
    yield from _gain(name, ours, plain, least_tokens=4.5, least_ratio=2.5)
    yield budget_used(name, ours.peak_nbytes, "8G")


def self_drafted(bench: Bench) -> Iterator[Row]:
    """The 1.7B in bfloat16, wholly on disk, with its own 4-bit copy drafting."""
    name = "1.7B bf16 on disk, `self`"
    model = open_checkpoint(MEDIUM).path
    for label, temperature, targets in (("", 0, (8, 2.5)), (", sampled", 0.7, (None, None))):
        ours = _replies(bench, model, "self", temperature=temperature, **_ON_DISK)
        yield from _gain(name + label, ours, _plain(bench, model, **_ON_DISK), *targets)


def losing(bench: Bench) -> Iterator[Row]:
    """Where speculation cannot gain much, after a first reply in which it settles."""
    medium, small = bench.gguf(MEDIUM), bench.gguf(SMALL, "Q8_0")
    cases: list[tuple[str, Path, str | Path, dict[str, Any]]] = [
        ("1.7B in 1,200 MiB, a useless draft", medium, _useless(bench), {"ram": "1200M"}),
        ("1.7B in memory, 135M drafting", medium, small, {}),
        ("135M in memory, `auto`", small, "auto", {}),
        ("Granite in 700 MiB, `auto`", bench.gguf(GRANITE), "auto", {"ram": "700M"}),
    ]
    for name, model, draft, keywords in cases:
        # In this order, a steady drift in the machine's speed favours neither.
        first, *ours, last = (
            _replies(bench, model, each, 1 + _ONE_OF_EACH, **keywords).rate(part=slice(1, None))
            for each in ("none", draft, draft, "none")
        )
        yield Row(name, "tok/s", sum(ours) / 2, "no draft", (first + last) / 2, (0.95, None))


def _gain(
    name: str,
    ours: Replies,
    plain: float,
    least_tokens: float | None = None,
    least_ratio: float | None = None,
) -> Iterator[Row]:
    yield Row(f"{name}: a sweep", "tokens", ours.rate("decode_sweeps"), target=(least_tokens, None))
    yield Row(name, "tok/s", ours.rate(), "no draft", plain, (least_ratio, None))


def _plain(bench: Bench, model: Path, **keywords: Any) -> float:
    return _replies(bench, model, "none", 1, max_tokens=_PLAIN_TOKENS, **keywords).rate()


def _replies(
    bench: Bench,
    model: Path,
    draft: str | Path,
    num_prompts: int = len(PROMPTS),
    temperature: float = 0,
    *,
    max_tokens: int = _NUM_TOKENS,
    **keywords: Any,
) -> Replies:
    """With `ram`, that is both the budget and the cap."""
    cap = keywords.get("ram")
    keywords |= {"draft": str(draft), "context": _CONTEXT, "device": "cpu", "threads": bench.peer.num_threads}
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": 1}
    done = run(
        [
            sys.executable,
            "-m",
            "benchmarks.replies",
            model,
            json.dumps(keywords),
            json.dumps(options),
            num_prompts,
        ],
        cap_nbytes=parse_size(cap) if cap else None,
        cold=model,
    )
    return Replies(list(map(json.loads, done.stdout.splitlines())), done.peak_nbytes)


def _peer(bench: Bench, model: Path, draft: Path, first_token_ids: list[int]) -> _PeerReplies:
    """Time llama.cpp on the tokens that offload decodes, which are those after each reply's first."""
    tokenizer = load_tokenizer(open_checkpoint(SMALL).path, None)
    command = [bench.peer.tool("llama-speculative-simple"), "-m", model, "-md", draft]
    command += ["--spec-type", "draft-simple", "--spec-draft-n-max", _PEER_DRAFTED]
    # It stops after the sweep that passes `-n`, and all the tokens of that sweep count for it.
    command += ["--temp", 0, "-n", _PEER_TOKENS - 1, "-c", _CONTEXT]
    command += ["-t", bench.peer.num_threads, "--no-repack", "-fa", "on"]
    totals = []
    peak_nbytes = 0
    for prompt, first in zip(PROMPTS, first_token_ids, strict=False):
        token_ids, _ = tokenizer.encode_chat([{"role": "user", "content": prompt}], max_tokens=_CONTEXT)
        done = run([*command, "-p", tokenizer.decode([*token_ids, first])], cap_nbytes=8 * GIB, cold=model)
        totals.append(_peer_decoding(done.stdout + done.stderr))
        peak_nbytes = max(peak_nbytes, done.peak_nbytes)
    num_tokens, num_sweeps, seconds = map(sum, zip(*totals, strict=True))
    return _PeerReplies(num_tokens / seconds, num_tokens / num_sweeps, peak_nbytes)


def _peer_decoding(log: str) -> tuple[int, int, float]:
    """Return the tokens, sweeps and seconds of decoding in a log of llama-speculative-simple."""
    ((num_tokens, seconds),) = re.findall(r"decoded +(\d+) tokens in +([\d.]+) seconds", log)
    (num_accepted,) = re.findall(r"n_accept += (\d+)", log)
    return int(num_tokens), int(num_tokens) - int(num_accepted), float(seconds)


def _useless(bench: Bench) -> Path:
    """The 135M with the rows of each matrix reversed. It is as slow as ever, and sure of itself."""
    from safetensors.torch import load_file, save_file

    source, folder = open_checkpoint(SMALL).path, bench.folder / "useless-135M"
    if not (folder / "model.safetensors").exists():
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        tensors = load_file(source / "model.safetensors")
        save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder
