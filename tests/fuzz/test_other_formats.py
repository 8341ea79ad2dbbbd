"""Whatever other programs' stores, quantized checkpoints and rank files hold, it starts or is refused."""

import base64
import functools
import json
import math

import pytest

from offload.checkpoint import layout
from offload.checkpoint.hub_urls import split_revision
from offload.checkpoint.locate import hub_id_to_remove, locate, open_checkpoint
from offload.checkpoint.remote import cache_folder, repo_folder
from offload.checkpoint.removal import plan_removal
from offload.checkpoint.stores import Scan
from offload.loader.inventory import list_models
from offload.tokenizer.loading import load_tokenizer
from tests import quantized
from tests.checkpoint import stores
from tests.fuzz import models
from tests.fuzz.harness import fuzz
from tests.fuzz.mutations import damaged, mutated
from tests.models.test_ollama import DIALECTS, converted

LAYERS = {
    "params": {"temperature": 0.6, "top_k": 20, "stop": ["<|end|>"], "repeat_penalty": 1.1, "num_ctx": 9},
    "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "é"}],
    "system": "Be brief.",
    "template": "{{ .Prompt }}",
}
PARAMETERS = ["num_predict", "repeat_last_n", "min_p", "typical_p", "presence_penalty", "seed"]
NAMES = ["org/xy:Q8_0", "org/xy@v2", "a1:8b", "https://ollama.com/library/a1", "hf.co/org/xy:latest"]
NAMES += ["https://huggingface.co/org/xy/blob/refs%2Fpr%2F7/Q/x-00001-of-00002.gguf?download=true"]
NAMES += ["hf.co/org/xy/tree/main/Q8_0", "hf.co/org/xy?show_file_info=x-Q8_0.gguf"]
PIECES = [*"/:@.%?#\\~ \n\0é\udcff\ud800", "..", "/../", "%2F", "%00", "%ff", "--", "a" * 5000, "a/" * 3000]
DIALECT_KEYS = ["context_length", "attention.sliding_window", "vision.block_count", "ssm.v_head_reordered"]
DIALECT_KEYS += ["attention.head_count_kv", "attention.key_length_mla", "rope.scaling_beta", "expert_count"]
QUANTIZATION_KEYS = ["quant_algo", "bits", "group_size", "sym", "desc_act", "dynamic", "format", "actorder"]
QUANTIZATION_KEYS += ["weight_block_size", "block_structure", "sparsity_config", "checkpoint_format", "type"]
RANKED = [base64.b64encode(data).decode() for data in (*(bytes([n]) for n in range(256)), b"Fi", b"Fin")]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path / "offload"))
    return stores.use_home(tmp_path, monkeypatch)


def changed_json(rng, value, more_keys=()):
    if rng.random() < 0.15:
        return damaged(rng, json.dumps(value).encode())
    return json.dumps(mutated(rng, value, more_keys)).encode()


def test_ollamas_manifests_and_layers(home):
    root = home / ".ollama/models"
    model = (stores.FIXTURES / "qwen3.gguf").read_bytes()
    path = stores.add_ollama(root, "a1/8b", model)

    def attempt(rng):
        changed = rng.choice(["params", "params", "messages", "system", "manifest", "index"])
        layers = {kind: value.encode() if isinstance(value, str) else value for kind, value in LAYERS.items()}
        if changed == "system":
            layers[changed] = damaged(rng, layers[changed])
        elif changed in layers:
            layers[changed] = changed_json(rng, layers[changed], PARAMETERS)
        manifest = stores.manifest_for(root, model=model, **layers)
        if changed == "index":
            child = {"digest": stores.add_blob(root, manifest), "runner": "llamacpp", "format": "gguf"}
            manifest = {"manifests": [child, child | {"runner": "mlx"}]}
        stores.write(path, manifest if changed in layers else changed_json(rng, manifest, ["manifests"]))
        assert [each.name for each in list_models(Scan())] == ["a1:8b"]
        models.start("a1:8b")

    fuzz(attempt, 20)


