"""Turns a GGUF file from ollama's converter into the keys and tensor names that llama.cpp's would write.

The families then need to know only llama.cpp's. No weight is touched, and llama.cpp's own files pass
unchanged. A pack holds the original metadata beside the tensors under their new names, so each rule must
give the same result when its tensors are already renamed, or left out.

ollama keeps most chat formats in its own code. Where a file has no template, `CHAT_FORMAT` names the format.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offload.errors import ModelError
from offload.quant.formats import TensorInfo

CHAT_FORMAT = "tokenizer.chat_format"
# A model that is opened by its name in ollama gains these keys from its Modelfile.
PARAMETERS = "ollama.parameters"  # sampling defaults, under offload's names
OPENING_MESSAGES = "tokenizer.opening_messages"  # SYSTEM, and then each MESSAGE

# llama.cpp keeps the vision and audio towers in another file, the mmproj.
_TOWERS = re.compile(r"(v|a|mm|model\.(vision_tower|audio_tower))\.")
_GEMMA3_1B_LAYERS = 26
_GEMMA3_LARGER_LAYERS = (34, 48, 62)  # 4B, 12B and 27B


@dataclass
class _File:
    """A header that is being translated. A setting's key goes without the architecture's name."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def __contains__(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.metadata

    def __setitem__(self, key: str, value: object) -> None:
        self.metadata[f"{self.architecture}.{key}"] = value

    def get(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def count(self, key: str) -> int:
        """Return a whole number, or 0 for anything else, which the family will then refuse."""
        value = self.get(key)
        return value if type(value) is int else 0

    def pop(self, key: str) -> Any:
        return self.metadata.pop(f"{self.architecture}.{key}", None)

    def set_default(self, key: str, value: object) -> None:
        if key not in self and value is not None:
            self[key] = value

    def rename_key(self, old: str, new: str) -> None:
        self.set_default(new, self.pop(old))

    def rename_architecture(self, name: str) -> None:
        old = f"{self.architecture}."
        self.metadata = {
            f"{name}.{key.removeprefix(old)}" if key.startswith(old) else key: value
            for key, value in self.metadata.items()
        }
        self.metadata["general.architecture"] = name

    def rename_tensors(self, pattern: str, replacement: str) -> None:
        for name in list(filter(re.compile(pattern).search, self.tensors)):
            new_name = re.sub(pattern, replacement, name)
            if new_name not in self.tensors:  # Otherwise the old one is refused as unused.
                self.tensors[new_name] = replace(self.tensors.pop(name), name=new_name)

    def drop_tensors(self, prefix: str) -> None:
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(prefix)}

    def num_inputs(self, matrix: str) -> int | None:
        """Return the length of a row of this matrix, in the first layer that has one."""
        found = (tensor for name, tensor in self.tensors.items() if name.endswith(f".{matrix}.weight"))
        return next((tensor.shape[-1] for tensor in found if tensor.shape), None)

    def has_token(self, token: str) -> bool:
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        return isinstance(tokens, list) and token in tokens

    def set_chat_format(self, name: str) -> None:
        if "tokenizer.chat_template" not in self.metadata:
            self.metadata[CHAT_FORMAT] = name


def modelfile_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: metadata[key] for key in (PARAMETERS, OPENING_MESSAGES) if key in metadata}


