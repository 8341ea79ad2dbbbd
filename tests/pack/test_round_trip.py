"""What goes into a pack comes out again, through both the reference libraries and offload."""

import contextlib
import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from offload import LLM, ModelError
from offload.backends.cpu.device import CpuDevice
from offload.checkpoint import pack_reader
from offload.checkpoint.locate import open_checkpoint
from offload.checkpoint.reader import Reader
from offload.memory.placement import Split, footprint
from offload.pack import contents, packer, pipeline
from offload.pack.contents import PackContents
from offload.quant.formats import BF16, F16, F32
from offload.sizes import KIB, round_up
from offload.trace import Trace
from tests import sampling, tiny
from tests.fixtures.make_packs import HERE
from tests.models.test_fp8 import quantize_to_fp8 as to_fp8
from tests.pack.packs import MANIFEST, WEIGHTS, contents_of, dequantized, pack, stored_tensors
from tests.rig import assert_close, load_spec, logits_of, open_runner, run_logits
from tests.sampling import sampled
from tests.tiny_cases import CASES

IDS = tiny.random_ids(24)
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def small_pieces(monkeypatch):
    """Shrink the limits so that a tiny model has many chunks, slices and files."""
    monkeypatch.setattr(pipeline, "_CHUNK_NBYTES", 5000)
    monkeypatch.setattr(pipeline, "_ROW_CHUNK_NBYTES", 1500)
    monkeypatch.setattr(packer, "_SLICE_NBYTES_PER_THREAD", 16 * KIB)
    monkeypatch.setattr(contents, "_FILE_NBYTES", 200 * KIB)


def assert_matches_transformers(folder, name):
    """Assert that the weights are near the originals, and give the same logits in transformers."""
    model, stored = tiny.build(name), stored_tensors(folder)
    for key, parameter in model.named_parameters():
        weights = torch.tensor(dequantized(*stored[key]))
        assert (weights - parameter).norm() <= 0.1 * parameter.norm() * (parameter.ndim > 1)
        parameter.data = weights
    assert_close(run_logits(folder, IDS), tiny.reference_logits(model, IDS))
    return {format for format, _, _ in stored.values()}


@pytest.mark.parametrize("name", sampled(CASES, "llama", "mixtral"))
def test_zstd_changes_no_bit_of_the_weights_or_the_logits(tiny_model, tmp_path, small_pieces, name):
    source = tiny_model(name)[0]
    original = load_file(source / "model.safetensors")
    stored = stored_tensors(pack(source, "zstd", tmp_path, threads=2))
    assert len(list(tmp_path.glob("packed-*"))) > 1 or name != "llama"
    for key, (_, shape, data) in stored.items():
        assert (shape, data) == (list(original[key].shape), original[key].numpy().tobytes())
    assert np.array_equal(run_logits(tmp_path, IDS, weights=Split(0, 0.3)), run_logits(source, IDS))


@pytest.mark.parametrize("level", sampled(["q8", "q6", "q4"], "q8"))
def test_a_quantized_pack_matches_transformers(tiny_model, tmp_path, small_pieces, level):
    formats = assert_matches_transformers(pack(tiny_model("llama-256")[0], level, tmp_path), "llama-256")
    assert {"F32", {"q8": "Q8_0", "q6": "Q6_K", "q4": "Q4_K"}[level]} <= formats


@pytest.mark.parametrize("name", sampled(CASES, "granitemoe"))
def test_every_family_is_quantized_as_headers_predict(tiny_model, tmp_path, small_pieces, name):
    source = tiny_model(name)[0]
    contents = PackContents.of(open_checkpoint(source), "q8")
    predicted = dataclasses.replace(contents.checkpoint, tensors=contents.expected_tensors(tmp_path)).spec()
    spec = load_spec(pack(source, "q8", tmp_path))
    assert (spec.kinds, footprint(*spec.units)) == (predicted.kinds, footprint(*predicted.units))
    original = load_file(source / "model.safetensors")
    for key, tensor in stored_tensors(tmp_path).items():
        if original[key].is_floating_point():
            np.testing.assert_allclose(dequantized(*tensor), original[key], atol=0.003)
    assert np.isfinite(run_logits(tmp_path, IDS)).all()


def test_the_size_of_the_slices_changes_no_byte(tiny_model, tmp_path, small_pieces, monkeypatch):
    first = contents_of(pack(tiny_model("llama-256")[0], "q8", tmp_path / "a"))
    monkeypatch.setattr(packer, "_SLICE_NBYTES_PER_THREAD", 1024 * KIB)
    assert contents_of(pack(tiny_model("llama-256")[0], "q8", tmp_path / "b", threads=2)) == first


@pytest.mark.full
def test_fp8_scales_are_folded_in_or_kept(tiny_model, tmp_path, small_pieces):
    plain = to_fp8(source := shutil.copytree(tiny_model("llama-256")[0], tmp_path / "fp8"))
    stored = stored_tensors(pack(source, "q4", tmp_path / "q4"))
    assert stored.keys() == plain.keys()
    for key, tensor in stored.items():
        assert np.linalg.norm(dequantized(*tensor) - plain[key].numpy()) <= 0.1 * plain[key].norm()
    assert np.array_equal(run_logits(pack(source, "zstd", tmp_path / "z"), IDS), run_logits(source, IDS))
    assert "F8_E4M3" in {tensor[0] for tensor in stored_tensors(pack(source, "q8", tmp_path / "q8")).values()}


