"""`--draft`: opening what it names, and making the drafter that uses that."""

import os
from dataclasses import dataclass, replace

from offload.checkpoint import Checkpoint, describe_checkpoint, open_checkpoint
from offload.engine.drafting.block import BlockDrafter
from offload.engine.drafting.drafter import Drafter
from offload.engine.drafting.model import ModelDrafter, SameVocabulary, Vocabulary
from offload.engine.drafting.sidecar import SidecarDrafter
from offload.engine.drafting.speculator import Speculator
from offload.engine.drafting.translation import Translation
from offload.engine.runner import Runner
from offload.spec.model import ModelSpec
from offload.startup.lineup import SELF_COMPRESSION, Lineup, check_copy, open_draft
from offload.startup.packing import open_compressed
from offload.startup.settings import DRAFTS, Settings
from offload.text import Tokenizer, load_tokenizer
from offload.text.vocabulary import Speller, same_vocabulary


@dataclass(frozen=True)
class Drafting:
    lineup: Lineup
    vocab_size: int  # of the model's tokenizer
    vocabulary: Vocabulary | None = None  # of a draft model

    def speculator(self, runner: Runner, draft_runner: Runner | None) -> Speculator | None:
        if self.lineup.method == "none":
            return None
        drafter: Drafter | None = None
        if draft_runner and self.vocabulary:
            drafter = ModelDrafter(draft_runner, self.vocabulary)
        elif self.lineup.method == "dflash":
            drafter = BlockDrafter(runner, self.vocab_size)
        elif runner.plan.spec.sidecar:
            drafter = SidecarDrafter(runner, self.vocab_size)
        return Speculator(runner, drafter)


def check_draft(model: str | os.PathLike[str], settings: Settings) -> None:
    """By headers, before anything large is downloaded or packed."""
    if settings.draft == "self":
        check_copy(describe_checkpoint(model).spec(), settings)
    elif settings.draft == "mtp":
        Lineup.of(checkpoint := describe_checkpoint(model), checkpoint.spec(), settings)
    elif settings.draft not in DRAFTS:
        open_draft(settings.draft, describe_checkpoint)


def open_drafting(
    model: str | os.PathLike[str],
    checkpoint: Checkpoint,
    spec: ModelSpec,
    tokenizer: Tokenizer,
    settings: Settings,
) -> Drafting:
    lineup = Lineup.of(checkpoint, spec, settings)
    if settings.draft == "self":
        copy = open_compressed(model, replace(settings, compression=SELF_COMPRESSION))
        lineup = lineup.with_copy(copy.spec(), copy.manifest)
    elif settings.draft not in DRAFTS:
        lineup = lineup.with_model(draft := open_draft(settings.draft, open_checkpoint))
    if not lineup.draft:
        return Drafting(lineup, tokenizer.vocab_size)
    own = load_tokenizer(draft.path, draft.config if draft.is_gguf else None)
    if same_vocabulary(tokenizer, own):
        vocab_size = min(tokenizer.vocab_size, spec.vocab_size)
        return Drafting(lineup, tokenizer.vocab_size, SameVocabulary(vocab_size, lineup.draft.vocab_size))
    translation = Translation(Speller(tokenizer, spec.vocab_size), Speller(own, lineup.draft.vocab_size))
    return Drafting(replace(lineup, translated=True), tokenizer.vocab_size, translation)
