"""Resuming, verifying and updating downloads, and pasted addresses, against the mock hub."""

import errno
import hashlib
import os
import random
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, get_session, hf_hub_download, scan_cache_dir

from offload.checkpoint.hub import fetch, find_cached, pull
from offload.checkpoint.hub_urls import parse_hub_url
from offload.checkpoint.locate import open_checkpoint
from offload.checkpoint.remote import cache_folder
from offload.entrypoints.cli import commands
from offload.errors import ModelError
from offload.sizes import MIB
from tests.checkpoint.samples import assert_holds, refusal
from tests.checkpoint.test_hub import NEEDED, REPO, WEIGHTS, gguf_hub, hub  # noqa: F401

NAME = "m-Q4_0.gguf"
DATA, NEW_DATA = (random.Random(seed).randbytes(6 * MIB) for seed in (1, 2))
LISTINGS_NBYTES = 2000  # more than all the listings of one test


@pytest.fixture
def large(hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr("offload.checkpoint.remote._FIRST_WAIT_S", 0)
    hub.files = {NAME: DATA, "m-Q8_0.gguf": b"another quantization"}
    return hub


def partials():
    return list(cache_folder().rglob("*.incomplete"))


def interrupt(server, nbytes=2 * MIB):
    """Lose the network after this many bytes, and return the partial file."""
    server.cuts = [nbytes, 0, 0, 0, 0]
    with pytest.raises(ModelError, match="try again: a download resumes"):
        pull(REPO, "Q4_0")
    server.sent_nbytes = 0
    partial, label = sorted(partials())
    assert label.read_text() == NAME
    assert partial.stat().st_size == nbytes
    return partial


def assert_fetches(server, data, nbytes):
    assert pull(REPO, "Q4_0").path.read_bytes() == data
    assert nbytes <= server.sent_nbytes < nbytes + LISTINGS_NBYTES and not partials()


def test_dropped_connections_cost_no_bytes(large):
    large.cuts = [MIB // 2, 0, 0, 0] * 8
    assert_fetches(large, DATA, len(DATA))


def test_a_later_run_resumes_and_needs_room_only_for_the_rest(large, monkeypatch, caplog):
    interrupt(large)
    assert find_cached(REPO, "Q4_0") is None
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=(64 + 4) * MIB))
    assert_fetches(large, DATA, 4 * MIB)
    assert "Downloading 4.0 MiB" in caplog.text and "resuming after 2.0 MiB" in caplog.text


def test_a_part_is_listed_and_removed_by_its_models_name(large, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["offload", *arguments])
        with pytest.raises(SystemExit, match="0"):
            commands.run()
        return capsys.readouterr().out

    other = fetch(REPO, "Q8_0")
    interrupt(large)
    assert re.search(f"{REPO}:Q4_0 .*unfinished", run("list"))
    run("rm", f"hf.co/{REPO}:Q4_0", "--yes")
    assert not partials() and other.exists()


def test_a_very_large_file_comes_in_ranges(large, monkeypatch):
    monkeypatch.setattr("offload.checkpoint.download._RANGE_NBYTES", MIB + 1)
    assert_fetches(large, DATA, len(DATA))
    assert large.downloads == []


def test_a_server_that_ignores_ranges(large):
    interrupt(large)
    large.serves_ranges = False
    assert_fetches(large, DATA, len(DATA))


@pytest.mark.parametrize("changes", [{NAME: NEW_DATA}, {NAME: None, "n-Q4_0.gguf": NEW_DATA}])
def test_a_file_that_was_replaced_upstream_leaves_no_orphan(large, changes):
    interrupt(large)
    large.push(changes)
    assert_fetches(large, NEW_DATA, len(NEW_DATA))


def test_another_commit_or_quantization_loses_no_progress(large):
    interrupt(large)
    large.push({"README.md": b"new"})
    fetch(REPO, "Q8_0")
    assert_fetches(large, DATA, 4 * MIB)


