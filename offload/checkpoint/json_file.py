"""The JSON of a model: configs, indexes, vocabularies and headers."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offload.checkpoint.cursor import read_file
from offload.errors import ModelError
from offload.inputs import nests_within

MAX_JSON_ITEMS = 1 << 22  # keys and values. Each takes up to 100 bytes of memory, and as few as 2 of text
MAX_JSON_NESTING = 64


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file: UTF-8 with or without a BOM, or UTF-16 as PowerShell writes it."""
    try:
        if isinstance(value := parse_json(read_file(path)), dict):
            return value
        problem = "it does not begin with '{'"
    except UnicodeDecodeError as error:
        problem = f"it is not {error.encoding.upper()} text at byte {error.start}"
    except ValueError as error:
        problem = str(error)
    raise ModelError(f"{path} is not a valid JSON object: {problem}. Correct it, or download it again.")


def parse_json(data: bytes, make_object: Callable[[list[tuple[str, Any]]], Any] | None = None) -> Any:
    """Raises ValueError, also for what would take gigabytes, or be too deep for code that recurses."""
    if sum(map(data.count, b",:[{")) > MAX_JSON_ITEMS:
        raise ValueError(f"it has over {MAX_JSON_ITEMS:,} keys and values")
    with contextlib.suppress(RecursionError):
        value = json.loads(data, object_pairs_hook=make_object)  # given bytes, it detects the encoding
        if nests_within(value, MAX_JSON_NESTING):
            return value
    raise ValueError(f"its values are nested too deeply, over {MAX_JSON_NESTING} levels")
