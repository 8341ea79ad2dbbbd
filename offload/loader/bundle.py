"""The model and what drafts for it, as far as headers tell."""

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
from offload.config import DRAFTS, EngineConfig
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
    spec: ModelSpec  # with its sidecar, if it has one
    manifests: tuple[Manifest | None, ...]  # of the packs that they lie in
    stamps: Mapping[Path, FileStamp]  # of the other files
    draft: ModelSpec | None = None  # a model with its own runner
    translated: bool = False  # that has another tokenizer
    fallback: "ModelBundle | None" = None  # for when a sidecar that nobody asked for takes too much

    @classmethod
    def of(cls, checkpoint: Checkpoint, spec: ModelSpec, settings: EngineConfig) -> Self:
        """With what the checkpoint itself can draft."""
        method: Method = "none" if settings.draft == "none" else "ngram"
        plain = cls(method, spec, (checkpoint.manifest,), checkpoint.stamps)
        if settings.draft not in ("auto", "mtp"):
            return plain
        try:
            headed = with_mtp(spec, checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf)
        except ModelError as error:
            if settings.draft == "mtp":
                raise
            logger.warning(
                "The model's prediction head cannot be used, so n-grams draft alone. %s", str(error)
            )
            return plain
        if headed:
            return replace(
                plain, method="mtp", spec=headed, fallback=plain if settings.draft == "auto" else None
            )
        if settings.draft == "mtp":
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
        """One of which will run."""
        return (self.spec, self.fallback.spec) if self.fallback else (self.spec,)

    @property
    def kinds(self) -> list[WeightKind]:
        """Of all the weights."""
        return list(dict.fromkeys(kind for spec in self.specs for kind in spec.kinds))

    def title(self, settings: EngineConfig) -> str:
        """Of the draft."""
        titles = {
            "ngram": "n-grams",
            "mtp": "the model's prediction head",
            "self": "a 4-bit copy of the model",
        }
        return titles.get(self.method, settings.draft + " across tokenizers" * self.translated)

    def with_copy(self, copy: ModelSpec, manifest: Manifest | None) -> Self:
        spec = replace(self.spec, draft_head=DraftHead(copy, _SELF_HIT_RATE, shares_cache=True))
        return replace(self, method="self", spec=spec, manifests=(*self.manifests, manifest))

    def with_model(self, draft: Checkpoint) -> Self:
        both = replace(
            self, manifests=(*self.manifests, draft.manifest), stamps={**draft.stamps, **self.stamps}
        )
        if is_dflash(draft.config):
            return replace(both, method="dflash", spec=with_dflash(self.spec, draft.config, draft.tensors))
        return replace(both, method="model", draft=draft.spec())


def open_draft(name: str, open_: Callable[[str], Checkpoint]) -> Checkpoint:
    """A lone word may be a model on the hub, but hardly one that is so like a kind of draft."""
    if re.fullmatch(r"[\w-]{1,20}", name) and not Path(name).exists():
        word = "none" if name.lower() in ("0", "false", "off") else name.lower()
        if close := difflib.get_close_matches(word, DRAFTS, 1):
            raise UsageError(f"There is no --draft {name}. Did you mean {close[0]}?")
    try:
        return open_(name)
    except ModelError as error:
        raise ModelError(f"--draft takes {', '.join(DRAFTS)} or a model. {error}") from error


def check_copy(source: ModelSpec, settings: EngineConfig) -> None:
    """That a 4-bit copy would be smaller than what it drafts for. Weights are never quantized twice."""
    counted = [(linear.weight, 1) for unit in source.units for linear in unit.linears]
    for mixture in source.moe_layers:
        counted += ((linear.weight, mixture.routing.num_experts) for linear in mixture.experts.linears)
    sizes = [(count * math.prod(weight.shape), weight.format.block_size > 1) for weight, count in counted]
    if settings.compression == SELF_COMPRESSION:
        fault = f"with --compress {SELF_COMPRESSION} it has 4 bits or fewer already"
    elif 2 * sum(size for size, quantized in sizes if quantized) > sum(size for size, _ in sizes):
        fault = "its weights are quantized already"
    elif not choose_formats(source, SELF_COMPRESSION):
        fault = "its weights suit no block format"
    else:
        return
    raise UsageError(
        f"--draft self drafts with a 4-bit copy of the model, but {fault}. "
        "Give --draft a smaller model, or ngram."
    )
