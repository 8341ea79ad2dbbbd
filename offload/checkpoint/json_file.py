"""The small JSON files of a model: configs, indexes and tokenizers."""

import json
from pathlib import Path
from typing import Any

from offload.checkpoint.cursor import open_model_file
from offload.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file: UTF-8 with or without a BOM, or UTF-16 as PowerShell writes it."""
    with open_model_file(path) as cursor:
        data = cursor.read(cursor.file_nbytes)
    try:
        value = json.loads(data)  # given bytes, json detects the encoding itself
    except RecursionError:
        problem = "its values are nested too deeply"
    except ValueError as error:
        problem = str(error)
    else:
        if isinstance(value, dict):
            return value
        problem = "it does not begin with '{'"
    raise ModelError(f"{path} is not a valid JSON object: {problem}. Correct it, or download it again.")