def test_a_name_stays_inside_the_stores(home):
    stores.add_ollama(home / ".ollama/models", "a1/8b")
    stores.add_download(home / "hub", "org/xy", {"x-Q8_0.gguf": stores.LLAMA})

    def attempt(rng):
        name = rng.choice(NAMES)
        for _ in range(rng.choice([1, 1, 2, 3])):
            at = rng.randrange(len(name) + 1)
            name = name[:at] + rng.choice(PIECES) + name[at + rng.choice([0, 0, 1, 5]) :]
        if isinstance(location := locate(name), tuple):
            repo_id, revision = split_revision(location[0])
            assert repo_folder(repo_id).parent == cache_folder()
            assert ".." not in revision.split("/")
        if (hub_id := hub_id_to_remove(name)) and (removal := plan_removal(*hub_id)):
            assert removal.folder == repo_folder("org/xy")

    fuzz(attempt, 300)


def test_ollamas_dialects(tmp_path):
    @functools.cache
    def sample(dialect):
        metadata, table, data = models.gguf_parts(converted(*dialect, tmp_path))
        return metadata, table, data, [f"{metadata['general.architecture']}.{key}" for key in DIALECT_KEYS]

    def attempt(rng):
        metadata, table, data, keys = sample(rng.choice(DIALECTS))
        if rng.random() < 0.7:
            metadata = mutated(rng, metadata, keys)
        else:
            table = mutated(rng, table)
        (path := tmp_path / "model.gguf").write_bytes(models.gguf_header(metadata, table) + data)
        models.start(path)

    fuzz(attempt, 50)


def test_quantized_safetensors(tmp_path):
    model = quantized.build("qwen3_moe")
    schemes = [
        name for name in quantized.SCHEMES if name != "int4 by row"
    ]  # Writing that one passes the cap.

    @functools.cache
    def sample(scheme):
        folder = quantized.save(model, scheme, tmp_path / scheme)[0]
        data = (folder / "model.safetensors").read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        return folder, json.loads((folder / layout.CONFIG).read_bytes()), json.loads(data[8:end]), data[end:]

    def attempt(rng):
        folder, config, header, data = sample(rng.choice(schemes))
        if rng.random() < 0.6:
            stated = config.get("quantization_config", {})
            config = config | {"quantization_config": mutated(rng, stated, QUANTIZATION_KEYS)}
        else:
            header = header | reshaped(rng, header)
        (folder / layout.CONFIG).write_text(json.dumps(config))
        (folder / "model.safetensors").write_bytes(models.framed(json.dumps(header).encode()) + data)
        assert open_checkpoint(folder).spec().units
        if rng.random() < 0.1:
            models.plan(folder)

    fuzz(attempt, 40)


def reshaped(rng, header):
    """Give one tensor another shape or type of the same size, so that it gets past the file's parser."""
    name = rng.choice([name for name in header if "_proj" in name or "embed" in name])
    start, stop = header[name]["data_offsets"]
    sizes = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "F16": 2, "BF16": 2, "I32": 4, "F32": 4, "I64": 8}
    dtype = rng.choice([header[name]["dtype"], rng.choice(list(sizes))])
    count = (stop - start) // sizes[dtype]
    height = math.gcd(count, rng.choice([1, 2, 8, 64, count or 1]))
    shape = rng.choice([[count], [height, count // height], [1, height, count // height], []])
    return {name: header[name] | {"dtype": dtype, "shape": shape}}


@pytest.mark.parametrize("name", ["tekken.json", "tiktoken.model"])
def test_files_of_ranks(tmp_path, name):
    sizes = {"default_vocab_size": len(RANKED) + 20, "default_num_special_tokens": 20}
    tekken = {
        "config": {"pattern": r"\w+|\W", "version": "v7", **sizes},
        "vocab": [{"rank": rank, "token_bytes": text} for rank, text in enumerate(RANKED)],
        "special_tokens": [{"rank": n, "token_str": text} for n, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    lines = "".join(f"{text} {rank}\n" for rank, text in enumerate(RANKED)).encode()
    added = {str(len(RANKED) + n): {"content": text} for n, text in enumerate(["[EOS]", "<|im_middle|>"])}
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]"}

    def attempt(rng):
        if name == "tekken.json":
            stores.write(tmp_path / name, changed_json(rng, tekken))
        else:
            is_damaged = rng.random() < 0.4
            stores.write(tmp_path / name, damaged(rng, lines) if is_damaged else lines)
            stores.write(
                tmp_path / "tokenizer_config.json", config if is_damaged else changed_json(rng, config)
            )
        tokenizer = load_tokenizer(tmp_path, None)
        token_ids = tokenizer.encode(models.TEXT, max_tokens=99)
        assert max(token_ids, default=0) < tokenizer.vocab_size
        assert isinstance(tokenizer.decode(token_ids), str)

    fuzz(attempt, 60)
