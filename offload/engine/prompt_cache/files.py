"""The files of the prompt folder. They lie in a subfolder, in which only names of our pattern are ours."""

import contextlib
import functools
import heapq
import io
import os
import re
import shutil
import stat
from array import array
from collections.abc import Collection, Iterator
from pathlib import Path

from offload import system
from offload.engine.prompt_cache.format import (
    MAX_ENTRY_NBYTES,
    SIGNATURE,
    VERSION,
    BlockRecord,
    CacheEntry,
    block_file_nbytes,
    is_other_version,
)
from offload.errors import UsageError, cause_of

_NAME = re.compile(r"([0-9a-f]{16})\.(entry|block|tmp)")


class PromptFiles:
    """Methods raise OSError. Reading needs no lock, since a file is whole before it has its name."""

    def __init__(self, root: Path) -> None:
        self.folder = root / f"offload-prompts-v{VERSION}"
        try:
            self._make()
            system.open_temporary(self.folder).close()
        except (OSError, ValueError) as error:
            raise UsageError(
                f"Cannot keep prompts in {root}: {cause_of(error)}. "
                "Give --prompt-cache a folder that you may write to."
            ) from error

    @property
    def free_nbytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    @contextlib.contextmanager
    def locked(self, timeout_s: float) -> Iterator[None]:
        """Raises TimeoutError if another process holds the lock for longer."""
        import filelock

        self._make()  # the user may delete the folder at any time
        with filelock.FileLock(self.folder / "lock", timeout_s, mode=0o600):
            yield

    def path(self, each: CacheEntry | BlockRecord) -> Path:
        return self._path(each.key, "entry" if isinstance(each, CacheEntry) else "block")

    def has(self, block: BlockRecord) -> bool:
        try:
            status = self.path(block).lstat()
        except OSError:
            return False
        return stat.S_ISREG(status.st_mode) and status.st_size == block_file_nbytes(block.nbytes)

    def last_used(self, count: int) -> list[int]:
        """The keys of so many entries, latest first."""
        return [key for _, key in heapq.nlargest(count, self._uses())]

    def set_used(self, entry: CacheEntry, time_ns: int) -> None:
        with contextlib.suppress(OSError):  # it decides only what is removed first
            os.utime(self.path(entry), ns=(time_ns, time_ns))

    def read(self, key: int) -> CacheEntry | None:
        """None if it is of another version, or has just been removed. Raises ValueError if it is damaged."""
        try:
            with self._path(key, "entry").open("rb") as file:
                data = file.read(min(os.fstat(file.fileno()).st_size, MAX_ENTRY_NBYTES + 1))
        except FileNotFoundError:
            return None
        return None if is_other_version(data) else CacheEntry.decode(data, key)

    @contextlib.contextmanager
    def creating(self, each: CacheEntry | BlockRecord) -> Iterator[io.FileIO]:
        """Without a sync: what a power cut tears fails its checksum, which costs less than every wait."""
        (temporary := self._path(each.key, "tmp")).unlink(missing_ok=True)
        with io.FileIO(temporary, "x", opener=functools.partial(os.open, mode=0o600)) as file:
            temporary.chmod(0o600)
            yield file
        temporary.replace(self.path(each))

    def retain(self, entries: Collection[CacheEntry]) -> None:
        """Remove all others, and only then the blocks that none of these names."""
        entry_keys, orphans = {entry.key for entry in entries}, array("Q")
        block_keys = {key for entry in entries for keys in entry.block_keys.values() for key in keys}
        for key, kind, _ in self._listing():
            if kind == "block":
                if key not in block_keys:
                    orphans.append(key)
            elif kind == "tmp" or not (key in entry_keys or self._is_other_version(key)):
                self._path(key, kind).unlink(missing_ok=True)
        for key in orphans:
            self._path(key, "block").unlink(missing_ok=True)

    def _make(self) -> None:
        root = self.folder.parent
        if not root.exists():
            root.mkdir(0o700, parents=True, exist_ok=True)
            root.chmod(0o700)  # whatever the umask
        if self.folder.is_symlink():  # to a folder that someone else chose
            raise OSError(f"{self.folder.name} is a link")
        self.folder.mkdir(0o700, exist_ok=True)
        self.folder.chmod(0o700)

    def _path(self, key: int, kind: str) -> Path:
        return self.folder / f"{key:016x}.{kind}"

    def _listing(self) -> Iterator[tuple[int, str, os.DirEntry[str]]]:
        with os.scandir(self.folder) as children:
            for child in children:
                if (match := _NAME.fullmatch(child.name)) and child.is_file(follow_symlinks=False):
                    yield int(match[1], 16), match[2], child

    def _uses(self) -> Iterator[tuple[int, int]]:
        for key, kind, child in self._listing():
            if kind == "entry":
                with contextlib.suppress(FileNotFoundError):
                    yield child.stat().st_mtime_ns, key

    def _is_other_version(self, key: int) -> bool:
        with contextlib.suppress(OSError), self._path(key, "entry").open("rb") as file:
            return is_other_version(file.read(len(SIGNATURE)))
        return False
