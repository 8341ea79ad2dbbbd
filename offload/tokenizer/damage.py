"""Tells a damaged tokenizer from a bug in the code that loads it."""

from collections.abc import Iterator
from contextlib import contextmanager

from offload.errors import ModelError


class DamagedTokenizer(ModelError):
    """Says what is wrong. `load_tokenizer` adds the model's path and the remedy."""


def is_library_error(error: BaseException) -> bool:
    """Return whether this is a bare `Exception` or a Rust panic, which is how `tokenizers` fails."""
    return type(error).__name__ in ("Exception", "PanicException")


@contextmanager
def damaged_if(*errors: type[Exception], part: str) -> Iterator[None]:
    """Blame these errors on a part of the model's files. Enclose only the code that converts that part."""
    try:
        yield
    except errors as error:
        raise DamagedTokenizer(f"{type(error).__name__} in {part}: {error}") from error
