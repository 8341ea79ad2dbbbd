"""OpenAI's protocol without HTTP: request bodies to sequences, and their events to response objects."""

from offload.protocol.answers import Answer
from offload.protocol.errors import Refusal
from offload.protocol.requests import Request, chat_request, completion_request

__all__ = ["Answer", "Refusal", "Request", "chat_request", "completion_request"]
