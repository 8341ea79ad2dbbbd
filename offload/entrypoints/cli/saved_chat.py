"""The files of `/save` and `/load`, whose format is in docs/command-line.md."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offload import system
from offload.checkpoint.parsing import parse_json
from offload.errors import UsageError, cause_of
from offload.inputs import read_text
from offload.tokenizer.tokenizer import max_prompt_chars

Message = dict[str, str]

VERSION = 1
_MESSAGE_KEYS = {"role", "content", "reasoning_content"}
# The plan's room for tokenizing a whole context also covers a file within these limits.
_MAX_NBYTES_PER_CHAR = 4
_MAX_MARKS_PER_TOKEN = 4
_SPARE_MARKS = 10_000


@dataclass
class SavedChat:
    system: str | None
    turns: list[tuple[Message, Message]]
    unanswered: str | None
    options: dict[str, Any]
    is_foreign: bool = False  # Another program wrote its file, which may hold more than this.

    @property
    def messages(self) -> list[Message]:
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        messages += [message for turn in self.turns for message in turn]
        if self.unanswered is not None:
            messages.append({"role": "user", "content": self.unanswered})
        return messages


def file_stamp(path: Path) -> tuple[int, int, int] | None:
    """Return what changes when anything else writes the file, or None if there is no file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def save_chat(chat: SavedChat, model: str, path: Path) -> None:
    """Write the file whole or not at all. Only its owner may read it."""
    fields = {"version": VERSION, "model": model, "options": chat.options, "messages": chat.messages}
    data = json.dumps(fields, ensure_ascii=False, indent=2).encode(errors="backslashreplace") + b"\n"
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a folder or a device. Give a file's name.")
        temporary = path.with_name(f".{system.unique_name()}")
        temporary.touch(0o600, exist_ok=False)
        try:
            with temporary.open("wb") as file:
                file.write(data)
                system.sync(file)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be written: {cause_of(error)}. Save it elsewhere.") from None


def load_chat(path: Path, context: int) -> SavedChat:
    data = read_text(path, str(path), _MAX_NBYTES_PER_CHAR * max_prompt_chars(context)).encode()
    if sum(map(data.count, b",:[{")) > _MAX_MARKS_PER_TOKEN * context + _SPARE_MARKS:
        raise UsageError(f"{path} is more than the context holds. Start again with a larger --context.")
    try:
        fields = parse_json(data)
        return _chat_in({"messages": fields} if isinstance(fields, list) else fields)
    except ValueError as error:
        raise UsageError(f"{path} is not a saved chat that can be loaded: {error}.") from None


def _chat_in(fields: object) -> SavedChat:
    if not isinstance(fields, dict) or not isinstance(fields.get("messages"), list):
        raise ValueError("it has no list of messages")
    if fields.get("version", VERSION) != VERSION:
        raise ValueError(f"its version is {fields['version']!r:.20}, and this offload reads {VERSION}")
    options = fields.get("options", {})
    if not isinstance(options, dict):
        raise ValueError("its options are not an object")
    messages = [_checked(number, each) for number, each in enumerate(fields["messages"], 1)]
    has_system = bool(messages) and messages[0]["role"] == "system"
    rest = messages[1:] if has_system else messages
    for index, message in enumerate(rest):
        expected = "assistant" if index % 2 else "user"
        if message["role"] != expected:
            raise ValueError(f"the role of message {index + 1 + has_system} must be {expected}")
    return SavedChat(
        system=messages[0]["content"] if has_system else None,
        turns=list(zip(rest[::2], rest[1::2], strict=False)),
        unanswered=rest[-1]["content"] if len(rest) % 2 else None,
        options=options,
        is_foreign="version" not in fields,
    )


def _checked(number: int, given: object) -> Message:
    if not isinstance(given, dict):
        raise ValueError(f"message {number} is not an object")
    message = {key: value for key, value in given.items() if value is not None}
    if unknown := message.keys() - _MESSAGE_KEYS:
        raise ValueError(f"message {number} has {min(unknown)!r:.40}, which a chat here cannot hold")
    for key in ("role", "content", *message):
        if not isinstance(message.get(key), str):
            raise ValueError(f"the {key} of message {number} is not a string")
    return message
