"""A zstd pack, on this drive and on a slow one."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import MEDIUM, QUESTION, Bench
from benchmarks.measure import Run, run, throttled
from benchmarks.rows import Row, budget_used
from offload.checkpoint.locate import open_checkpoint
from offload.checkpoint.reader import Reader
from offload.sizes import parse_size

_RAM, _SLOW_BYTES_PER_S = "1G", 500_000_000
_FLAGS = "--context", 1024, "--max-tokens", 7


def zstd(bench: Bench) -> Iterator[Row]:
    """The 1.7B's zstd pack: its size, its bits, and decoding under 1 GiB on this drive and at 500 MB/s."""
    source = open_checkpoint(MEDIUM).path
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        pack = Path(folder, "pack")
        report = json.loads(_pack(bench, pack).stdout)
        sizes = report["bytes"] / 1e9, report["source_bytes"] / 1e9
        yield Row("1.7B as zstd, size", "GB", sizes[0], "bfloat16", sizes[1], (None, 0.68))
        count = len(open_checkpoint(source).tensors)
        yield Row("1.7B as zstd, identical", "tensors", _num_identical(source, pack), "all", count, (1, None))
        yield from _decoding(bench, "this drive", source, pack, {}, None)
        with throttled(_SLOW_BYTES_PER_S, pack, source):
            # In a cache of its own, or the slow drive's rate would be remembered for the real one.
            yield from _decoding(bench, "500 MB/s", source, pack, {"OFFLOAD_CACHE": folder}, 1)


def _pack(bench: Bench, folder: Path) -> Run:
    source = open_checkpoint(MEDIUM).path
    command = [sys.executable, "-m", "offload", "pack", source, "--compress", "zstd", "-o", folder]
    flags = "--ram", _RAM, "--threads", bench.peer.num_threads, "--json"
    return run([*command, *flags], cap_nbytes=parse_size(_RAM), cold=source)


def _decoding(
    bench: Bench, drive: str, source: Path, pack: Path, env: dict[str, str], least: float | None
) -> Iterator[Row]:
    plain, packed = (bench.generate(each, QUESTION, *_FLAGS, ram=_RAM, env=env) for each in (source, pack))
    if plain.reply["token_ids"] != packed.reply["token_ids"]:
        raise RuntimeError("The pack's reply differs from the original's.")
    name = f"1.7B as zstd in 1 GiB, {drive}"
    yield Row(name, "tok/s", packed.decode_rate, "bfloat16", plain.decode_rate, (least, None))
    yield budget_used(name, packed.peak_nbytes, _RAM, least=None)


def _num_identical(source: Path, pack: Path) -> int:
    originals, packed, count = open_checkpoint(source).tensors, open_checkpoint(pack).tensors, 0
    with contextlib.closing(Reader(tensor.path for tensor in packed.values())) as reader:
        for name, tensor in packed.items():
            reader.read(tensor.path, tensor.offset, memoryview(data := bytearray(tensor.nbytes)))
            with originals[name].path.open("rb") as file:
                file.seek(originals[name].offset)
                count += file.read(originals[name].nbytes) == data
    return count
