"""Requests to the Hugging Face hub: reading files' headers by ranges, and wording the hub's errors."""

import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from offload import system
from offload.checkpoint.hub_urls import split_revision
from offload.checkpoint.parsing import MAX_HEADER_NBYTES, ByteCursor, NoRangesError, SharedArrays
from offload.errors import ModelError
from offload.sizes import KIB, MIB

_TIMEOUT_S = 30
_MAX_RETRIES = 3
_FIRST_WAIT_S = 1.0  # It doubles with each retry.
_FIRST_WINDOW_NBYTES = 128 * KIB  # enough for the header of most shards
_ALL_FIRST_WINDOWS_NBYTES = 16 * MIB  # Some models have a file for each tensor.
_MAX_WINDOW_NBYTES = 8 * MIB  # a vocabulary takes a few of these
_LOG_IN = "set HF_TOKEN to a token that may read it, or run `hf auth login`"


class HubError(ModelError):
    """A request to the hub failed, which says nothing about the file that it asked for."""


def cache_folder() -> Path:
    return system.expand_path(constants.HF_HUB_CACHE)


def repo_folder(repo_id: str) -> Path:
    return cache_folder() / f"models--{repo_id.replace('/', '--')}"


def locks_folder(repo: Path) -> Path:
    """Return where huggingface_hub keeps the lock of each blob in a repository's folder."""
    return repo.parent / ".locks" / repo.name


def timeout_s() -> float:
    return max(_TIMEOUT_S, constants.HF_HUB_DOWNLOAD_TIMEOUT)


def metadata_timeout_s() -> float:
    return max(_TIMEOUT_S, constants.HF_HUB_ETAG_TIMEOUT)


def retry_waits() -> Iterator[float]:
    """Yield the seconds to wait before each repetition of a request that failed."""
    return (_FIRST_WAIT_S * 2**attempt for attempt in range(_MAX_RETRIES))


def open_remote_files(repo: str, names: Sequence[str], revision: str) -> list["RemoteFile"]:
    """Open files on the hub, fetching the starts of several at a time."""
    nbytes = min(_FIRST_WINDOW_NBYTES, max(_ALL_FIRST_WINDOWS_NBYTES // len(names), 4 * KIB))
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda name: RemoteFile(repo, name, revision, nbytes), names))


class RemoteFile(io.RawIOBase):
    """A file on the hub as a seekable stream. Range requests fetch it one window at a time."""

    def __init__(self, repo: str, name: str, revision: str, first_nbytes: int) -> None:
        from huggingface_hub import hf_hub_url

        self._repo = repo
        self._name = name
        self._url = hf_hub_url(repo, name, revision=revision)
        self._serves_ranges = True
        self._position = self._window_start = 0
        self._window, self.nbytes = self._fetch(0, first_nbytes)
        if name.endswith(".safetensors"):  # Fetch the whole header now, while other shards fetch theirs.
            header_nbytes = min(8 + int.from_bytes(self._window[:8], "little"), self.nbytes)
            if len(self._window) < header_nbytes <= _MAX_WINDOW_NBYTES:
                self._window += self._fetch(len(self._window), header_nbytes - len(self._window))[0]

    def cursor(self, path: Path, shared_arrays: SharedArrays | None = None) -> ByteCursor:
        remedy = f"{self._repo} itself has it so. Use another copy of the model."
        return ByteCursor(io.BufferedReader(self), self.nbytes, path, remedy, shared_arrays)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.nbytes}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, target: Any) -> int:
        if not 0 <= self._position < self.nbytes:
            return 0
        if not 0 <= self._position - self._window_start < len(self._window):
            is_sequential = self._position == self._window_start + len(self._window)
            nbytes = min(4 * len(self._window), _MAX_WINDOW_NBYTES) if is_sequential else _FIRST_WINDOW_NBYTES
            self._window, _ = self._fetch(self._position, nbytes)
            self._window_start = self._position
        data = memoryview(self._window)[self._position - self._window_start :][: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int, nbytes: int) -> tuple[bytes, int]:
        """Return up to `nbytes` from `start`, and the size of the whole file."""
        if not self._serves_ranges and start > MAX_HEADER_NBYTES:
            raise self._no_ranges_error("sends only whole files")
        with translate_errors(self._repo), request(self._url, range(start, start + nbytes)) as response:
            if response.status_code == 416:  # the file is empty
                return b"", 0
            # A mirror may ignore the range and send the whole file, which is then read only as far as needed.
            is_whole = response.status_code != 206
            self._serves_ranges = not is_whole
            size = response.headers.get("Content-Length" if is_whole else "Content-Range", "")
            size = size.rpartition("/")[2]
            data = bytearray()
            position = 0 if is_whole else start
            for chunk in response.iter_bytes():
                data += chunk[max(start - position, 0) :]
                position += len(chunk)
                if len(data) >= nbytes and (is_whole or len(data) > nbytes):
                    break
        if not size.isdecimal():
            raise self._no_ranges_error("does not say how large its files are")
        return bytes(data[:nbytes]), int(size)

    def _no_ranges_error(self, cause: str) -> NoRangesError:
        return NoRangesError(
            f"{constants.ENDPOINT} {cause}, so the header of {self._name} cannot be read by itself. "
            "Download the model first."
        )


