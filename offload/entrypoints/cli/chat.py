"""The conversation of `offload chat`, with its slash commands and its line editor."""

import itertools
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING

from offload.config import EngineConfig
from offload.engine.sequence import Sequence
from offload.entrypoints.cli import signals
from offload.entrypoints.cli.streams import MAX_NBYTES, binary_stdin
from offload.entrypoints.cli.terminal import Terminal
from offload.entrypoints.reply_defaults import ReplyDefaults
from offload.errors import UsageError
from offload.inputs import decode_text
from offload.outputs import Reasoning, Text
from offload.runtime import Runtime
from offload.sampling_params import InternalParams, SamplingParams
from offload.sizes import format_size
from offload.tokenizer.tokenizer import max_prompt_chars

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession

Message = dict[str, str]

_HELP = """\
/retry   Ask for the last reply again
/undo    Forget the last message and its reply
/clear   Start a new conversation
/exit    Leave, as Ctrl-D does
To send a message that starts like a command, put \\ before it.
Alt-Enter, or \\ before Enter, starts a new line. Ctrl-C ends a reply."""
# A path such as /usr/bin is no command, and neither is text of several lines.
_COMMAND = re.compile(r"(?P<name>/[\w?-]+)([ \t].*)?")


def run_chat(
    model: str, config: EngineConfig, params: SamplingParams, defaults: ReplyDefaults, system: str | None
) -> None:
    config = defaults.with_room(config)
    # Load the editor before the runtime, so that the budget counts it.
    editor = _create_editor() if sys.stdin and sys.stdin.isatty() else None

    with Terminal() as terminal, closing(Runtime(model, config)) as runtime:
        if not runtime.input_processor.tokenizer.has_chat_template:
            raise UsageError(
                f"{model} has no chat template. Choose a model that is tuned for chat, "
                "give this one a --chat-template, or let it continue a text with offload generate."
            )
        defaults.check(runtime.input_processor)
        conversation = _Conversation(runtime, params | defaults.params, defaults.extras, terminal, system)
        terminal.note(f"Context: {runtime.context} tokens. /help lists the commands, and Ctrl-D leaves.")
        for text in _typed_messages(editor) if editor else _piped_messages(runtime.context, terminal):
            with signals.suppress_ctrl_c():  # Ctrl-C may also come just before or after the reply.
                match text.strip():
                    case "":
                        pass
                    case "/exit":
                        break
                    case "/help":
                        terminal.note(_HELP)
                    case "/clear":
                        conversation.clear()
                    case "/undo":
                        conversation.undo()
                    case "/retry":
                        conversation.retry()
                    case line if command := _COMMAND.fullmatch(line):
                        terminal.note(_refusal(command["name"]))
                    case line if line.startswith("\\") and _COMMAND.fullmatch(line[1:]):
                        conversation.ask(line[1:])
                    case _:
                        conversation.ask(text)


def _refusal(name: str) -> str:
    is_known = any(line.startswith(f"{name} ") for line in _HELP.splitlines())
    cause = (
        f"{name} takes nothing after it." if is_known else f"There is no command {name}. /help lists them."
    )
    return f"{cause} To send the line as a message, start it with \\{name}."


class _Conversation:
    """The chat history. A message joins it only with a reply, since many templates make roles alternate."""

    def __init__(
        self,
        runtime: Runtime,
        params: SamplingParams,
        extras: InternalParams,
        terminal: Terminal,
        system: str | None,
    ) -> None:
        self._runtime = runtime
        self._params = params
        self._extras = extras
        self._terminal = terminal
        self._system_messages = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[tuple[Message, Message]] = []
        self._unanswered: str | None = None

    def ask(self, text: str) -> None:
        self._unanswered = text
        message = {"role": "user", "content": text}
        messages = [*self._system_messages, *itertools.chain(*self._turns), message]
        try:
            (sequence,) = self._runtime.new_sequences(messages, self._params, self._extras)
        except UsageError as error:
            self._terminal.error(error)
            advice = " After /undo or /clear, /retry sends it." if self._turns else ""
            self._terminal.note(f"The message was not sent.{advice}")
            return
        if reply := self._stream_reply(sequence):
            self._turns.append((message, reply))
            self._unanswered = None

    def retry(self) -> None:
        if self._unanswered is not None:
            self.ask(self._unanswered)
        elif self._turns:
            self.ask(self._turns.pop()[0]["content"])
        else:
            self._terminal.note("There is nothing to retry.")

    def undo(self) -> None:
        if self._turns:
            message, _ = self._turns.pop()
            self._terminal.note(f"Forgot the exchange that began {message['content'][:40]!r}.")
        else:
            self._terminal.note("There is nothing to undo.")

    def clear(self) -> None:
        self._turns.clear()
        self._terminal.note("Started a new conversation.")

    def _stream_reply(self, sequence: Sequence) -> Message | None:
        """Show the reply as it comes. Return what was shown, or None if it never began or failed."""
        content = reasoning = ""
        with self._cancel_on_ctrl_c(sequence):
            try:
                for event in self._runtime.events(sequence):
                    if isinstance(event, Reasoning):
                        reasoning += event.text
                    elif isinstance(event, Text):
                        content += event.text
                    self._terminal.show(event)
            except _Stopped:
                with self._runtime.step_lock:
                    self._runtime.engine.step()  # Retire it now, so that the next prompt finds it cached.
                if not content and not reasoning:
                    self._terminal.note("Stopped before the reply began. /retry sends the message again.")
                    return None
                self._terminal.note("Stopped.")
            except UsageError as error:
                self._terminal.error(error)
                return None
        thought = {"reasoning_content": reasoning} if reasoning else {}
        return {"role": "assistant", "content": content, **thought}

    def _cancel_on_ctrl_c(self, sequence: Sequence) -> AbstractContextManager[None]:
        """Cancel without a KeyboardInterrupt, which could land anywhere in an engine that has to go on."""

        def stop(*_: object) -> None:
            self._runtime.engine.cancel(sequence)
            sequence.outbox.append(_Stopped())

        return signals.handling([signal.SIGINT], stop)


class _Stopped(Exception):
    """The user pressed Ctrl-C during a reply."""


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
