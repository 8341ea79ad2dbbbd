"""Telling whether a file is still the one whose header was read."""

import os
from pathlib import Path
from typing import IO, NamedTuple, Self

from offload.errors import OffloadError


class FileStamp(NamedTuple):
    """Without the time of the last change of status, which a new name, link or owner moves too."""

    inode: int
    nbytes: int
    written_ns: int

    @classmethod
    def of(cls, file: IO[bytes]) -> Self:
        status = os.fstat(file.fileno())
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class Changed(OffloadError):
    """What is read from that file can no longer be trusted."""

    @classmethod
    def of(cls, path: Path, *, shorter: bool) -> Self:
        how = "cut short" if shorter else "changed"
        return cls(f"{path} was {how} while in use. Start again once the file is whole.")
