import io
import os
import zipfile

import pytest
import torch

from offload.checkpoint.locate import open_checkpoint
from offload.checkpoint.pytorch import load_pickle, parse_torch
from offload.errors import ModelError
from offload.sizes import GIB
from tests.checkpoint.samples import (
    assert_holds,
    assert_survives_damage,
    cursor_over,
    refusal,
    write_json,
)


def dump(state, is_zip=True, **options):
    file = io.BytesIO()
    torch.save(state, file, _use_new_zipfile_serialization=is_zip, **options)
    return file.getvalue()


def rezip(data, file, compression=zipfile.ZIP_STORED, **replaced):
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, replaced.get(name.rpartition("/")[2], source.read(name)))


both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_state_dict(folder, is_zip, protocol):
    state = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5)).state_dict()
    fused = torch.randn(6, 4).half()
    state |= {
        "fused": fused,
        "tied": fused,
        "slice": fused[2:5],
        "column": torch.randn(1, 4).bfloat16().T,
        "parameter": torch.nn.Parameter(torch.randn(2, 2)),
        "mask": torch.tensor([True, False, True]),
        **{f"many.{i}": torch.randn(1) for i in range(60)},  # enough for the pickle's long memo indices
    }
    (folder / "pytorch_model.bin").write_bytes(dump(state, is_zip, pickle_protocol=protocol))
    checkpoint = open_checkpoint(folder)
    assert_holds(checkpoint, state)
    tensors = checkpoint.tensors
    assert tensors["tied"].offset == tensors["fused"].offset == tensors["slice"].offset - 16
    assert [tensors[name].format.name for name in ("0.weight", "tied", "column")] == ["F32", "F16", "BF16"]


def test_shards(folder):
    state = {"a": torch.randn(2, 3), "b": torch.randn(4)}
    for name, values in state.items():
        torch.save({name: values}, folder / f"{name}.bin")
    write_json(folder / "pytorch_model.bin.index.json", {"weight_map": {"a": "a.bin", "b": "b.bin"}})
    assert_holds(open_checkpoint(folder), state)


def test_zip64_offsets_past_4_gib(folder):
    state = {"w": torch.randn(4)}
    with (folder / "pytorch_model.bin").open("wb") as file:
        file.write(b"PK\x03\x04")
        file.seek(5 * GIB)
        rezip(dump(state), file)
    checkpoint = open_checkpoint(folder)
    assert checkpoint.tensors["w"].offset > 5 * GIB
    assert_holds(checkpoint, state)


@both_formats
def test_pickled_code_is_named_and_never_runs(folder, is_zip):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    (folder / "pytorch_model.bin").write_bytes(dump({"w": MakesFolder()}, is_zip))
    assert ".mkdir'" in refusal(folder)
    assert not (folder / "made").exists()


@both_formats
@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"w": torch.ones(2, 3).T}, "'w' is not contiguous"),
        ({"w": torch.ones(1).expand(4)}, "'w' is larger than its storage|truncated"),
        ({"w": torch.ones(2)._neg_view()}, "pending negation"),
        ({"epoch": 3}, "'epoch' is not a tensor"),
        ([torch.ones(1)], "not a dictionary"),
        (torch.nn.Linear(1, 1), r"torch\.nn\.modules\.linear\.Linear"),
    ],
)
def test_unusable_contents(is_zip, state, cause):
    with pytest.raises(ModelError, match=cause):
        parse_torch(cursor_over(dump(state, is_zip)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compression": zipfile.ZIP_DEFLATED}, "data.pkl' is compressed"),
        ({"byteorder": "big"}, "big-endian"),
    ],
)
def test_unusable_archives(folder, changes, cause):
    rezip(dump({"w": torch.ones(2)}), folder / "pytorch_model.bin", **changes)
    assert cause in refusal(folder)


@both_formats
def test_truncated(is_zip):
    with pytest.raises(ModelError, match="truncated"):
        parse_torch(cursor_over(dump({"w": torch.ones(100)}, is_zip)[:-30]))


def test_huge_memo_index_costs_nothing():
    assert load_pickle(cursor_over(b"\x80\x02}r\xff\xff\xff\xff.")) == ({}, [])


def test_nested_key_is_never_hashed():
    doubling = b"q\x00h\x00\x86" * 64  # x = (x, x)
    with pytest.raises(ModelError, match="keys are not names"):
        load_pickle(cursor_over(b"\x80\x02})" + doubling + b"Ns."))


@both_formats
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_damage(is_zip):
    assert_survives_damage(parse_torch, dump({"a": torch.ones(2, 2), "b": torch.ones(1).half()}, is_zip))
