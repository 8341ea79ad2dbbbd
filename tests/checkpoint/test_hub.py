import json
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import close_session, constants
from safetensors.numpy import save

from offload.checkpoint.locate import describe_checkpoint, open_checkpoint, undownloaded_draft
from offload.checkpoint.nearby import glance_at, nearby_models, title_of
from offload.errors import ModelError
from offload.quant.formats import BF16
from tests.checkpoint.mock_hub import DRAFT_REPO, REPO, Handler, MockHub  # noqa: F401
from tests.checkpoint.samples import (
    CONFIG,
    assert_holds,
    matrices,
    refusal,
    write_gguf,
    write_header_and_tensors,
)

GGUF_DRAFTS = Path(__file__).parents[1] / "fixtures" / "drafts"
WEIGHTS = matrices(2)
NEEDED = {
    "config.json": json.dumps(CONFIG).encode(),
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b"tokenizer",
    "tokenizer_config.json": b"tokenizer config",
    "chat_template.jinja": b"template",
    "model.safetensors.index.json": b'{"weight_map": {"w0": "w0.safetensors", "w1": "w1.safetensors"}}',
    **{f"{name}.safetensors": save({name: values}) for name, values in WEIGHTS.items()},
}
UNNEEDED = (
    *("README.md", "modeling.py", "tokenizer.model", "vocab.json", "merges.txt", "pytorch_model.bin"),
    *("consolidated.safetensors", "original/model.safetensors", "onnx/model.onnx", "model-Q8_0.gguf"),
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def connect_to_mock_only(address, *args, connect=socket.create_connection, **kwargs):
        if address not in (server.server_address, server.cdn.server_address):
            pytest.fail(f"the client tried to reach {address}")
        return connect(address, *args, **kwargs)

    close_session()  # a pooled connection would get past the check
    monkeypatch.setattr(socket, "create_connection", connect_to_mock_only)
    with MockHub(NEEDED | {name: name.encode() for name in UNNEEDED}) as server:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        endpoint = server.url
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "not" / "yet" / "made"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


@pytest.fixture
def gguf_hub(hub, tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", WEIGHTS).read_bytes()
    write_gguf(tmp_path / "m-Q8_0.gguf", WEIGHTS, split_max_tensors=1)
    names = ("m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-UD-Q4_K_M.gguf", "m.bf16.gguf", "mmproj-m-F16.gguf")
    hub.files = {
        "config.json": b"{}",
        **{name: whole + name.encode() for name in names},
    }  # Equal files would share a blob.
    hub.files |= {f"Q8_0/{part.name}": part.read_bytes() for part in tmp_path.glob("m-Q8_0-*")}
    return hub


@pytest.fixture
def drafts_hub(gguf_hub, tmp_path):
    """Its models are ones that the drafts fit."""
    model = open_checkpoint(GGUF_DRAFTS.parent / "qwen3_5.gguf")
    count = len(model.tensors) - 1
    write_header_and_tensors(tmp_path / "m-Q8_0.gguf", model.config, model.tensors, split_max_tensors=count)
    gguf_hub.files |= {name: model.path.read_bytes() for name in gguf_hub.files if name.startswith("m")}
    gguf_hub.files |= {f"Q8_0/{part.name}": part.read_bytes() for part in tmp_path.glob("m-Q8_0-*")}
    head, dflash = ((GGUF_DRAFTS / f"{name}.gguf").read_bytes() for name in ("mtp-qwen3_5", "dflash-second"))
    gguf_hub.files |= {f"mtp-m-{quant}.gguf": head for quant in ("BF16", "Q2_K", "Q4_0", "Q8_0")}
    gguf_hub.files |= {"dflash-m-Q8_0.gguf": dflash, "other/mtp-m-Q4_K_M.gguf": head}
    return gguf_hub


@pytest.mark.parametrize(("quant", "fitting"), [("Q4_K_M", "Q4_0"), ("Q8_0", "Q8_0"), ("bf16", "BF16")])
def test_one_fitting_draft_comes_with_a_model(drafts_hub, quant, fitting):
    name, draft = f"{REPO}:{quant}", f"mtp-m-{fitting}.gguf"
    assert undownloaded_draft(name) == f"{REPO}:{draft}" and not drafts_hub.downloads
    open_checkpoint(name)
    assert [each for each in drafts_hub.downloads if "mtp-" in each or "dflash-" in each] == [draft]
    drafts_hub.requests.clear()
    assert f"{REPO}:{draft}" in [title_of(model.path) for model in nearby_models(name)]
    assert open_checkpoint(f"{REPO}:{draft}").path.name == draft and undownloaded_draft(name) is None
    assert open_checkpoint(name) and not drafts_hub.requests


def test_a_cached_model_does_not_ask_for_a_draft_that_it_lacks(drafts_hub):
    path = open_checkpoint(f"{REPO}:Q4_K_M").path
    path.with_name("mtp-m-Q4_0.gguf").unlink()
    drafts_hub.requests.clear()
    assert open_checkpoint(f"{REPO}:Q4_K_M").path == path and not drafts_hub.requests


def test_drafts_that_cannot_be_used_are_not_fetched(drafts_hub, caplog):
    of_another_model = (GGUF_DRAFTS / "mtp-glm4_moe_lite.gguf").read_bytes()
    drafts_hub.files |= {name: of_another_model for name in drafts_hub.files if name.startswith("mtp-")}
    drafts_hub.files["mtp-m-Q8_0.gguf"] = b"not GGUF"
    drafts_hub.failures["mtp-m-BF16.gguf"] = 403, ""
    open_checkpoint(f"{REPO}:Q4_K_M")
    assert drafts_hub.downloads == ["dflash-m-Q8_0.gguf", "m-Q4_K_M.gguf"]
    assert "Going on without mtp-m-BF16.gguf" in caplog.text  # The two before it are passed over silently.


def test_a_draft_that_the_hub_fails_to_send_is_reported_once(drafts_hub, monkeypatch, caplog):
    monkeypatch.setattr("offload.checkpoint.remote._FIRST_WAIT_S", 0)
    drafts_hub.failures = {
        name: (503, "") for name in drafts_hub.files if "mtp-" in name or "dflash-" in name
    }
    open_checkpoint(f"{REPO}:Q4_K_M")
    assert drafts_hub.downloads == ["m-Q4_K_M.gguf"]
    (notice,) = (message for message in caplog.messages if "Going on without" in message)
    assert "answered 503" in notice and f"--draft {REPO}:mtp-m-Q4_0.gguf" in notice


def test_a_whole_model_that_is_named_like_a_draft_is_not_fetched(gguf_hub):
    gguf_hub.files["MTP-m-Q4_K_M.gguf"] = (GGUF_DRAFTS.parent / "qwen2.gguf").read_bytes()
    open_checkpoint(f"{REPO}:Q4_K_M")
    assert gguf_hub.downloads == ["m-Q4_K_M.gguf"]


@pytest.mark.parametrize("head", ["MTP/m-Q8_0-MTP.gguf", "MTP/mtp-m-Q8_0.gguf", "m-Q8_0-MTP.gguf"])
def test_a_head_that_is_named_like_a_model_is_a_draft(drafts_hub, head):
    files = drafts_hub.files
    drafts_hub.files = {
        name: data for name, data in files.items() if not name.startswith(("mtp-", "dflash-"))
    }
    drafts_hub.files[head] = files["mtp-m-Q8_0.gguf"]
    model = open_checkpoint(f"{REPO}:Q4_K_M").path
    assert drafts_hub.downloads == [head, "m-Q4_K_M.gguf"]
    assert [each.path for each in nearby_models(model) if glance_at(each.path).is_head] == [
        model.parent / head
    ]
    # The cache now holds one Q8_0 file, which is not the model.
    assert open_checkpoint(f"{REPO}:Q8_0").path.name == "m-Q8_0-00001-of-00002.gguf"
    assert open_checkpoint(f"{REPO}:{head}").path == model.parent / head


def test_whole_models_that_are_named_after_their_head_are_models(gguf_hub):
    whole = (GGUF_DRAFTS.parent / "mtp" / "qwen3_5.gguf").read_bytes()
    gguf_hub.files = dict.fromkeys(("m-Q4_0-MTP.gguf", "m-Q8_0-MTP.gguf"), whole)
    assert refusal(REPO).endswith("from: Q4_0, Q8_0.")
    first = open_checkpoint(f"{REPO}:Q8_0").path
    gguf_hub.requests.clear()
    assert open_checkpoint(f"{REPO}:Q8_0").path == first and not gguf_hub.requests
    assert gguf_hub.downloads == ["m-Q8_0-MTP.gguf"]


def test_a_draft_is_left_out_if_only_the_model_fits_on_the_disk(drafts_hub, monkeypatch):
    room = len(drafts_hub.files["m-Q4_K_M.gguf"])
    monkeypatch.setattr("offload.checkpoint.hub.disk_shortage", lambda _, n: "more" if n > room else None)
    open_checkpoint(f"{REPO}:Q4_K_M")
    assert drafts_hub.downloads == ["m-Q4_K_M.gguf"]


def test_only_needed_files_are_fetched(hub, caplog):
    checkpoint = open_checkpoint(REPO)
    assert_holds(checkpoint, WEIGHTS)
    assert checkpoint.generation_config == {"eos_token_id": 2}
    assert sorted(hub.downloads) == sorted(NEEDED)
    assert "Downloading" in caplog.text


def test_older_tokenizer_files_are_the_fallback(hub):
    del hub.files["tokenizer.json"], hub.files["tokenizer.model"]
    open_checkpoint(REPO)
    assert set(hub.downloads) - set(NEEDED) == {"vocab.json", "merges.txt"}


def test_cached_model_is_silent_and_makes_no_request(hub, caplog, capfd):
    first = open_checkpoint(REPO)
    hub.requests.clear()
    caplog.clear()
    capfd.readouterr()
    assert open_checkpoint(REPO) == first
    assert (hub.requests, caplog.text, *capfd.readouterr()) == ([], "", "", "")


@pytest.mark.parametrize("mark", [{"dflash_config": {}}, {"architectures": ["DFlashDraftModel"]}])
def test_a_cached_dflash_draft_is_whole_without_a_tokenizer(hub, mark):
    hub.files = {name: data for name, data in NEEDED.items() if not name.startswith("tokenizer")}
    hub.files["config.json"] = json.dumps(CONFIG | mark).encode()
    first = open_checkpoint(REPO)
    hub.requests.clear()
    assert open_checkpoint(REPO) == first and not hub.requests


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "w1.safetensors"])
def test_partial_download_resumes(hub, name):
    snapshot = open_checkpoint(REPO).path
    rest = hub.downloads[hub.downloads.index(name) :]
    for lost in rest:  # as if the download had been interrupted at this file
        (snapshot / lost).resolve().unlink()
        (snapshot / lost).unlink(missing_ok=True)  # Without symlinks, that was the file itself.
    hub.downloads.clear()
    assert_holds(open_checkpoint(REPO), WEIGHTS)
    assert hub.downloads == rest


