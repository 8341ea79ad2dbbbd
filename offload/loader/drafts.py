"""Opens what `--draft` names, and builds the speculator that uses it."""

import os
from dataclasses import dataclass, replace

from offload.checkpoint.local import Checkpoint
from offload.checkpoint.locate import describe_checkpoint, open_checkpoint
from offload.config import EngineConfig
from offload.engine.speculative.cross_tokenizer import CrossTokenizer
from offload.engine.speculative.draft_head import BlockDrafter, HeadDrafter
from offload.engine.speculative.draft_model import ModelDrafter, SameVocabulary, TokenMapper
from offload.engine.speculative.speculator import Speculator
from offload.engine.speculative.tree import Drafter
from offload.engine_args import DRAFTS
from offload.executor.runner import Runner
from offload.layers.model import ModelSpec
from offload.loader.bundle import SELF_COMPRESSION, ModelBundle, check_self_draft, open_draft
from offload.loader.packing import open_compressed
from offload.tokenizer.loading import load_tokenizer
from offload.tokenizer.tokenizer import Tokenizer
from offload.tokenizer.vocabulary import ByteCodec, same_vocabulary


@dataclass(frozen=True)
class DraftSetup:
    bundle: ModelBundle
    vocab_size: int  # the size of the target model's tokenizer
    vocabulary: TokenMapper | None = None  # maps token ids to and from a draft model's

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


def check_draft(model: str | os.PathLike[str], config: EngineConfig) -> None:
    """Refuse an unusable `--draft` from headers alone, before anything large is downloaded or packed."""
    if config.draft == "self":
        check_self_draft(describe_checkpoint(model).spec(), config)
    elif config.draft == "mtp":
        checkpoint = describe_checkpoint(model)
        ModelBundle.of(checkpoint, checkpoint.spec(), config)
    elif config.draft not in DRAFTS:
        open_draft(config.draft, describe_checkpoint)


def open_draft_setup(
    model: str | os.PathLike[str],
    checkpoint: Checkpoint,
    spec: ModelSpec,
    tokenizer: Tokenizer,
    config: EngineConfig,
) -> DraftSetup:
    bundle = ModelBundle.of(checkpoint, spec, config)
    if config.draft == "self":
        copy = open_compressed(model, replace(config, compression=SELF_COMPRESSION))
        bundle = bundle.with_self_draft(copy.spec(), copy.manifest)
    elif config.draft not in DRAFTS:
        draft = open_draft(config.draft, open_checkpoint)
        bundle = bundle.with_draft_model(draft)
    if not bundle.draft:
        return DraftSetup(bundle, tokenizer.vocab_size)
    draft_tokenizer = load_tokenizer(draft.path, draft.config if draft.is_gguf else None)
    if same_vocabulary(tokenizer, draft_tokenizer):
        vocab_size = min(tokenizer.vocab_size, spec.vocab_size)
        return DraftSetup(bundle, tokenizer.vocab_size, SameVocabulary(vocab_size, bundle.draft.vocab_size))
    spellers = ByteCodec(tokenizer, spec.vocab_size), ByteCodec(draft_tokenizer, bundle.draft.vocab_size)
    return DraftSetup(replace(bundle, cross_tokenizer=True), tokenizer.vocab_size, CrossTokenizer(*spellers))
