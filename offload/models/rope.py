"""Reads a config's RoPE settings, and reduces each scaling scheme to frequencies and one amplitude."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offload.errors import ModelError
from offload.models.config import MAX_INTEGER, Config
from offload.ops.attention import Rope


def rope_settings(config: Config) -> Config:
    return config.section("rope_scaling") or config.section("rope_parameters")


def with_default_rope(config: Config, settings: Mapping[str, Any]) -> Config:
    return config if rope_settings(config) else config.with_overrides(rope_parameters=dict(settings))


def rope_from_config(config: Config, head_dim: int, max_context: int, fraction: float | None = None) -> Rope:
    """Read `rope_parameters`, or the older `rope_theta` and `rope_scaling`.

    A family that supports `partial_rotary_factor` passes its default as `fraction`.
    """
    settings = rope_settings(config)
    kind = settings.text("rope_type", settings.text("type", "default"))
    if fraction is None:
        for source in (config, settings):
            source.require("partial_rotary_factor", 1.0)
    fraction = config.number("partial_rotary_factor", fraction or 1.0)
    fraction = settings.number("partial_rotary_factor", fraction)
    if not 2 <= head_dim * fraction <= head_dim:
        raise ModelError(f"RoPE cannot rotate a share of {fraction} of this model's {head_dim} channels.")
    if kind != "proportional":
        head_dim = int(head_dim * fraction)
    if any(isinstance(value, dict) for value in settings.values.values()):
        raise ModelError("RoPE settings that differ by kind of layer are not supported for this family.")
    if head_dim % 2:
        raise ModelError(f"RoPE needs an even head size, and this model's is {head_dim}.")
    theta = settings.number("rope_theta", config.number("rope_theta", 10_000.0))
    # This rounds to float32 as transformers does, since a frequency's last bit shows far into the context.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies: NDArray[np.float32] = np.reciprocal(periods)
    trained_context = settings.integer("original_max_position_embeddings", max_context)

    amplitude = 1.0
    context = 0
    match kind:
        case "default":
            return Rope(frequencies)
        case "proportional":  # The slowest pairs do not rotate.
            frequencies[int(head_dim * fraction) // 2 :] = 0
            return Rope(frequencies / np.float32(settings.number("factor", 1.0)))
        case "linear":
            factor = settings.number("factor")
            unscaled = np.zeros_like(frequencies)
        case "llama3":
            factor = settings.number("factor")
            low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            unscaled = _ramp(trained_context * frequencies / (2 * math.pi), low, high)
        case "yarn":
            factor = settings.number("factor", max_context / trained_context)
            unscaled = 1 - _yarn_ramp(settings, head_dim, theta, trained_context)
            amplitude = _yarn_amplitude(settings, factor)
            if "original_max_position_embeddings" in settings:
                context = min(int(trained_context * factor), MAX_INTEGER)
        case _:
            raise ModelError(
                f"RoPE scaling {kind!r} is not supported. Supported: linear, llama3, proportional, yarn."
            )
    scaled = frequencies / factor * (1 - unscaled) + frequencies * unscaled
    return Rope(scaled.astype(np.float32), amplitude, context=context)


def _ramp(values: NDArray[np.floating], low: float, high: float) -> NDArray[np.float32]:
    return np.clip((values - low) / (high - low or 1e-3), 0, 1).astype(np.float32)


def _yarn_ramp(settings: Config, head_dim: int, theta: float, trained_context: int) -> NDArray[np.float32]:
    def correction_dim(turns: float) -> float:
        """Return the index of the pair of channels that turns this often over the trained context."""
        return head_dim / 2 * math.log(trained_context / (turns * 2 * math.pi)) / (math.log(theta) or 1)

    low = correction_dim(settings.number("beta_fast", 32.0))
    high = correction_dim(settings.number("beta_slow", 1.0))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(head_dim // 2, dtype=np.float32), max(low, 0), min(high, head_dim - 1))


def yarn_mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_amplitude(settings: Config, factor: float) -> float:
    default = yarn_mscale(factor, 1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        default = yarn_mscale(factor, settings.number("mscale"))
        default /= yarn_mscale(factor, settings.number("mscale_all_dim"))
    return settings.number("attention_factor", default)
