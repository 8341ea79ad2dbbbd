"""A model's text files as editors save them, and paths as people name them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from offload import system
from offload.checkpoint.locate import open_checkpoint
from offload.errors import ModelError
from offload.tokenizer.loading import load_tokenizer
from tests.entrypoints.batch import jobs
from tests.fuzz.models import save_folder

CHAT = [{"role": "user", "content": "Fine."}]
TEMPLATE = "{% for m in messages %}\n{{ m.content + '\n' }}é\n{% endfor %}\n{{ eos_token }}\n"
FORMS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no last line end": lambda text: text.removesuffix("\n").encode(),
}


@pytest.fixture(params=["tokenizer.json", "vocab.json"])
def texts(request, tmp_path):
    """Save a model in `tmp_path`, and return the text of each file but the weights, by name."""
    header = save_folder(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "shard")
    values = {path.name: json.loads(path.read_bytes()) for path in tmp_path.glob("*.json")}
    values["model.safetensors.index.json"] = {"weight_map": dict.fromkeys(header, "shard")}
    values["special_tokens_map.json"] = {"eos_token": "<é>"}
    texts = {"chat_template.jinja": TEMPLATE}
    if request.param == "vocab.json":
        (tmp_path / "tokenizer.json").unlink()
        model = values.pop("tokenizer.json")["model"]
        values["vocab.json"] = model["vocab"]
        texts["merges.txt"] = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"])
    return texts | {name: json.dumps(v, indent=2, ensure_ascii=False) + "\n" for name, v in values.items()}


def opened(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    tokenizer = load_tokenizer(folder, None)
    checkpoint, chat = open_checkpoint(folder), tokenizer.encode_chat(CHAT, max_tokens=99)
    return checkpoint, tokenizer.end_ids, chat, tokenizer.decode(chat[0])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_way_of_saving_gives_the_same_model(tmp_path, texts, form):
    clean = opened(tmp_path, {name: text.encode() for name, text in texts.items()})
    assert clean[-1] == "Fine.\né\n<é>"
    assert opened(tmp_path, {name: form(text) for name, text in texts.items()}) == clean


def test_a_code_page_is_named_with_its_file(tmp_path, texts):
    clean = {name: text.encode() for name, text in texts.items()}
    for name in (name for name, text in texts.items() if "é" in text):
        with pytest.raises(ModelError, match=f"{name}.* not UTF-8 text"):
            opened(tmp_path, clean | {name: texts[name].encode("cp1252", "replace")})


def test_every_path_may_have_spaces_accents_and_pattern_characters_in_any_locale(tmp_path):
    root = tmp_path / "Zoë's [new] *files? #1 100% {0}"
    root.mkdir()
    for name in "kernels", "calibration":  # these would take long to make again
        (system.cache_folder() / name).mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(system.cache_folder() / name)
    model = Path(shutil.copy(jobs.MODEL, root / "modèle [1].gguf"))
    policy = root / "politique é.toml"
    policy.write_text("[kv_cache]\ndisk = 100\n")
    source, target = jobs.write_lines(root / "entrée.jsonl", jobs.prompts(2)), root / "résultats.jsonl"
    flags = "--policy", policy, "--offload-dir", root, "--prompt-cache", root, "--compress", "zstd"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run(
        jobs.command(source, target, *flags, model=model),
        env={**os.environ, **ascii_only, "OFFLOAD_CACHE": str(root), "TMPDIR": str(root)},
        capture_output=True,
        timeout=300,
    )
    assert result.returncode == 0 and b"Traceback" not in result.stderr, result.stderr
    assert jobs.texts(target).keys() == {"p0", "p1"} and open_checkpoint(*(root / "packs").glob("[!.]*"))
