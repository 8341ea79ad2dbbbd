"""A damaged pack is reported with the name of the file, and its weights are never used."""

import contextlib
import json
import os
import re
import shutil
from dataclasses import replace

import pytest

from offload import LLM, ModelError
from offload.backends.cpu.device import CpuDevice
from offload.checkpoint import pack_reader
from offload.checkpoint.locate import open_checkpoint
from offload.checkpoint.pack_format import Manifest, ManifestEntry
from offload.checkpoint.reader import Reader
from offload.memory.placement import Split
from offload.sizes import round_up
from offload.trace import Trace
from tests import sampling, tiny
from tests.fixtures.make_packs import HERE
from tests.pack.packs import MANIFEST, WEIGHTS, flip, pack
from tests.rig import run_logits

MEMORY = CpuDevice(Trace()).arena(1 << 20)


@pytest.fixture
def copy(tmp_path):
    return lambda kind: shutil.copytree(HERE / "packs" / f"v1-{kind}", tmp_path / kind)


def read_all(folder, direct=True):
    tensors = open_checkpoint(folder).tensors.values()
    with contextlib.closing(Reader(tensor.path for tensor in tensors)) as reader:
        for tensor in tensors:
            if direct:
                reader.read_direct(
                    tensor.path, tensor.offset, MEMORY[: round_up(tensor.nbytes, 4096)].data, tensor.nbytes
                )
            else:
                reader.read(tensor.path, tensor.offset, MEMORY[: tensor.nbytes].data)


@pytest.mark.parametrize("kind", ["q4", "zstd", "gguf"])
def test_a_flipped_bit_anywhere_names_its_file(copy, kind):
    folder = copy(kind)
    for path in folder.iterdir():
        nbytes = path.stat().st_size
        count = sampling.examples(60 if path.name in (MANIFEST, WEIGHTS) else 3)
        for offset in {*range(9), *range(0, nbytes, nbytes // count + 1), nbytes - 1}:
            flip(path, offset)
            with pytest.raises(ModelError, match=re.escape(str(path))):
                read_all(folder, direct=offset % 2)
            flip(path, offset)
    read_all(folder)


@pytest.mark.parametrize("kind", ["q4", "zstd"])
def test_a_read_verifies_the_chunks_that_it_only_touches(copy, kind):
    tensor = min(open_checkpoint(copy(kind)).tensors.values(), key=lambda t: (t.nbytes <= 4096, t.offset))
    data = tensor.path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    flip(tensor.path, start + json.loads(data[8:start])[tensor.name]["data_offsets"][0] + 10)
    with contextlib.closing(Reader([tensor.path])) as reader:
        for _ in range(2):
            with pytest.raises(ModelError, match="checksum"):
                reader.read_direct(tensor.path, tensor.offset + 4096, MEMORY[:4096].data, 1)


@pytest.mark.parametrize("name", ["model.layers.1.block_sparse_moe.experts.2.w2.weight", "lm_head.weight"])
def test_damage_to_what_is_read_late_ends_the_sweep(tiny_model, tmp_path, name):
    tensor = open_checkpoint(pack(tiny_model("mixtral")[0], "q8", tmp_path)).tensors[name]
    flip(tensor.path, tensor.offset + 100)
    with pytest.raises(ModelError, match=f"{WEIGHTS} is damaged"):
        run_logits(tmp_path, tiny.random_ids(60), weights=Split(0, 0))


def test_every_request_fails_on_damaged_resident_weights(copy):
    tensor = open_checkpoint(folder := copy("q4")).tensors["model.layers.0.mlp.up_proj.weight"]
    flip(tensor.path, tensor.offset)
    with LLM(folder, threads=1, dtype="float32") as llm:
        for _ in range(2):
            with pytest.raises(ModelError, match=f"{WEIGHTS} is damaged"):
                llm.generate("Hi", max_tokens=1)


def test_a_chunk_is_verified_once(copy, monkeypatch):
    hashed, checksum = [], pack_reader.checksum
    monkeypatch.setattr(pack_reader, "checksum", lambda data: hashed.append(len(data)) or checksum(data))
    run_logits(folder := copy("q4"), tiny.random_ids(20), weights=Split(0, 0))
    assert 0.9 < sum(hashed) / (folder / WEIGHTS).stat().st_size < 1.5


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: tiny.edit_json(folder / MANIFEST, version=2), "version 2.*Upgrade offload"),
        (lambda folder: (m := folder / MANIFEST).write_text(m.read_text(), newline="\r\n"), "line ends"),
        (lambda folder: (folder / MANIFEST).unlink(), f"{MANIFEST} is missing"),
        (lambda folder: (folder / WEIGHTS).unlink(), f"{WEIGHTS} is missing"),
        (lambda folder: os.truncate(folder / WEIGHTS, 9000), f"{WEIGHTS} is damaged.*9,000 bytes"),
        (lambda folder: (folder / "tokenizer_config.json").unlink(), "tokenizer_config.json is missing"),
        (lambda folder: (folder / "chat_template.jinja").write_text("x"), "jinja is not part of the pack"),
    ],
)
def test_other_damage_names_its_file(copy, damage, message):
    damage(folder := copy("q4"))
    with pytest.raises(ModelError, match=message):
        open_checkpoint(folder)


def test_a_manifest_cannot_name_a_file_outside_the_pack(copy):
    manifest = Manifest.read(folder := copy("q4"))
    (folder / MANIFEST).write_bytes(
        replace(manifest, files={**manifest.files, "../x": ManifestEntry(1, "")}).encode()
    )
    with pytest.raises(ModelError, match=r"entry for '\.\./x'"):
        open_checkpoint(folder)
