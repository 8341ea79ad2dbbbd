"""A model together with its way of drafting, as far as the checkpoints' headers tell."""

import difflib
import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from offload.checkpoint.local import Checkpoint
from offload.checkpoint.pack_format import Manifest
from offload.checkpoint.raw_reader import FileStamp
from offload.config import EngineConfig
from offload.engine_args import DRAFTS
from offload.errors import ModelError, UsageError
from offload.layers.model import DraftHead, ModelSpec
from offload.models.dflash import is_dflash, with_dflash
from offload.models.mtp import with_mtp
from offload.ops.linear import WeightKind
from offload.pack.contents import choose_formats

logger = logging.getLogger(__name__)

SELF_COMPRESSION = "q4"
_SELF_HIT_RATE = 0.9

Method = Literal["none", "ngram", "mtp", "self", "dflash", "model"]


@dataclass(frozen=True)
class ModelBundle:
    method: Method
    spec: ModelSpec  # including the draft head, if there is one
    manifests: tuple[Manifest | None, ...]  # one for each checkpoint, and None if it is not a pack
    stamps: Mapping[Path, FileStamp]  # for the files that are not in packs
    draft: ModelSpec | None = None  # a draft model, which gets its own runner
    cross_tokenizer: bool = False  # whether the draft model has another tokenizer
    fallback: "ModelBundle | None" = None  # used if a draft head that nobody asked for does not fit

    @classmethod
    def of(cls, checkpoint: Checkpoint, spec: ModelSpec, config: EngineConfig) -> Self:
        """Bundle a model with the drafting that needs no second checkpoint: n-grams or its MTP head."""
        method: Method = "none" if config.draft == "none" else "ngram"
        plain = cls(method, spec, (checkpoint.manifest,), checkpoint.stamps)
        if config.draft not in ("auto", "mtp"):
            return plain
        try:
            with_head = with_mtp(spec, checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf)
        except ModelError as error:
            if config.draft == "mtp":
                raise
            message = "The model's prediction head cannot be used, so n-grams draft alone. %s"
            logger.warning(message, str(error))
            return plain
        if with_head:
            fallback = plain if config.draft == "auto" else None
            return replace(plain, method="mtp", spec=with_head, fallback=fallback)
        if config.draft == "mtp":
            raise UsageError(
                "--draft mtp drafts with the model's own prediction head, but these weights have none. "
                "Give --draft a smaller model, self or ngram."
            )
        return plain

    @property
    def specs(self) -> tuple[ModelSpec, ...]:
        return (self.spec, self.draft) if self.draft else (self.spec,)

    @property
    def candidates(self) -> tuple[ModelSpec, ...]:
        """The specs that may run, depending on whether the draft head fits."""
        return (self.spec, self.fallback.spec) if self.fallback else (self.spec,)

    @property
    def weight_kinds(self) -> list[WeightKind]:
        return list(dict.fromkeys(kind for spec in self.specs for kind in spec.kinds))

    def draft_title(self, config: EngineConfig) -> str:
        titles = {
            "ngram": "n-grams",
            "mtp": "the model's prediction head",
            "self": "a 4-bit copy of the model",
        }
        model_title = f"{config.draft} across tokenizers" if self.cross_tokenizer else config.draft
        return titles.get(self.method, model_title)

    def with_self_draft(self, copy: ModelSpec, manifest: Manifest | None) -> Self:
        spec = replace(self.spec, draft_head=DraftHead(copy, _SELF_HIT_RATE, shares_cache=True))
        return replace(self, method="self", spec=spec, manifests=(*self.manifests, manifest))

    def with_draft_model(self, draft: Checkpoint) -> Self:
        stamps = {**draft.stamps, **self.stamps}
        both = replace(self, manifests=(*self.manifests, draft.manifest), stamps=stamps)
        if is_dflash(draft.config):
            return replace(both, method="dflash", spec=with_dflash(self.spec, draft.config, draft.tensors))
        return replace(both, method="model", draft=draft.spec())


def open_draft(name: str, open_: Callable[[str], Checkpoint]) -> Checkpoint:
    """Open a draft model, unless its name looks like a misspelling of a method such as `ngram`."""
    if re.fullmatch(r"[\w-]{1,20}", name) and not Path(name).exists():
        word = "none" if name.lower() in ("0", "false", "off") else name.lower()
        if close := difflib.get_close_matches(word, DRAFTS, 1):
            raise UsageError(f"There is no --draft {name}. Did you mean {close[0]}?")
    try:
        return open_(name)
    except ModelError as error:
        raise ModelError(f"--draft takes {', '.join(DRAFTS)} or a model. {error}") from error


def check_self_draft(source: ModelSpec, config: EngineConfig) -> None:
    """Refuse `--draft self` if a 4-bit copy would be no smaller. Weights are never quantized twice."""
    counted = [(linear.weight, 1) for unit in source.units for linear in unit.linears]
    for moe in source.moe_layers:
        counted += ((linear.weight, moe.routing.num_experts) for linear in moe.experts.linears)
    sizes = [(count * math.prod(weight.shape), weight.format.block_size > 1) for weight, count in counted]
    if config.compression == SELF_COMPRESSION:
        reason = f"with --compress {SELF_COMPRESSION} it has 4 bits or fewer already"
    elif 2 * sum(size for size, quantized in sizes if quantized) > sum(size for size, _ in sizes):
        reason = "its weights are quantized already"
    elif not choose_formats(source, SELF_COMPRESSION):
        reason = "its weights suit no block format"
    else:
        return
    raise UsageError(
        f"--draft self drafts with a 4-bit copy of the model, but {reason}. "
        "Give --draft a smaller model, or ngram."
    )
