"""Opens a model together with its way of drafting. A dry run reads their headers and packs nothing."""

import contextlib
import difflib
import functools
import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from offload.checkpoint import layout
from offload.checkpoint.locate import Checkpoint, describe_checkpoint, needs_download, undownloaded_draft
from offload.checkpoint.nearby import name_in_folder, name_words, nearby_models, own_words
from offload.checkpoint.pack_format import Manifest
from offload.checkpoint.parsing import NoRangesError
from offload.checkpoint.reader import FileStamp
from offload.config import EngineConfig
from offload.engine_args import DRAFTS
from offload.errors import ModelError, OffloadError, UsageError
from offload.layers.model import DraftHead, ModelSpec
from offload.loader.packing import PackSize, as_packed, open_compressed
from offload.loader.settings import check_settings
from offload.models.heads import is_draft_head, with_draft_head
from offload.models.mtp import with_mtp
from offload.ops.linear import WeightKind
from offload.pack.recipe import choose_formats

if TYPE_CHECKING:
    from offload.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SELF_COMPRESSION = "q4"
_SELF_HIT_RATE = 0.9
MAX_VOCAB_PADDING = 512  # Embeddings whose sizes differ by more are taken to belong to different tokenizers.


class OpenModel:
    """A checkpoint after `--compress`. Drop it before planning, as GGUF metadata holds a whole vocabulary."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        config: EngineConfig,
        *,
        dry_run: bool,
        with_tokenizer: bool = False,
        described: Checkpoint | None = None,  # for a dry run, the headers if they are read already
    ) -> None:
        self.name = name
        self.dry_run = dry_run
        self._context = config.context
        self._chat_template = config.chat_template
        if dry_run:
            described = described or describe_checkpoint(name, with_tokenizer=with_tokenizer)
            self.checkpoint, self.pack = as_packed(described, config.compression)
        else:
            self.checkpoint, self.pack = as_packed(open_compressed(name, config), None)

    @functools.cached_property
    def spec(self) -> ModelSpec:
        return self.checkpoint.spec().for_context(self._context)

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        from offload.tokenizer.loading import load_tokenizer  # A dry run seldom needs the library.

        checkpoint = self.checkpoint
        metadata = checkpoint.config if checkpoint.is_gguf else None
        return load_tokenizer(checkpoint.path, metadata, self._chat_template)

    def tokenizer_if_readable(self) -> "Tokenizer | None":
        with contextlib.suppress(ModelError):  # A dry run downloads no tokenizer files.
            return self.tokenizer
        return None

    def control_token(self, token_id: int) -> bytes | None:
        """Return a control token's spelling, or None if it is unknown. A GGUF file's header has it."""
        if isinstance(tokens := self.checkpoint.config.get("tokenizer.ggml.tokens"), list):
            return "".join(tokens[token_id : token_id + 1]).encode()
        tokenizer = None if self.checkpoint.is_gguf else self.tokenizer_if_readable()
        return tokenizer.token_to_piece(token_id) if tokenizer else None


@dataclass(frozen=True)
class ModelBundle:
    """A model and its drafter, as the planner and the reader need to know them."""

    method: Literal["none", "ngram", "mtp", "self", "dflash", "model"]
    spec: ModelSpec  # including the draft head, if there is one
    packs: tuple[PackSize | None, ...]  # one for each checkpoint, and None if it is not a pack
    manifests: tuple[Manifest | None, ...]  # the same
    stamps: Mapping[Path, FileStamp]  # for the files that are not in packs
    num_tensors: int  # in all the checkpoints
    draft: ModelSpec | None = None  # a draft model, which gets its own runner
    cross_tokenizer: bool = False  # whether the draft model has another tokenizer
    fallback: "ModelBundle | None" = None  # used if a drafter that nobody asked for does not fit
    draft_name: str = ""  # if the drafter has files of its own
    is_found: bool = False  # whether `auto` found those on this machine

    @property
    def specs(self) -> tuple[ModelSpec, ...]:
        return (self.spec, self.draft) if self.draft else (self.spec,)

    @property
    def weight_kinds(self) -> list[WeightKind]:
        return list(dict.fromkeys(kind for spec in self.specs for kind in spec.kinds))

    @property
    def draft_title(self) -> str:
        if self.draft_name:
            return f"{self.draft_name} across tokenizers" if self.cross_tokenizer else self.draft_name
        titles = {
            "ngram": "n-grams",
            "mtp": "the model's prediction head",
            "self": "a 4-bit copy of the model",
        }
        return titles[self.method]


def open_bundle(model: OpenModel, config: EngineConfig) -> tuple[ModelBundle, OpenModel | None]:
    """Return the model with the drafter that `--draft` names, and the draft's checkpoint if it has one."""
    check_settings(model.spec, config)
    bundle = _without_drafter(model)
    if config.draft == "none":
        return replace(bundle, method="none"), None
    if config.draft == "ngram":
        return bundle, None
    if config.draft in ("auto", "mtp"):
        return _with_prediction_head(bundle, model, config), None

    if config.draft == "self":
        draft = OpenModel(model.name, replace(config, compression=_SELF_COMPRESSION), dry_run=model.dry_run)
        head = DraftHead(draft.spec, _SELF_HIT_RATE, shares_cache=True)
        bundle = replace(bundle, method="self", spec=replace(model.spec, draft_head=head))
        return _with_files_of(draft, bundle), draft
    draft = _open_draft(config, dry_run=model.dry_run)
    bundle = with_draft(bundle, draft, config.draft)
    return replace(bundle, cross_tokenizer=bool(bundle.draft) and _tokenizers_differ(model, draft)), draft


