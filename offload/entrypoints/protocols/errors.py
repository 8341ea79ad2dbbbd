"""Errors as a client sees them."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from offload.errors import ModelError, OffloadError, TooLong, UsageError

_FOLDERS = re.compile(r"""(?<!\w)(?:[A-Za-z]:|[~.]*)[\\/](?:[^\\/\n:'"]+[\\/])+""")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class APIError(OffloadError):
    """An error with its HTTP status. The message is fit for a client to read."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message.encode(errors="replace").decode())  # a file's name need not be Unicode
        self.status, self.code = status, code

    @staticmethod
    def of(error: Exception) -> "APIError":
        if isinstance(error, APIError):
            return error
        if isinstance(error, UsageError):
            return APIError(
                400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None
            )
        cause = str(error) if isinstance(error, OffloadError) else f"{type(error).__name__}: {error}"
        return APIError(500, without_folders(cause))

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


@contextlib.contextmanager
def blaming_the_request() -> Iterator[None]:
    """For reading one, where a model's error means that the chat template cannot render its messages."""
    try:
        yield
    except ModelError as error:
        raise UsageError(without_folders(str(error))) from None


def without_folders(message: str) -> str:
    return _FOLDERS.sub("", message)