def test_what_a_killed_huggingface_hub_left_is_removed(large):
    interrupt(large).with_name(f"{hashlib.sha256(DATA).hexdigest()}.0123abcd.incomplete").write_bytes(b"x")
    assert_fetches(large, DATA, 4 * MIB)


@pytest.mark.parametrize("nbytes", [2 * MIB, 7 * MIB])
def test_damaged_kept_bytes_are_downloaded_again(large, nbytes):
    interrupt(large).write_bytes(bytes(nbytes))
    assert_fetches(large, DATA, len(DATA) + max(len(DATA) - nbytes, 0))


@pytest.mark.parametrize(("name", "etag"), [("w1.safetensors", "0" * 64), ("tokenizer.json", "0" * 40)])
def test_a_file_with_a_wrong_checksum_is_never_put_in_place(hub, name, etag):  # noqa: F811
    hub.etags[name] = etag
    assert f"{name} of {REPO} does not match the hub's checksum" in refusal(REPO)
    assert not {name, etag} & {path.name for path in cache_folder().rglob("*")} and not partials()


def test_names_from_the_hub_stay_inside_the_cache(large):
    large.etags[NAME] = "../escaped"
    assert "no usable ETag" in refusal(f"{REPO}:Q4_0")
    large.files = {"../../m-Q4_0.gguf": b"data"}
    assert "cannot be saved safely" in refusal(f"{REPO}:Q4_0")


def test_a_file_from_another_commit_is_refused_before_its_bytes(large):
    large.stated_commit = "b" * 40
    assert "did not confirm" in refusal(f"{REPO}:Q4_0")
    assert large.downloads == []


def test_a_rate_limit_says_how_to_raise_it(large):
    large.failures["listing"] = 429, ""
    assert re.search("limiting your requests.*HF_TOKEN", refusal(f"{REPO}:Q4_0"))


def test_each_kind_of_request_has_the_timeout_of_its_variable(large, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 500)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 400)
    sent = []
    monkeypatch.setitem(get_session().event_hooks, "request", [sent.append])
    fetch(REPO, "Q8_0")
    timeouts = {(request.method, request.extensions["timeout"]["read"]) for request in sent}
    assert timeouts == {("HEAD", 500), ("GET", 400)}


