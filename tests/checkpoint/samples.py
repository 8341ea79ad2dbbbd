"""Small model files from the reference writers, and checks that the checkpoint tests share."""

import contextlib
import io
import json
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offload.checkpoint.locate import open_checkpoint
from offload.checkpoint.parsing import ByteCursor
from offload.errors import ModelError
from offload.sizes import MIB

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def write_gguf(path, tensors, describe=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    describe(writer)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_header_and_tensors(path, metadata, tensors, **options):
    """Write a GGUF file from parsed metadata, and from arrays or the tensors of another file."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if isinstance(value, np.ndarray | list):
            writer.add_array(key, value.tolist() if isinstance(value, np.ndarray) else value)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, np.ndarray):
            writer.add_tensor(name, tensor)
        else:
            data = np.frombuffer(stored_bytes(tensor), np.uint8).reshape(*tensor.shape[:-1], -1)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[tensor.format.name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def matrices(count):
    return {f"w{i}": np.arange(6, dtype=np.float32).reshape(2, 3) + i for i in range(count)}


def stored_bytes(tensor):
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset)
        return file.read(tensor.nbytes)


def assert_holds(checkpoint, expected):
    """Assert that the checkpoint lists exactly these tensors, and that their values lie where it says."""
    assert checkpoint.tensors.keys() == expected.keys()
    for name, values in expected.items():
        tensor = checkpoint.tensors[name]
        assert (tensor.name, tensor.shape) == (name, values.shape)
        assert stored_bytes(tensor) == _bytes_of(values)


def _bytes_of(values):
    if isinstance(values, np.ndarray):
        return values.tobytes()
    import torch  # Only tests that have torch give its tensors. Under Wine there is none.

    return bytes(values.detach().flatten().view(torch.uint8).tolist())


def refusal(model):
    with pytest.raises(ModelError) as caught:
        open_checkpoint(model)
    return str(caught.value)


def cursor_over(data):
    return ByteCursor(io.BytesIO(data), len(data), Path("sample"))


def assert_survives_damage(parse, data):
    """Assert that damaged copies give tensors inside the file or a ModelError, and allocate little."""
    positions = st.integers(0, len(data) - 1)
    patches = st.binary(min_size=1, max_size=8) | st.sampled_from(
        [b"\xff" * 8, b"\0" * 8, b"\xff\xff\xff\x7f"]
    )

    @settings(max_examples=150, deadline=None, database=None, derandomize=True)
    @given(st.lists(st.tuples(positions, patches), min_size=1, max_size=3), st.none() | positions)
    def check(edits, cut):
        damaged = bytearray(data)
        for position, patch in edits:
            damaged[position : position + len(patch)] = patch
        # It is buffered like a real file, which unlike BytesIO allocates whatever a read asks for.
        cursor = ByteCursor(io.BufferedReader(io.BytesIO(damaged[:cut])), len(damaged[:cut]), Path("sample"))
        tracemalloc.start()
        try:
            with contextlib.suppress(ModelError):
                for tensor in parse(cursor).values():
                    assert 0 <= tensor.offset <= tensor.offset + tensor.nbytes <= cursor.file_nbytes
            assert tracemalloc.get_traced_memory()[1] < 4 * MIB
        finally:
            tracemalloc.stop()

    assert parse(cursor_over(data))
    check()
