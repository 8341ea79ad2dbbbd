"""Which candidates stay in the draw. Each filter keeps one that has weight, and none sorts them all."""

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]  # less their maximum
Weights = NDArray[np.float64]  # in proportion to the probabilities
Mask = NDArray[np.bool_]

_OUT_OF_REACH = -200  # a logit this far down has been banned or heavily penalized, and would skew a statistic
_LEAST_WEIGHT = 1e-300
_BINS_PER_NAT = 32


def top_n_sigma(logits: Logits, count: float) -> Mask:
    return logits >= -count * float(logits[logits > _OUT_OF_REACH].std())


def top_k(logits: Logits, count: int) -> Mask:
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