def _without_drafter(model: OpenModel) -> ModelBundle:
    checkpoint = model.checkpoint
    manifests = (checkpoint.manifest,)
    return ModelBundle(
        "ngram", model.spec, (model.pack,), manifests, checkpoint.stamps, len(checkpoint.tensors)
    )


def with_draft(bundle: ModelBundle, draft: OpenModel, name: str) -> ModelBundle:
    """Add a DFlash draft, a separate prediction head or a draft model to a bundle that has no drafter."""
    config, tensors = draft.checkpoint.config, draft.checkpoint.tensors
    if is_draft_head(config, tensors):
        method, spec = with_draft_head(bundle.spec, config, tensors)
        bundle = replace(bundle, method=method, spec=spec)
    else:
        bundle = replace(bundle, method="model", draft=draft.spec)
    return _with_files_of(draft, replace(bundle, draft_name=name))


def _with_files_of(draft: OpenModel, bundle: ModelBundle) -> ModelBundle:
    manifests = *bundle.manifests, draft.checkpoint.manifest
    stamps = {**draft.checkpoint.stamps, **bundle.stamps}
    packs = *bundle.packs, draft.pack
    num_tensors = bundle.num_tensors + len(draft.checkpoint.tensors)
    return replace(bundle, packs=packs, manifests=manifests, stamps=stamps, num_tensors=num_tensors)


def check_download(name: str | os.PathLike[str], config: EngineConfig) -> None:
    """Refuse a model or draft that is on the hub, if it would be refused once its weights were downloaded.

    Both are opened as for a run, but from their remote headers and their small files.
    """
    config = replace(config, compression=None)
    has_draft = config.draft not in DRAFTS
    if not (needs_download(name) or (has_draft and needs_download(config.draft))):
        return
    with contextlib.suppress(NoRangesError):  # Then only the download can show what the files hold.
        model = OpenModel(name, config, dry_run=True, with_tokenizer=True)
        check_settings(model.spec, config)
        with_tokenizers = [model]
        if has_draft:
            draft = _open_draft(config, dry_run=True, with_tokenizer=True)
            if with_draft(_without_drafter(model), draft, config.draft).draft:
                with_tokenizers.append(draft)
        for each in with_tokenizers:
            _ = each.tokenizer


def check_draft(model: str | os.PathLike[str], config: EngineConfig) -> None:
    """Refuse an unusable `--draft` from headers alone, before anything large is downloaded or packed."""
    if config.draft == "self":
        _check_self_draft(describe_checkpoint(model).spec(), config)
    elif config.draft == "mtp":
        open_bundle(OpenModel(model, replace(config, compression=None), dry_run=True), config)
    elif config.draft not in DRAFTS:
        _open_draft(config, dry_run=True)


