"""A line of the output, in OpenAI's format. Its `id` says what it answers, so a job needs no other state."""

import json
import re
from typing import Any, NamedTuple, Self

from offload.batch.lines import Line
from offload.errors import UsageError

VERSION = 1
INVALID = "invalid_request"  # the code of the one error that is sure to come again
OPENING = b'{"id": "batch_req_'

_ID = re.compile(r"batch_req_v(?P<version>[0-9]{1,9})_(?P<rest>.*)")
_REST = re.compile(r"(?P<model>[0-9a-f]{16})_(?P<digest>[0-9a-f]{16})")


class Failure(NamedTuple):
    code: str
    message: str


class Result(NamedTuple):
    line: Line
    outcome: dict[str, Any] | Failure  # a response's body
    num_tokens: int = 0  # in all its sequences


class Stamp(NamedTuple):
    """What resuming needs of a record."""

    custom_id: object
    model: str
    digest: str
    error_code: object  # None for a result

    @classmethod
    def of(cls, text: bytes) -> Self | None:
        """None if it is no record of ours."""
        try:
            record = json.loads(text.decode("utf-8-sig"))
            found, custom_id = _ID.fullmatch(record["id"]), record["custom_id"]
            code = record["error"] and record["error"]["code"]
        except (ValueError, RecursionError, TypeError, KeyError):
            return None
        if found and int(found["version"]) > VERSION:
            raise UsageError("A newer offload wrote that output. Upgrade, or give -o another file.")
        if not (found and (rest := _REST.fullmatch(found["rest"])) and isinstance(custom_id, str | int)):
            return None
        return cls(custom_id, rest["model"], rest["digest"], code)


def model_digest(identity: bytes) -> str:
    return identity[:8].hex()


def record_of(result: Result, model: str, digest: str) -> bytes:
    line, outcome, _ = result
    record: dict[str, Any] = {
        "id": f"batch_req_v{VERSION}_{model}_{digest}",
        "custom_id": line.custom_id,
        "response": None,
        "error": None,
    }
    if isinstance(outcome, Failure):
        message = f"Line {line.number}: {outcome.message}"
        record["error"] = {"code": outcome.code, "message": message, "line": line.number}
    else:
        record["response"] = {"status_code": 200, "request_id": f"req_{digest}", "body": outcome}
    return json.dumps(record).encode() + b"\n"  # in ASCII, since some readers end a line at U+2028
