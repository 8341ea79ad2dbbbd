"""Removes downloads from the Hugging Face cache. Whatever a link there leads to outside the cache stays."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
from huggingface_hub import DeleteCacheStrategy

from offload.checkpoint import layout
from offload.checkpoint.remote import cache_folder, locks_folder, repo_folder
from offload.checkpoint.stores import Scan, etag_of, file_nbytes, snapshot_of
from offload.errors import ModelError, OffloadError, UsageError, cause_of, without_warnings

_REMEDY = "Check its permissions, and that nothing has it open."


class Removal(NamedTuple):
    folder: Path  # the repository's
    is_whole_repo: bool
    entries: frozenset[Path]  # in its snapshots: links to blobs, or files where the system has no links
    blobs: frozenset[Path]  # with their unfinished parts

    @property
    def nbytes(self) -> int:
        return sum(map(file_nbytes, self.blobs.union(e for e in self.entries if not e.is_symlink())))


def plan_removal(repo: str, quant: str | None) -> Removal | None:
    """Return what removing a repository, or one of its GGUF models, would delete. None means nothing.

    `repo` stands for all its revisions, unless it is `id@REVISION`.
    """
    scan = Scan()
    repo_id, _, revision = repo.partition("@")
    wanted = repo_folder(repo_id).name
    names = [name for name in scan.names_in(cache_folder(), limit=None) if name.lower() == wanted.lower()]
    if not names:
        return None
    folder = cache_folder() / (wanted if wanted in names else names[0])
    if folder.is_symlink():
        raise UsageError(
            f"{folder} is a link to {folder.resolve()}, so it stays. Delete that folder yourself."
        )
    entries = {
        Path(parent, name): Path(parent, name).relative_to(snapshot).as_posix()
        for snapshot in scan.visible(folder / "snapshots")
        if not snapshot.is_symlink()
        for parent, _, files in os.walk(snapshot)
        for name in files
    }
    parts = scan.unfinished_blobs(folder)
    whole = Removal(folder, True, frozenset(entries), frozenset(scan.visible(folder / "blobs", limit=None)))
    if quant is None and not revision:
        return whole
    chosen = entries
    if revision:
        snapshot = snapshot_of(folder, revision)
        chosen = {entry: name for entry, name in entries.items() if entry.is_relative_to(snapshot)}
    present = {*chosen.values(), *filter(None, parts.values())}
    doomed = _files_of(repo, quant, present) if quant else set(chosen.values())
    if not doomed:
        return None
    if revision and revision != snapshot.name:
        _refuse_shared_commit(repo_id, revision, folder)
    removed = {entry for entry, name in chosen.items() if name in doomed}
    kept = [name for entry, name in entries.items() if entry not in removed]
    kept += (name or "" for name in parts.values() if name not in doomed)
    # A draft head came with the models, and goes with the last of them.
    if not kept or (all(map(layout.is_draft_file, kept)) and not any(map(layout.is_draft_file, doomed))):
        return whole
    blobs = set(_blobs_of(removed)) - set(_blobs_of(entries.keys() - removed))
    own_blobs = {blob for blob in whole.blobs if _without_links_above(blob) in blobs}
    own_blobs |= {part for part, name in parts.items() if name in doomed}
    return Removal(folder, False, frozenset(removed), frozenset(own_blobs))


def remove(removal: Removal) -> None:
    """Delete the files, unless another process is downloading one of them."""
    folder = removal.folder
    etags = set(map(etag_of, removal.blobs))
    nothing: frozenset[Path] = frozenset()
    # The library also frees a blob in the store that repositories share, once none of them needs it.
    strategy = DeleteCacheStrategy(
        expected_freed_size=removal.nbytes,
        repos=frozenset([folder]) if removal.is_whole_repo else nothing,
        files=nothing if removal.is_whole_repo else removal.entries,
        blobs=nothing if removal.is_whole_repo else removal.blobs,
        refs=nothing,
        snapshots=nothing,
        cache_dir=cache_folder(),
    )
    try:
        for lock in locks_folder(folder).glob("*.lock"):
            if removal.is_whole_repo or lock.stem in etags:
                # None is kept, since a repository may have more blobs than a process may have open files.
                with filelock.FileLock(lock, blocking=False):
                    pass
        with without_warnings("huggingface_hub"):  # It logs a traceback for what it may not delete.
            strategy.execute()
    except filelock.Timeout:
        raise OffloadError(f"Another process is downloading into {folder}. Stop it, and try again.") from None
    except OSError as error:
        raise OffloadError(f"{error.filename} cannot be deleted: {cause_of(error)}. {_REMEDY}") from error
    if left := next(filter(os.path.lexists, [folder] if removal.is_whole_repo else removal.blobs), None):
        raise OffloadError(f"{left} cannot be deleted. {_REMEDY}")


def _refuse_shared_commit(repo_id: str, revision: str, folder: Path) -> None:
    """Raise if another branch or tag is at the same commit, since it would lose its files too."""
    snapshot = snapshot_of(folder, revision)
    for other in Scan().files_under(folder / "refs"):
        if other != revision and snapshot_of(folder, other) == snapshot:
            raise UsageError(
                f"{repo_id}@{revision} has the same files as its revision {other}, so they stay. "
                f"To remove both, give {repo_id}@{snapshot.name}."
            )


def _files_of(repo: str, quant: str, names: set[str]) -> set[str]:
    """Return the files of the GGUF model that `quant` names exactly. A near match may be another model."""
    firsts = {layout.gguf_parts(name)[0] for name in names}
    models = layout.gguf_named(firsts, quant)
    models = [name for name in models if not layout.may_be_draft(name)] or models
    if len(models) > 1:
        raise ModelError(
            f"{repo} has several {quant} models. Choose one as {repo}:FILE, from: {', '.join(models)}."
        )
    return {part for model in models for part in layout.gguf_parts(model)}


def _blobs_of(entries: set[Path]) -> Iterator[Path]:
    """Follow one link from each entry, since a blob may itself be a link into the shared store."""
    for entry in entries:
        if entry.is_symlink():
            yield _without_links_above(entry.parent / entry.readlink())


def _without_links_above(path: Path) -> Path:
    return path.parent.resolve() / path.name
