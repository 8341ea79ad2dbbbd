"""From logits to a token."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from offload.engine.options import RULES

_GGUF_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class Sampler(Protocol):
    def __call__(self, logits: NDArray[np.float32], position: int) -> int:
        """The token at `position`. It depends on nothing but these and the sampler's own settings."""


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, top-p and min-p, in the order that transformers applies them."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = field(default_factory=lambda: secrets.randbits(64))

    def __call__(self, logits: NDArray[np.float32], position: int) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()).astype(np.float64) / self.temperature)
        weights[weights < self._threshold(weights)] = 0
        # A race of exponential clocks, one for each id. Unlike a walk along the cumulative sum, rounding
        # in the logits changes the winner only in a near-tie.
        clocks = np.random.default_rng([self.seed % 2**64, position]).standard_exponential(len(weights))
        return int((weights / np.maximum(clocks, 1e-300)).argmax())

    def _threshold(self, weights: NDArray[np.float64]) -> float:
        """The least weight that stays in the running. The largest is 1."""
        least = 0.0
        if 0 < self.top_k < len(weights):
            least = np.partition(weights, -self.top_k)[-self.top_k]
        if self.top_p < 1:
            ranked = np.sort(weights[weights >= least])[::-1]
            mass = ranked.cumsum()
            least = ranked[mass.searchsorted(self.top_p * mass[-1])]
        return max(least, self.min_p)


def model_defaults(generation_config: Mapping[str, Any], gguf_metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the model's makers chose. One that states none is greedy, as in transformers."""
    defaults: dict[str, Any] = {}
    stated = {name: gguf_metadata.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    if generation_config.get("do_sample") is True:
        defaults["temperature"] = 1.0
        stated = {name: generation_config.get(name) for name in _GGUF_KEYS}
    return defaults | {name: value for name, value in stated.items() if RULES[name].allows(value)}


def choose_sampling(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> Sampling:
    chosen = {**defaults, **{name: options[name] for name in _GGUF_KEYS if name in options}}
    if chosen:
        chosen.setdefault("temperature", 1.0)  # a filter would do nothing to a greedy choice
    if "seed" in options:
        chosen["seed"] = int(options["seed"])
    return Sampling(**chosen)
