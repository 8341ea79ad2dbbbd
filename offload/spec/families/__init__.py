"""A family is a small function from a model's configuration to its `Architecture`."""

from collections.abc import Mapping
from typing import Any

from offload.errors import ModelError
from offload.spec.config import Config
from offload.spec.families.architecture import Architecture, Assembly
from offload.spec.families.gguf import gguf_architecture
from offload.spec.families.gpt2 import gpt2
from offload.spec.families.llama import llama, mistral, qwen2, qwen3
from offload.spec.families.opt import opt
from offload.spec.model import ModelSpec
from offload.spec.tensors import TensorInfo

_FAMILIES = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3, "opt": opt, "gpt2": gpt2}


def check_supported(config: Mapping[str, Any]) -> None:
    """Refuse a `config.json` that no family can run, before any weights are fetched."""
    _architecture(Config(config))


def build_spec(config: Mapping[str, Any], tensors: Mapping[str, TensorInfo], *, is_gguf: bool) -> ModelSpec:
    architecture = gguf_architecture(config, tensors) if is_gguf else _architecture(Config(config))
    return Assembly(architecture, tensors).build()


def _architecture(config: Config) -> Architecture:
    family = config.text("model_type")
    if family not in _FAMILIES:
        raise ModelError(f"The model type {family!r} is not supported. Supported: {', '.join(_FAMILIES)}.")
    if quantization := config.section("quantization_config"):
        method = quantization.text("quant_method", "an unnamed method")
        raise ModelError(
            f"The model is quantized with {method}, which is not supported. "
            "Use the original weights or a GGUF file."
        )
    return _FAMILIES[family](config)