def test_push_during_download_does_not_mix_revisions(hub):
    hub.next_commit = "b" * 40
    checkpoint = open_checkpoint(REPO)
    assert checkpoint.path.name == "a" * 40
    assert_holds(checkpoint, WEIGHTS)


def test_unsupported_model_costs_only_its_config(hub):
    hub.files["config.json"] = json.dumps(CONFIG | {"model_type": "unheard_of"}).encode()
    with pytest.raises(ModelError, match="unheard_of"):
        open_checkpoint(REPO)
    assert hub.downloads == ["config.json"]


def test_full_disk_is_noticed_before_the_weights(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    assert "1.0 MiB free" in refusal(REPO)
    assert hub.downloads == ["config.json", "model.safetensors.index.json"]


def test_unwritable_cache(hub, tmp_path):
    (tmp_path / "not").write_text("a file where a folder should be")
    assert "set HF_HUB_CACHE to another folder" in refusal(REPO)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("w1.safetensors", "lacks its file w1.safetensors"), ("config.json", "no config.json")],
)
def test_incomplete_repository(hub, name, cause):
    del hub.files[name], hub.files["model-Q8_0.gguf"]
    assert cause in refusal(REPO)
    assert "w0.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("where", "failure", "words"),
    [
        ("listing", (401, "RepoNotFound"), ["No such path exists", "no public model", "private", "HF_TOKEN"]),
        ("listing", (403, ""), ["forbidden (403)", "HF_TOKEN"]),
        ("listing", (402, ""), ["allowance", "402"]),
        ("listing", (500, ""), ["500", "later"]),
        ("config.json", (401, "GatedRepo"), ["gated", "terms", "HF_TOKEN"]),
        ("w1.safetensors", (403, "GatedRepo"), ["gated", "terms", "HF_TOKEN"]),
        ("w1.safetensors", (403, ""), ["forbidden (403)", "HF_TOKEN"]),
    ],
)
def test_http_errors_are_explained(hub, where, failure, words):
    hub.failures[where] = failure
    message = refusal(REPO)
    assert [word for word in words if word not in message] == []


