"""The slash commands of `offload chat`. One that is refused changes nothing."""

import contextlib
import difflib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from offload import system
from offload.entrypoints.cli.conversation import Conversation
from offload.entrypoints.cli.options import unescape
from offload.entrypoints.cli.saved_chat import file_stamp, load_chat, save_chat
from offload.entrypoints.cli.terminal import Terminal
from offload.errors import UsageError
from offload.inputs import one_of
from offload.sampling_params import RULES, THINK_WORDS

_HELP = """\
/retry            Ask for the last reply again
/undo             Forget the last message and its reply
/clear            Start a new conversation
/system TEXT      Set the system message. "" removes it.
/set NAME VALUE   Set an option: temperature 0.2, seed default, markdown off
/think HOW        Reasoning: on, off, low, medium, high or default
/save FILE        Save the conversation. /save! also replaces another file.
/load FILE        Go on with a saved conversation, in place of this one
/bye              Leave, as /exit and Ctrl-D do
By themselves, /system, /set and /think show what is set.
To send a message that starts like a command, put \\ before it.
Alt-Enter, or \\ before Enter, starts a new line. Ctrl-C ends a reply."""
# A path such as /usr/bin is no command. Neither is text of several lines, unless it is a system message.
_COMMAND = re.compile(r"(/[\w?!-]+)([ \t].*)?|(/system)(\s(?s:.*))|(/set)([ \t]+system\s(?s:.*))")
_SETTING = re.compile(r"(?:parameter\s+)?(?P<name>[\w-]+)\s*=?\s*(?P<value>.*)", re.DOTALL)
_OPTIONS = [name for name in RULES if name not in ("stop_when", "tools", "logit_bias")]
_TEXT_OPTIONS = ("stop", "banned_strings", "dry_sequence_breakers")
_OLLAMA_NAMES = {
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_range",
}
_RECAP_CHARS = 200


class Leave(Exception):
    """The user has ended the chat."""


