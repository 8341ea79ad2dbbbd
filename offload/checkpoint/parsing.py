"""Reading untrusted headers and JSON. Every length is checked against the file before it is allocated."""

import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeGuard

from offload.errors import ModelError, cause_of
from offload.inputs import nests_within
from offload.quant.formats import Format, TensorInfo
from offload.sizes import MIB, format_size

# This bounds both headers and JSON files. The largest real ones hold a vocabulary, in about 33 MiB.
MAX_HEADER_NBYTES = 100 * MIB
MAX_DIMS = 8

_LFS_POINTER = b"version https://git-lfs"

MAX_JSON_ITEMS = 1 << 22  # keys and values. Each takes up to 100 bytes of memory, and as few as 2 of text
MAX_JSON_NESTING = 64


class NoRangesError(ModelError):
    """A mirror of the hub cannot send a file's header by itself, though it can send the whole file."""


class QuantNeededError(ModelError):
    """A repository of GGUF files was given without a QUANT."""

    def __init__(self, message: str, repo: str = "") -> None:
        super().__init__(message)
        self.repo = repo


class JsonLimitError(ValueError):
    """The JSON may be valid, but it is too large or too deep to use."""


class SharedArray(NamedTuple):
    """A long array of one GGUF header, which the headers of the model's other quantizations repeat."""

    nbytes: int
    last_bytes: bytes
    value: Any


SharedArrays = dict[tuple[str, int, int], SharedArray]  # by key, type of item and count


@dataclass(frozen=True)
class ByteCursor:
    """A seekable stream of known size. `path` labels tensors and errors; it is never opened here."""

    stream: BinaryIO
    file_nbytes: int
    path: Path
    remedy: str = "Download it again."  # if it is damaged
    shared_arrays: SharedArrays | None = None  # only for comparing files, and never for running one

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}. {self.remedy}")

    def oversized(self) -> ModelError:
        return ModelError(
            f"{self.path} has more metadata than the limit of {format_size(MAX_HEADER_NBYTES)}. "
            "Check that it is the right file."
        )

    def require(self, end: int, what: str) -> None:
        """Raise unless the file reaches the offset `end`."""
        if end > self.file_nbytes:
            raise ModelError(
                f"{self.path} is truncated or damaged: {what} ends at byte {end:,}, "
                f"but the file has {self.file_nbytes:,}. {self.remedy}"
            )

    def read(self, nbytes: int) -> bytes:
        self.require(self.stream.tell() + nbytes, "its header")
        if nbytes > MAX_HEADER_NBYTES:
            raise self.oversized()
        data = self.stream.read(nbytes)
        if len(data) < nbytes:
            raise self.damaged("it shrank while it was being read")
        return data

    def uint(self, nbytes: int) -> int:
        return int.from_bytes(self.read(nbytes), "little")

    def tensor(self, name: str, offset: int, shape: object, format: Format) -> TensorInfo:
        """Describe a tensor. Every parser goes through this, so that no tensor lies outside its file."""
        if not (isinstance(shape, list | tuple) and len(shape) <= MAX_DIMS and all(map(is_count, shape))):
            raise self.damaged(f"tensor {name!r:.200} has no valid shape")
        if (shape[-1] if shape else 1) % format.block_size:
            raise self.damaged(f"the rows of tensor {name!r:.200} are not whole {format.name} blocks")
        tensor = TensorInfo(name, self.path, offset, tuple(shape), format)
        self.require(offset + tensor.nbytes, f"tensor {name!r:.200}")
        return tensor


def is_count(value: object) -> TypeGuard[int]:
    """Return whether a parsed value can be a size or an offset. `True` is an int, but not a count."""
    return type(value) is int and 0 <= value < 1 << 63


@contextmanager
def open_model_file(path: Path) -> Iterator[ByteCursor]:
    """Open one of a model's files, with a clear error for each usual way in which a download fails."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file. Put the model's file in its place.")
        with path.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
            if not start:
                raise ModelError(f"{path} is empty. Download it again.")
            if start == _LFS_POINTER:
                raise ModelError(
                    f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
                )
            file_nbytes = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            yield ByteCursor(stream, file_nbytes, path)
    except UnicodeEncodeError:
        raise ModelError(f"{path} cannot be named in this locale. Set PYTHONUTF8=1.") from None
    except FileNotFoundError:
        raise ModelError(f"{path} is missing. Download it into that folder.") from None
    except OSError as error:
        raise ModelError(
            f"{path} cannot be read: {cause_of(error)}. Check its permissions and its disk."
        ) from error


def read_file(path: Path) -> bytes:
    with open_model_file(path) as cursor:
        return cursor.read(cursor.file_nbytes)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8, with or without a BOM, or in UTF-16 as PowerShell writes it."""
    try:
        value = parse_json(read_file(path))
        if isinstance(value, dict):
            return value
        problem = "it does not begin with '{'"
    except JsonLimitError as error:
        raise ModelError(f"{path} is over a limit: {error}. Check that it is the right file.") from None
    except UnicodeDecodeError as error:
        problem = f"it is not {error.encoding.upper()} text at byte {error.start}"
    except ValueError as error:
        problem = str(error)
    raise ModelError(f"{path} is not a valid JSON object: {problem}. Correct it, or download it again.")


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def parse_json(data: bytes, make_object: Callable[[list[tuple[str, Any]]], Any] | None = None) -> Any:
    """Parse JSON. Raise `ValueError` if it is invalid, would take gigabytes, or is too deep to recurse on."""
    if sum(map(data.count, b",:[{")) > MAX_JSON_ITEMS:
        raise JsonLimitError(f"it has over {MAX_JSON_ITEMS:,} keys and values")
    with suppress(RecursionError):
        value = json.loads(data, object_pairs_hook=make_object)  # given bytes, it detects the encoding
        if nests_within(value, MAX_JSON_NESTING):
            return value
    raise JsonLimitError(f"its values are nested too deeply, over {MAX_JSON_NESTING} levels")
