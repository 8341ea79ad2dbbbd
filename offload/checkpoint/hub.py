"""Bringing a model from the Hugging Face hub into its cache, and only the files that are needed."""

import io
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from offload import system
from offload.checkpoint import layout
from offload.checkpoint.local import Checkpoint, Opener, open_gguf, open_pack, open_path, read_weights
from offload.checkpoint.pack_format import Manifest
from offload.checkpoint.parsing import ByteCursor, read_json
from offload.errors import ModelError
from offload.models import registry
from offload.models.dflash import is_dflash
from offload.sizes import KIB, MIB, format_size

# A file on the hub as a seekable stream, fetched by range requests.


TIMEOUT_S = 30

_FIRST_NBYTES, _MAX_NBYTES = (
    128 * KIB,
    8 * MIB,
)  # a shard's header fits in the first; a vocabulary takes a few


class RemoteFile(io.RawIOBase):
    """`explained` turns the errors of a request into the caller's own."""

    def __init__(self, url: str, explained: Callable[[], AbstractContextManager[None]]) -> None:
        self._url, self._explained = url, explained
        self._position = self._start = 0
        self._window, self.nbytes = self._fetch(0, _FIRST_NBYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.nbytes)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        if not 0 <= self._position < self.nbytes:
            return 0
        if not 0 <= self._position - self._start < len(self._window):
            in_order = self._position == self._start + len(self._window)
            nbytes = min(4 * len(self._window), _MAX_NBYTES) if in_order else _FIRST_NBYTES
            self._start, (self._window, _) = self._position, self._fetch(self._position, nbytes)
        data = memoryview(self._window)[self._position - self._start :][: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int, nbytes: int) -> tuple[bytes, int]:
        """Up to that many bytes, and the size of the file."""
        from huggingface_hub import get_session, hf_raise_for_status, utils

        wanted = {"Range": f"bytes={start}-{start + nbytes - 1}", "Accept-Encoding": "identity"}
        headers = utils.build_hf_headers(library_name="offload", headers=wanted)  # type: ignore[attr-defined]
        with (
            self._explained(),
            get_session().stream("GET", self._url, headers=headers, timeout=TIMEOUT_S) as response,
        ):
            if response.status_code == 416:  # no first byte
                return b"", 0
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            # A mirror may ignore the range. Its answer is then read only as far as need be.
            whole = response.status_code != 206
            size = response.headers["Content-Length" if whole else "Content-Range"].rpartition("/")[2]
            data, position = bytearray(), 0 if whole else start
            for chunk in response.iter_bytes():
                data += chunk[max(start - position, 0) :]
                position += len(chunk)
                if len(data) >= nbytes and (whole or len(data) > nbytes):
                    break
            return bytes(data[:nbytes]), int(size)


logger = logging.getLogger(__name__)

LISTING_TIMEOUT_S = 30
SPARE_DISK_NBYTES = 64 * MIB  # a download never takes the last of a disk

_LOG_IN = "set HF_TOKEN to a token that may read it, or run `hf auth login`"


def fetch(repo: str, quant: str | None) -> Path:
    """The model's folder in the cache, or with `quant` its GGUF file.

    A model that is all there is used as it is, without asking the hub for a newer revision.
    """
    if cached := _find_cached(repo, quant):
        return cached
    remote = _Remote(repo)
    if quant is None:
        return _fetch_folder(remote)
    name = _gguf_name(remote, quant)
    return remote.download_all(layout.gguf_parts(name)) / name


def describe(repo: str, quant: str | None) -> Checkpoint:
    """Without downloading weights: their headers are read by range requests. Their paths need not exist."""
    if cached := _find_cached(repo, quant):
        return open_path(cached)
    remote = _Remote(repo)
    if quant is not None:
        root, name = _cache_folder() / repo, _gguf_name(remote, quant)
        return open_gguf(root / name, remote.opener(root, layout.gguf_parts(name)))
    if layout.MANIFEST in remote.names:
        snapshot, manifest = _fetch_manifest(remote)
        remote.download_all(manifest.settings)
        return open_pack(snapshot, remote.opener(snapshot, manifest.weights))
    snapshot, weights = _fetch_config(remote)
    tensors = read_weights(snapshot / weights, remote.opener(snapshot, _weight_files(snapshot, weights)))
    return Checkpoint(snapshot, False, read_json(snapshot / layout.CONFIG), {}, tensors)


