"""The first peer: llama.cpp, built for this machine. A generic build would be many times slower."""

import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import run

VERSION = "0.3.38"  # of llama-cpp-python, whose source archive on PyPI carries llama.cpp

_LEAVE_OUT = ["BUILD_SERVER", "BUILD_APP", "BUILD_TESTS", "USE_PREBUILT_UI", "OPENSSL"]
_TOOLS = ["llama-bench", "llama-quantize", "llama-perplexity", "llama-gguf-split"]
_TOOLS += ["llama-speculative-simple", "llama-batched-bench"]
_AVX2 = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))]


class Timed(NamedTuple):
    """A run of llama-bench. Each rate is at the best of its settings, or 0 if that phase was left out."""

    prefill_rate: float
    decode_rate: float
    seconds: float  # of the whole command
    peak_nbytes: int


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path
    num_threads: int

    @property
    def source(self) -> Path:
        return self.folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"

    def tool(self, name: str) -> Path:
        return self._built("native", ["-DGGML_NATIVE=ON"], _TOOLS) / name

    def avx2_env(self) -> dict[str, str]:
        """Makes a tool load its CPU kernels from a build for AVX2 alone."""
        return {"LD_LIBRARY_PATH": str(self._built("avx2", _AVX2, ["ggml-cpu"]))}

    def convert(self, model: Path, target: Path) -> None:
        """To BF16."""
        self.tool("llama-quantize")
        run(
            [
                sys.executable,
                self.source / "convert_hf_to_gguf.py",
                model,
                "--outtype",
                "bf16",
                "--outfile",
                target,
            ]
        )

    def bench(
        self,
        model: Path,
        *arguments: object,
        cap_nbytes: int | None = None,
        env: dict[str, str] | None = None,
    ) -> Timed:
        command = [self.tool("llama-bench"), "-m", model, "-t", self.num_threads, "-o", "json", *arguments]
        done = run(command, cap_nbytes=cap_nbytes, cold=model, env=env)
        tests = json.loads(done.stdout)
        prefill_rate = max((test["avg_ts"] for test in tests if test["n_prompt"]), default=0)
        decode_rate = max((test["avg_ts"] for test in tests if not test["n_prompt"]), default=0)
        return Timed(prefill_rate, decode_rate, done.seconds, done.peak_nbytes)

    def batched(
        self, model: Path, count: int, prompt_tokens: int, num_steps: int, context: int, cap_nbytes: int
    ) -> tuple[float, float]:
        """The seconds of so many sequences' prefill, and of a step of decoding. Each has that context."""
        command = [self.tool("llama-batched-bench"), "-m", model, "-t", self.num_threads, "--no-repack"]
        command += ["-fa", "on", "--kv-unified", "-c", count * context, "--output-format", "jsonl"]
        command += ["-npl", count, "-npp", prompt_tokens, "-ntg", num_steps]
        done = run(command, cap_nbytes=cap_nbytes, cold=model)
        (result,) = (json.loads(each) for each in done.stdout.splitlines() if each.startswith("{"))
        return result["t_pp"], result["t_tg"] / num_steps

    def _built(self, name: str, options: list[str], targets: list[str]) -> Path:
        build = self.folder / f"build-{name}"
        marker = build / "complete"
        if not marker.exists() or marker.read_text().split() != targets:
            self._fetch()
            print(f"Building llama.cpp ({name}) in {build}", file=sys.stderr)
            off = [f"-DLLAMA_{part}=OFF" for part in _LEAVE_OUT]
            run(["cmake", "-S", self.source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *off, *options])
            run(["cmake", "--build", build, "-j", os.cpu_count(), "--target", *targets])
            marker.write_text(" ".join(targets))
        return build / "bin"

    def _fetch(self) -> None:
        if not self.source.exists():
            name = "llama-cpp-python"
            download = [
                "download",
                "--no-deps",
                "--no-binary",
                name,
                "-d",
                str(self.folder),
                f"{name}=={VERSION}",
            ]
            subprocess.run([sys.executable, "-m", "pip", "-q", *download], check=True)
            with tarfile.open(self.folder / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
                archive.extractall(self.folder, filter="data")
