"""`offload chat`: reads messages and commands from a line editor, or from a pipe."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from offload.config import EngineConfig
from offload.entrypoints.cli import signals
from offload.entrypoints.cli.chat_commands import ChatCommands, Leave
from offload.entrypoints.cli.conversation import Conversation
from offload.entrypoints.cli.options import model_name
from offload.entrypoints.cli.saved_chat import SavedChat
from offload.entrypoints.cli.streams import MAX_NBYTES, binary_stdin
from offload.entrypoints.cli.terminal import Terminal
from offload.entrypoints.reply_defaults import ReplyDefaults
from offload.errors import UsageError
from offload.inputs import decode_text
from offload.runtime import Runtime
from offload.sampling_params import DEFAULTS, SamplingParams
from offload.sizes import format_size
from offload.tokenizer.tokenizer import max_prompt_chars

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession


def run_chat(
    model: str, config: EngineConfig, params: SamplingParams, defaults: ReplyDefaults, system: str | None
) -> None:
    # Load the editor before the runtime, so that the budget counts it.
    editor = _create_editor() if sys.stdin and sys.stdin.isatty() else None
    given = params | defaults.params
    options = {name: value for name, value in given.items() if value not in ([], DEFAULTS[name])}

    with Terminal() as terminal, closing(Runtime(model, defaults.with_room(config))) as runtime:
        if not runtime.input_processor.tokenizer.has_chat_template:
            raise UsageError(
                f"{model} has no chat template. Choose a model that is tuned for chat, "
                "give this one a --chat-template, or let it continue a text with offload generate."
            )
        defaults.check(runtime.input_processor)
        terminal.renders_markdown = defaults.schema is None
        chat = SavedChat(system, turns=[], unanswered=None, options=options)
        conversation = Conversation(runtime, terminal, chat, defaults.extras, is_typed=editor is not None)
        commands = ChatCommands(conversation, terminal, model_name(model))
        terminal.note(f"Context: {runtime.context} tokens. /help lists the commands, and Ctrl-D leaves.")
        with suppress(Leave):
            for text in _typed_messages(editor) if editor else _piped_messages(runtime.context, terminal):
                with signals.suppress_ctrl_c():  # Ctrl-C may also come just before or after the reply.
                    commands.handle(text)


def _piped_messages(context: int, terminal: Terminal) -> Iterator[str]:
    """Yield each line. One that cannot fit the context is never held whole, as the budget has no room."""
    if sys.stdin is None:
        return
    max_nbytes = min(4 * max_prompt_chars(context), MAX_NBYTES)  # A character takes up to four bytes.
    with binary_stdin() as stream:
        while piece := stream.readline(max_nbytes + 1):
            if len(piece) <= max_nbytes:
                yield decode_text(piece, "Standard input").removesuffix("\n")
                continue
            nbytes = len(piece)
            while piece and not piece.endswith(b"\n") and nbytes <= MAX_NBYTES:
                piece = stream.readline(max_nbytes)
                nbytes += len(piece)
            if nbytes > MAX_NBYTES:
                raise UsageError(f"A line is over {format_size(MAX_NBYTES)}, more than any context holds.")
            terminal.error(UsageError(f"A line of {format_size(nbytes)} is more than the context holds."))
            terminal.note("The message was not sent.")


def _typed_messages(editor: "PromptSession[str]") -> Iterator[str]:
    while True:
        text = ""
        try:
            with signals.suppress_ctrl_c():  # Ctrl-C discards what was typed, as in a shell.
                print(file=sys.stderr)
                text = editor.prompt()
        except EOFError:
            return
        yield text


def _create_editor() -> "PromptSession[str]":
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
