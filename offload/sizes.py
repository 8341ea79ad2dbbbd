"""Byte counts as people write and read them, and arithmetic on counts."""

import itertools
import re
import shutil
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path

from offload.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SPARE_DISK_NBYTES = 64 * MIB  # so that a download or a pack never fills a disk completely
_SIZE = re.compile(r"\s*(\d{1,20}\.?\d{0,20}|\.\d{1,20})\s*([kmgt])(i?b|i)?\s*", re.IGNORECASE | re.ASCII)


def is_size(value: object) -> bool:
    return isinstance(value, str) and _SIZE.fullmatch(value) is not None


def parse_size(text: str) -> int:
    """Parse a size, which must have a unit. `8G` and `8GiB` are binary, and `8GB` is decimal."""
    match = _SIZE.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise UsageError(f"{text!r} is not a size. Give a number with a unit, such as 8G, 512MiB or 7.5GB.")
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    return int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def format_size(nbytes: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return f"{nbytes:.0f} bytes"


def disk_shortage(folder: Path, nbytes: int) -> str | None:
    """If `nbytes` do not fit in a folder, which need not exist yet, return the words to follow "needs"."""
    needed = nbytes + _SPARE_DISK_NBYTES
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if needed <= free:
        return None
    return f"{format_size(needed)} of disk, but {folder} has {format_size(free)} free"


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def consecutive_ranges(values: Iterable[int]) -> Iterator[range]:
    """Yield the values in order, with consecutive ones joined into ranges."""
    for _, group in itertools.groupby(enumerate(values), lambda pair: pair[1] - pair[0]):
        run = [value for _, value in group]
        yield range(run[0], run[-1] + 1)
