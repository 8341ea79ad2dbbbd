"""Errors as a client sees them."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from offload.errors import ModelError, OffloadError, PromptTooLongError, UsageError
from offload.inputs import InvalidValueError

_FOLDERS = re.compile(r"""(?<!\w)(?:[A-Za-z]:|[~.]*)[\\/](?:[^\\/\n:'"]+[\\/])+""")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_LLAMA_CPP_TYPES = _TYPES | {404: "not_found_error", 500: "server_error", 503: "unavailable_error"}
CONTEXT_EXCEEDED = "context_length_exceeded"


class APIError(OffloadError):
    """An error with its HTTP status. The message is fit for a client to read."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message.encode(errors="replace").decode())  # A file's name need not be Unicode.
        self.status = status
        self.code = code
        self.param = param

    @staticmethod
    def from_exception(error: BaseException) -> "APIError":
        if isinstance(error, APIError):
            return error
        if isinstance(error, InvalidValueError):
            return APIError(400, str(error), param=error.name)
        if isinstance(error, PromptTooLongError):
            return APIError(400, _overflow_message(error), CONTEXT_EXCEEDED)
        if isinstance(error, UsageError):
            return APIError(400, str(error))
        cause = str(error) if isinstance(error, OffloadError) else f"{type(error).__name__}: {error}"
        return APIError(500, without_folders(cause))

    @property
    def body(self) -> dict[str, Any]:
        """The error in OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    @property
    def llama_cpp_body(self) -> dict[str, Any]:
        kind = _LLAMA_CPP_TYPES.get(self.status, "invalid_request_error")
        if self.code == CONTEXT_EXCEEDED:
            kind = "exceed_context_size_error"
        return {"error": {"code": self.status, "message": str(self), "type": kind}}


def _overflow_message(error: PromptTooLongError) -> str:
    """Use each phrase that agents look for before they compact a conversation.

    pi, LangChain and Claude Code know "prompt is too long", and Claude Code reads the two numbers after it.
    litellm knows "this model's maximum context length is", and others know "exceeds the context window".
    Codex goes by the error's code.
    """
    if error.num_tokens:
        counts = f": {error.num_tokens} tokens > {error.context - 1} maximum"
        remedy = "Shorten it, or raise --context."
    else:
        counts = ""
        remedy = str(error)
    return (
        f"The prompt is too long{counts}. With a reply it exceeds the context window, "
        f"since this model's maximum context length is {error.context} tokens. {remedy}"
    )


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
