"""Errors as a client sees them."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from offload.errors import ModelError, OffloadError, PromptTooLongError, UsageError
from offload.inputs import InvalidValueError

_FOLDERS = re.compile(r"""(?<!\w)(?:[A-Za-z]:|[~.]*)[\\/](?:[^\\/\n:'"]+[\\/])+""")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class APIError(OffloadError):
    """An error with its HTTP status. The message is fit for a client to read."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message.encode(errors="replace").decode())  # A file's name need not be Unicode.
        self.status = status
        self.code = code
        self.param = param

    @staticmethod
    def from_exception(error: Exception) -> "APIError":
        if isinstance(error, APIError):
            return error
        if isinstance(error, InvalidValueError):
            return APIError(400, str(error), param=error.name)
        if isinstance(error, UsageError):
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
            return APIError(400, str(error), code)
        cause = str(error) if isinstance(error, OffloadError) else f"{type(error).__name__}: {error}"
        return APIError(500, without_folders(cause))

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@contextlib.contextmanager
def template_errors_as_usage() -> Iterator[None]:
    """Blame a `ModelError` on the request that is being parsed: the chat template cannot render it."""
    try:
        yield
    except ModelError as error:
        raise UsageError(without_folders(str(error))) from None


def without_folders(message: str) -> str:
    """Strip the folders from any paths, so that clients do not learn the server's layout."""
    return _FOLDERS.sub("", message)