def test_no_network(hub, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", lambda _: None)  # hangs up without an answer
    assert "Check the network" in refusal(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal(REPO)


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("BF16", ["m.bf16.gguf"]),
        ("m-Q4_K_S.gguf", ["m-Q4_K_S.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_quant_selects_its_files(gguf_hub, quant, files):
    open_checkpoint(f"{REPO}:UD-Q4_K_M")  # a similar quantization in the cache must not be used
    assert_holds(open_checkpoint(f"{REPO}:{quant}"), WEIGHTS)
    assert gguf_hub.downloads[1:] == files
    gguf_hub.requests.clear()
    assert open_checkpoint(f"{REPO}:{quant}").path.as_posix().endswith(files[0])
    assert gguf_hub.requests == []


@pytest.mark.parametrize("suffix", ["", ":Q4_K", ":F16"])
def test_missing_quant_lists_the_choices(gguf_hub, suffix):
    assert refusal(REPO + suffix).endswith("from: BF16, Q4_K_M, Q4_K_S, Q8_0, UD-Q4_K_M.")
    assert gguf_hub.downloads == []


def test_ambiguous_quant_lists_the_files(gguf_hub):
    gguf_hub.files["other-BF16.gguf"] = b"other"
    assert refusal(f"{REPO}:BF16").endswith("from: m.bf16.gguf, other-BF16.gguf.")


@pytest.mark.parametrize(
    ("quant", "name"),
    [("q5_k_m", "m-UD-Q5_K_M.gguf"), ("MXFP4", "m-MXFP4_MOE.gguf"), ("Compact", "m-APEX-Compact.gguf")],
)
def test_without_an_exact_match_a_word_of_the_name_selects(gguf_hub, quant, name):
    gguf_hub.files[name] = gguf_hub.files["m.bf16.gguf"]
    assert open_checkpoint(f"{REPO}:{quant}").path.name == name
    gguf_hub.requests.clear()
    assert open_checkpoint(f"{REPO}:{quant}").path.name == name and not gguf_hub.requests


def test_several_inexact_matches_are_listed(gguf_hub):
    gguf_hub.files |= dict.fromkeys(("a-UD-Q5_K_M.gguf", "b-UD-Q5_K_M.gguf"), b"")
    assert refusal(f"{REPO}:Q5_K_M").endswith("from: a-UD-Q5_K_M.gguf, b-UD-Q5_K_M.gguf.")


def test_whole_file_wins_over_its_parts(gguf_hub):
    gguf_hub.files["Q8_0/m-Q8_0.gguf"] = gguf_hub.files["m.bf16.gguf"]
    assert open_checkpoint(f"{REPO}:Q8_0").path.name == "m-Q8_0.gguf"


def test_quant_of_a_repository_without_gguf(hub):
    del hub.files["model-Q8_0.gguf"]
    assert "Leave out ':Q8_0'" in refusal(f"{REPO}:Q8_0")


def test_real_model():
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    embedding = checkpoint.tensors["model.embed_tokens.weight"]
    assert (embedding.shape, embedding.format) == ((49152, 576), BF16)
    assert checkpoint.config["model_type"] == "llama"
    assert (checkpoint.path / "tokenizer.json").is_file()


def headers_of(checkpoint):
    return {
        name: (tensor.path.name, tensor.offset, tensor.shape, tensor.format)
        for name, tensor in checkpoint.tensors.items()
    }


@pytest.mark.parametrize("serves_ranges", [True, False])
@pytest.mark.parametrize("quant", ["", ":Q8_0"])
def test_headers_are_read_without_downloading_weights(hub, tmp_path, monkeypatch, quant, serves_ranges):
    monkeypatch.setattr("offload.checkpoint.remote._FIRST_WINDOW_NBYTES", 16)  # a header takes many requests
    large = {"w0": np.ones((512, 512), np.float32)}
    hub.files |= {
        "w0.safetensors": save(large),
        "model-Q8_0.gguf": write_gguf(tmp_path / "m", large).read_bytes(),
    }
    hub.serves_ranges = serves_ranges
    described = describe_checkpoint(REPO + quant)
    assert not any(tensor.path.exists() for tensor in described.tensors.values())
    if serves_ranges:
        assert 0 < hub.ranged_nbytes < 10_000 and all(name.endswith(".json") for name in hub.downloads)
    downloaded = open_checkpoint(REPO + quant)
    hub.requests.clear()
    assert headers_of(described) == headers_of(downloaded) and described.config == downloaded.config
    assert describe_checkpoint(REPO + quant).path == downloaded.path and not hub.requests


@pytest.mark.parametrize(("failure", "named"), [((403, "GatedRepo"), "gated model"), (None, "truncated")])
def test_headers_that_cannot_be_read(hub, failure, named):
    hub.failures["w1.safetensors"] = failure
    hub.files["w1.safetensors"] = hub.files["w1.safetensors"][:-4]
    with pytest.raises(ModelError, match=named):
        describe_checkpoint(REPO)


def test_a_range_request_that_fails_is_repeated_a_few_times(hub, monkeypatch):
    monkeypatch.setattr("offload.checkpoint.remote._FIRST_WAIT_S", 0)
    hub.passing_failures = [429, 503, 502]
    assert describe_checkpoint(REPO).tensors.keys() == WEIGHTS.keys() and not hub.passing_failures
    hub.failures["w1.safetensors"] = 503, ""
    with pytest.raises(ModelError, match=r"answered 503 .* Try again later"):
        describe_checkpoint(REPO)


def test_a_pack_is_described_without_its_weights_and_fetched_once(hub):
    folder = Path(__file__).parents[1] / "fixtures" / "packs" / "v1-gguf"
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"README.md": b"unneeded"}
    described = describe_checkpoint(REPO)
    assert sorted(hub.downloads) == ["metadata.gguf", "offload-pack.json"]
    assert open_checkpoint(REPO).tensors == described.tensors and len(hub.downloads) == 3
    hub.requests.clear()
    assert open_checkpoint(REPO).is_gguf and not hub.requests
