"""Downloading a model from the Hugging Face hub into its cache, and only the files that are needed."""

import functools
import logging
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from offload import system
from offload.cache_records import load_record, save_record
from offload.checkpoint import layout
from offload.checkpoint.download import HubFile, remove_outdated_partials
from offload.checkpoint.hub_urls import DEFAULT_REVISION, split_revision
from offload.checkpoint.locate import (
    Checkpoint,
    Opener,
    adapter_error,
    is_head_file,
    mistral_layout_error,
    open_gguf,
    open_pack,
    open_path,
    read_weights,
)
from offload.checkpoint.pack_format import Manifest
from offload.checkpoint.parsing import (
    NoRangesError,
    QuantNeededError,
    SharedArrays,
    read_json,
    read_optional_json,
)
from offload.checkpoint.remote import (
    HubError,
    cache_folder,
    open_remote_files,
    repo_folder,
    timeout_s,
    translate_errors,
)
from offload.errors import ModelError, OffloadError
from offload.models.heads import is_draft_head, with_draft_head
from offload.models.registry import hf_architecture
from offload.sizes import disk_shortage, format_size

logger = logging.getLogger(__name__)

_MAX_DRAFTS_READ = 8
_MAX_EARLIER_COMMITS = 32
_COMMIT = re.compile(r"[0-9a-f]{40}")


class Pulled(NamedTuple):
    path: Path
    fetched_nbytes: int
    earlier_path: Path | None  # where the model was before, if it was completely cached


def fetch(repo: str, quant: str | None) -> Path:
    """Download a model, and return its folder in the cache or, with `quant`, its GGUF file.

    A model that is completely cached is used as it is, without asking the hub for a newer revision.
    """
    return find_cached(repo, quant) or _download(HubRepo(repo), quant)


def pull(repo: str, quant: str | None) -> Pulled:
    """Download a model as `fetch` does, or bring a cached one up to the hub's revision."""
    cached = find_cached(repo, quant)
    remote = HubRepo(repo, is_cached=cached is not None)
    path = _download(remote, quant)
    return Pulled(path, remote.fetched_nbytes, cached)


def _download(remote: "HubRepo", quant: str | None) -> Path:
    path = remote.snapshot
    if quant is not None:
        name = _select_gguf(remote, quant)
        parts = layout.gguf_parts(name)
        # The draft comes first, since a model whose own files are cached is taken to be complete.
        if draft := _own_draft(remote, name):
            remote.download_draft(layout.gguf_parts(draft), before=parts)
        remote.download_all(parts)
        if name not in layout.gguf_named(remote.names, quant):
            save_record(_choice_key(remote.repo, remote.snapshot, quant), name)
        path /= name
    elif layout.MANIFEST in remote.names:
        remote.download_all(list(Manifest.read(remote.download(layout.MANIFEST)).files))
    else:
        snapshot, weights = _fetch_config(remote)
        remote.download_all([*_small_files(remote.names), *_weight_files(snapshot, weights)])
    remote.update_ref()
    return path


def describe(repo: str, quant: str | None, *, with_tokenizer: bool) -> Checkpoint:
    """Read a model's headers without downloading its weights. The tensors' paths need not exist."""
    if cached := find_cached(repo, quant):
        return open_path(cached)
    remote = HubRepo(repo)
    if quant is not None:
        return _describe_gguf(remote, _select_gguf(remote, quant))
    if layout.MANIFEST in remote.names:
        snapshot = remote.download(layout.MANIFEST)
        manifest = Manifest.read(snapshot)
        remote.download_all(manifest.settings)
        return open_pack(snapshot, remote.opener(snapshot, manifest.weights))
    snapshot, weights = _fetch_config(remote)
    tensors = read_weights(snapshot / weights, remote.opener(snapshot, _weight_files(snapshot, weights)))
    if with_tokenizer:
        for name in _small_files(remote.names):
            remote.download(name)
    config = read_json(snapshot / layout.CONFIG)
    generation = read_optional_json(snapshot / layout.GENERATION_CONFIG)
    return Checkpoint(snapshot, is_gguf=False, config=config, generation_config=generation, tensors=tensors)


