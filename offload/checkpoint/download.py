"""Downloads one file into the Hugging Face cache, resuming an earlier attempt and verifying the checksum.

huggingface_hub does neither: with or without Xet, each of its attempts starts a new temporary file. So this
module moves the bytes, under that library's lock and with its HTTP client, and leaves the linking to it.
"""

import contextlib
import functools
import glob
import hashlib
import logging
import os
import re
import time
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from offload import system
from offload.checkpoint import layout, remote
from offload.checkpoint.remote import HubError, cache_folder, locks_folder, repo_folder
from offload.checkpoint.stores import LABEL_SUFFIX
from offload.sizes import GIB, MIB, format_size

logger = logging.getLogger(__name__)

_RANGE_NBYTES = GIB  # The hub's CDN refuses to send a very large file in one response.
_LOCK_PATIENCE_S = 0.2
_ETAG = re.compile(r"\w[\w=+-]{0,127}", re.ASCII)  # It becomes a file's name.
_RANGE_START = re.compile(r"bytes (\d{1,20})-")


class _DroppedError(Exception):
    """A transfer ended early, in a way that another request may put right."""


class HubFile:
    """One file of one commit."""

    def __init__(self, repo_id: str, commit: str, name: str) -> None:
        from huggingface_hub import hf_hub_url

        if not layout.is_inside_folder(name):
            raise HubError(f"{repo_id} has a file named {name!r:.200}, which cannot be saved safely.")
        self._repo_id = repo_id
        self._commit = commit
        self.name = name
        self._url = hf_hub_url(repo_id, name, revision=commit)
        self._snapshots = repo_folder(repo_id) / "snapshots"
        self.path = self._snapshots / commit / name

    def missing_nbytes(self) -> int:
        if self.path.exists() or self._blob.exists() or self._earlier_copy:
            return 0
        return max((self._metadata.size or 0) - self.kept_nbytes(), 0)

    def kept_nbytes(self) -> int:
        """Return how much of the file an earlier attempt left."""
        with contextlib.suppress(FileNotFoundError):
            return 0 if self.path.exists() else self._partial.stat().st_size
        return 0

    def fetch(self) -> None:
        from huggingface_hub import hf_hub_download

        if self.path.exists():
            return
        with self._locked():
            if not (self.path.exists() or self._blob.exists()):
                self._store()
            _remove_partials(self._blob)
        hf_hub_download(self._repo_id, self.name, revision=self._commit, library_name="offload")

    @functools.cached_property
    def _metadata(self) -> Any:
        from huggingface_hub import get_hf_file_metadata

        metadata = get_hf_file_metadata(
            self._url, library_name="offload", timeout=remote.metadata_timeout_s(), retry_on_errors=True
        )
        if not _ETAG.fullmatch(metadata.etag or ""):
            raise HubError(
                f"The hub gave no usable ETag for {self.name} of {self._repo_id}. Check any proxy or mirror."
            )
        # huggingface_hub links a file into the snapshot of the commit that the hub states for it.
        if metadata.commit_hash != self._commit:
            raise HubError(
                f"The hub did not confirm that its {self.name} is from commit {self._commit:.8} of "
                f"{self._repo_id}. Check any proxy or mirror."
            )
        return metadata

    @property
    def etag(self) -> str:
        return str(self._metadata.etag)

    @property
    def _blob(self) -> Path:
        return repo_folder(self._repo_id) / "blobs" / self.etag

    @property
    def _partial(self) -> Path:
        return self._blob.with_name(f"{self.etag}.incomplete")

    @functools.cached_property
    def _earlier_copy(self) -> Path | None:
        """Find the same bytes in another snapshot. Without symlinks, that is where they are kept."""
        for snapshot in self._snapshots.glob("*"):
            copy = snapshot / self.name
            if copy.is_file() and not copy.is_symlink() and copy.stat().st_size == self._metadata.size:
                with copy.open("rb") as file:
                    if self._checksum_of(file).hexdigest() == self.etag:
                        return copy
        return None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import filelock

        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(_lock(self._repo_id, self.etag, _LOCK_PATIENCE_S))
            except filelock.Timeout:
                logger.warning("Waiting for another process that is downloading %s.", self.name)
                stack.enter_context(_lock(self._repo_id, self.etag, None))
            yield

    def _store(self) -> None:
        from huggingface_hub.file_download import are_symlinks_supported

        # Where there are no symlinks, huggingface_hub would copy a blob into the snapshot, and keep both.
        # Its warning of that, which tells most Windows users to run as administrator, does not apply here.
        warnings.filterwarnings("ignore", ".*cache-system uses symlinks", module="huggingface_hub")
        target = self._blob if are_symlinks_supported(cache_folder()) else self.path
        for folder in (self._blob.parent, self.path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        if self._earlier_copy:
            with contextlib.suppress(OSError):  # FAT has no hard links either.
                os.link(self._earlier_copy, target)
                return
        # A crash can damage the kept bytes, so a resumed download gets a second attempt from the start.
        num_attempts = 2 if self.kept_nbytes() else 1
        for attempts_left in reversed(range(num_attempts)):
            if self._complete_partial():
                self._partial.replace(target)
                return
            _remove_partials(self._blob)
            if attempts_left:
                logger.warning("%s does not match its checksum, so it starts again from zero.", self.name)
        raise HubError(
            f"{self.name} of {self._repo_id} does not match the hub's checksum, so it was discarded. "
            "Try again, and check any proxy or mirror."
        )

    def _complete_partial(self) -> bool:
        """Download the rest of the file, and return whether the whole is right."""
        from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

        etag, nbytes = self.etag, self._metadata.size
        self._blob.with_name(etag + LABEL_SUFFIX).write_text(self.name, "utf-8")
        self._partial.touch()
        if (kept_nbytes := self.kept_nbytes()) > GIB:
            logger.info("Reading the %s that are kept, for the checksum.", format_size(kept_nbytes))
        with self._partial.open("r+b") as file:
            checksum = self._checksum_of(file)
            style = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "delay": 1, "disable": None}
            with tqdm(desc=self.name[-40:], initial=file.tell(), total=nbytes, **style) as bar:
                try:
                    for chunk in self._chunks_from(file.tell()):
                        file.write(chunk)
                        checksum.update(chunk)
                        bar.update(len(chunk))
                except KeyboardInterrupt:
                    bar.close()
                    logger.warning("%s is kept. Run the command again to resume.", format_size(file.tell()))
                    raise
            system.sync(file)
            if nbytes is None:  # Git's hash starts with the size, which is known only now.
                return not _is_checksum(etag) or self._checksum_of(file, file.tell()).hexdigest() == etag
            return file.tell() == nbytes and (not _is_checksum(etag) or checksum.hexdigest() == etag)

    def _checksum_of(self, file: BinaryIO, nbytes: int | None = None) -> "hashlib._Hash":
        """Hash a file as the hub does for its ETag: SHA-256 for a large file, and git's hash for the rest."""
        if len(self.etag) == 40:
            checksum = hashlib.sha1(b"blob %d\0" % (nbytes or self._metadata.size or 0))
        else:
            checksum = hashlib.sha256()
        file.seek(0)
        while block := file.read(MIB):
            checksum.update(block)
        return checksum

    def _chunks_from(self, position: int) -> Iterator[bytes]:
        """Yield the rest of the file. Give up only if several requests in a row bring nothing."""
        nbytes = self._metadata.size
        waits = remote.retry_waits()
        while nbytes is None or position < nbytes:
            start = position
            try:
                for chunk in self._request_from(start):
                    yield chunk
                    position += len(chunk)
                    if nbytes is not None and position > nbytes:
                        return
                if nbytes is None:
                    return
                if position == start:
                    raise _DroppedError(f"{self.name} ended after {position:,} of {nbytes:,} bytes")
            except _DroppedError:
                if position == start:
                    if (wait_s := next(waits, None)) is None:
                        raise
                    time.sleep(wait_s)
            if position > start:
                waits = remote.retry_waits()

    def _request_from(self, start: int) -> Iterator[bytes]:
        """Yield one response. It starts at the hub, which redirects to a newly signed URL each time."""
        from huggingface_hub import errors

        needs_range = start > 0 or (self._metadata.size or 0) > _RANGE_NBYTES
        wanted = range(start, start + _RANGE_NBYTES) if needs_range else None
        try:
            with remote.request(self._url, wanted) as reply:
                sent_range = _RANGE_START.match(reply.headers.get("Content-Range", ""))
                position = int(sent_range[1]) if sent_range else 0  # A mirror may ignore the range.
                if reply.is_error or position > start:
                    return
                for chunk in reply.iter_bytes():
                    yield chunk[max(start - position, 0) :]
                    position += len(chunk)
        except errors.HfHubHTTPError as error:
            if error.response.history and error.response.status_code == 403:
                raise _DroppedError("its signed URL was refused") from error
            raise
        except Exception as error:  # The client's HTTP library, and so its errors, vary with its version.
            raise _DroppedError(str(error) or type(error).__name__) from error