class ChatCommands:
    def __init__(self, conversation: Conversation, terminal: Terminal, model_name: str) -> None:
        self._conversation = conversation
        self._terminal = terminal
        self._model_name = model_name
        self._own_file: tuple[Path, object] | None = None  # the conversation's file, with its last stamp
        self._plain: dict[str, Callable[[], None]] = {
            "/retry": conversation.retry,
            "/undo": conversation.undo,
            "/clear": self._clear,
            **dict.fromkeys(("/help", "/?"), lambda: terminal.note(_HELP)),
            **dict.fromkeys(("/bye", "/exit"), _leave),
        }
        self._with_argument: dict[str, Callable[[str], None]] = {
            "/system": self._system,
            "/set": self._set,
            "/think": self._think,
            "/save": self._save,
            "/save!": lambda name: self._save(name, replace=True),
            "/load": self._load,
        }

    def handle(self, text: str) -> None:
        """Run the text if it is a command, and otherwise send it."""
        line = text.strip()
        if command := _COMMAND.fullmatch(line):
            name, *arguments = filter(None, command.groups())
            try:
                self._run(name, "".join(arguments).strip())
            except UsageError as error:
                self._terminal.error(error)
        elif line.startswith("\\") and _COMMAND.fullmatch(line[1:]):
            self._conversation.ask(line[1:])
        elif line:
            self._conversation.ask(text)

    def _run(self, name: str, argument: str) -> None:
        as_message = f"To send the line as a message, start it with \\{name}."
        if name in self._with_argument:
            self._with_argument[name](argument)
        elif name not in self._plain:
            guess = _guess(name, [*self._plain, *self._with_argument]) or "/help lists them."
            self._terminal.note(f"There is no command {name}. {guess} {as_message}")
        elif argument:
            self._terminal.note(f"{name} takes nothing after it. {as_message}")
        else:
            self._plain[name]()

    def _clear(self) -> None:
        self._conversation.clear()
        self._own_file = None  # That file holds another conversation now.

    def _system(self, text: str) -> None:
        chat = self._conversation.chat
        if text:
            chat.system = _unquoted(text) or None
        if chat.system is None:
            self._terminal.note("There is no system message, unless the model's template has one.")
        else:
            self._terminal.note("Set the system message." if text else f"System message: {chat.system}")

    def _think(self, word: str) -> None:
        if word:
            one_of(*THINK_WORDS, "default").check("/think", word)
            self._conversation.set_option("think", None if word == "default" else word)
        think = self._conversation.chat.options.get("think", "the model's default")
        hint = "" if word else " Change it with /think on, off, low, medium or high."
        self._terminal.note(f"Reasoning: {think}.{hint}")

    def _set(self, argument: str) -> None:
        options = self._conversation.chat.options
        if not argument:
            lines = [f"{name} {_shown(value)}" for name, value in options.items()]
            others = ", ".join(name for name in _OPTIONS if name not in options)
            self._terminal.note("\n".join([*lines, f"At their defaults: {others}."]))
            return
        if not (setting := _SETTING.fullmatch(argument)):
            raise UsageError("/set takes a name and a value, as in /set temperature 0.2.")
        name = setting["name"].lstrip("-").replace("-", "_")
        name = _OLLAMA_NAMES.get(name, name)
        text = setting["value"]
        if name == "system":
            self._system(text)
        elif name == "think":
            self._think({"": "on", "true": "on", "false": "off"}.get(text, text))
        elif name == "nothink" and not text:
            self._think("off")
        elif name == "markdown":
            one_of("on", "off").check(name, text)
            self._terminal.renders_markdown = text == "on"
            self._terminal.note(f"markdown is {text}.")
        elif name not in _OPTIONS:
            guess = _guess(name, _OPTIONS) or "/set lists those that can change during a chat."
            raise UsageError(f"There is no option {name}. {guess}")
        else:
            if text:
                self._conversation.set_option(name, _value(name, text))
            self._terminal.note(
                f"{name} is {_shown(options[name]) if name in options else 'at its default'}."
            )

    def _save(self, name: str, *, replace: bool = False) -> None:
        if name:
            path = _path(name)
        elif self._own_file:
            path, _ = self._own_file
        else:
            raise UsageError("/save takes a file's name, as in /save chat.json.")
        stamp = file_stamp(path)
        if stamp and path.is_file() and not replace and self._own_file != (path, stamp):
            raise UsageError(
                f"{path} exists, and is not this conversation's last save. "
                f"Choose another name, or replace it with /save! {name or path}"
            )
        save_chat(self._conversation.chat, self._model_name, path)
        self._own_file = path, file_stamp(path)
        self._terminal.note(f"Saved {_count(self._conversation.chat.messages)} to {path}.")

    def _load(self, name: str) -> None:
        if not name:
            raise UsageError("/load takes a file's name, as in /load chat.json.")
        conversation = self._conversation
        path = _path(name)
        stamp = file_stamp(path)
        saved = load_chat(path, conversation.context)
        options = saved.options
        saved.options = conversation.chat.options
        conversation.chat = saved
        self._own_file = None if saved.is_foreign else (path, stamp)
        self._terminal.note(f"Loaded {_count(saved.messages)} from {path}.")
        for option, value in options.items():
            try:
                one_of(*_OPTIONS).check("An option", option)
                conversation.set_option(option, value)
            except UsageError as error:  # It may have been saved with another model.
                self._terminal.note(f"Its {option:.40} was not set. {error}")
        for message in saved.turns[-1] if saved.turns else ():
            self._terminal.note(f"{message['role']}: {_shortened(message['content'])}")
        if saved.unanswered is not None:
            self._terminal.note(f"/retry sends its last message: {_shortened(saved.unanswered)}")


def _leave() -> None:
    raise Leave


def _guess(name: str, known: Iterable[str]) -> str:
    return "".join(f"Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))


def _value(name: str, text: str) -> Any:
    """Return what the text means for that option. None unsets it."""
    if text == "default":
        return None
    if name in _TEXT_OPTIONS:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), str | list):
                return value
        return unescape(text)
    words = {"on": True, "true": True, "off": False, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (int, float, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return parse(text)
    return text


def _unquoted(text: str) -> str:
    """Remove the quotes around a whole text. ollama's users triple them."""
    for quotes in ('"""', '"', "'"):
        inner = text[len(quotes) : -len(quotes)]
        if text == quotes + inner + quotes and quotes not in inner:
            return inner.strip()
    return text


def _path(name: str) -> Path:
    try:
        return Path(os.path.realpath(system.expand_path(_unquoted(name))))
    except ValueError:
        raise UsageError(f"{name!r:.80} cannot be a file's name.") from None


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _count(messages: list[Any]) -> str:
    return "1 message" if len(messages) == 1 else f"{len(messages)} messages"


def _shortened(text: str) -> str:
    return text if len(text) <= _RECAP_CHARS else f"{text[:_RECAP_CHARS]}..."
