"""Where the tensors lie in a file from `torch.save`, in its zip format or the legacy one before it."""

import os
import struct
import zipfile
from dataclasses import dataclass

from offload.checkpoint.cursor import Cursor
from offload.checkpoint.inert_pickle import View, load_pickle
from offload.errors import ModelError
from offload.sizes import MIB, format_size
from offload.spec.tensors import TensorInfo

MAX_DIRECTORY_NBYTES = 4 * MIB  # of a zip. An entry takes about 100 bytes, and 500 once it is read

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_ENTRY = struct.Struct("<4s22xHH")  # magic, then the lengths of the name and of the extra field
_PICKLE_MAGIC = b"\x80"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

_Spans = dict[str, range]  # a storage's key to its bytes in the file


def parse_torch(cursor: Cursor) -> dict[str, TensorInfo]:
    magic = cursor.read(len(_ZIP_MAGIC))
    cursor.stream.seek(0)
    if magic == _ZIP_MAGIC:
        state, spans = _parse_zip(cursor)
    elif magic.startswith(_PICKLE_MAGIC) and load_pickle(cursor)[0] == _LEGACY_MAGIC:
        state, spans = _parse_legacy(cursor)
    else:
        raise ModelError(f"{cursor.path} is not a PyTorch checkpoint. Download it again.")
    if not isinstance(state, dict):
        raise _unusable(cursor, "it is not a dictionary of tensors")
    return {name: _tensor(cursor, name, view, spans) for name, view in state.items()}


def _tensor(cursor: Cursor, name: str, view: object, spans: _Spans) -> TensorInfo:
    if not isinstance(view, View):
        raise _unusable(cursor, f"its entry {name!r:.200} is not a tensor")
    if view.storage.key not in spans:
        raise cursor.damaged(f"the data of tensor {name!r:.200} is missing")
    span, format = spans[view.storage.key], view.storage.format
    tensor = cursor.tensor(name, span.start + format.nbytes(view.start), view.shape, format)
    if tensor.offset + tensor.nbytes > span.stop:
        raise cursor.damaged(f"tensor {name!r:.200} is larger than its storage")
    if tensor.nbytes and not _is_contiguous(view):
        raise _unusable(cursor, f"tensor {name!r:.200} is not contiguous")
    return tensor


def _is_contiguous(view: View) -> bool:
    if len(view.shape) != len(view.strides):
        return False
    expected = 1
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _parse_legacy(cursor: Cursor) -> tuple[object, _Spans]:
    """Four more pickles follow the magic one, then each storage as a count and its values."""
    _version, _system = load_pickle(cursor), load_pickle(cursor)  # the data is little-endian on any system
    state, storages = load_pickle(cursor)
    by_key = {storage.key: storage for storage in storages}
    keys, _ = load_pickle(cursor)
    if not (isinstance(keys, list) and all(isinstance(key, str) and key in by_key for key in keys)):
        raise cursor.damaged("its list of storages does not match its tensors")
    spans = {}
    for key in keys:
        storage = by_key[key]
        if cursor.uint(8) != storage.num_values:
            raise cursor.damaged(f"storage {key!r:.200} has the wrong length")
        start = cursor.stream.tell()
        spans[key] = range(start, start + storage.format.nbytes(storage.num_values))
        cursor.require(spans[key].stop, f"storage {key!r:.200}")
        cursor.stream.seek(spans[key].stop)
    return state, spans


def _parse_zip(cursor: Cursor) -> tuple[object, _Spans]:
    """One folder holds `data.pkl`, and each storage as `data/KEY`."""
    try:
        entries = zipfile.ZipFile(_BoundedStream(cursor)).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError):
        raise cursor.damaged("its zip directory is malformed, or the file is truncated") from None
    spans = {entry.filename.partition("/")[2]: _entry_span(cursor, entry) for entry in entries}
    if "byteorder" in spans:
        cursor.stream.seek(spans["byteorder"].start)
        if cursor.read(3) == b"big":
            raise _unusable(cursor, "it is big-endian")
    if "data.pkl" not in spans:
        raise cursor.damaged("its data.pkl is missing")
    cursor.stream.seek(spans["data.pkl"].start)
    state, _ = load_pickle(cursor)
    return state, {
        name.removeprefix("data/"): span for name, span in spans.items() if name.startswith("data/")
    }


def _entry_span(cursor: Cursor, entry: zipfile.ZipInfo) -> range:
    name = f"{entry.filename!r:.200}"
    if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
        raise _unusable(cursor, f"its entry {name} is compressed or encrypted")
    if not 0 <= entry.header_offset < cursor.file_nbytes:
        raise cursor.damaged(f"its entry {name} lies outside the file")
    # torch aligns data by padding the entry's own header, so the directory does not say where it starts.
    cursor.stream.seek(entry.header_offset)
    magic, name_nbytes, extra_nbytes = _ZIP_ENTRY.unpack(cursor.read(_ZIP_ENTRY.size))
    if magic != _ZIP_MAGIC:
        raise cursor.damaged(f"its entry {name} has no header")
    start = cursor.stream.tell() + name_nbytes + extra_nbytes
    cursor.require(start + entry.file_size, f"its entry {name}")
    return range(start, start + entry.file_size)


@dataclass(frozen=True)
class _BoundedStream:
    """zipfile reads as large a directory as the file claims to have. This puts a limit on it."""

    cursor: Cursor

    def tell(self) -> int:
        return self.cursor.stream.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.cursor.stream.seek(offset, whence)

    def read(self, nbytes: int = -1) -> bytes:
        left = max(self.cursor.file_nbytes - self.tell(), 0)
        if (nbytes := left if nbytes < 0 else min(nbytes, left)) > MAX_DIRECTORY_NBYTES:
            raise _unusable(self.cursor, f"its zip directory is over {format_size(MAX_DIRECTORY_NBYTES)}")
        return self.cursor.read(nbytes)


def _unusable(cursor: Cursor, cause: str) -> ModelError:
    return ModelError(f"{cursor.path} cannot be read in place: {cause}. Use a safetensors copy of the model.")
