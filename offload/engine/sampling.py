"""From logits to a token."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from offload.engine import filters
from offload.engine.options import RULES
from offload.inputs import is_integer

logger = logging.getLogger(__name__)

_FILTERS = ("top_n_sigma", "top_k", "top_p", "min_p", "typical_p", "xtc_probability")
_GGUF_KEYS = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    "repetition_range": "penalty_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
}


class Sampler(Protocol):
    def __call__(self, logits: NDArray[np.float32], position: int) -> int:
        """The token at `position`. It depends on nothing but these and the sampler's own settings."""


@dataclass(frozen=True)
class Sampling:
    """Temperature, then the filters in this order, which is transformers' for those that it has."""

    temperature: float = 0.0
    top_n_sigma: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    seed: int = field(default_factory=lambda: secrets.randbits(64))

    def __call__(self, logits: NDArray[np.float32], position: int) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        key = [self.seed % 2**64, position]
        with np.errstate(over="ignore"):
            ids, weights = self._candidates(logits, key)
            # A race of exponential clocks, one for each id. Unlike a walk along the cumulative sum, rounding
            # in the logits changes the winner only in a near-tie.
            clocks = np.random.default_rng(key).standard_exponential(ids[-1] + 1)
            weights /= np.maximum(clocks if len(clocks) == len(ids) else clocks[ids], 1e-300)
        return int(ids[weights.argmax()])

    def foresee(
        self, ids: NDArray[np.intp], logits: NDArray[np.float32], position: int
    ) -> NDArray[np.float64]:
        """From a guess at the likeliest tokens' logits to scores, of which the highest would be drawn."""
        scores = logits.astype(np.float64)
        if self.temperature == 0:
            return scores
        key = [self.seed % 2**64, position]
        clocks = np.random.default_rng(key).standard_exponential(ids.max() + 1)[ids]
        with np.errstate(over="ignore"):
            kept = np.isin(np.arange(len(ids)), self._candidates(logits, key)[0])
        luck = -self.temperature * np.log(np.maximum(clocks, 1e-300))
        scores += np.where(kept, luck, np.minimum(luck, 0))
        return scores

    def _candidates(
        self, logits: NDArray[np.float32], key: list[int]
    ) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """The ids that pass every filter, in order, and their weights."""
        ids = np.arange(len(logits), dtype=np.int32)
        values: NDArray[Any] = logits - logits.max()

        def keep(mask: filters.Mask) -> None:
            nonlocal ids, values
            kept = np.flatnonzero(mask)
            ids, values = ids[kept], values[kept]

        # The temperature makes no difference to these two, which leave it less to do.
        if self.top_n_sigma:
            keep(filters.top_n_sigma(values, self.top_n_sigma))
        if 0 < self.top_k < len(ids):
            keep(filters.top_k(values, self.top_k))
        values = np.divide(values, self.temperature, dtype=np.float64)
        np.exp(values, out=values)
        if self.top_p < 1:
            keep(filters.top_p(values, self.top_p))
        if self.min_p:
            keep(values >= self.min_p)
        if self.typical_p < 1:
            keep(filters.typical(values, self.typical_p))
        if self.xtc_probability and np.random.default_rng([*key, 1]).random() < self.xtc_probability:
            keep(filters.xtc(values, self.xtc_threshold))
        return ids, values


def model_defaults(generation_config: Mapping[str, Any], gguf_metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the model's makers chose. One that states none is greedy, as in transformers."""
    defaults: dict[str, Any] = {}
    stated = _allowed(
        {name: gguf_metadata.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    )
    if stated.get("repetition_range") == 0:  # llama.cpp's "off". Its "all" is -1, which the rule leaves out
        stated.pop("repetition_penalty", None)
    names = ["repetition_penalty"]
    if generation_config.get("do_sample") is True:
        defaults["temperature"] = 1.0
        names += ["temperature", "top_k", "top_p", "min_p", "typical_p"]
    return defaults | stated | _allowed({name: generation_config.get(name) for name in names})


def _allowed(stated: Mapping[str, Any]) -> dict[str, Any]:
    """A null or -1 asks for nothing."""
    allowed = {}
    for name, value in stated.items():
        if RULES[name].allows(value):
            allowed[name] = value
        elif value is not None and not (is_integer(value) and value == -1):
            logger.warning("The model's %s is ignored: %.80r is not %s.", name, value, RULES[name].wanted)
    return allowed


def choose_sampling(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> Sampling:
    given = {**defaults, **options}
    chosen = {name: given[name] for name in ("temperature", *_FILTERS, "xtc_threshold") if name in given}
    if chosen.keys() & _FILTERS:
        chosen.setdefault("temperature", 1.0)  # a filter would do nothing to a greedy choice
    if "seed" in options:
        chosen["seed"] = int(options["seed"])
    return Sampling(**chosen)
