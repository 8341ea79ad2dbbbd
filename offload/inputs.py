"""Checking what users write: values, and text as editors and shells save it."""

import codecs
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from offload.errors import UsageError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Rule(NamedTuple):
    wanted: str
    allows: Callable[[Any], bool]

    def check(self, name: str, value: object) -> None:
        if not self.allows(value):
            raise UsageError(f"{name} must be {self.wanted}, not {value!r:.80}.")


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any, most: float) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= cast(float, value) <= most


def count_up_to(most: int) -> Rule:
    return Rule(f"a whole number from 1 to {most}", lambda value: is_integer(value) and 1 <= value <= most)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: isinstance(value, str) and value in choices)


COUNT = Rule("a whole number of 1 or more", lambda value: is_integer(value) and value >= 1)


def nests_within(value: object, most: int) -> bool:
    """Whether parsed JSON has no more than so many objects and lists inside each other."""
    level: list[Any] = [[value]]
    for _ in range(most + 1):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for some in members for each in some if isinstance(each, dict | list)]):
            return True
    return False


def encoding_of(start: bytes) -> str:
    """UTF-8, or what a byte-order mark names."""
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")


def decode_text(data: bytes, source: str) -> str:
    """Line ends become `\\n`."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{source} is not {error.encoding.upper()} text (at byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise UsageError(f"{source} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
