"""Models that other programs downloaded run by name, in place and with no network."""

import logging
import os
from pathlib import Path

import platformdirs
import pytest

from offload import LLM
from offload.checkpoint import hub, ollama_store
from offload.checkpoint.locate import describe_checkpoint, hub_id, locate, needs_download, open_checkpoint
from offload.checkpoint.nearby import nearby_models
from offload.checkpoint.remote import HubError
from offload.engine.sampling.defaults import model_sampling_defaults
from offload.errors import ModelError
from offload.tokenizer.loading import load_tokenizer
from tests.checkpoint import stores
from tests.checkpoint.stores import LLAMA, QWEN, SPLIT, HubWasAsked, add_download, add_ollama, write

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.fixture
def home(tmp_path, monkeypatch):
    ollama_store._note.cache_clear()
    for module in ("checkpoint.stores", "loader.packing"):  # Kernels and calibration stay where they are.
        monkeypatch.setattr(f"offload.{module}.packs_folder", lambda: tmp_path / "offload" / "packs")
    return stores.use_home(tmp_path, monkeypatch)


@pytest.fixture
def ollama(home):
    return home / ".ollama" / "models"


def weights_of(name):
    assert not needs_download(name)
    return open_checkpoint(name).path.read_bytes()


@pytest.mark.parametrize(
    ("stored", "names"),
    [
        ("qwen3/8b", ["qwen3:8b", "Qwen3:8B", "library/qwen3:8b", "registry.ollama.ai/library/qwen3:8b"]),
        ("qwen3/latest", ["qwen3", "qwen3:latest", "https://ollama.com/library/qwen3"]),
        ("me/tuned/v1.5", ["me/tuned:v1.5"]),
        ("me/tuned/latest", ["me/tuned"]),
        ("hf.co/org/x-GGUF/Q4_K_M", ["hf.co/org/x-GGUF:Q4_K_M", "org/x-GGUF:q4_k_m"]),
        ("hf.co/org/x-GGUF/latest", ["hf.co/org/x-GGUF"]),
        ("box%3A5000/me/tuned/latest", ["box:5000/me/tuned"]),
    ],
)
def test_ollamas_names(ollama, stored, names):
    add_ollama(ollama, "qwen3/4b", LLAMA)
    add_ollama(ollama, stored, QWEN, projector=LLAMA, license=b"free")
    assert [weights_of(name) for name in names] == [QWEN] * len(names)


def test_the_variable_comes_before_the_users_folder_and_the_services(home, ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "disk"))
    manifests = [add_ollama(root, "a1/latest") for root in (home / "disk", ollama, home / "service")]
    for manifest in manifests:
        assert locate("a1") == manifest
        manifest.unlink()


def test_a_newer_store_has_lists_of_manifests(ollama):
    children = [
        {"digest": "sha256:" + "0" * 64, "runner": "llamacpp", "format": "gguf"},  # not pulled
        {
            "digest": stores.add_blob(ollama, stores.manifest_for(ollama, tensor=b"x")),
            "format": "safetensors",
        },
        {"digest": stores.add_blob(ollama, stores.manifest_for(ollama, model=QWEN)), "format": "gguf"},
    ]
    add_ollama(ollama, "a1/latest", LLAMA)
    write(ollama / "manifests-v2/ollama.com/library/a1/latest", {"manifests": children})
    assert weights_of("a1") == QWEN


def test_a_split_model_opens_by_name_and_by_its_first_blob(ollama):
    add_ollama(ollama, "big/latest", tuple(SPLIT))
    checkpoint = open_checkpoint("big")
    assert (
        checkpoint.tensors.keys()
        == open_checkpoint(stores.FIXTURES / "quantized-00001-of-00002.gguf").tensors.keys()
    )
    assert open_checkpoint(checkpoint.path).tensors == checkpoint.tensors


def test_parameters_are_defaults_and_the_rest_is_named(ollama, caplog):
    params = {"temperature": 0.2, "repeat_penalty": 1.1, "stop": ["END"], "num_predict": -1, "top_k": "many"}
    add_ollama(
        ollama, "a1/latest", params=params | {"mirostat": 2, "num_gpu": 3}, template=b"[{{ .Prompt }}]"
    )
    with caplog.at_level(logging.WARNING):
        defaults = model_sampling_defaults({}, open_checkpoint("a1").config)
    assert defaults == {
        "temperature": 0.2,
        "repetition_penalty": 1.1,
        "repetition_range": 64,
        "stop": ["END"],
    }
    assert (
        "not used: mirostat." in caplog.text
        and "TEMPLATE" in caplog.text
        and "top_k is ignored" in caplog.text
    )


