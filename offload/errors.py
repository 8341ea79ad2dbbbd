"""Every error that offload raises on purpose. A message gives the cause, then the remedy."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any


class OffloadError(Exception):
    """The base class. It is raised directly for a failure while running, such as a read error."""

    replies: Sequence[Any] = ()  # From `LLM.generate_many`: each prompt's `Reply`, or None if it has none.


class UsageError(OffloadError, ValueError):
    """An argument or a prompt cannot be used."""


class PromptTooLongError(UsageError):
    """A prompt does not fit the context. `num_tokens` may be an estimate, and is 0 if there is none."""

    def __init__(self, message: str, *, num_tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.num_tokens = num_tokens
        self.context = context


class ModelError(OffloadError):
    """A model is missing, damaged or unsupported."""


class BudgetError(OffloadError):
    """The model cannot run within the memory allowed."""


def unshared(error: Exception) -> Exception:
    """Copy an error that a failed sweep may have given to other callers too, who may add to it."""
    if not isinstance(error, OffloadError):
        return error
    own = copy.copy(error)
    own.__cause__ = error.__cause__
    return own.with_traceback(error.__traceback__)


def cause_of(error: Exception) -> str:
    """Return an error's message without the number and path that an `OSError` adds."""
    return getattr(error, "strerror", None) or str(error)


@contextlib.contextmanager
def without_warnings(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
