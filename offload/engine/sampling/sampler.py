"""Chooses a reply's next token from the logits: penalties, grammar, bans, filters and a seeded draw."""

import logging
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offload.engine.sampling.grammar import Grammar
from offload.engine.sampling.penalties import BAN_BIAS, Penalties
from offload.engine.sampling.stopping import StopChecker
from offload.errors import UsageError
from offload.inputs import is_integer
from offload.sampling_params import RULES

logger = logging.getLogger(__name__)

_Logits = NDArray[np.float32]
_Weights = NDArray[np.float64]  # unnormalized probabilities
_Mask = NDArray[np.bool_]

_MAX_DRAWS = 8  # After this many draws that complete a banned string, the top tokens are checked at once.
_NUM_TOP_CHECKED = 2048
_OUTLIER_LOGIT = -200  # A logit this far below the best is banned or penalized, and would skew a statistic.
_EPSILON = 1e-300
_BINS_PER_NAT = 32
_FILTERS = ("top_n_sigma", "top_k", "top_p", "min_p", "typical_p", "xtc_probability")
_GGUF_KEYS = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    "repetition_range": "penalty_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
}


@dataclass(frozen=True)
class Sampler:
    """Everything that chooses one request's tokens. It has no state that a rollback would have to undo."""

    chain: "SamplerChain"
    num_prompt_tokens: int
    penalties: Penalties
    banned_ids: Collection[int] = ()
    grammar: Grammar | None = None

    def __call__(self, logits: _Logits, stop_checker: StopChecker) -> int:
        """Return the next token of the reply that `stop_checker` holds. Neither argument is changed."""
        logits = self.penalties(logits, stop_checker.token_ids)
        if self.grammar:
            logits = np.where(self.grammar.allowed(stop_checker.token_ids)[: len(logits)], logits, -np.inf)
        for _ in range(_MAX_DRAWS):
            token_id = self._draw(logits, stop_checker)
            if not stop_checker.forbids(token_id):
                return token_id
            logits = _mask_out(logits, [token_id])
        return self._draw(_keep_top_permitted(logits, stop_checker), stop_checker)

    def draft_scores(
        self, ids: NDArray[np.intp], logits: _Logits, reply_ids: Sequence[int]
    ) -> NDArray[np.float64]:
        """Score a drafter's logits for `ids`. If they are right, the best score follows `reply_ids`."""
        if self.penalties:
            dense = np.zeros(ids.max() + 1, np.float32)
            dense[ids] = logits
            logits = self.penalties(dense, reply_ids)[ids]
        if self.banned_ids:
            logits = np.where(np.isin(ids, list(self.banned_ids)), logits + BAN_BIAS, logits)
        return self.chain.draft_scores(ids, logits, self.num_prompt_tokens + len(reply_ids))

    def _draw(self, logits: _Logits, stop_checker: StopChecker) -> int:
        if logits.max() == -np.inf:
            raise UsageError(
                "No token can continue the reply without breaking its format or completing a banned "
                "string. Ban fewer strings, or loosen the format."
            )
        # These masks are in order of priority. One that would leave no token is skipped.
        for unwanted in (self.banned_ids, stop_checker.premature_ids, stop_checker.rejected_ids):
            if unwanted and (masked := _mask_out(logits, unwanted)).max() > -np.inf:
                logits = masked
        return self.chain(logits, self.num_prompt_tokens + len(stop_checker.token_ids))


@dataclass(frozen=True)
class SamplerChain:
    """The temperature, the filters and the draw. Filters apply in field order, as those of transformers do.

    A token depends only on the logits, the seed and its position, so batching and drafting cannot change it.
    """

    temperature: float = 0.0
    top_n_sigma: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    seed: int = field(default_factory=lambda: secrets.randbits(64))

    def __call__(self, logits: _Logits, position: int) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        key = [self.seed % 2**64, position]
        with np.errstate(over="ignore"):
            ids, weights = self._candidates(logits, key)
            # This is the Gumbel-max trick, with exponential noise for each id. Unlike a walk along the
            # cumulative sum, it lets rounding in the logits change the winner only in a near-tie.
            noise = np.random.default_rng(key).standard_exponential(ids[-1] + 1)
            weights /= np.maximum(noise if len(noise) == len(ids) else noise[ids], _EPSILON)
        return int(ids[weights.argmax()])

    def draft_scores(self, ids: NDArray[np.intp], logits: _Logits, position: int) -> NDArray[np.float64]:
        """Add to a drafter's logits for `ids` the Gumbel noise that the draw at `position` will use."""
        scores = logits.astype(np.float64)
        if self.temperature == 0:
            return scores
        key = [self.seed % 2**64, position]
        noise = np.random.default_rng(key).standard_exponential(ids.max() + 1)[ids]
        with np.errstate(over="ignore"):
            is_kept = np.isin(np.arange(len(ids)), self._candidates(logits, key)[0])
        gumbel = -self.temperature * np.log(np.maximum(noise, _EPSILON))
        scores += np.where(is_kept, gumbel, np.minimum(gumbel, 0))  # Noise cannot rescue a filtered token.
        return scores

    def _candidates(self, logits: _Logits, key: list[int]) -> tuple[NDArray[np.int32], _Weights]:
        """Return the ids that pass every filter, in ascending order, and their weights."""
        ids = np.arange(len(logits), dtype=np.int32)
        values: NDArray[Any] = logits - logits.max()

        def keep(mask: _Mask) -> None:
            nonlocal ids, values
            kept = np.flatnonzero(mask)
            ids, values = ids[kept], values[kept]

        # These two do not depend on the temperature, so they go first and leave fewer values to exponentiate.
        if self.top_n_sigma:
            keep(values >= -self.top_n_sigma * float(values[values > _OUTLIER_LOGIT].std()))
        if 0 < self.top_k < len(ids):
            keep(values >= np.partition(values, -self.top_k)[-self.top_k])
        values = np.divide(values, self.temperature, dtype=np.float64)
        np.exp(values, out=values)
        if self.top_p < 1:
            keep(_top_p_mask(values, self.top_p))
        if self.min_p:
            keep(values >= self.min_p)
        if self.typical_p < 1:
            keep(_typical_mask(values, self.typical_p))
        if self.xtc_probability and np.random.default_rng([*key, 1]).random() < self.xtc_probability:
            keep(_xtc_mask(values, self.xtc_threshold))
        return ids, values


