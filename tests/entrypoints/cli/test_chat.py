"""The command in a process of its own, on a pseudo-terminal and on pipes."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys

import pytest

from tests.entrypoints.server.processes import restore_default_signals
from tests.reciter import ANSWER, REASONING, save_reciter

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "offload", "chat"]
REPLY = {"role": "assistant", "content": ANSWER, "reasoning_content": REASONING}
UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x03", "\x04"
EDITING = r"\x1b\[\?2004h"  # bracketed paste, which the editor turns on as it starts to read
SUMMARY = r"prompt (\d+) tokens(?: \((\d+) cached\))? in .*? peak RAM ([\d.]+) MiB"

on_a_terminal = pytest.mark.skipif(sys.platform == "win32", reason="pseudo-terminals")


class Screen:
    def __init__(self, descriptor):
        self._descriptor, self._unread = descriptor, b""

    def until(self, pattern):
        """Read on to the next match. Its `string` has all that came since the last."""
        while not (match := re.search(pattern.encode(), self._unread, re.DOTALL)):
            assert select.select([self._descriptor], [], [], 240)[0], self._unread
            try:
                self._unread += os.read(self._descriptor, 1 << 16)
            except OSError:
                pytest.fail(f"The program ended after {self._unread}")
        self._unread = self._unread[match.end() :]
        return match

    def press(self, keys):
        os.write(self._descriptor, keys.encode())

    def type(self, keys):
        self.until(EDITING)
        self.press(keys)


@contextlib.contextmanager
def chatting(*arguments):
    """Run a chat on a pseudo-terminal, and end it with Ctrl-D, which must give status 0."""
    import fcntl
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 200))
    env = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env=env | {"TERM": "xterm-256color", "PROMPT_TOOLKIT_NO_CPR": "1"},
        start_new_session=True,
        preexec_fn=lambda: (
            fcntl.ioctl(0, termios.TIOCSCTTY),
            restore_default_signals(),
        ),  # so that Ctrl-C is a signal
    ) as process:
        os.close(theirs)
        try:
            screen = Screen(ours)
            yield screen
            screen.type(CTRL_D)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)


def piped(*arguments, lines):
    stdin = "".join(f"{line}\n" for line in lines).encode()
    return subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=300)


def histories(said):
    """Return the messages that the reciter's template was given at each "?"."""
    text = said.decode().replace("\N{REPLACEMENT CHARACTER}", "\x9b")  # Errors are escaped too.
    return [json.loads(each) for each in re.findall(r"error: .*?(\[\{.*\}\])", text)]


def answered(*texts):
    return [message for text in texts for message in ({"role": "user", "content": text}, REPLY)]


@on_a_terminal
def test_editing_and_what_a_terminal_is_sent(tmp_path):
    with chatting(save_reciter(tmp_path)) as screen:
        for keys, message in [
            ("ac\x1b[Dé", "aéc"),
            (f"{UP * 3}!", "aéc!"),  # past the two lines that the loop adds
            (f"one{ALT_ENTER}two\\\r three", "one\ntwo\n three"),
            ("\x1b[200~/exit\r\rpasted\x1b[201~", "/exit\n\npasted"),
        ]:
            screen.type(f"{keys}\r")
            shown = screen.until(SUMMARY).string.decode()
            screen.type("?\r")
            assert histories(screen.until("not sent").string) == [answered(message)]
            screen.type("/clear\r")
            screen.type(f"given up{CTRL_C}")
    assert f"\x1b[2m{REASONING}\x1b[0m\r\nTitle␛]0;pwned␇ <img src=x> �2J done.\r\n\x1b[2mprompt" in shown


@on_a_terminal
def test_a_failed_sweep_leaves_the_conversation_to_be_saved(tmp_path):
    (model := tmp_path / "model").mkdir()
    with chatting(save_reciter(model), "--percent", 0, 0, 0, 100, 0, 100) as screen:
        screen.type("first\r")
        screen.until(SUMMARY)
        os.truncate(model / "model.safetensors", 100)
        screen.type("second\r")
        screen.until("error: .*The reply failed")
        screen.type(f"/save {tmp_path / 'kept.json'}\r")
    saved = json.loads((tmp_path / "kept.json").read_text("utf-8"))
    assert saved["messages"] == [*answered("first"), {"role": "user", "content": "second"}]


@on_a_terminal
def test_ctrl_c_ends_a_reply_or_its_prefill_and_the_chat_goes_on_within_the_budget():
    with chatting(SMOL, "--ram", "420M", "--context", 4096, "--max-tokens", 32, "--ignore-eos") as screen:
        screen.type("\x1b[200~" + "1 " * 1800 + "\x1b[201~\r")
        screen.until("Reading the prompt")
        screen.press(CTRL_C)
        screen.until("Stopped before the reply began")

        screen.type("Count from 1 to 50.\r")
        screen.until(r"Reading the prompt.*\x1b\[\?25h.*\x1b\[2K\w")  # the bar gives way to text
        screen.press(CTRL_C)
        screen.until(r"Stopped\.")

        screen.type("Go on.\r")
        num_prompt, num_cached, peak = screen.until(SUMMARY).groups(0)
    # The first message is gone. The second, 39 tokens in the template, is there with the start of its reply.
    assert 39 <= int(num_cached) < int(num_prompt) < 100
    assert float(peak) <= 420


def test_commands_and_a_full_context_with_a_line_for_each_turn(tmp_path):
    long = "x" * 150
    script = [
        *("/undo", "/retry", "", "/help", "/nonsense"),
        *("/usr/bin is what?", "/retry", "b", "/undo", "?"),
        *(long, long, "/undo", "/retry", "?"),
        *("/clear", "/show parameters", "/-", "\\/no_think Hi", "/clear all", "?"),
        *("/clear", "c", "/exit", "unread"),
    ]
    result = piped(save_reciter(tmp_path), "--system", "s", "--context", 300, lines=script)
    assert (result.returncode, result.stdout.decode()) == (0, f"{ANSWER}\n" * 7)
    first = "s\n\n/usr/bin is what?"  # a template that refuses gets the system message folded in
    assert histories(result.stderr) == [answered(first), answered(first, long), answered("s\n\n/no_think Hi")]
    assert re.findall(SUMMARY, result.stderr.decode())[-1][0] == str(len("system: s" + "user: c") + 3)
    said = ["nothing to undo", "nothing to retry", "Alt-Enter", "no command /nonsense", "context holds 300"]
    said += ["no command /show.", "no command /-.", "/clear takes nothing after it"]
    assert [result.stderr.decode().count(each) for each in said] == [1] * 8


def test_a_model_without_a_template_is_refused(tmp_path):
    result = piped(save_reciter(tmp_path, template=None), lines=[])
    assert result.returncode == 2 and b"has no chat template" in result.stderr
