"""Policy and hardware files: TOML in which every key is known and every value is checked."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offload import system
from offload.errors import UsageError, cause_of
from offload.inputs import Validator, decode_text, is_integer
from offload.sizes import KIB, format_size

VERSION = 1
MAX_NBYTES = 64 * KIB
# tomllib has no limits of its own. Its memory grows with the square of a key's parts, to gigabytes in a file
# of the allowed size, and it reads hexadecimal numbers that are too long for an error message to print.
MAX_KEY_PARTS = 64
MAX_NUMBER_CHARS = 500

_KEY_DOT = re.compile(r"""\.[ \t]*[\w"'-]""")
_LONG_NUMBER = re.compile(rf"\b\d\w{{{MAX_NUMBER_CHARS}}}")

# A wheel has the folder inside the package, and a checkout has it beside.
_PACKAGE = Path(__file__).parents[1]
_POLICIES = (_PACKAGE if (_PACKAGE / "policies").is_dir() else _PACKAGE.parent) / "policies"


def read_settings(
    source: str | os.PathLike[str], rules: Mapping[str, Validator], *, kind: str, presets_folder: str
) -> dict[str, Any]:
    """Return the checked values, by dotted key, of the preset that `source` names or else of that file."""
    presets = {path.stem: path for path in (_POLICIES / presets_folder).glob("*.toml")}
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{kind} must be a name or a file's path, not {source!r:.80}.")
    try:
        with presets.get(source, system.expand_path(source)).open("rb") as file:  # type: ignore[arg-type]
            data = file.read(MAX_NBYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read the {kind} file {os.fspath(source)!r}: {cause_of(error)}. "
            f"Give a TOML file, or one of {', '.join(sorted(presets))}."
        ) from error
    where = f"The {kind} file {source}"
    if len(data) > MAX_NBYTES:
        raise UsageError(f"{where} is over {format_size(MAX_NBYTES)}. Check that it is the right file.")
    text = decode_text(data, where)
    for number, line in enumerate(text.split("\n"), 1):
        if len(_KEY_DOT.findall(line)) >= MAX_KEY_PARTS or _LONG_NUMBER.search(line):
            raise UsageError(f"{where} has too long a key or number on line {number}. Shorten that line.")
    try:
        values = dict(_flatten(tomllib.loads(text)))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not valid TOML: {error}.") from error

    version = values.pop("version", 1)
    Validator("a whole number, without quotes", is_integer).check(f"version in {source}", version)
    if version != VERSION:
        raise UsageError(f"{where} has version {version!r:.20}, and this offload reads version {VERSION}.")
    for key, value in values.items():
        is_empty_section = value == {} and any(known.startswith(f"{key}.") for known in rules)
        if key in rules:
            rules[key].check(f"{key} in {source}", value)
        elif not is_empty_section:
            near = difflib.get_close_matches(key, rules, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The keys are: {', '.join(rules)}."
            raise UsageError(f"{where} has the unknown key {key!r:.80}. {hint}")
    return {key: value for key, value in values.items() if key in rules}


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
