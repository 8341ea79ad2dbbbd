"""`offload pack`."""

import json
import time
from typing import Annotated

from offload.entrypoints.cli import options
from offload.entrypoints.cli.options import option
from offload.sizes import format_size


def pack(
    model: options.Model,
    compress: Annotated[str, option("zstd (lossless), q8, q6 or q4.", "HOW")],
    output: Annotated[str, option("A new or empty folder, or a pack to replace.", "DIR", "-o", "--output")],
    ram: options.Ram = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Write a compressed copy of a model, which is itself a MODEL."""
    from offload import system
    from offload.config import EngineConfig
    from offload.entrypoints.cli.terminal import Terminal
    from offload.inputs import Validator, one_of
    from offload.loader import packing
    from offload.pack.contents import COMPRESSIONS

    one_of(*COMPRESSIONS).check("compress", compress)
    Validator("a folder's path", bool).check("-o", output)
    settings = EngineConfig.from_keywords(ram=ram, threads=threads, compress=compress)
    folder = system.expand_path(output)
    start = time.perf_counter()
    with Terminal() as terminal:
        contents, manifest = packing.pack(model, folder, settings)
        nbytes = sum(entry.nbytes for entry in manifest.files.values())
        seconds = time.perf_counter() - start
        peak_nbytes = system.peak_resident_nbytes()
        if as_json:
            report = {"path": str(folder), "bytes": nbytes, "source_bytes": contents.source_nbytes}
            terminal.write(json.dumps(report | {"seconds": seconds, "peak_ram_bytes": peak_nbytes}))
        terminal.note(
            f"wrote {format_size(nbytes)}, {nbytes / contents.source_nbytes:.1%} of the source's weights, "
            f"in {seconds:.1f} s, peak RAM {format_size(peak_nbytes)}"
        )
