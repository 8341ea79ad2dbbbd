"""Which of transformers' schemes of quantization are read."""

from offload.errors import ModelError
from offload.spec.config import Config
from offload.spec.parts import SCALE_BLOCK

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
