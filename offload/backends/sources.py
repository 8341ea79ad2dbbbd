"""Telling one version of the kernels from another."""

import functools
import hashlib
from pathlib import Path

_FOLDERS = "backends", "ops", "quant"


@functools.cache
def source_digest() -> str:
    """Of every source that shapes a kernel."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for folder in _FOLDERS for path in (package / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
