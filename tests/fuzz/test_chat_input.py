"""What the terminal reads: saved chats, commands, `--schema` and `--chat-template` files, and Markdown."""

import copy
import json
import re
from contextlib import closing
from unittest import mock

import pytest

from offload.chat.ollama import ollama_template
from offload.chat.template_file import read_template_file
from offload.config import EngineConfig
from offload.entrypoints.cli.chat_commands import ChatCommands
from offload.entrypoints.cli.conversation import Conversation
from offload.entrypoints.cli.saved_chat import SavedChat, load_chat
from offload.entrypoints.cli.terminal import Terminal
from offload.entrypoints.reply_defaults import ReplyDefaults
from offload.errors import UsageError
from offload.runtime import Runtime
from offload.sampling_params import RULES, InternalParams
from tests.entrypoints.cli.test_markdown import SOURCE, screen, sent
from tests.fuzz.harness import capped, fuzz
from tests.fuzz.mutations import damaged, mutated, odd_value
from tests.reciter import SWITCHED_TEMPLATE, save_reciter

SAVED = {
    "version": 1,
    "options": {"seed": 1, "think": "on", "stop": ["a"], "chat_template_kwargs": {"a": 1}, "top_p": 0.5},
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "é"},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."},
        {"role": "user", "content": "Why?"},
    ],
}
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "^a+$", "maxLength": 5},
        "b": {"anyOf": [{"$ref": "#/$defs/n"}, {"type": "array", "items": {"$ref": "#"}, "minItems": 1}]},
        "c": {"enum": [1, "x"]},
    },
    "required": ["a"],
    "$defs": {"n": {"type": "number", "minimum": 0}},
}
KEYWORDS = [
    "schema",
    "json_schema",
    "type",
    "format",
    "const",
    "allOf",
    "oneOf",
    "multipleOf",
    "$id",
    "pattern",
]
VALUES = [
    "",
    "default",
    "on",
    "nan",
    "-inf",
    "1e999",
    "9" * 5000,
    "[" * 5000,
    '""',
    "'",
    "\\",
    "= =",
    "\x1b[2J",
]
MARKUP = [*"*_`~|#>-\n\n\n \t\\語\u0301\u200d", "**", "```", "~~~", "|-|-|\n", "| a | b |\n", "1. ", "x" * 50]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    model = save_reciter(tmp_path_factory.mktemp("reciter"), SWITCHED_TEMPLATE)
    with closing(Runtime(model, EngineConfig.from_keywords(draft="none").with_grammars())) as runtime:
        list(runtime.events(runtime.new_sequences("Hi", {"max_tokens": 2})[0]))  # Kernels load without a cap.
        yield runtime


@pytest.fixture
def new_chat(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def new():
        terminal = mock.Mock(Terminal)
        conversation = Conversation(
            runtime, terminal, SavedChat(None, [], None, {}), InternalParams(), is_typed=False
        )
        return conversation, ChatCommands(conversation, terminal, "model"), terminal

    return new


def answers_and_saves(conversation, commands, path):
    """Whatever was accepted can be used for a reply, and is the same once it is saved and loaded."""
    commands.handle("/set max_tokens 2")
    commands.handle("/retry")
    commands.handle(f"/save! {path.name}")
    saved = load_chat(path, conversation.context)
    assert saved.messages == conversation.chat.messages
    assert json.dumps(saved.options) == json.dumps(conversation.chat.options)


def test_a_saved_chat_loads_or_changes_nothing(new_chat, tmp_path):
    def attempt(rng):
        data = json.dumps(mutated(rng, SAVED, [*RULES, "role"])).encode()
        (tmp_path / "in").write_bytes(damaged(rng, data) if rng.random() < 0.2 else data)
        conversation, commands, terminal = new_chat()
        commands.handle("/system Mine.")
        commands.handle("/load in")
        assert not terminal.error.called or conversation.chat == SavedChat("Mine.", [], None, {})
        answers_and_saves(conversation, commands, tmp_path / "out")

    fuzz(attempt, 40)


def test_a_command_is_followed_or_changes_nothing(new_chat, tmp_path):
    def attempt(rng):
        conversation, commands, terminal = new_chat()
        for _ in range(8):
            starts = [f"/set {rng.choice(list(RULES))}"] * 8 + ["/set", "/think", "/system", "/undo", "/sett"]
            line = f"{rng.choice(starts)} {rng.choice([json.dumps(odd_value(rng)), rng.choice(VALUES)])}"
            before = copy.deepcopy(conversation.chat)
            terminal.reset_mock()
            commands.handle(line)
            assert not terminal.error.called or conversation.chat == before
        for command in "/load", "/save":  # These names cannot lead out of the folder.
            commands.handle(f"{command} {rng.choice([*VALUES, chr(0), chr(0xD800), 'a/b', '.'])}")
        commands.handle("/set max_tokens 2")
        commands.handle("Hi")
        answers_and_saves(conversation, commands, tmp_path / "out")

    fuzz(attempt, 30)


def test_a_schema_file_gives_a_grammar(runtime, tmp_path):
    def attempt(rng):
        given = rng.choice([SCHEMA, {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}])
        data = json.dumps(mutated(rng, given, KEYWORDS)).encode()
        (path := tmp_path / "schema.json").write_bytes(damaged(rng, data) if rng.random() < 0.2 else data)
        defaults = ReplyDefaults.checked(None, None, str(path))
        defaults.check(runtime.input_processor)
        defaults.identity()

    fuzz(attempt, 80)


def test_a_template_file_is_read_or_refused(tmp_path):
    def attempt(rng):
        data = rng.choice([SWITCHED_TEMPLATE, ollama_template("gemma3"), ollama_template("glm")]).encode()
        source = damaged(rng, data).decode(errors="surrogateescape")
        path = tmp_path / rng.choice(["template.jinja", "config.json"])
        if path.suffix == ".json":
            source = json.dumps(mutated(rng, {"chat_template": source, "a": [1, 2]}))
        path.write_bytes(source.encode(errors="surrogateescape"))
        assert read_template_file(path).encode()

    fuzz(attempt, 40)


def test_a_template_in_json_must_be_text(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps({"chat_template": SWITCHED_TEMPLATE + "\udc8f"}))
    with pytest.raises(UsageError, match="lone surrogate"):
        read_template_file(path)


def test_markdown_keeps_every_letter_however_it_is_split():
    def attempt(rng):
        pieces = list(SOURCE) if rng.random() < 0.5 else rng.choices([*MARKUP, *"abc"], k=80)
        for _ in range(12):
            pieces.insert(rng.randrange(len(pieces)), rng.choice(MARKUP) * rng.choice([1, 1, 2, 30]))
        source = "".join(pieces)
        size = {"width": rng.choice([10, 20, 80]), "height": rng.choice([3, 24])}
        for step in rng.choice([2, 7]), len(source):
            output = sent((source[at : at + step] for at in range(0, len(source), step)), **size)
            shown = screen(output.replace("\u200d", "").replace("\u0301", ""), 10**6, size["height"])
            assert sorted(re.findall(r"[^\W_]", shown)) == sorted(re.findall(r"[^\W_]", source))

    fuzz(attempt, 12)


@pytest.mark.full
@pytest.mark.parametrize("loop", [*dict.fromkeys(MARKUP), "*a ", "`a``", "**a*", "|a", "> ", "- "], ids=ascii)
def test_markdown_from_a_model_that_is_stuck_in_a_loop_keeps_up(loop):
    with capped(seconds=10):
        assert "a" in sent(["a\n", *[loop * (1 + 8 // len(loop))] * 500])
