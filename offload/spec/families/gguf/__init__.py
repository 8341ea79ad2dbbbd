"""GGUF's settings and tensor names, translated so that each family is described once."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offload.errors import ModelError
from offload.spec.config import Config
from offload.spec.families.architecture import Architecture
from offload.spec.families.gguf.architectures import ARCHITECTURES
from offload.spec.families.gguf.metadata import Metadata
from offload.spec.families.gguf.tensor_names import NAMES, REARRANGED
from offload.spec.families.names import alternates
from offload.spec.tensors import TensorInfo


def gguf_architecture(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Architecture:
    family = Config(metadata).text("general.architecture")
    if family not in ARCHITECTURES:
        raise ModelError(
            f"The GGUF architecture {family!r} is not supported. Supported: {', '.join(ARCHITECTURES)}."
        )
    base = ARCHITECTURES[family](Metadata.of(family, metadata, tensors))
    roles = {*base.names, *REARRANGED, *["rope_divisors"] * ("rope_freqs.weight" in tensors)}
    names = {role: name for role, name in NAMES.items() if role in roles}
    # The settings say nothing of biases.
    biases = {re.sub(r"^blk\.\d+", "blk.{}", name) for name in tensors if name.endswith(".bias")}
    biased = {role for role, name in names.items() if f"{alternates(name)[0]}.bias" in biases}
    return replace(
        base,
        names=names,
        biased=base.biased | biased,
        prefixes=(),
        ignored=r"\.attn_kv_b\.weight$",  # which some files keep beside its halves
    )
