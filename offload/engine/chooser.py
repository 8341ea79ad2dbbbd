"""A reply's next token."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from offload.engine.gate import Gate
from offload.engine.grammar import Grammar
from offload.engine.sampling import Sampler


class Chooser:
    def __init__(self, sampler: Sampler, prompt_ids: Sequence[int], grammar: Grammar | None) -> None:
        self._sampler, self._prompt_ids, self._grammar = sampler, prompt_ids, grammar

    def __call__(self, logits: NDArray[np.float32], gate: Gate) -> int:
        """It depends only on the settings, the gate and the logits, which stay as they are."""
        if self._grammar:
            logits = np.where(self._grammar.allowed(gate.token_ids), logits, -np.inf)
        return self._sampler(logits, len(self._prompt_ids) + len(gate.token_ids))
