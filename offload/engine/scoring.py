"""Log-probabilities, as the model gives them: before any penalty, filter or temperature."""

import numpy as np
from numpy.typing import NDArray

from offload.events import Score


def score(logits: NDArray[np.float32], token_id: int, num_top: int) -> Score:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum(dtype=np.float64))
    count = min(num_top, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((each, float(logprobs[each])) for each in best), key=lambda pair: (-pair[1], pair[0]))
    return Score(token_id, float(logprobs[token_id]), tuple(top))