@pytest.mark.parametrize("kind", sampled(["gguf", "bin", "pack", "split", "mxfp4", "vision"], "gguf", "bin"))
def test_a_pack_runs_without_its_source(tiny_model, tmp_path, kind):
    source = tmp_path / "source"
    if kind in ("gguf", "split"):
        source.mkdir()
        for path in HERE.glob("qwen2.gguf" if kind == "gguf" else "quantized-*.gguf"):
            shutil.copy(path, source)
    elif kind == "pack":
        pack(HERE / "qwen2.gguf", "q8", source)
    elif kind == "mxfp4":
        tiny.save_mxfp4(tiny_model("gpt_oss")[1], source)
    elif kind == "vision":
        tiny.save(tiny.wrapped(tiny_model("qwen3_5")[1]), source)
    else:
        shutil.copytree(tiny_model("llama")[0], source)
        tensors = load_file(source / "model.safetensors") | {"model.rotary_emb.inv_freq": torch.ones(6)}
        torch.save(tensors, source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
        tiny.edit_json(
            source / "generation_config.json", do_sample=True, temperature=3.0, eos_token_id=[1, 2]
        )

    def reply(model):
        with LLM(model, dtype="float32", threads=1) as llm:
            defaults = (
                llm._runtime.input_processor.end_ids,
                llm._runtime.input_processor.sampling_defaults,
            )
            return llm.generate(CHAT, max_tokens=8, seed=1).token_ids, defaults

    expected, folder = reply(source), pack(source, "zstd", tmp_path / "pack")
    shutil.rmtree(source)
    assert reply(folder) == expected
    assert not any("inv_freq" in name or "visual" in name for name in open_checkpoint(folder).tensors)


@pytest.mark.parametrize("compression", ["zstd", "q8"])
def test_any_range_reads_as_the_plain_bytes(tiny_model, tmp_path, small_pieces, compression):
    stored = stored_tensors(pack(tiny_model("llama-256")[0], compression, tmp_path))
    tensors, memory = open_checkpoint(tmp_path).tensors, CpuDevice(Trace()).arena(1 << 20)

    @settings(max_examples=sampling.examples(40), deadline=None)
    @given(st.sampled_from(sorted(tensors)), st.data())
    def check(name, data):
        tensor, start = tensors[name], data.draw(st.integers(0, tensors[name].nbytes - 1))
        nbytes, shift = data.draw(st.integers(1, tensor.nbytes - start)), start % 4096
        memory[:] = 7
        with contextlib.closing(Reader([tensor.path])) as reader:
            if data.draw(st.booleans()):
                room = round_up(shift + nbytes, 4096)
                reader.read_direct(
                    tensor.path, tensor.offset + start - shift, memory[:room].data, shift + nbytes
                )
            else:
                reader.read(tensor.path, tensor.offset + start, memory[shift : (room := shift + nbytes)].data)
        assert memory[shift:][:nbytes].tobytes() == stored[name][2][start:][:nbytes]
        assert (memory[room:] == 7).all()

    check()


def test_the_bytes_counted_are_those_on_the_drive(tmp_path):
    def nbytes_read(model):
        with open_runner(model, weights=Split(0, 1)) as runner:
            logits_of(runner, IDS[:6], 1)
            return runner.nbytes_read

    source = tiny.save(tiny.build("llama-256"), tmp_path / "source")
    assert nbytes_read(pack(source, "zstd", tmp_path / "pack")) < 0.6 * nbytes_read(
        source
    )  # of 7 bits tensor


@pytest.mark.parametrize(("format", "dtype"), [(BF16, torch.bfloat16), (F16, torch.half), (F32, torch.float)])
def test_normal_weights_shrink_as_plans_expect(format, dtype):
    weights = (0.02 * torch.randn(100_000, generator=torch.Generator().manual_seed(0))).to(dtype)
    data = weights.view(torch.uint8).numpy()
    share = len(pack_reader.compress(data, pack_reader.value_width(format))) / len(data)
    assert share == pytest.approx(pack_reader.expected_ratio(format), abs=0.012)


def test_a_tensor_with_nans_is_named(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model("llama-256")[0], tmp_path / "source")
    name = "model.embed_tokens.weight"
    tiny.edit_tensors(source, lambda tensors: tensors[name][5].fill_(float("nan")))
    with pytest.raises(ModelError, match=f"{name} in .* NaN"):
        pack(source, "q8", tmp_path / "pack")
    assert not (tmp_path / "pack").exists()


def test_packs_of_version_1_still_run():
    packs = HERE / "packs"
    assert json.loads((packs / "v1-q4" / MANIFEST).read_bytes())["version"] == 1
    assert assert_matches_transformers(packs / "v1-zstd", "llama-biased") == {"BF16"}
    assert "Q4_K" in assert_matches_transformers(packs / "v1-q4", "llama-256")
    assert np.array_equal(
        run_logits(packs / "v1-gguf" / WEIGHTS, IDS), run_logits(HERE / "ministral3.gguf", IDS)
    )