def make_sampler_chain(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> SamplerChain:
    merged = {**defaults, **options}
    settings = {name: merged[name] for name in ("temperature", *_FILTERS, "xtc_threshold") if name in merged}
    if settings.keys() & _FILTERS:
        settings.setdefault("temperature", 1.0)  # A filter would do nothing to a greedy choice.
    if "seed" in options:
        settings["seed"] = int(options["seed"])
    return SamplerChain(**settings)


def model_sampling_defaults(
    generation_config: Mapping[str, Any], gguf_metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the sampling settings that the model ships with. With none it is greedy, as in transformers."""
    from_gguf = {name: gguf_metadata.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    defaults = _valid_settings(from_gguf)
    if defaults.get("repetition_range") == 0:  # In llama.cpp 0 means off, and -1 (dropped above) means all.
        defaults.pop("repetition_penalty", None)
    names = ["repetition_penalty"]
    if generation_config.get("do_sample") is True:
        defaults.setdefault("temperature", 1.0)
        names += ["temperature", "top_k", "top_p", "min_p", "typical_p"]
    return defaults | _valid_settings({name: generation_config.get(name) for name in names})


def _valid_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the invalid settings, with a warning unless the value is null or -1, which mean unset."""
    valid = {}
    for name, value in settings.items():
        if RULES[name].allows(value):
            valid[name] = value
        elif value is not None and not (is_integer(value) and value == -1):
            logger.warning("The model's %s is ignored: %.80r is not %s.", name, value, RULES[name].expected)
    return valid


def _top_p_mask(weights: _Weights, top_p: float) -> _Mask:
    total = weights.sum()
    # Tokens below this bound cannot add up to the mass that is cut off, so they need no sorting.
    ranked = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
    return weights >= float(ranked[_index_reaching(ranked, top_p * total)])


def _typical_mask(weights: _Weights, typical_p: float) -> _Mask:
    """Keep the tokens whose surprisal is nearest to the entropy, until they hold `typical_p` of the mass."""
    distances = np.log(np.maximum(weights, _EPSILON)).astype(np.float32)
    distances = np.abs(distances - float((weights * distances).sum() / weights.sum()))
    distances -= distances.min()
    # A histogram finds the bin in which the mass is reached, and only that bin is sorted.
    bins = (distances * _BINS_PER_NAT).astype(np.int16)
    bin_masses = np.bincount(bins, weights)
    mass = typical_p * bin_masses.sum()
    last_bin = _index_reaching(bin_masses, mass)
    ids = np.flatnonzero(bins == last_bin).astype(np.int32)
    ids = ids[distances[ids].argsort()]
    farthest = ids[_index_reaching(weights[ids], mass - bin_masses[:last_bin].sum())]
    kept: _Mask = distances <= distances[farthest]
    return kept


def _xtc_mask(weights: _Weights, threshold: float) -> _Mask:
    """Exclude the top choices: of the tokens whose probability reaches `threshold`, keep the least likely."""
    top_choices = weights[weights >= max(threshold * weights.sum(), _EPSILON)]
    return weights <= float(top_choices.min(initial=np.inf))


def _index_reaching(weights: NDArray[np.number], mass: float) -> int:
    """Return the index at which the cumulative sum reaches `mass`, or the last if rounding falls short."""
    return min(int(weights.cumsum().searchsorted(mass)), len(weights) - 1)


def _mask_out(logits: _Logits, token_ids: Collection[int]) -> _Logits:
    ids = np.fromiter(token_ids, np.intp)
    masked = logits.copy()
    masked[ids[(ids >= 0) & (ids < len(logits))]] = -np.inf  # Ids that pad the vocabulary have no logit.
    return masked


def _keep_top_permitted(logits: _Logits, stop_checker: StopChecker) -> _Logits:
    top_ids = np.argpartition(logits, -min(_NUM_TOP_CHECKED, len(logits)))[-_NUM_TOP_CHECKED:].tolist()
    ids = [i for i in top_ids if logits[i] > -np.inf and not stop_checker.forbids(i)]
    permitted = np.full_like(logits, -np.inf)
    permitted[ids] = logits[ids]
    return permitted