def remove_outdated_partials(repo_id: str, wanted: Iterable[HubFile], names: Collection[str]) -> None:
    """Remove the parts of other versions of the wanted files, and of files that are not among `names`."""
    etags = {file.name: file.etag for file in wanted if not file.path.exists()}
    for label in (repo_folder(repo_id) / "blobs").glob(f"*{LABEL_SUFFIX}"):
        etag = label.name.removesuffix(LABEL_SUFFIX)
        # The lock's timeout is an OSError too, and means that another process is writing the part.
        with contextlib.suppress(OSError):
            name = label.read_text("utf-8", "replace")
            if etag not in etags.values() and (name in etags or name not in names):
                with _lock(repo_id, etag, _LOCK_PATIENCE_S):
                    _remove_partials(label.with_name(etag))


def _remove_partials(blob: Path) -> None:
    """Remove a blob's part and its label, and any temporary file that a killed huggingface_hub left."""
    for path in blob.parent.glob(f"{glob.escape(blob.name)}.*incomplete"):
        path.unlink(missing_ok=True)


def _is_checksum(etag: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", etag) is not None


def _lock(repo_id: str, etag: str, timeout_s: float | None) -> contextlib.AbstractContextManager[object]:
    """Return the lock that huggingface_hub takes for the same blob."""
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    folder = locks_folder(repo_folder(repo_id))
    folder.mkdir(parents=True, exist_ok=True)
    return WeakFileLock(folder / f"{etag}.lock", timeout=timeout_s)
