"""`--draft`: what it adds to the model, and the drafter that uses that."""

import difflib
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from offload.checkpoint import Checkpoint, open_checkpoint
from offload.checkpoint.manifest import Manifest
from offload.engine.drafting.drafter import Drafter
from offload.engine.drafting.model import ModelDrafter, SameVocabulary
from offload.engine.drafting.sidecar import SidecarDrafter
from offload.engine.drafting.speculator import Speculator
from offload.engine.runner import Runner
from offload.errors import UsageError
from offload.spec.families import build_spec
from offload.spec.model import ModelSpec, Sidecar
from offload.startup.packing import open_compressed
from offload.startup.settings import DRAFTS, Settings
from offload.text import Tokenizer, load_tokenizer
from offload.text.vocabulary import same_vocabulary

logger = logging.getLogger(__name__)

_SELF_COMPRESSION, _SELF_HIT_RATE = "q4", 0.9


@dataclass(frozen=True)
class Lineup:
    """The model, and what drafts for it."""

    spec: ModelSpec  # with its sidecar, if it has one
    manifests: tuple[Manifest | None, ...]  # of the packs that they lie in
    draft: ModelSpec | None = None  # a model with its own runner
    draft_tokenizer: Tokenizer | None = None  # if that is not the model's

    @property
    def specs(self) -> tuple[ModelSpec, ...]:
        return (self.spec, self.draft) if self.draft else (self.spec,)


def check_draft(settings: Settings) -> None:
    """Before anything large is downloaded."""
    draft = settings.draft
    if draft in DRAFTS or not re.fullmatch(r"[\w-]+", draft) or Path(draft).exists():
        return
    if close := difflib.get_close_matches(draft.lower(), DRAFTS, 1):
        raise UsageError(f"There is no --draft {draft}. Did you mean {close[0]}?")


def open_lineup(
    model: str | os.PathLike[str],
    checkpoint: Checkpoint,
    spec: ModelSpec,
    tokenizer: Tokenizer,
    settings: Settings,
) -> Lineup:
    if settings.draft == "self":
        copy = open_compressed(model, replace(settings, compression=_SELF_COMPRESSION))
        if copy.path == checkpoint.path:
            raise UsageError(
                "--draft self drafts with a 4-bit copy of the model, but this one has 4 bits or fewer "
                "already. Give --draft a smaller model, or ngram."
            )
        sidecar = Sidecar(_spec_of(copy), _SELF_HIT_RATE, shares_cache=True)
        return Lineup(replace(spec, sidecar=sidecar), (checkpoint.manifest, copy.manifest))
    if settings.draft in DRAFTS:
        return Lineup(spec, (checkpoint.manifest,))
    draft = open_checkpoint(settings.draft)
    draft_spec, own = _spec_of(draft), load_tokenizer(draft.path, draft.config if draft.is_gguf else None)
    manifests = checkpoint.manifest, draft.manifest
    return Lineup(spec, manifests, draft_spec, None if same_vocabulary(tokenizer, own) else own)


def open_speculator(
    runner: Runner, draft_runner: Runner | None, lineup: Lineup, tokenizer: Tokenizer, settings: Settings
) -> Speculator | None:
    if settings.draft == "none":
        return None
    drafter: Drafter | None = None
    if draft_runner:
        drafter = ModelDrafter(
            draft_runner, SameVocabulary(tokenizer.vocab_size, draft_runner.plan.spec.vocab_size)
        )
    elif runner.plan.spec.sidecar:
        drafter = SidecarDrafter(runner, tokenizer.vocab_size)
    return Speculator(runner, drafter)


def _spec_of(checkpoint: Checkpoint) -> ModelSpec:
    return build_spec(checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf)