def _with_prediction_head(bundle: ModelBundle, model: OpenModel, config: EngineConfig) -> ModelBundle:
    required = config.draft == "mtp"
    checkpoint = model.checkpoint
    try:
        spec = with_mtp(model.spec, checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf)
    except ModelError as error:
        if required:
            raise
        logger.warning("The model's prediction head cannot be used, so n-grams draft alone. %s", str(error))
        return bundle
    if spec:
        return replace(bundle, method="mtp", spec=spec, fallback=None if required else bundle)
    return _with_separate_head(bundle, model, config) if required else bundle


def _with_separate_head(bundle: ModelBundle, model: OpenModel, config: EngineConfig) -> ModelBundle:
    """Add the fitting prediction head whose file's name is most like the model's own."""
    words = own_words(model.name)
    found = (each for each in nearby_models(model.name) if layout.may_be_draft(name_in_folder(each.path)))
    heads: list[tuple[str | Path, str]] = [(each.path, each.title) for each in found]
    heads.sort(key=lambda head: -len(name_words(head[1]) & words))
    if coming := undownloaded_draft(model.name):
        heads.insert(0, (coming, coming))
    for location, name in heads:
        with contextlib.suppress(OffloadError):
            draft = OpenModel(location, replace(config, compression=None), dry_run=True)
            if (headed := with_draft(bundle, draft, name)).method == "mtp":
                return headed
    raise UsageError(
        "--draft mtp drafts with the model's own prediction head, but these weights have none, and no "
        "mtp- file for them was found. Give --draft that file, a smaller model, self or ngram."
    )


def _open_draft(config: EngineConfig, *, dry_run: bool, with_tokenizer: bool = False) -> OpenModel:
    """Open a draft model, unless its name looks like a misspelling of a method such as `ngram`."""
    name = config.draft
    if re.fullmatch(r"[\w-]{1,20}", name) and not Path(name).exists():
        word = "none" if name.lower() in ("0", "false", "off") else name.lower()
        if close := difflib.get_close_matches(word, DRAFTS, 1):
            raise UsageError(f"There is no --draft {name}. Did you mean {close[0]}?")
    try:
        plain = replace(config, compression=None)
        return OpenModel(name, plain, dry_run=dry_run, with_tokenizer=with_tokenizer)
    except NoRangesError:
        raise
    except ModelError as error:
        raise ModelError(f"--draft takes {', '.join(DRAFTS)} or a model. {error}") from error


def _tokenizers_differ(model: OpenModel, draft: OpenModel) -> bool:
    from offload.tokenizer.vocabulary import same_vocabulary

    try:
        return not same_vocabulary(model.tokenizer, draft.tokenizer)
    except ModelError as error:
        if not model.dry_run:
            raise
        # A dry run downloads no tokenizer files, so a model on the hub may have none here.
        logger.warning("Tokenizers are compared by their sizes alone, as one cannot be read. %s", str(error))
        return abs(model.spec.vocab_size - draft.spec.vocab_size) > MAX_VOCAB_PADDING


def _check_self_draft(source: ModelSpec, config: EngineConfig) -> None:
    """Refuse `--draft self` if a 4-bit copy would be no smaller. Weights are never quantized twice."""
    counted = [(linear.weight, 1) for unit in source.units for linear in unit.linears]
    for moe in source.moe_layers:
        counted += ((linear.weight, moe.routing.num_experts) for linear in moe.experts.linears)
    sizes = [(count * math.prod(weight.shape), weight.format.block_size > 1) for weight, count in counted]
    if config.compression == _SELF_COMPRESSION:
        reason = f"with --compress {_SELF_COMPRESSION} it has 4 bits or fewer already"
    elif 2 * sum(size for size, quantized in sizes if quantized) > sum(size for size, _ in sizes):
        reason = "its weights are quantized already"
    elif not choose_formats(source, _SELF_COMPRESSION):
        reason = "its weights suit no block format"
    else:
        return
    raise UsageError(
        f"--draft self drafts with a 4-bit copy of the model, but {reason}. "
        "Give --draft a smaller model, or ngram."
    )
