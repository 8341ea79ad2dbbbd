"""`--draft`: what it adds to the model, and the drafter that uses that."""

import os
from dataclasses import replace

from offload.checkpoint import Checkpoint
from offload.checkpoint.manifest import Manifest
from offload.engine.drafting.drafter import Drafter
from offload.engine.drafting.sidecar import SidecarDrafter
from offload.engine.drafting.speculator import Speculator
from offload.engine.runner import Runner
from offload.errors import UsageError
from offload.spec.families import build_spec
from offload.spec.model import ModelSpec, Sidecar
from offload.startup.packing import open_compressed
from offload.startup.settings import Settings

_SELF_COMPRESSION, _SELF_HIT_RATE = "q4", 0.9


def with_sidecar(
    model: str | os.PathLike[str], checkpoint: Checkpoint, spec: ModelSpec, settings: Settings
) -> tuple[ModelSpec, Manifest | None]:
    """And the manifest of the sidecar's own pack, if it has one."""
    if settings.draft != "self":
        return spec, None
    copy = open_compressed(model, replace(settings, compression=_SELF_COMPRESSION))
    if copy.path == checkpoint.path:
        raise UsageError(
            "--draft self drafts with a 4-bit copy of the model, but this one has 4 bits or fewer already. "
            "Give --draft a smaller model, or ngram."
        )
    own = build_spec(copy.config, copy.tensors, is_gguf=copy.is_gguf)
    return replace(spec, sidecar=Sidecar(own, _SELF_HIT_RATE, shares_cache=True)), copy.manifest


def open_speculator(runner: Runner, settings: Settings, vocab_size: int) -> Speculator | None:
    if settings.draft == "none":
        return None
    drafter: Drafter | None = SidecarDrafter(runner, vocab_size) if runner.plan.spec.sidecar else None
    return Speculator(runner, drafter)