@contextmanager
def request(url: str, byte_range: range | None) -> Iterator[Any]:
    """Yield the response. A model takes hundreds of requests, so one that fails in passing is repeated.

    The client follows redirects, and sends the token to no other host.
    """
    from huggingface_hub import hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

    wanted = {"Accept-Encoding": "identity"}
    if byte_range is not None:
        wanted["Range"] = f"bytes={byte_range.start}-{byte_range.stop - 1}"
    headers = build_hf_headers(library_name="offload", headers=wanted)
    with http_stream_backoff(
        "GET",
        url,
        headers=headers,
        timeout=timeout_s(),
        max_retries=_MAX_RETRIES,
        base_wait_time=_FIRST_WAIT_S,
    ) as response:
        if response.is_error and response.status_code != 416:
            response.read()
            hf_raise_for_status(response)
        yield response


@contextmanager
def translate_errors(repo: str, preface: str = "", *, is_cached: bool = False) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the client's HTTP library, and so its errors, vary with its version
        raise HubError(preface + _error_message(repo, error, is_cached)) from error


def _error_message(repo: str, error: BaseException, is_cached: bool) -> str:
    from huggingface_hub import errors

    repo, revision = split_revision(repo)
    state = "is in the cache, but" if is_cached else "is not completely in the cache, and"
    if isinstance(error, errors.LocalEntryNotFoundError):  # the client's wrapper for any failed request
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is a gated model. Accept its terms at {constants.ENDPOINT}/{repo}, then {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no branch, tag or commit named {revision}. Check the address."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            return f"The hub has no public model {repo}. Check the spelling. If it is private, {_LOG_IN}."
        if status == 401:
            return f"The hub did not accept your token for {repo} (401). To go on, {_LOG_IN}."
        if status == 402:
            return (
                f"Your allowance at the hub is used up (402), so {repo} cannot be fetched. See your account."
            )
        if status == 403:
            return f"Access to {repo} is forbidden (403). Check any proxy or mirror, and {_LOG_IN}."
        if status == 429:
            return (
                f"The hub is limiting your requests (429), so {repo} cannot be fetched. Try again in five "
                "minutes: a download resumes. HF_TOKEN or `hf auth login` raises the limit."
            )
        return f"The hub answered {status} when asked for {repo}. Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} {state} HF_HUB_OFFLINE is set. Unset it to download."
    if isinstance(error, errors.HFValidationError):
        return f"{repo} is not a valid hub id either. Check the spelling."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return (
            f"{repo} cannot be saved in {cache_folder()}: {error.strerror}. "
            "Put that right, or set HF_HUB_CACHE to another folder."
        )
    return (
        f"{repo} {state} cannot be fetched from {constants.ENDPOINT} "
        f"({str(error) or type(error).__name__}). Check the network and try again: a download resumes."
    )
