"""Which tokens a grammar allows next."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from offload.text import Tokenizer


class Grammar:
    def allowed(self, reply_ids: Sequence[int]) -> NDArray[np.bool_]:
        """For each id of the tokenizer. Between calls, `reply_ids` may have grown or been cut back."""
        raise NotImplementedError


class Grammars:
    """Takes its memory when it is made, which is before the plan."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        pass

    def compile(self, lark: str) -> Grammar:
        raise NotImplementedError
