"""A digest that tells one version of the kernels from another, for the keys of caches."""

import functools
import hashlib
from pathlib import Path

_FOLDERS = "backends", "ops", "quant"  # every source that shapes a kernel


@functools.cache
def source_digest() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(path for folder in _FOLDERS for path in (package / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
