"""`--draft`: opening what it names, and making the drafter that uses that."""

import os
from dataclasses import dataclass, replace

from offload.checkpoint.local import Checkpoint
from offload.checkpoint.locate import describe_checkpoint, open_checkpoint
from offload.config import DRAFTS, EngineConfig
from offload.engine.speculative.cross_tokenizer import CrossTokenizer
from offload.engine.speculative.draft_head import BlockDrafter, HeadDrafter
from offload.engine.speculative.draft_model import ModelDrafter, SameVocabulary, Vocabulary
from offload.engine.speculative.speculator import Speculator
from offload.engine.speculative.tree import Drafter
from offload.executor.runner import Runner
from offload.layers.model import ModelSpec
from offload.loader.bundle import SELF_COMPRESSION, ModelBundle, check_copy, open_draft
from offload.loader.packing import open_compressed
from offload.tokenizer.loading import load_tokenizer
from offload.tokenizer.tokenizer import Tokenizer
from offload.tokenizer.vocabulary import Speller, same_vocabulary


@dataclass(frozen=True)
class Drafting:
    bundle: ModelBundle
    vocab_size: int  # of the model's tokenizer
    vocabulary: Vocabulary | None = None  # of a draft model

    def speculator(self, runner: Runner, draft_runner: Runner | None) -> Speculator | None:
        if self.bundle.method == "none":
            return None
        drafter: Drafter | None = None
        if draft_runner and self.vocabulary:
            drafter = ModelDrafter(draft_runner, self.vocabulary)
        elif self.bundle.method == "dflash":
            drafter = BlockDrafter(runner, self.vocab_size)
        elif runner.plan.spec.draft_head:
            drafter = HeadDrafter(runner, self.vocab_size)
        return Speculator(runner, drafter)


def check_draft(model: str | os.PathLike[str], settings: EngineConfig) -> None:
    """By headers, before anything large is downloaded or packed."""
    if settings.draft == "self":
        check_copy(describe_checkpoint(model).spec(), settings)
    elif settings.draft == "mtp":
        ModelBundle.of(checkpoint := describe_checkpoint(model), checkpoint.spec(), settings)
    elif settings.draft not in DRAFTS:
        open_draft(settings.draft, describe_checkpoint)


def open_drafting(
    model: str | os.PathLike[str],
    checkpoint: Checkpoint,
    spec: ModelSpec,
    tokenizer: Tokenizer,
    settings: EngineConfig,
) -> Drafting:
    bundle = ModelBundle.of(checkpoint, spec, settings)
    if settings.draft == "self":
        copy = open_compressed(model, replace(settings, compression=SELF_COMPRESSION))
        bundle = bundle.with_copy(copy.spec(), copy.manifest)
    elif settings.draft not in DRAFTS:
        bundle = bundle.with_model(draft := open_draft(settings.draft, open_checkpoint))
    if not bundle.draft:
        return Drafting(bundle, tokenizer.vocab_size)
    own = load_tokenizer(draft.path, draft.config if draft.is_gguf else None)
    if same_vocabulary(tokenizer, own):
        vocab_size = min(tokenizer.vocab_size, spec.vocab_size)
        return Drafting(bundle, tokenizer.vocab_size, SameVocabulary(vocab_size, bundle.draft.vocab_size))
    translation = CrossTokenizer(Speller(tokenizer, spec.vocab_size), Speller(own, bundle.draft.vocab_size))
    return Drafting(replace(bundle, translated=True), tokenizer.vocab_size, translation)
