"""The user's side of a chat: a line editor in a terminal, otherwise the lines of standard input."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from offload.entrypoints.cli import signals
from offload.entrypoints.cli.streams import MAX_NBYTES, piped
from offload.errors import UsageError
from offload.inputs import decode_text
from offload.sizes import format_size

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession


def user_messages() -> Iterator[str]:
    """Loads the editor at once, and reads nothing until it is asked."""
    if sys.stdin is None:
        return iter(())
    return _typed(_editor()) if sys.stdin.isatty() else _piped()


def _piped() -> Iterator[str]:
    with piped() as stream:
        while line := stream.readline(MAX_NBYTES + 1):
            if len(line) > MAX_NBYTES:
                raise UsageError(f"A line is over {format_size(MAX_NBYTES)}, more than any context holds.")
            yield decode_text(line, "Standard input").removesuffix("\n")


def _typed(editor: "PromptSession[str]") -> Iterator[str]:
    while True:
        text = ""
        try:
            with signals.surviving_ctrl_c():  # which gives up what was typed, as in a shell
                print(file=sys.stderr)
                text = editor.prompt()
        except EOFError:
            return
        yield text


def _editor() -> "PromptSession[str]":
    from prompt_toolkit import PromptSession
    from prompt_toolkit.filters import is_searching
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("escape", "enter", filter=~is_searching)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
            buffer.delete_before_cursor()
            new_line(event)
        else:
            buffer.validate_and_handle()

    return PromptSession(
        [("bold ansicyan", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        enable_suspend=True,
        output=None if sys.stdout.isatty() else create_output(sys.stderr),
    )