def test_a_disk_that_fills_keeps_the_progress(large, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr("offload.system.sync", fail)
        assert os.strerror(errno.ENOSPC) in refusal(f"{REPO}:Q4_0")
    assert_fetches(large, DATA, len(DATA))


def test_the_cdn_gets_no_token_and_an_expired_url_is_signed_again(large, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_invented")
    large.redirects = True
    large.cuts = [2 * MIB]
    large.expired_signatures = {"3"}  # The first two are for the metadata and the first attempt.
    assert_fetches(large, DATA, len(DATA))
    assert large.tokens == {(False, "Bearer hf_invented"), (True, None)}
    assert [path[-1] for path in large.requests if "signature" in path] == ["2", "3", "4"]


@pytest.mark.filterwarnings("ignore:.*symlinks")
@pytest.mark.parametrize("has_symlinks", [True, False])
def test_huggingface_hub_takes_the_files_as_its_own(hub, monkeypatch, has_symlinks):  # noqa: F811
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not has_symlinks)
    fetch(REPO, None)
    hub.push({"chat_template.jinja": b"a new template"})
    hub.downloads.clear()
    snapshot = pull(REPO, None).path
    cache = scan_cache_dir(cache_folder())
    (repo,) = cache.repos
    assert (repo.repo_id, cache.warnings, cache.incomplete_files) == (REPO, [], frozenset())
    assert {file.file_name for file in repo.refs["main"].files} == NEEDED.keys()
    for name in NEEDED:
        for offline in (True, False):
            assert hf_hub_download(REPO, name, local_files_only=offline) == str(snapshot / name)
        assert (snapshot / name).read_bytes() == hub.files[name]
    assert hub.downloads == ["chat_template.jinja"]
    stored = {path.stat().st_ino for path in repo.repo_path.glob("[bs]*/**/*") if path.is_file()}
    assert len(stored) == len(NEEDED) + 1


def test_the_old_copy_runs_until_an_update_is_complete(large):
    old = fetch(REPO, "Q4_0")
    other = fetch(REPO, "Q8_0")
    large.push({NAME: NEW_DATA})
    interrupt(large)
    assert find_cached(REPO, "Q4_0") == old and hf_hub_download(REPO, NAME, local_files_only=True) == str(old)
    assert_fetches(large, NEW_DATA, 4 * MIB)
    large.requests.clear()
    assert (fetch(REPO, "Q4_0").read_bytes(), fetch(REPO, "Q8_0"), large.requests) == (NEW_DATA, other, [])


def test_an_update_says_why_it_cannot_look(large, monkeypatch):
    fetch(REPO, "Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f"^{REPO} is in the cache, but HF_HUB_OFFLINE is set"):
        pull(REPO, "Q8_0")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://huggingface.co/o/m.1", ("o/m.1", None)),
        (" HTTP://www.HuggingFace.co/o/m/?library=transformers#use\n", ("o/m", None)),
        ("huggingface.co/o/m.git", ("o/m", None)),
        ("hf.co/gpt2", ("gpt2", None)),
        ("hf.co/gpt2/tree/main", ("gpt2", None)),
        ("hf.co/o/m:Q4_K_M", ("o/m", "Q4_K_M")),
        ("hf.co/o/m:latest", ("o/m", None)),
        ("hf.co/o/m/discussions/3", ("o/m", None)),
        ("hf.co/o/m/tree/main/", ("o/m", None)),
        ("hf.co/o/m/tree/main/UD-Q4_K_XL", ("o/m", "UD-Q4_K_XL")),
        ("hf.co/o/m?show_file_info=Q8%2Fm.gguf", ("o/m", "Q8/m.gguf")),
        ("hf.co/o/m/blob/main/config.json", ("o/m", None)),
        ("hf.co/o/m/blob/main/a%20b+c.gguf", ("o/m", "a b+c.gguf")),
        ("hf.co/o/m/resolve/main/Q/m-00002-of-00003.gguf?download=true", ("o/m", "Q/m-00001-of-00003.gguf")),
        ("hf.co/o/m/blob/refs%2Fpr%2F7/m.gguf", ("o/m@refs/pr/7", "m.gguf")),
        ("hf.co/o/m/tree/refs/pr/7", ("o/m@refs/pr/7", None)),
        ("o/m@v2:Q8_0", ("o/m@v2", "Q8_0")),
        ("o/m:Q8_0", None),
        ("https://huggingface.co.example/o/m", None),
        ("o/m@../x", None),
    ],
)
def test_addresses(text, expected):
    assert parse_hub_url(text) == expected


@pytest.mark.parametrize(
    "path",
    ["", "datasets/o/m", "spaces/o", "o/m/settings", "o/m/tree/..%2Fx", "o/m/blob/main/sub/config.json"],
)
def test_an_address_that_is_no_model_is_refused(path):
    with pytest.raises(ModelError, match=r"not the address of a model|subfolder"):
        parse_hub_url(f"https://huggingface.co/{path}")


@pytest.mark.parametrize("end", [":Q8_0", "/tree/main/Q8_0", "/blob/main/Q8_0/m-Q8_0-00002-of-00002.gguf"])
def test_a_pasted_address_opens_its_model(gguf_hub, end):  # noqa: F811
    checkpoint = open_checkpoint(f"https://huggingface.co/{REPO}{end}")
    assert_holds(checkpoint, WEIGHTS)
    assert checkpoint.path == find_cached(REPO, "Q8_0")


def test_an_address_keeps_its_revision(hub):  # noqa: F811
    hub.branches["old"] = hub.commit
    hub.push({"generation_config.json": b'{"eos_token_id": 3}'})
    for revision, eos in [("old", 2), ("main", 3), ("a" * 40, 2)]:
        checkpoint = open_checkpoint(f"hf.co/{REPO}/tree/{revision}")
        assert checkpoint.generation_config == {"eos_token_id": eos}
    assert "no branch, tag or commit named lost" in refusal(f"hf.co/{REPO}/tree/lost")
