"""Telling one version of the kernels from another."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest() -> str:
    """Of every source that shapes a kernel."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*package.glob("kernels/**/*.py"), *package.glob("spec/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
