"""What a pack takes from its source beside the weights, and how it notices that the source has changed."""

import io
import os
from pathlib import Path

import xxhash

from offload.checkpoint import Checkpoint, layout
from offload.checkpoint.cursor import MAX_HEADER_NBYTES, Cursor, open_model_file
from offload.checkpoint.gguf_file import parse_gguf
from offload.errors import ModelError

_NUM_TENSORS = slice(8, 16)  # of a GGUF file's bytes


def name_of(checkpoint: Checkpoint) -> str:
    """Without the folders around it, since a pack may be published."""
    if checkpoint.manifest:
        return checkpoint.manifest.source
    for folder in checkpoint.path.parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            repo = folder.parent.name.removeprefix("models--").replace("--", "/")
            return f"{repo}:{layout.quant_of(checkpoint.path.name)}" if checkpoint.is_gguf else repo
    return Path(os.path.normpath(checkpoint.path)).name


def settings_paths(checkpoint: Checkpoint) -> dict[str, Path]:
    """By their names in the pack."""
    folder = checkpoint.path
    if checkpoint.manifest:
        return {name: folder / name for name in checkpoint.manifest.settings}
    if checkpoint.is_gguf:
        return {layout.PACK_METADATA: checkpoint.path}
    names = [name for name in layout.PACK_SETTINGS if (folder / name).is_file()]
    if not (tokenizer := layout.tokenizer_files(names)):
        raise ModelError(
            f"{folder} has no tokenizer, so its pack could not run. Copy the model's tokenizer.json into it."
        )
    return {name: folder / name for name in (layout.CONFIG, *layout.SETTINGS, *tokenizer) if name in names}


def read_setting(checkpoint: Checkpoint, name: str, path: Path) -> bytes:
    with open_model_file(path) as cursor:
        if name != layout.PACK_METADATA:
            return cursor.read(cursor.file_nbytes)
        starts = [tensor.offset for tensor in checkpoint.tensors.values() if tensor.path == path]
        header = bytearray(cursor.read(min(*starts, cursor.file_nbytes, MAX_HEADER_NBYTES)))
    # The metadata comes first. With no tensors declared, the parser stops at its end.
    header[_NUM_TENSORS] = bytes(8)
    parse_gguf(Cursor(stream := io.BytesIO(header), len(header), path))
    return bytes(header[: stream.tell()])


def fingerprint(checkpoint: Checkpoint) -> str:
    """Reading all of a model at every start would cost too much. Any write changes a file's times."""
    digest = xxhash.xxh3_64()
    for path in sorted(
        {*settings_paths(checkpoint).values(), *(t.path for t in checkpoint.tensors.values())}
    ):
        try:
            status = path.stat()
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}. Restore it.") from error
        digest.update(ascii((path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()
