"""`--think`, `--think-budget`, `--schema` and `--chat-template`, and the chat's commands for settings."""

import codecs
import io
import itertools
import json
import logging
import sys

import pytest

from offload.entrypoints.cli import commands
from offload.runtime import Runtime
from tests.entrypoints.cli.test_chat import REPLY, histories
from tests.reciter import ANSWER, REASONING, SWITCHED_TEMPLATE, save_reciter

SCHEMA = {
    "type": "object",
    "properties": {"z": {"const": "é"}, "a": {"const": 1}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
FORMED = {"z": "é", "a": 1}
OTHER_TEMPLATE = "Another way. " * 9 + "{% for m in messages %}{{ m.content }}\n{% endfor %}<|reply|>"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    (tmp_path / "other.jinja").write_text(OTHER_TEMPLATE)
    return save_reciter(tmp_path / "model", SWITCHED_TEMPLATE)


@pytest.fixture
def run(monkeypatch, capsys):
    """Give a function that runs a command in this process, and returns stdout and stderr."""

    def call(*arguments, lines=()):
        monkeypatch.setattr(sys, "argv", ["offload", *map(str, arguments)])
        stdin = "".join(f"{line}\n" for line in lines).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            commands.run()
        output = capsys.readouterr()
        assert exit_info.value.code == 0, output.err
        return output

    level = logging.getLogger("offload").level
    yield call
    logging.getLogger("offload").setLevel(level)


def test_generate_follows_each_flag(run, model, tmp_path):
    def reply(*flags):
        return json.loads(run("generate", model, "Hi", "--json", *flags).out)

    assert reply("--think", "on")["reasoning"] == REASONING
    assert "reasoning" not in reply("--think", "off")
    assert "reasoning" not in reply("--think-budget", 0)
    wrapped = json.dumps({"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}, indent=1)
    (tmp_path / "windows.json").write_bytes(wrapped.replace("\n", "\r\n").encode("utf-16"))
    formed = reply("--schema", "windows.json")
    assert (formed["reasoning"], json.loads(formed["text"])) == (REASONING, FORMED)


def test_the_prompt_cache_serves_each_template_its_own_prefix(run, model, tmp_path):
    def usage(*flags):
        arguments = "generate", model, "word " * 40, "--json", "--prompt-cache", "cache", *flags
        usage = json.loads(run(*arguments).out)["usage"]
        return usage["prompt_tokens"], usage["cached_tokens"] > 0

    (tmp_path / "notepad.txt").write_bytes(codecs.BOM_UTF8 + OTHER_TEMPLATE.replace("\n", "\r\n").encode())
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": OTHER_TEMPLATE}), "utf-16")
    length = len("Another way. " * 9 + "word " * 40 + "\n") + 1
    assert usage() == (len("user: " + "word " * 40) + 2, False)
    assert usage("--chat-template", "other.jinja") == (length, False)
    assert (
        usage("--chat-template", "notepad.txt") == usage("--chat-template", "config.json") == (length, True)
    )


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        (["--think", "yes"], "", "--think must be one of on, off, low"),
        (["--think-budget", -1], "", "--think-budget must be"),
        (["--raw", "--think", "off"], "", "--think needs the chat template"),
        (["--schema", "missing"], "", "missing cannot be read"),
        (["--schema", "{}"], "", "takes the name of a file"),
        (["--schema", "given"], '{"type": "object",}', "not valid JSON"),
        (["--schema", "given"], '{"name": "Ann"}', "not a JSON schema"),
        (["--chat-template", "given"], "a\n{{ .Prompt }}", "line 2"),
        (["--chat-template", "given"], "{{ prompt }}", "drops a user message"),
        (["--chat-template", "given"], "", "drops a user message"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_opened(
    refused, tmp_path, monkeypatch, flags, content, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "given").write_text(content)
    assert message in refused("generate", "./no-model", "Hi", *flags)


def test_a_batch_takes_them_as_defaults_and_resumes_only_with_the_same(run, refused, model, tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    own = {"enable_thinking": True, "response_format": {"type": "text"}}
    lines = [{"custom_id": "a", "messages": messages}, {"custom_id": "b", "messages": messages, **own}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    job = "batch", model, "-i", "in.jsonl", "-o", "out.jsonl"
    assert "no levels of effort" in refused(*job, "--think", "low")

    flags = "--think", "off", "--schema", "schema.json"
    run(*job, *flags)
    written = (tmp_path / "out.jsonl").read_text()
    records = sorted(map(json.loads, written.splitlines()), key=lambda record: record["custom_id"])
    first, second = (record["response"]["body"]["choices"][0]["message"] for record in records)
    assert (json.loads(first["content"]), first.get("reasoning_content")) == (FORMED, None)
    assert (second["content"], second["reasoning_content"]) == (ANSWER, REASONING)

    assert "2 of them from before" in run(*job, *flags).err
    for changed in flags[:2], flags[2:], (*flags, "--think-budget", 0):
        assert "a flag for its reply" in refused(*job, *changed)
    assert "another chat template" in refused(*job, *flags, "--chat-template", "other.jinja")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, sort_keys=True))  # Now "a" comes first.
    assert "a flag for its reply" in refused(*job, *flags)
    assert (tmp_path / "out.jsonl").read_text() == written


def test_a_chat_changes_its_settings_and_a_mistake_changes_nothing(run, model):
    mistakes = {
        "/sytem x": "Did you mean /system?",
        "/set temprature 1": "Did you mean temperature?",
        "/set max_tokens many": "max_tokens must be",
        "/set stop_token_ids [9999]": "token ids run from",
        "/think maybe": "/think must be one of",
        "/think low": "no levels of effort",
        "/save": "takes a file's name",
        "/load missing": "cannot be read",
    }
    script = [
        *("/system Be brief.", "a", "/think off", "/set parameter num_predict 1", *mistakes, "b"),
        *("/set max-tokens=default", "/think default", "/set stop pwned", "/set", "/system", "c"),
        *('/system ""', "?", "/bye", "unread"),
    ]
    out, err = run("chat", model, lines=script)
    assert out == f"{ANSWER}\n{ANSWER[:6]}\n{ANSWER.partition('pwned')[0]}\n"
    ((first, reply, _, unreasoned, *_),) = histories(err.encode())
    assert (first["content"], reply, unreasoned) == ("a", REPLY, {"role": "assistant", "content": ANSWER[:6]})
    for said in (
        *mistakes.values(),
        '\nstop ["pwned"]\nAt their defaults: max_tokens,',
        "message: Be brief.",
    ):
        assert err.count(said) == 1, said


def test_ctrl_c_while_a_retry_is_tokenized_keeps_the_old_reply(run, model, monkeypatch):
    new_sequences = Runtime.new_sequences
    counter = itertools.count()

    def interrupted_once(*arguments):
        if next(counter) == 1:
            raise KeyboardInterrupt
        return new_sequences(*arguments)

    monkeypatch.setattr(Runtime, "new_sequences", interrupted_once)
    _, err = run("chat", model, lines=["a", "/retry", "?"])
    assert histories(err.encode()) == [[{"role": "user", "content": "a"}, REPLY]]


def test_a_chat_is_saved_and_loaded_and_no_other_file_is_lost(run, model, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "old").write_text("unwanted")
    script = ["é", "/save notes", "/save model", '/save "my chat"', "b", "/save", "/save! old"]
    _, err = run("chat", model, "--system", "s", "--seed", 0, lines=[*script, "/clear", "/save old"])
    turns = [{"role": "user", "content": "é"}, REPLY, {"role": "user", "content": "b"}, REPLY]
    saved = {"version": 1, "model": "model", "options": {"seed": 0}}
    saved["messages"] = [{"role": "system", "content": "s"}, *turns]
    assert [json.loads((tmp_path / name).read_bytes()) for name in ("my chat", "old")] == [saved] * 2
    assert (tmp_path / "notes").read_text() == "mine"
    assert (err.count("not this conversation's last save"), err.count("is a folder")) == (2, 1)

    saved["options"] |= {"think": "low", "\x1b[2J": 1}
    (tmp_path / "edited").write_text(json.dumps(saved), "utf-16")
    bad = {
        "newer": {"version": 2, "messages": []},
        "unordered": [REPLY],
        "parts": [{"role": "user", "content": []}],
    }
    for name, fields in bad.items():
        (tmp_path / name).write_text(json.dumps(fields))
    script = ["x", "/load edited", *(f"/load {name}" for name in (*bad, "notes")), "/save again"]
    _, err = run("chat", model, lines=script)
    assert json.loads((tmp_path / "again").read_bytes()) == saved | {"options": {"seed": 0}}
    assert (err.count("is not a saved chat"), err.count("was not set"), err.count("\x1b")) == (4, 2, 0)
