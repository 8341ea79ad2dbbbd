"""Loads a model's tokenizer, whatever the format of its checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offload.errors import ModelError
from offload.tokenizer.damage import DamagedTokenizer, is_library_error
from offload.tokenizer.gguf import load_gguf
from offload.tokenizer.hf import load_folder
from offload.tokenizer.tokenizer import Tokenizer


def load_tokenizer(checkpoint_path: Path, gguf_metadata: Mapping[str, Any] | None) -> Tokenizer:
    """Load the tokenizer in a GGUF file's metadata or, without metadata, in the checkpoint's folder."""
    try:
        return load_folder(checkpoint_path) if gguf_metadata is None else load_gguf(gguf_metadata)
    except BaseException as error:
        if not (isinstance(error, DamagedTokenizer) or is_library_error(error)):
            raise
        raise ModelError(
            f"The tokenizer of {checkpoint_path} is damaged ({error}). Download or convert the model again."
        ) from error