def _cache_folder() -> Path:
    return system.expanded(constants.HF_HUB_CACHE)


def _find_cached(repo: str, quant: str | None) -> Path | None:
    """Files appear in a snapshot whole, and optional ones are fetched first, so names tell enough."""
    root = _cache_folder() / f"models--{repo.replace('/', '--')}"
    try:
        snapshot = root / "snapshots" / (root / "refs" / "main").read_text("ascii").strip()
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    except (OSError, ValueError):
        return None
    if quant is not None:
        models = _matching(names, quant)
        is_whole = len(models) == 1 and names.issuperset(layout.gguf_parts(models[0]))
        return snapshot / models[0] if is_whole else None
    if layout.MANIFEST in names:
        return snapshot if names.issuperset(Manifest.read(snapshot).files) else None
    weights = layout.best_weights(names)
    if weights and layout.CONFIG in names and (layout.tokenizer_files(names) or _borrows_tokenizer(snapshot)):
        return snapshot if names.issuperset(_weight_files(snapshot, weights)) else None
    return None


def _borrows_tokenizer(snapshot: Path) -> bool:
    return is_dflash(read_json(snapshot / layout.CONFIG))


def _weight_files(snapshot: Path, weights: str) -> list[str]:
    return list(layout.read_index(snapshot / weights)) if weights.endswith(layout.INDEX_SUFFIX) else [weights]


def _matching(names: Collection[str], quant: str) -> list[str]:
    """Only exact matches, so that the part of a repository that is cached cannot answer for another."""
    return [m for m in layout.gguf_models(names) if quant.upper() in (layout.quant_of(m).upper(), m.upper())]


def _choices(remote: "_Remote") -> str:
    return ", ".join(sorted({layout.quant_of(model) for model in layout.gguf_models(remote.names)}))


def _fetch_folder(remote: "_Remote") -> Path:
    if layout.MANIFEST in remote.names:
        return remote.download_all(list(_fetch_manifest(remote)[1].files))
    snapshot, weights = _fetch_config(remote)
    settings = [name for name in layout.SETTINGS if name in remote.names]
    return remote.download_all(
        [*settings, *layout.tokenizer_files(remote.names), *_weight_files(snapshot, weights)]
    )


def _fetch_manifest(remote: "_Remote") -> tuple[Path, Manifest]:
    snapshot = remote.download(layout.MANIFEST)
    return snapshot, Manifest.read(snapshot)


def _fetch_config(remote: "_Remote") -> tuple[Path, str]:
    """With the index of the shards, if there is one. Returns the snapshot, and the name of its weights."""
    repo, weights = remote.repo, layout.best_weights(remote.names)
    if weights is None or layout.CONFIG not in remote.names:
        if choices := _choices(remote):
            raise ModelError(f"{repo} holds GGUF files. Choose one as {repo}:QUANT, from: {choices}.")
        lacks = layout.CONFIG if weights else "safetensors, PyTorch or GGUF weights"
        raise ModelError(f"{repo} has no {lacks}. Give the id of a whole model, not of an adapter or export.")
    snapshot = remote.download(layout.CONFIG)
    registry.check_supported(read_json(snapshot / layout.CONFIG))
    if weights.endswith(layout.INDEX_SUFFIX):
        remote.download(weights)
    return snapshot, weights


