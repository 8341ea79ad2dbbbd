"""Keeps a message that spells a control token as text.

A break goes inside each such spelling. It rides through the template, stops the tokenizer from
matching the token, and is removed before words are formed. The prompt is thus tokenized in one
piece, and everything around the spelling gets its usual ids.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby


def unique_mark() -> str:
    """Text that no prompt contains. Digits survive JSON, repr, trimming and changes of case."""
    return str(10**19 + secrets.randbits(64))


BREAK = unique_mark()


class Escaper:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        self._tokens = sorted(token for token in control_tokens if len(token) > 1)

    def __call__(self, text: str) -> str:
        return self._first_character.sub(rf"\g<0>{BREAK}", text) if self._tokens else text

    @cached_property
    def _first_character(self) -> re.Pattern[str]:
        """Only looks ahead at the rest of a spelling, so that overlapping ones are all found."""
        return re.compile(
            "|".join(
                f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in tokens)})"
                for first, tokens in groupby(self._tokens, key=lambda token: token[0])
            )
        )
