"""Measurements that are kept between runs. A file that is missing, damaged or unwritable only costs time."""

import contextlib
import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path

from offload import system

_VERSION = 1


def load(key: object, min_nbytes: int) -> list[float] | None:
    """Return the figures for `key`, if they were measured on a sample of at least that size."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match json.loads(_path(key).read_bytes()):
            case {"sample_nbytes": int(nbytes), "figures": list(figures)} if nbytes >= min_nbytes:
                if figures and all(isinstance(x, int | float) and 0 < x < math.inf for x in figures):
                    return figures
    return None


def save(key: object, sample_nbytes: int, figures: Sequence[float]) -> None:
    path = _path(key)
    entry = {"version": _VERSION, "of": repr(key), "sample_nbytes": sample_nbytes, "figures": figures}
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(system.unique_name())
        try:
            temporary.write_text(json.dumps(entry), "utf-8")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _path(key: object) -> Path:
    name = hashlib.sha256(ascii((_VERSION, key)).encode()).hexdigest()[:16]
    return system.cache_folder() / "calibration" / f"{name}.json"