def translate(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """Return a GGUF model's metadata and tensors as llama.cpp's converter would have written them."""
    text_tensors = {name: tensor for name, tensor in tensors.items() if not _TOWERS.match(name)}
    file = _File(dict(metadata), text_tensors)
    for key in modelfile_keys(metadata):  # A file cannot state these.
        del file.metadata[key]
    if rule := _RULES.get(file.architecture):
        rule(file)
    return file.metadata, file.tensors


def _expert_sizes(file: _File) -> None:
    file.set_default("expert_feed_forward_length", file.num_inputs("ffn_down_exps"))
    file.set_default("expert_shared_feed_forward_length", file.num_inputs("ffn_down_shexp"))


def _qwen_hybrid(file: _File) -> None:
    """Translate Qwen3.5 and Qwen3-Next. Both converters tile Qwen3.5's value heads, and not Qwen3-Next's."""
    file.rename_tensors(r"\.ssm_dt$", ".ssm_dt.bias")
    _expert_sizes(file)
    kv_heads = file.get("attention.head_count_kv")
    if isinstance(kv_heads, np.ndarray) and len(counts := set(kv_heads.tolist()) - {0}) == 1:
        # This is the only record of which layers are recurrent, unless they come at a fixed interval.
        file.set_default("attention.recurrent_layers", kv_heads == 0)
        file["attention.head_count_kv"] = counts.pop()
    # Some versions call Qwen3-Next by its successor's name, and give it that one's pre-tokenizer too.
    if file.architecture == "qwen35moe" and file.num_inputs("ssm_ba"):
        file.rename_architecture("qwen3next")
        file.metadata["tokenizer.ggml.pre"] = "qwen2"
    if file.architecture == "qwen3next":
        file.drop_tensors("mtp.")
        if np.any(file.pop("ssm.v_head_reordered")):
            raise ModelError(
                "The model sets ssm.v_head_reordered, which is not supported for Qwen3-Next. "
                "Use another conversion of the model."
            )
    # The prediction head keeps its prefix, because its norms are stored less one, as they were published.
    file.rename_tensors(r"^mtp\.layers\.", "mtp.blk.")
    file.rename_tensors(r"^(mtp\.blk\.\d+)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj", r"\1.ffn_\3.\2")
    file.rename_tensors(r"^mtp\.norm\.", "mtp.output_norm.")


def _gpt_oss(file: _File) -> None:
    if file.num_inputs("ffn_gate_up_exps"):
        raise ModelError(
            "This gpt-oss is from an early version of ollama, which interleaved the experts' gate and up "
            "rows. That is not supported. Use the file that ollama publishes now, or one from llama.cpp."
        )
    file.rename_architecture("gpt-oss")
    file.rename_tensors(r"\.attn_out\.", ".attn_output.")
    file.rename_tensors(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename_tensors(r"\.ffn_norm\.", ".post_attention_norm.")
    _expert_sizes(file)
    file.set_default("rope.scaling.type", "yarn")  # A factor with no type would mean linear scaling.
    file.set_chat_format("gpt-oss")


def _glm4_moe_lite(file: _File) -> None:
    file.rename_architecture("deepseek2")
    file["attention.head_count_kv"] = 1
    # To llama.cpp, `_mla` marks the size of a head, and the plain key has that of the latent.
    for key in "attention.key_length", "attention.value_length":
        if (latent := file.pop(f"{key}_mla")) is not None:
            file.rename_key(key, f"{key}_mla")
            file[key] = latent
    file.set_chat_format("glm")


def _gemma3(file: _File) -> None:
    marks = "rope.local.freq_base", "mm.tokens_per_image", "vision.block_count"
    if "attention.layer_norm_rms_epsilon" in file and not any(mark in file for mark in marks):
        return
    file.rename_key("rope.global.freq_base", "rope.freq_base")
    file.rename_key("rope.local.freq_base", "rope.freq_base_swa")
    file.rename_key("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor")
    file.set_default("rope.freq_base", 1e6)
    file.set_default("attention.layer_norm_rms_epsilon", 1e-6)
    # The published files have two wrong settings, which ollama corrects by the number of layers.
    if file.count("attention.sliding_window") < file.count("context_length"):
        if file.count("block_count") == _GEMMA3_1B_LAYERS:
            file.pop("final_logit_softcapping")
        elif file.count("block_count") in _GEMMA3_LARGER_LAYERS and "rope.scaling.type" not in file:
            file["rope.scaling.type"] = "linear"
            file["rope.scaling.factor"] = 8.0
    if file.has_token("<start_of_turn>"):
        file.metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
        file.set_chat_format("gemma3")


def _gemma4(file: _File) -> None:
    file.rename_tensors(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")
    if str(file.metadata.get("tokenizer.ggml.model")) == "llama":  # llama.cpp calls it "gemma4".
        file.set_chat_format("gemma4")


def _mistral3(file: _File) -> None:
    """Choose the chat format. `GGUFMetadata` reads ollama's names for the RoPE settings by itself."""
    if "vision.block_count" not in file:
        return
    if not file.has_token("[ARGS]"):
        file.set_chat_format("mistral-v7")  # Mistral Small 3.1
    elif "rope.scaling_beta" not in file:
        file.set_chat_format("mistral-v11")  # Mistral Small 3.2
    else:
        file.set_chat_format("mistral-v13")  # Ministral 3 and Devstral Small 2


def _nemotron_h(file: _File) -> None:
    if file.architecture == "nemotron_h_omni":
        file.rename_architecture("nemotron_h_moe" if file.count("expert_count") else "nemotron_h")
    file.drop_tensors("mtp.")
    file.rename_tensors(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    file.rename_tensors(r"\.ffn_latent_out\.", ".ffn_latent_up.")
    file.set_default("moe_latent_size", file.num_inputs("ffn_latent_up"))


_RULES: dict[str, Callable[[_File], None]] = {  # by `general.architecture`
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _expert_sizes),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen_hybrid),
    "gptoss": _gpt_oss,
    "glm4moelite": _glm4_moe_lite,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), _nemotron_h),
}
