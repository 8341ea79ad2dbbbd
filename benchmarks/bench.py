"""What the cases share: the models, the text, and a way to run offload."""

import json
import pydoc_data.topics
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import random_gguf
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.measure import run
from benchmarks.rows import Outcome
from benchmarks.shaped import Shape
from offload.checkpoint.locate import open_checkpoint
from offload.sizes import parse_size
from offload.tokenizer.loading import load_tokenizer

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Why is the sky blue?"
AVX2_ENV = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi2"}
# Real prose that every Python has: its language reference.
TEXT = "\n".join(pydoc_data.topics.topics[name] for name in ("execmodel", "objects", "types", "specialnames"))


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
        ram: str | None = None,
        cold: bool = True,
        env: dict[str, str] | None = None,
    ) -> Outcome:
        """With `ram`, that is both the budget and the cap."""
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
        command += self._machine_flags(ram)
        done = run(
            command, cap_nbytes=parse_size(ram) if ram else None, cold=model if cold else None, env=env
        )
        return Outcome(json.loads(done.stdout), done.stderr, done.seconds, done.peak_nbytes)

    def batch(self, model: Path, prompts: Iterable[list[int]], *flags: object, ram: str) -> Outcome:
        """Its reply is the job's summary."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            source, target = Path(folder) / "in.jsonl", Path(folder) / "out.jsonl"
            source.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
            command = [sys.executable, "-m", "offload", "batch", model, "-i", source, "-o", target, "--json"]
            command += ["--ignore-eos", *flags, *self._machine_flags(ram)]
            done = run(command, cap_nbytes=parse_size(ram), cold=model)
        return Outcome(json.loads(done.stdout), done.stderr, done.seconds, done.peak_nbytes)

    def plan(self, model: Path, *flags: object, ram: str | None = None) -> Any:
        command = [
            sys.executable,
            "-m",
            "offload",
            "plan",
            model,
            "--json",
            *flags,
            *self._machine_flags(ram),
        ]
        return json.loads(run(command).stdout)

    def _machine_flags(self, ram: str | None) -> list[object]:
        """With no draft, as the peers have none."""
        flags: list[object] = ["--device", "cpu", "--threads", self.peer.num_threads, "--draft", "none"]
        return flags + (["--ram", ram] if ram else [])


def random_model(shape: Shape, folder: Path, *, skewed: bool = False) -> Path:
    kind = "skewed" if skewed else "random"
    path = folder / f"{kind}-{shape.family}-{shape.num_layers}-layers-Q4_K_M.gguf"
    return _made(path, lambda target: random_gguf.write(shape, target, skewed=skewed))


def _made(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        print(f"Making {path}", file=sys.stderr)
        partial = path.with_suffix(".partial")
        make(partial)
        partial.rename(path)
    return path
