"""Validates the values that users pass, and decodes text however their editor or shell saved it."""

import json
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

from offload.errors import UsageError, cause_of


class InvalidValueError(UsageError):
    def __init__(self, message: str, name: str | None = None) -> None:
        super().__init__(message)
        self.name = name  # the option or field at fault


class Validator(NamedTuple):
    expected: str  # completes the sentence "x must be ..."
    allows: Callable[[Any], bool]

    def check(self, name: str, value: object) -> None:
        if not self.allows(value):
            raise InvalidValueError(f"{name} must be {self.expected}, not {value!r:.80}.", name)


class Option(NamedTuple):
    """Declares an option, as the `Annotated` metadata of a key in a `TypedDict`."""

    validator: Validator
    metavar: str = ""
    help: str = ""  # An option without help has no flag on the command line.
    default: Any = None


def declared_options(typed_dict: type) -> dict[str, Option]:
    return {name: annotation.__metadata__[0] for name, annotation in typed_dict.__annotations__.items()}


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any, maximum: float) -> bool:
    return (
        isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= cast(float, value) <= maximum
    )


def count_up_to(maximum: int) -> Validator:
    return Validator(
        f"a whole number from 1 to {maximum}", lambda value: is_integer(value) and 1 <= value <= maximum
    )


def one_of(*choices: str) -> Validator:
    return Validator(
        f"one of {', '.join(choices)}", lambda value: isinstance(value, str) and value in choices
    )


COUNT = Validator("a whole number of 1 or more", lambda value: is_integer(value) and value >= 1)


def nests_within(value: object, max_depth: int) -> bool:
    """Return whether parsed JSON nests objects and lists no more than `max_depth` deep."""
    kinds = dict, list  # A union would be built anew for each of a header's million values.
    containers: list[Any] = [[value]]
    for _ in range(max_depth + 1):
        groups = (parent.values() if isinstance(parent, dict) else parent for parent in containers)
        containers = [child for group in groups for child in group if isinstance(child, kinds)]
        if not containers:
            return True
    return False


def detect_encoding(start: bytes) -> str:
    """Return the encoding that a byte-order mark names, or else UTF-8."""
    encoding = json.detect_encoding(start)
    # It names a byte order only where it guesses from NUL bytes, which would let binary files pass as text.
    return "utf-8" if encoding.endswith(("-le", "-be")) else encoding


def decode_text(data: bytes, source: str) -> str:
    """Decode a file that errors will call `source`, and turn its line ends into `\\n`."""
    try:
        text = data.decode(detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{source} is not {error.encoding.upper()} text (at byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise UsageError(f"{source} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, source: str, max_nbytes: int) -> str:
    """Read a user's file, or pipe, of text. Errors call it `source`."""
    try:
        with path.open("rb") as file:
            data = file.read(max_nbytes + 1)
    except (OSError, ValueError) as error:
        cause = cause_of(error)
        raise UsageError(f"{source} cannot be read: {cause}. Check the path.") from None
    if len(data) > max_nbytes:
        raise UsageError(f"{source} is over {max_nbytes:,} bytes. Check that it is the right file.")
    return decode_text(data, source)