def _gguf_name(remote: "_Remote", quant: str) -> str:
    repo, models = remote.repo, _matching(remote.names, quant)
    if len(models) == 1:
        return models[0]
    if models:
        raise ModelError(
            f"{repo} has several {quant} models. Choose one as {repo}:FILE, from: {', '.join(models)}."
        )
    if choices := _choices(remote):
        raise ModelError(f"{repo} has no {quant} model. Choose one as {repo}:QUANT, from: {choices}.")
    raise ModelError(f"{repo} has no GGUF files. Leave out ':{quant}', or give the id of a GGUF repository.")


class _Remote:
    """A repository on the hub. Its first download fixes the revision for the rest."""

    def __init__(self, repo: str) -> None:
        from huggingface_hub import HfApi  # slow to import, and a cached model does without it

        self.repo = repo
        self._api = HfApi(library_name="offload")
        self._revision = "main"  # fetching by this name is what makes the cache remember the commit
        # Until the hub has answered, the id may as well be a mistyped relative path.
        with _explained(repo, preface=f"No such path exists: {repo}. "):
            files = self._api.model_info(repo, timeout=LISTING_TIMEOUT_S).siblings
        self.names = {file.rfilename for file in files or ()}

    def download(self, name: str) -> Path:
        """Fetch one file unless it is cached, and return the snapshot's folder."""
        with _explained(self.repo):
            path = Path(self._api.hf_hub_download(self.repo, name, revision=self._revision))
        snapshot = path.parents[name.count("/")]
        self._revision = snapshot.name
        return snapshot

    def download_all(self, names: Sequence[str]) -> Path:
        """Fetch files in order, once it is known that all exist and fit."""
        self._require(names)
        with _explained(self.repo), ThreadPoolExecutor(8) as pool:
            nbytes = sum(pool.map(self._missing_nbytes, names))
            cache = _cache_folder()
            free_nbytes = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
        if nbytes:
            if nbytes + SPARE_DISK_NBYTES > free_nbytes:
                raise ModelError(
                    f"{self.repo} needs {format_size(nbytes + SPARE_DISK_NBYTES)} of disk, but {cache} has "
                    f"{format_size(free_nbytes)} free. Make room, or set HF_HUB_CACHE to a larger disk."
                )
            logger.warning("Downloading %s of %s to %s.", format_size(nbytes), self.repo, cache)
        return [self.download(name) for name in names][-1]

    def opener(self, root: Path, names: Sequence[str]) -> Opener:
        """Opens those files, as if they lay in `root`. The start of each is fetched now, all at once."""
        self._require(names)
        with ThreadPoolExecutor(16) as pool:
            files = dict(zip((root / name for name in names), pool.map(self._open, names), strict=True))
        return lambda path: nullcontext(ByteCursor(io.BufferedReader(files[path]), files[path].nbytes, path))

    def _open(self, name: str) -> RemoteFile:
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self.repo, name, revision=self._revision)
        return RemoteFile(url, lambda: _explained(self.repo))

    def _require(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.names:
                raise ModelError(f"{self.repo} lacks its file {name}. Use another copy of the model.")

    def _missing_nbytes(self, name: str) -> int:
        file = self._api.hf_hub_download(self.repo, name, revision=self._revision, dry_run=True)
        return (file.file_size or 0) if file.will_download else 0


@contextmanager
def _explained(repo: str, preface: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's transport, and so its errors, differ between its versions
        raise ModelError(preface + _explain(repo, error)) from error


def _explain(repo: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # the client's wrapper for any failed request
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is a gated model. Accept its terms at {constants.ENDPOINT}/{repo}, then {_LOG_IN}."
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
        return f"The hub answered {status} when asked for {repo}. Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} is not completely in the cache, and HF_HUB_OFFLINE is set. Unset it to download."
    if isinstance(error, errors.HFValidationError):
        return f"{repo} is not a valid hub id either. Check the spelling."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return (
            f"{repo} cannot be saved in {_cache_folder()}: {error.strerror}. "
            "Put that right, or set HF_HUB_CACHE to another folder."
        )
    return (
        f"{repo} is not completely in the cache, and cannot be fetched from {constants.ENDPOINT} "
        f"({str(error) or type(error).__name__}). Check the network and try again: finished files are kept."
    )
