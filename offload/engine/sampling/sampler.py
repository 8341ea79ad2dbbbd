"""A reply's next token."""

import logging
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from offload.engine.sampling.grammar import Grammar
from offload.engine.sampling.penalties import BAN, Penalties
from offload.engine.sampling.stopping import StopChecker
from offload.errors import UsageError
from offload.inputs import is_integer
from offload.sampling_params import RULES

# Which candidates stay in the draw. Each filter keeps one that has weight, and none sorts them all.


ShiftedLogits = NDArray[np.float32]  # less their maximum
Weights = NDArray[np.float64]  # in proportion to the probabilities
Mask = NDArray[np.bool_]

_OUT_OF_REACH = -200  # a logit this far down has been banned or heavily penalized, and would skew a statistic
_LEAST_WEIGHT = 1e-300
_BINS_PER_NAT = 32


def top_n_sigma(logits: ShiftedLogits, count: float) -> Mask:
    return logits >= -count * float(logits[logits > _OUT_OF_REACH].std())


def top_k(logits: ShiftedLogits, count: int) -> Mask:
    least: float = np.partition(logits, -count)[-count]
    return logits >= least


def top_p(weights: Weights, share: float) -> Mask:
    total = weights.sum()
    # Those below this bound cannot together weigh as much as is left out.
    ranked = np.sort(weights[weights >= (1 - share) * total / len(weights)])[::-1]
    return weights >= float(ranked[_reaching(ranked, share * total)])


def typical(weights: Weights, share: float) -> Mask:
    """Those whose surprise is nearest to the entropy, until they have `share` of the weight."""
    distances = np.log(np.maximum(weights, _LEAST_WEIGHT)).astype(np.float32)
    distances = np.abs(distances - float((weights * distances).sum() / weights.sum()))
    distances -= distances.min()
    # A histogram finds the bin in which the share is reached, and only that is sorted.
    bins = (distances * _BINS_PER_NAT).astype(np.int16)
    masses = np.bincount(bins, weights)
    wanted = share * masses.sum()
    last = _reaching(masses, wanted)
    edge = np.flatnonzero(bins == last).astype(np.int32)
    edge = edge[distances[edge].argsort()]
    farthest = edge[_reaching(weights[edge], wanted - masses[:last].sum())]
    kept: Mask = distances <= distances[farthest]
    return kept


def xtc(weights: Weights, threshold: float) -> Mask:
    """Of those whose probability reaches the threshold, only the least likely stays."""
    likely = weights[weights >= max(threshold * weights.sum(), _LEAST_WEIGHT)]
    return weights <= float(likely.min(initial=np.inf))


def _reaching(weights: NDArray[np.number], mass: float) -> int:
    """Where their running sum reaches `mass`, or the last if rounding leaves it short."""
    return min(int(weights.cumsum().searchsorted(mass)), len(weights) - 1)


# From logits to a token.


logger = logging.getLogger(__name__)

_FILTERS = ("top_n_sigma", "top_k", "top_p", "min_p", "typical_p", "xtc_probability")
_GGUF_KEYS = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    "repetition_range": "penalty_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
}


class DrawFunction(Protocol):
    def __call__(self, logits: NDArray[np.float32], position: int) -> int:
        """The token at `position`. It depends on nothing but these and the sampler's own settings."""


@dataclass(frozen=True)
class SamplerChain:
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

        def keep(mask: Mask) -> None:
            nonlocal ids, values
            kept = np.flatnonzero(mask)
            ids, values = ids[kept], values[kept]

        # The temperature makes no difference to these two, which leave it less to do.
        if self.top_n_sigma:
            keep(top_n_sigma(values, self.top_n_sigma))
        if 0 < self.top_k < len(ids):
            keep(top_k(values, self.top_k))
        values = np.divide(values, self.temperature, dtype=np.float64)
        np.exp(values, out=values)
        if self.top_p < 1:
            keep(top_p(values, self.top_p))
        if self.min_p:
            keep(values >= self.min_p)
        if self.typical_p < 1:
            keep(typical(values, self.typical_p))
        if self.xtc_probability and np.random.default_rng([*key, 1]).random() < self.xtc_probability:
            keep(xtc(values, self.xtc_threshold))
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


