"""What tells the states of one model and its settings from those of any other.

Stored prompts are found by it, and batch jobs resumed, so a change to what is hashed loses them all.
"""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offload import system
from offload.checkpoint.local import Checkpoint
from offload.config import EngineConfig
from offload.errors import ModelError
from offload.layers.model import ModelSpec
from offload.memory.kv_layout import KVLayout, LayerLayout
from offload.ops.pages import PAGE_TOKENS, PageLayout
from offload.pack.contents import LOSSLESS
from offload.quant.formats import TensorInfo

_SAMPLE_NBYTES = 4096
_MAX_SAMPLES, _ENOUGH_SAMPLES = 4, 4096  # of one tensor, and of a model, whose every tensor still gives one
_IDLE_KEYS = "tokenizer.", "split.", "_name_or_path", "transformers_version"  # how they begin


def state_identity(checkpoint: Checkpoint, spec: ModelSpec, settings: EngineConfig) -> bytes:
    """It depends on no path, budget or device, but on a sidecar's layers.

    `checkpoint` is the pack, if the weights are compressed.
    """
    layout = KVLayout.of(spec, settings.cache_format, bits=settings.cache_bits)
    return _digest(*_facts(checkpoint), settings.dtype, PAGE_TOKENS, list(map(_geometry, layout.layers)))


def model_identity(source: Checkpoint, compression: str | None) -> bytes:
    """Of the weights that a run computes with. No pack need have been made."""
    return _digest(*_facts(source), None if compression == LOSSLESS else compression)


def _facts(checkpoint: Checkpoint) -> tuple[object, object]:
    config = {key: value for key, value in checkpoint.config.items() if not key.startswith(_IDLE_KEYS)}
    if manifest := checkpoint.manifest:  # whose checksums cover every byte
        return config, [manifest.files[name].checksum for name in sorted(manifest.weights)]
    return config, _sampled(checkpoint.tensors)


def _digest(*facts: object) -> bytes:
    text = json.dumps(facts, sort_keys=True, default=np.ndarray.tolist)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _geometry(layer: LayerLayout) -> tuple[Any, ...]:
    if isinstance(layer, PageLayout):
        heads = layer.num_kv_heads, layer.head_dim, layer.head_nbytes, layer.has_values, layer.index_dim
        return *heads, layer.format.name, layer.bits, layer.window, layer.page_nbytes
    return layer.width, layer.num_taps, layer.dilation, layer.state_size


def _sampled(tensors: Mapping[str, TensorInfo]) -> str:
    """The same however the tensors are shared out among files."""
    count, total = min(max(_ENOUGH_SAMPLES // len(tensors), 1), _MAX_SAMPLES), 0
    for path in {tensor.path for tensor in tensors.values()}:
        own = sorted((each for each in tensors.values() if each.path == path), key=lambda each: each.offset)
        try:
            with system.open_scattered(path) as file:
                total ^= _fold(file, own, count)
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}. Restore it.") from error
    return f"{total:032x}"


def _fold(file: io.FileIO, tensors: list[TensorInfo], count: int) -> int:
    total = 0
    for tensor in tensors:
        description = json.dumps((tensor.name, tensor.shape, tensor.format.name))
        digest = hashlib.blake2b(description.encode(), digest_size=16)
        for offset, nbytes in _samples(tensor, count):
            file.seek(offset)
            digest.update(file.read(nbytes))
            start = offset - offset % system.IO_ALIGNMENT
            system.drop_cached(file, start, _SAMPLE_NBYTES + system.IO_ALIGNMENT)
        total ^= int.from_bytes(digest.digest())
    return total


def _samples(tensor: TensorInfo, count: int) -> Iterator[tuple[int, int]]:
    """The middle of each of so many equal parts, or all of a small one."""
    for index in range(count):
        start, stop = (tensor.nbytes * each // count for each in (index, index + 1))
        nbytes = min(stop - start, _SAMPLE_NBYTES)
        yield tensor.offset + (start + stop - nbytes) // 2, nbytes
