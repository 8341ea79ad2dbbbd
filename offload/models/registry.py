"""A family is a small function from a model's configuration to its `Architecture`."""

from collections.abc import Mapping
from typing import Any

from offload.errors import ModelError, UsageError
from offload.layers.model import ModelSpec
from offload.models.architecture import Architecture
from offload.models.assembly.model import assemble
from offload.models.config import Config
from offload.models.deepseek import deepseek_v3, glm4_moe_lite
from offload.models.dflash import is_dflash
from offload.models.gemma import gemma4
from offload.models.gguf_families import gguf_architecture
from offload.models.gpt2 import gpt2
from offload.models.gpt_oss import gpt_oss
from offload.models.granite import granitemoe
from offload.models.llama import llama
from offload.models.mistral import ministral3, mistral, mixtral
from offload.models.opt import opt
from offload.models.qwen import qwen2, qwen3, qwen3_moe
from offload.models.qwen3_5 import qwen3_5, qwen3_5_moe
from offload.models.qwen4 import qwen4_moe
from offload.ops.linear import SCALE_BLOCK
from offload.quant.formats import TensorInfo

# Which of transformers' schemes of quantization are read.


_INSTEAD = "Use a GGUF file of the model, or its original weights with --compress q4."


def check_quantization(settings: Config, family: str) -> None:
    method = settings.text("quant_method", "an unnamed method")
    if method == "fp8":
        if (block := settings.values.get("weight_block_size", [SCALE_BLOCK] * 2)) != [SCALE_BLOCK] * 2:
            how = f"blocks of {block!r:.40}" if block else "one scale for each matrix"
            raise ModelError(
                f"The model is FP8 with {how}, and only blocks of {SCALE_BLOCK} by {SCALE_BLOCK} are "
                f"supported. {_INSTEAD}"
            )
    elif (family, method) != ("gpt_oss", "mxfp4"):
        raise ModelError(f"The model is quantized with {method}, which is not supported. {_INSTEAD}")


_FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "opt": opt,
    "gpt2": gpt2,
    "granitemoe": granitemoe,
    "mixtral": mixtral,
    "mistral3": mistral,
    "ministral3": ministral3,
    "qwen3_moe": qwen3_moe,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen4_moe": qwen4_moe,
    "qwen4_exp": qwen4_moe,
    "gpt_oss": gpt_oss,
    "gemma4": gemma4,
    "glm4_moe_lite": glm4_moe_lite,
    "deepseek_v3": deepseek_v3,
}


def check_supported(config: Mapping[str, Any]) -> None:
    """Refuse a `config.json` that no family can run, before any weights are fetched."""
    config_architecture(config)


def build_spec(config: Mapping[str, Any], tensors: Mapping[str, TensorInfo], *, is_gguf: bool) -> ModelSpec:
    if is_dflash(config):
        raise UsageError("This is a DFlash draft. Give it as --draft, with the model that it was made for.")
    return assemble(architecture_of(config, tensors, is_gguf=is_gguf), tensors)


def architecture_of(
    config: Mapping[str, Any], tensors: Mapping[str, TensorInfo], *, is_gguf: bool
) -> Architecture:
    return gguf_architecture(config, tensors) if is_gguf else config_architecture(config)


def config_architecture(values: Mapping[str, Any]) -> Architecture:
    config = Config(values)
    family = _family(config)
    if "text_config" in config:
        config = _text_model(config)
        family = _family(config)
    if quantization := config.section("quantization_config"):
        check_quantization(quantization, family)
    return _FAMILIES[family](config)


def _family(config: Config) -> str:
    model_type = config.text("model_type")
    if (family := model_type.removesuffix("_text")) not in _FAMILIES:
        raise ModelError(
            f"The model type {model_type!r} is not supported. Supported: {', '.join(_FAMILIES)}."
        )
    return family


def _text_model(wrapper: Config) -> Config:
    """The settings of a multimodal model's decoder."""
    model_type = wrapper.text("model_type")
    text = wrapper.section("text_config").over(
        model_type=model_type, quantization_config=wrapper.values.get("quantization_config")
    )
    is_tied = wrapper.flag("tie_word_embeddings", model_type == "mistral3")
    return text.but(tie_word_embeddings=True) if is_tied else text
