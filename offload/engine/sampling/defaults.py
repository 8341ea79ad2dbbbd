"""The sampling settings that a model's maker chose: those in its files, or else those that it published."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from offload.engine.sampling.sampler import FILTERS
from offload.inputs import is_integer
from offload.models.ollama import PARAMETERS
from offload.sampling_params import RULES

logger = logging.getLogger(__name__)

_SAMPLING = ("temperature", *FILTERS)
_GGUF_KEYS = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    "repetition_range": "penalty_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
}
_GENERATION_KEYS = {
    "min_tokens": "min_new_tokens",
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
}
# These shape a reply in transformers or llama.cpp, and have no counterpart here. Each is off at this value.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha", "dola_layers"), 0
    ),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "watermarking_config", "sequence_bias"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "exponential_decay_length_penalty"), 0),
    **dict.fromkeys(("force_words_ids", "general.sampling.mirostat"), 0),
}


class _Published(NamedTuple):
    families: tuple[str, ...]  # GGUF architectures and model types, as `_family` spells them
    clues: Sequence[str]  # Each is in the chat template, or in the model's name in lower case.
    settings: Mapping[str, float]


_R1 = {"temperature": 0.6, "top_p": 0.95}
_QWEN_THINKING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
_QWEN_INSTRUCT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
_QWEN_3_6 = {"temperature": 1.0, "top_p": 0.95, "top_k": 20}
_QWQ = {"temperature": 0.6, "top_p": 0.95, "top_k": 40}
_NUCLEUS = {"temperature": 1.0, "top_p": 0.95}
_QWEN3 = ("qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe")
_QWEN3_5 = ("qwen35", "qwen35moe")
_DISTILLED = ("llama", "qwen2", "qwen3")
_DEEPSEEK_V32 = ("deepseek32", "deepseekv32")
_DEEPSEEK = ("deepseek2", "deepseekv3", "glm4moelite", *_DEEPSEEK_V32)
_KIMI = ("deepseek2", "deepseekv3", "kimik2", "kimik25")
_NEMOTRON = ("nemotronh", "nemotronhmoe")
# The first row that matches applies. The values are from each maker's model card, README or reference code.
_PUBLISHED = (
    _Published(_DEEPSEEK_V32, ["｜DSML｜"], _NUCLEUS),
    _Published(("deepseek4", "deepseekv4"), ["｜DSML｜"], {"temperature": 1.0}),
    _Published(_DISTILLED + _DEEPSEEK, ["<｜Assistant｜>", "</think>"], _R1),
    _Published(_DISTILLED + _DEEPSEEK, ["deepseek r1"], _R1),
    _Published((*_DEEPSEEK, "glmdsa", "glmmoedsa"), ["[gMASK]"], _NUCLEUS),
    _Published(("glm4moe",), ["[gMASK]", "clear_thinking"], _NUCLEUS),  # GLM-4.7
    _Published(("glm4moe",), ["[gMASK]"], {"temperature": 1.0}),
    _Published(_KIMI, ["<|im_middle|>", "thinking is"], _NUCLEUS),  # K2.5 and later, which have a switch
    _Published(_KIMI, ["<|im_middle|>", "<think>"], {"temperature": 1.0}),
    _Published(_KIMI, ["<|im_middle|>"], {"temperature": 0.6}),
    _Published(("minimaxm2",), ["]~b]"], _NUCLEUS | {"top_k": 40}),
    _Published(("mistral4", "deepseek2"), ["[MODEL_SETTINGS]"], {"temperature": 0.7}),
    _Published(_NEMOTRON, ["<SPECIAL_11>", "<think>"], _R1),
    _Published(_NEMOTRON, ["<|im_start|>"], _NUCLEUS),
    _Published(("museglimmer",), ["<|eom|>"], _NUCLEUS | {"top_k": 64}),
    _Published(("smollm3",), ["<|im_start|>"], _R1),
    _Published(("phi3",), ["<|im_sep|>", "<think>"], {"temperature": 0.8, "top_p": 0.95, "top_k": 50}),
    _Published(("llama",), ["<|start_header_id|>"], {"temperature": 0.6, "top_p": 0.9}),
    _Published(("qwen2",), ["qwq"], _QWQ),
    _Published(("qwen2",), ["</think>"], _QWQ),
    _Published(("qwen2",), ["You are Qwen"], _QWEN_INSTRUCT),
    _Published(("qwen3next",), ["<function="], _NUCLEUS | {"top_k": 40}),  # Coder-Next
    _Published(("qwen3vl", "qwen3vlmoe"), [r"assistant\n<think>"], _QWEN_3_6),
    _Published(_QWEN3, ["enable_thinking"], _QWEN_THINKING),
    _Published(_QWEN3, [r"assistant\n<think>"], _QWEN_THINKING),
    _Published(_QWEN3, ["<tool_call>"], _QWEN_INSTRUCT),  # Instruct-2507 and Coder, which never think
    _Published(_QWEN3, ["<|im_start|>"], _QWEN_THINKING),
    _Published(_QWEN3_5, ["preserve_thinking"], _QWEN_3_6),
    _Published(_QWEN3_5, ["<|im_start|>"], _QWEN_THINKING),
    _Published(("qwen4", "qwen4exp", "qwen4moe"), ["<|im_start|>"], _QWEN_3_6),
    _Published(("gptoss",), ["<|channel|>"], {"temperature": 1.0}),
    _Published(("gemma3",), ["<start_of_turn>"], _NUCLEUS | {"top_k": 64}),
    _Published(("gemma4",), ["<|turn>"], _NUCLEUS | {"top_k": 64}),
)


def model_sampling_defaults(
    generation_config: Mapping[str, Any], config: Mapping[str, Any], template: str | None = None
) -> dict[str, Any]:
    """Return a model's sampling settings. `config` is its config.json or GGUF metadata.

    A generation config that does not ask for sampling means greedy. Only without one is the family consulted.
    """
    defaults = _valid_settings(
        {name: config.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    )
    if defaults.get("repetition_range") == 0:  # In llama.cpp 0 means off, and -1 (dropped above) means all.
        defaults.pop("repetition_penalty", None)
    stated = generation_config or config  # Older models keep these settings in config.json.
    keys = dict(_GENERATION_KEYS)
    if stated.get("do_sample") is not False:
        keys |= {name: name for name in _SAMPLING}
    if stated.get("do_sample") is True:
        defaults["temperature"] = 1.0
    defaults |= _valid_settings({name: stated.get(key) for name, key in keys.items()})
    for key, off in _UNSUPPORTED.items():
        if isinstance(value := stated.get(key), int | float | str | list | dict) and value and value != off:
            logger.warning("The model's %s of %.80r is not supported, and is left out.", key, value)
    words = stated.get("bad_words_ids")
    if isinstance(words, list) and any(isinstance(word, list) and len(word) > 1 for word in words):
        logger.warning("The model's bad_words_ids are left out where they are longer than one token.")
    if not (generation_config or defaults.keys() & _SAMPLING):
        defaults = {**published_settings(config, template), **defaults}
    return defaults | _modelfile_settings(config)


def _modelfile_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    stated = config.get(PARAMETERS)
    settings = dict(stated) if isinstance(stated, dict) else {}
    if "stop" in settings and not isinstance(settings["stop"], list):
        settings["stop"] = [settings["stop"]]
    return _valid_settings({name: value for name, value in settings.items() if name in RULES})


def published_settings(config: Mapping[str, Any], template: str | None) -> Mapping[str, float]:
    family = _family(config)
    text = (template or "") + str(config.get("general.name", "")).lower().replace("-", " ")
    rows = (row for row in _PUBLISHED if family in row.families and all(clue in text for clue in row.clues))
    return next((row.settings for row in rows), {})


def _family(config: Mapping[str, Any]) -> str:
    """Return the GGUF architecture or the model type, without the punctuation in which the two differ."""
    name = str(config.get("general.architecture") or config.get("model_type"))
    return name.removesuffix("_text").replace("_", "").replace("-", "")


def _valid_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the invalid settings, with a warning unless the value is null or -1, which mean unset."""
    valid = {}
    for name, value in settings.items():
        if RULES[name].allows(value):
            valid[name] = value
        elif value is not None and not (is_integer(value) and value == -1):
            logger.warning("The model's %s is ignored: %.80r is not %s.", name, value, RULES[name].expected)
    return valid
