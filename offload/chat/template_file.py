"""Reads the chat template that a user gives in place of the model's."""

import json
import re
from pathlib import Path

from offload.chat.render import render_chat
from offload.chat.template import MAX_TEMPLATE_CHARS
from offload.errors import OffloadError, UsageError
from offload.inputs import read_text

_MAX_NBYTES = 16 * MAX_TEMPLATE_CHARS  # A tokenizer's config also lists its added tokens.


def read_template_file(path: Path) -> str:
    """Read Jinja, or the `chat_template` of a `.json` file. Refuse a template that shows no message."""
    name = f"The chat template {path}"
    source = read_text(path, name, _MAX_NBYTES)
    if path.suffix.lower() == ".json":
        source = _template_in_json(source, name)
    tokens = {"bos_token": "", "eos_token": ""}
    try:
        render_chat(source, [{"role": "user", "content": "Hi"}], [], tokens, {})
    except OffloadError as error:
        cause, _, _ = str(error).rpartition(". ")  # Its last sentence is advice on a model's own template.
        raise UsageError(f"{path} cannot be used. {cause or error}. Give a Jinja chat template.") from error
    return source


def _template_in_json(text: str, name: str) -> str:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}. Correct it.") from None
    match config:
        case {"chat_template": str(source)}:
            if re.search("[\ud800-\udfff]", source):
                raise UsageError(f"{name} holds a lone surrogate, which is not text. Correct it.")
            return source
    raise UsageError(f"{name} is JSON with no string under chat_template. Give the Jinja file itself.")