def coming_draft(repo: str, quant: str | None) -> str | None:
    """Return the `id:FILE` of the draft that `fetch` would download with this model."""
    if quant is None or find_cached(repo, quant):
        return None
    remote = HubRepo(repo)
    draft = _own_draft(remote, _select_gguf(remote, quant))
    return draft and f"{repo}:{draft}"


class HubRepo:
    """A repository on the hub, at the commit that its revision had when it was listed."""

    def __init__(self, repo: str, *, is_cached: bool = False) -> None:
        from huggingface_hub import HfApi  # slow to import, and not needed for a cached model

        self.repo = repo
        self.fetched_nbytes = 0
        self._id, self._revision = split_revision(repo)
        # Until the hub has answered, the id could equally be a mistyped relative path.
        preface = "" if is_cached else f"No such path exists: {repo}. "
        with translate_errors(repo, preface, is_cached=is_cached):
            revision = None if self._revision == DEFAULT_REVISION else self._revision
            info = HfApi(library_name="offload").model_info(self._id, revision=revision, timeout=timeout_s())
        self._commit = info.sha or ""
        if not _COMMIT.fullmatch(self._commit):
            raise HubError(f"The hub did not say which commit {repo} is at. Check any proxy or mirror.")
        self.names = {file.rfilename for file in info.siblings or ()}
        self.snapshot = repo_folder(self._id) / "snapshots" / self._commit
        self._file = functools.cache(functools.partial(HubFile, self._id, self._commit))

    def download(self, name: str) -> Path:
        """Fetch one file unless it is cached, and return the snapshot's folder."""
        with translate_errors(self.repo):
            file = self._file(name)
            self.fetched_nbytes += file.missing_nbytes()
            file.fetch()
        if not _read_ref(self.repo):
            self.update_ref()
        return self.snapshot

    def update_ref(self) -> None:
        """Point the revision at this snapshot. An update does so last, so the old copy runs until then."""
        earlier = _read_ref(self.repo)
        if earlier == self._commit:
            return
        if earlier:
            save_record(_history_key(self.repo), _known_commits(self.repo)[:_MAX_EARLIER_COMMITS])
        root = repo_folder(self._id)
        ref, temporary = root / "refs" / self._revision, root / system.unique_name()
        with translate_errors(self.repo):
            ref.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary.write_text(self._commit, "ascii")
                temporary.replace(ref)
            finally:
                temporary.unlink(missing_ok=True)

    def download_all(self, names: Sequence[str]) -> None:
        """Check that the files exist and fit on the disk, and fetch them in order."""
        nbytes, shortage = self._needs(names)
        if nbytes:
            if shortage:
                raise ModelError(
                    f"{self.repo} needs {shortage}. Make room, or set HF_HUB_CACHE to a larger disk."
                )
            kept_nbytes = sum(self._file(name).kept_nbytes() for name in names)
            resuming = f", resuming after {format_size(kept_nbytes)}" if kept_nbytes else ""
            size = format_size(nbytes)
            logger.warning("Downloading %s of %s to %s%s.", size, self.repo, cache_folder(), resuming)
        for name in names:
            self.download(name)

    def download_draft(self, names: Sequence[str], before: Sequence[str]) -> None:
        """Fetch the files of a draft, if those of its model, `before`, will still fit."""
        try:
            if not self._needs([*names, *before])[1]:
                self.download_all(names)
        except ModelError as error:
            _warn_of_lost_draft(self.repo, names[0], error)

    def opener(self, root: Path, names: Sequence[str], shared: SharedArrays | None = None) -> Opener:
        """Return an `Opener` that finds these files under `root`. Their first bytes are prefetched."""
        self._require(names)
        files = open_remote_files(self._id, names, self._commit)
        by_path = {root / name: file for name, file in zip(names, files, strict=True)}
        return lambda path: nullcontext(by_path[path].cursor(path, shared))

    def _require(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.names:
                raise ModelError(f"{self.repo} lacks its file {name}. Use another copy of the model.")

    def _needs(self, names: Sequence[str]) -> tuple[int, str | None]:
        """Return the bytes that are not cached, and what the disk lacks for them, if anything."""
        self._require(names)
        files = list(map(self._file, names))
        with translate_errors(self.repo), ThreadPoolExecutor(8) as pool:
            nbytes = sum(pool.map(HubFile.missing_nbytes, files))
            # Bytes that can no longer be resumed may be taking the room that is needed.
            if self._revision == DEFAULT_REVISION:  # An older revision cannot tell what is outdated.
                remove_outdated_partials(self._id, files, self.names)
            return nbytes, disk_shortage(cache_folder(), nbytes)


def find_cached(repo: str, quant: str | None) -> Path | None:
    """Return the model's path if it is completely cached, at the newest commit that has it."""
    snapshots = repo_folder(split_revision(repo)[0]) / "snapshots"
    found = (_find_in(snapshots / commit, repo, quant) for commit in _known_commits(repo))
    return next(filter(None, found), None)


def _read_ref(repo: str) -> str | None:
    """Return the commit that the cache has for the repository's revision."""
    repo_id, revision = split_revision(repo)
    if _COMMIT.fullmatch(revision):
        return revision
    try:
        return (repo_folder(repo_id) / "refs" / revision).read_text("ascii").strip()
    except (OSError, ValueError):
        return None


def _known_commits(repo: str) -> list[str]:
    """Return the revision's commit, and then its earlier ones, which may hold other quantizations."""
    commit = _read_ref(repo)
    return list(dict.fromkeys([commit, *(load_record(_history_key(repo)) or ())])) if commit else []


def _history_key(repo: str) -> object:
    return "earlier commits", str(cache_folder()), repo


def _find_in(snapshot: Path, repo: str, quant: str | None) -> Path | None:
    """Look at names alone, since files appear in a snapshot whole and optional ones are fetched first."""
    try:
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    except (OSError, ValueError):
        return None
    if quant is not None:
        chosen = load_record(_choice_key(repo, snapshot, quant))
        models = [chosen] if isinstance(chosen, str) else layout.gguf_named(names, quant)
        models = _without_heads(models, quant, lambda name: open_gguf(snapshot / name))
        is_whole = len(models) == 1 and names.issuperset(layout.gguf_parts(models[0]))
        return snapshot / models[0] if is_whole else None
    if layout.MANIFEST in names:
        return snapshot if names.issuperset(Manifest.read(snapshot).files) else None
    weights = layout.best_weights(names)
    if not weights or layout.CONFIG not in names:
        return None
    # A draft head needs no tokenizer of its own.
    if not layout.tokenizer_files(names) and not is_draft_head(read_json(snapshot / layout.CONFIG), {}):
        return None
    return snapshot if names.issuperset(_weight_files(snapshot, weights)) else None


def _weight_files(snapshot: Path, weights: str) -> list[str]:
    return list(layout.read_index(snapshot / weights)) if weights.endswith(layout.INDEX_SUFFIX) else [weights]


def _small_files(names: Collection[str]) -> list[str]:
    # An adapter's config is fetched so that opening the model can say that the adapter is not applied.
    optional = (*layout.SETTINGS, layout.TOOL_TEMPLATE, layout.ADAPTER_CONFIG)
    return [*(name for name in optional if name in names), *layout.tokenizer_files(names)]


def _choice_key(repo: str, snapshot: Path, quant: str) -> object:
    """Return the key that remembers an inexact match. The cache cannot show that there is no exact one."""
    return "quant", repo, snapshot.name, quant.upper()


def _without_heads(names: Sequence[str], quant: str, open_named: Callable[[str], Checkpoint]) -> list[str]:
    """Leave out the draft heads, unless one was asked for by its file's name."""
    return [name for name in names if name.upper() == quant.upper() or not is_head_file(name, open_named)]


def _describe_gguf(remote: HubRepo, name: str) -> Checkpoint:
    root = cache_folder() / remote.repo
    return open_gguf(root / name, remote.opener(root, layout.gguf_parts(name)))


def _own_draft(remote: HubRepo, model: str) -> str | None:
    """Return the repository's best draft head for one of its GGUF models, of those whose headers fit it."""
    spec = functools.cache(lambda: _describe_gguf(remote, model).spec())
    names = [] if layout.is_draft_file(model) else layout.drafts_for(model, remote.names)
    has_warned = False
    for name in names[:_MAX_DRAFTS_READ]:
        try:
            draft = _describe_gguf(remote, name)
            if is_draft_head(draft.config, draft.tensors):  # A whole model may have such a name too.
                with_draft_head(spec(), draft.config, draft.tensors)
                return name
        except (HubError, NoRangesError) as error:
            if not has_warned:
                _warn_of_lost_draft(remote.repo, name, error)
            has_warned = True
        except OffloadError:
            continue  # It is damaged, or for another model.
    return None


def _warn_of_lost_draft(repo: str, name: str, error: ModelError) -> None:
    """Say how to get the draft, since no later run asks the hub for it."""
    logger.warning(
        "Going on without %s. %s To add it later, give --draft %s:%s.", name, str(error), repo, name
    )


def _quant_choices(remote: HubRepo) -> str:
    models = layout.gguf_models(remote.names)
    models = [name for name in models if not layout.may_be_draft(name)] or models
    return ", ".join(sorted(set(map(layout.quant_of, models))))


def _fetch_config(remote: HubRepo) -> tuple[Path, str]:
    """Download the config and any shard index. Return the snapshot, and the name of its weights or index."""
    repo = remote.repo
    weights = layout.best_weights(remote.names)
    if weights is None or layout.CONFIG not in remote.names:
        if choices := _quant_choices(remote):
            raise QuantNeededError(
                f"{repo} holds GGUF files, which `offload plan {repo}` compares. "
                f"Choose one as {repo}:QUANT, from: {choices}.",
                repo,
            )
        if layout.ADAPTER_CONFIG in remote.names:
            raise adapter_error(repo)
        if layout.MISTRAL_CONFIG in remote.names:
            raise mistral_layout_error(repo)
        lacks = layout.CONFIG if weights else "safetensors, PyTorch or GGUF weights"
        raise ModelError(f"{repo} has no {lacks}. Give the id of a whole model, not of an adapter or export.")
    snapshot = remote.download(layout.CONFIG)
    config = read_json(snapshot / layout.CONFIG)
    if not is_draft_head(config, {}):
        hf_architecture(config)  # Refusing it here saves reading the header of every shard.
    if weights.endswith(layout.INDEX_SUFFIX):
        remote.download(weights)
    return snapshot, weights


def _select_gguf(remote: HubRepo, quant: str) -> str:
    repo = remote.repo
    describe_named = functools.partial(_describe_gguf, remote)
    models = _without_heads(layout.gguf_named(remote.names, quant), quant, describe_named)
    models = models or _without_heads(layout.gguf_mentioning(remote.names, quant), quant, describe_named)
    if len(models) == 1:
        return models[0]
    if models:
        raise ModelError(
            f"{repo} has several {quant} models. Choose one as {repo}:FILE, from: {', '.join(models)}."
        )
    if choices := _quant_choices(remote):
        raise ModelError(f"{repo} has no {quant} model. Choose one as {repo}:QUANT, from: {choices}.")
    raise ModelError(f"{repo} has no GGUF files. Leave out ':{quant}', or give the id of a GGUF repository.")
