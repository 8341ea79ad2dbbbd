"""What the cases share: the models, the text, and a way to run offload."""

import json
import pydoc_data.topics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.llama_cpp import LlamaCpp
from benchmarks.measure import run
from offload.checkpoint import open_checkpoint
from offload.text import load_tokenizer

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = "Why is the sky blue?"
# Real prose that every Python has: its language reference.
TEXT = "\n".join(pydoc_data.topics.topics[name] for name in ("execmodel", "objects", "types", "specialnames"))


class Row(NamedTuple):
    """One result. `ratio` is ours over the other's, and `target` bounds it."""

    case: str
    unit: str
    ours: float
    other_name: str
    other: float
    target: tuple[float | None, float | None] = (None, None)

    @property
    def ratio(self) -> float:
        return self.ours / self.other

    @property
    def met(self) -> bool:
        least, most = self.target
        return (least is None or self.ratio >= least) and (most is None or self.ratio <= most)


class Outcome(NamedTuple):
    reply: dict[str, Any]
    notices: str
    seconds: float
    peak_nbytes: int

    @property
    def prefill_rate(self) -> float:
        return float(self.reply["usage"]["prompt_tokens"] / self.reply["stats"]["prefill_s"])

    @property
    def decode_rate(self) -> float:
        return float((self.reply["usage"]["completion_tokens"] - 1) / self.reply["stats"]["decode_s"])


@dataclass(frozen=True)
class Bench:
    folder: Path
    peer: LlamaCpp

    def gguf(self, model: str, quant: str = "Q4_K_M") -> Path:
        """Made by llama.cpp's converter and quantizer."""
        name = model.split("/")[1]
        source = self.folder / f"{name}-BF16.gguf"
        if quant == "BF16":
            return _made(source, lambda target: self.peer.convert(open_checkpoint(model).path, target))
        quantize = self.peer.tool("llama-quantize")
        return _made(
            self.folder / f"{name}-{quant}.gguf",
            lambda target: run([quantize, self.gguf(model, "BF16"), target, quant]),
        )

    def grown(self) -> Path:
        """31.8 billion parameters in 19.2 GB."""
        command = [sys.executable, "-m", "benchmarks.grow", self.gguf(MEDIUM)]
        return _made(
            self.folder / "grown-32B-Q4_K_M.gguf", lambda target: run([*command, target, 64, 77_824])
        )

    def prompt(self, num_tokens: int) -> str:
        """The start of `TEXT`, of exactly that many of SmolLM2's tokens."""
        tokenizer = load_tokenizer(open_checkpoint(SMALL).path, None)
        token_ids = tokenizer.encode(TEXT[: 8 * num_tokens], max_tokens=8 * num_tokens)[:num_tokens]
        text = "".join(map(tokenizer.detokenizer([]).push, token_ids))
        assert len(tokenizer.encode(text, max_tokens=2 * num_tokens)) == num_tokens
        return text

    def generate(
        self,
        model: Path,
        prompt: str,
        *flags: object,
        ram_gib: int | None = None,
        cold: bool = True,
        env: dict[str, str] | None = None,
    ) -> Outcome:
        """With `ram_gib`, that is both the budget and the cap."""
        command = [
            sys.executable,
            "-m",
            "offload",
            "generate",
            model,
            prompt,
            "--json",
            "--ignore-eos",
            *flags,
        ]
        command += ["--threads", self.peer.num_threads, *(["--ram", f"{ram_gib}G"] if ram_gib else [])]
        done = run(command, cap_nbytes=ram_gib and ram_gib << 30, cold=model if cold else None, env=env)
        return Outcome(json.loads(done.stdout), done.stderr, done.seconds, done.peak_nbytes)


def _made(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        print(f"Making {path}", file=sys.stderr)
        partial = path.with_suffix(".partial")
        make(partial)
        partial.rename(path)
    return path