def make_sampler_chain(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> SamplerChain:
    given = {**defaults, **options}
    chosen = {name: given[name] for name in ("temperature", *_FILTERS, "xtc_threshold") if name in given}
    if chosen.keys() & _FILTERS:
        chosen.setdefault("temperature", 1.0)  # a filter would do nothing to a greedy choice
    if "seed" in options:
        chosen["seed"] = int(options["seed"])
    return SamplerChain(**chosen)


_MAX_DRAWS = 8  # of tokens that complete a banned string, before the likeliest are checked all at once
_NUM_LIKELIEST = 2048


@dataclass(frozen=True)
class Sampler:
    draw: DrawFunction
    num_prompt_tokens: int
    penalties: Penalties
    banned_ids: Collection[int] = ()
    grammar: Grammar | None = None

    def __call__(self, logits: NDArray[np.float32], stop_checker: StopChecker) -> int:
        """It depends only on the settings, the gate and the logits, which stay as they are."""
        logits = self.penalties(logits, stop_checker.token_ids)
        if self.grammar:
            logits = np.where(self.grammar.allowed(stop_checker.token_ids)[: len(logits)], logits, -np.inf)
        for _ in range(_MAX_DRAWS):
            if not stop_checker.forbids(token_id := self._draw(logits, stop_checker)):
                return token_id
            logits = _without(logits, [token_id])
        return self._draw(_likeliest_permitted(logits, stop_checker), stop_checker)

    def foresee(
        self, ids: NDArray[np.intp], logits: NDArray[np.float32], reply_ids: Sequence[int]
    ) -> NDArray[np.float64]:
        """From a guess at some tokens' logits to scores, of which the highest would follow `reply_ids`."""
        if self.penalties:
            spread = np.zeros(ids.max() + 1, np.float32)
            spread[ids] = logits
            logits = self.penalties(spread, reply_ids)[ids]
        if self.banned_ids:
            logits = logits + BAN * np.isin(ids, list(self.banned_ids)).astype(np.float32)
        if not isinstance(self.draw, SamplerChain):
            return logits.astype(np.float64)
        return self.draw.foresee(ids, logits, self.num_prompt_tokens + len(reply_ids))

    def _draw(self, logits: NDArray[np.float32], stop_checker: StopChecker) -> int:
        if logits.max() == -np.inf:
            raise UsageError(
                "No token can continue the reply without breaking its format or completing a banned "
                "string. Ban fewer strings, or loosen the format."
            )
        # Each of these gives way if it would leave nothing after those before it.
        for unwanted in (self.banned_ids, stop_checker.premature_ids, stop_checker.refused_ids):
            if unwanted and (rest := _without(logits, unwanted)).max() > -np.inf:
                logits = rest
        return self.draw(logits, self.num_prompt_tokens + len(stop_checker.token_ids))


def _without(logits: NDArray[np.float32], token_ids: Collection[int]) -> NDArray[np.float32]:
    ids, logits = np.fromiter(token_ids, np.intp), logits.copy()
    logits[ids[(ids >= 0) & (ids < len(logits))]] = -np.inf  # the others only pad the vocabulary
    return logits


def _likeliest_permitted(logits: NDArray[np.float32], stop_checker: StopChecker) -> NDArray[np.float32]:
    likeliest = np.argpartition(logits, -min(_NUM_LIKELIEST, len(logits)))[-_NUM_LIKELIEST:].tolist()
    ids = [each for each in likeliest if logits[each] > -np.inf and not stop_checker.forbids(each)]
    permitted = np.full_like(logits, -np.inf)
    permitted[ids] = logits[ids]
    return permitted