def test_system_and_messages_open_a_chat_unless_it_has_its_own_system(ollama):
    examples = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    add_ollama(ollama, "a1/latest", system=b"Be Mario.", messages=examples)
    checkpoint = open_checkpoint("a1")
    tokenizer = load_tokenizer(checkpoint.path, checkpoint.config, TEMPLATE)

    def prompt(*messages):
        ids, _ = tokenizer.encode_chat([*messages, {"role": "user", "content": "3"}], max_tokens=500)
        return b"".join(map(tokenizer.token_to_piece, ids)).decode()

    assert prompt().endswith("<system>Be Mario.<user>1<assistant>2<user>3")
    own = prompt({"role": "system", "content": "Be brief."})
    assert own.endswith("<system>Be brief.<user>1<assistant>2<user>3") and "Mario" not in own


def test_a_run_follows_the_modelfile_also_through_a_pack_and_changes_nothing(home, ollama):
    add_ollama(ollama, "a1/latest", params={"num_predict": 3})
    before = stores.contents(ollama)
    with LLM("a1", compress="zstd", draft="none") as llm:
        assert llm.generate("Hi", ignore_eos=True).usage.completion_tokens == 3
        assert llm.generate("Hi", ignore_eos=True, max_tokens=5).usage.completion_tokens == 5
        whole = llm.generate("Hi", max_tokens=8, temperature=0).text
    assert stores.contents(ollama) == before
    add_ollama(ollama, "b2/latest", params={"stop": [whole[-1]]})
    with LLM("b2", draft="none") as llm:
        assert llm.generate("Hi", max_tokens=8, temperature=0, stop=[]).text == whole.partition(whole[-1])[0]
    (pack,) = (home / "offload" / "packs").iterdir()
    assert open_checkpoint(pack.name).manifest.source == "a1:latest"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"layers": [', "not valid JSON"),
        (b"[" * 10**5, "not valid JSON"),
        ({"layers": 3}, "lists no layers"),
        ({"layers": [7]}, "no valid digest"),
        ({"manifests": [7]}, "no valid digest"),
        ({"layers": [{"digest": "sha256:../../../x"}]}, "no valid digest"),
        ({"layers": None}, "not stored as GGUF"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_manifest_is_refused_and_spoils_no_other(ollama, damage, cause):
    write(add_ollama(ollama, "bad/latest"), damage)
    add_ollama(ollama, "good/latest")
    with pytest.raises(ModelError, match=cause):
        open_checkpoint("bad")
    assert weights_of("good") == LLAMA


def test_an_adapter_or_a_missing_layer_is_refused(ollama):
    add_ollama(ollama, "tuned/latest", adapter=b"lora")
    ollama_store.weight_files(add_ollama(ollama, "gone/latest", QWEN))[0].unlink()
    add_ollama(ollama, "mute/latest", system=b"lost")
    (ollama / "blobs" / stores.add_blob(ollama, b"lost").replace(":", "-")).unlink()
    for name, cause in [("tuned", "ADAPTER"), ("gone", "ollama pull gone:latest"), ("mute", "is missing")]:
        with pytest.raises(ModelError, match=cause):
            open_checkpoint(name)


def test_a_name_that_ollama_lacks_gets_advice(home, ollama, monkeypatch):
    add_ollama(ollama, "qwen3/4b")
    scandir = os.scandir

    def refuse_the_service(path):
        if path == home / "service":
            raise PermissionError
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_the_service)
    with pytest.raises(
        ModelError, match=r"it has qwen3:4b\. Run `ollama pull qwen3:8b`.*service cannot be read"
    ):
        open_checkpoint("qwen3:8b")
    with pytest.raises(ModelError, match="ollama has qwen3:4b"):
        hub_id("qwen3:4b")

    def no_such_repo(*_, **__):
        raise HubError("No model.")

    monkeypatch.setattr(hub.HubRepo, "__init__", no_such_repo)
    with pytest.raises(ModelError, match=r"No model\. ollama has no qwen3:latest .* it has qwen3:4b"):
        describe_checkpoint("qwen3")


@pytest.mark.parametrize("place", [".lmstudio/models", ".cache/lm-studio/models", "moved/models", "chosen"])
def test_lm_studios_models_have_their_hub_names(home, place):
    write(home / ".lmstudio-home-pointer", f"{home / 'moved'}\n".encode())
    write(home / "moved" / "settings.json", {"downloadsFolder": str(home / "chosen")})
    folder = home / place / "org" / "x-GGUF"
    write(folder / "x-Q4_K_M.gguf", QWEN)
    write(folder / "mmproj-x-Q4_K_M.gguf", LLAMA)
    write(folder / "downloading_x-Q6_K.gguf.part", b"GG")
    for number, part in enumerate(SPLIT, 1):
        write(folder / "Q8_0" / f"x-Q8_0-0000{number}-of-00002.gguf", part)
    for name in ("org/x-GGUF:Q4_K_M", "hf.co/org/x-gguf:q4_k_m", "org/x-GGUF:x-Q4_K_M.gguf"):
        assert weights_of(name) == QWEN
    assert weights_of("org/x-GGUF:Q8_0") == SPLIT[0]
    with pytest.raises(HubWasAsked):
        open_checkpoint("org/x-GGUF:Q6_K")


def test_llama_cpps_cache_in_both_layouts(home, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name, **_: str(home / name))
    write(home / "llama.cpp" / "org_x-GGUF_x-Q4_0.gguf", LLAMA)
    write(home / "llama.cpp" / "manifest=my_org=y_z=latest.json", {})
    write(home / "llama.cpp" / "my_org_y_z_y-Q8_0.gguf", QWEN)
    monkeypatch.setenv("LLAMA_CACHE", str(home / "disk"))
    add_download(home / "disk", "org/new", {"new-Q2_K.gguf": QWEN})
    assert [weights_of(name) for name in ("org/x-GGUF:Q4_0", "my_org/y_z:Q8_0", "org/new:Q2_K")] == [
        LLAMA,
        QWEN,
        QWEN,
    ]


def test_a_path_wins_and_then_the_hub_cache_except_for_ollamas_own_name(home, ollama):
    add_ollama(ollama, "hf.co/org/xy/Q8_0", QWEN)
    add_download(home / "hub", "org/xy", {"x-Q8_0.gguf": LLAMA})
    assert (weights_of("org/xy:Q8_0"), weights_of("hf.co/org/xy:Q8_0")) == (LLAMA, QWEN)
    add_ollama(ollama, "a1/latest", QWEN)
    write(home / "a1", LLAMA)
    assert (weights_of("a1"), weights_of("a1:latest")) == (LLAMA, QWEN)
    with pytest.raises(ModelError, match="No such path"):
        locate(Path("a1:latest"))


def test_a_copy_that_lacks_a_shard_does_not_hide_the_hubs_model(home):
    folder = home / ".lmstudio/models/org/xy"
    write(folder / "config.json", {})
    write(
        folder / "model.safetensors.index.json", {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    )
    write(folder / "a.safetensors", b"a")
    assert locate("org/xy") == ("org/xy", None)
    write(folder / "b.safetensors", b"b")
    assert locate("org/xy") == folder


def test_only_the_last_layer_of_messages_counts(ollama):
    first, last = ([{"role": "user", "content": text}] for text in ("first", "last"))
    add_ollama(ollama, "a1/latest", messages=(first, first, last))
    assert open_checkpoint("a1").config["tokenizer.opening_messages"] == last


@pytest.mark.parametrize("name", ["https://ollama.com/library/qwen3:8b", "ollama.com/qwen3:8b"])
def test_an_address_in_ollamas_library_gets_advice(home, name):
    with pytest.raises(ModelError, match="Run `ollama pull qwen3:8b`"):
        locate(name)


@pytest.mark.parametrize("name", ["~a\0", "~\ud800"])
def test_a_name_that_no_user_could_have_is_no_path(home, name):
    with pytest.raises(ModelError, match="No such path"):
        locate(name)


def test_drafts_are_looked_for_in_every_store(home, ollama):
    add_ollama(ollama, "a1/8b", QWEN)
    add_ollama(ollama, "a1/1b", LLAMA)
    write(home / ".lmstudio/models/org/x/x-Q8_0.gguf", LLAMA)
    found = {each.title: each.path.read_bytes() for each in nearby_models("a1:8b")}
    assert found == {"a1:8b": QWEN, "a1:1b": LLAMA, "org/x:Q8_0": LLAMA}
