"""The history and options of `offload chat`, and the replies that it streams."""

import signal
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, cast

from offload.engine.sequence import Sequence
from offload.entrypoints.cli import signals
from offload.entrypoints.cli.saved_chat import Message, SavedChat
from offload.entrypoints.cli.terminal import Terminal
from offload.errors import OffloadError, PromptTooLongError, UsageError
from offload.outputs import Reasoning, Text
from offload.runtime import Runtime
from offload.sampling_params import InternalParams, SamplingParams, validate_params

_ANY_QUESTION = [{"role": "user", "content": "Hi"}]


class Conversation:
    """A message joins the history only with a reply, since many templates make roles alternate."""

    def __init__(
        self, runtime: Runtime, terminal: Terminal, chat: SavedChat, extras: InternalParams, *, is_typed: bool
    ) -> None:
        self.chat = chat
        self.context = runtime.context
        self._runtime = runtime
        self._terminal = terminal
        self._extras = extras
        self._is_typed = is_typed

    def ask(self, text: str) -> None:
        chat = self.chat
        chat.unanswered = text
        if reply := self._reply_to(chat.messages):
            chat.turns.append(({"role": "user", "content": text}, reply))
            chat.unanswered = None

    def retry(self) -> None:
        chat = self.chat
        if chat.unanswered is not None:
            self.ask(chat.unanswered)
        elif chat.turns:
            *earlier, (question, _) = chat.turns
            messages = replace(chat, turns=earlier, unanswered=question["content"]).messages
            if reply := self._reply_to(messages):  # The old reply stays until there is a new one.
                chat.turns[-1] = question, reply
        else:
            self._terminal.note("There is nothing to retry.")

    def undo(self) -> None:
        if self.chat.turns:
            message, _ = self.chat.turns.pop()
            self._terminal.note(f"Forgot the exchange that began {message['content'][:40]!r}.")
        else:
            self._terminal.note("There is nothing to undo.")

    def clear(self) -> None:
        self.chat.turns.clear()
        self._terminal.note("Started a new conversation.")

    def set_option(self, name: str, value: Any) -> None:
        """Set an option, or with None unset it. Raise `UsageError` if the model cannot follow it."""
        options = validate_params(cast(SamplingParams, self.chat.options | {name: value}))
        with suppress(PromptTooLongError):
            self._runtime.new_sequences(_ANY_QUESTION, options)
        self.chat.options.clear()
        self.chat.options.update(options)

    def _reply_to(self, messages: list[Message]) -> Message | None:
        try:
            params = cast(SamplingParams, self.chat.options)
            (sequence,) = self._runtime.new_sequences(messages, params, self._extras)
        except UsageError as error:
            self._terminal.error(error)
            advice = (
                " After /undo or /clear, /retry sends it." if self.chat.turns and self.chat.unanswered else ""
            )
            self._terminal.note(f"The message was not sent.{advice}")
            return None
        return self._stream_reply(sequence)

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
            except OffloadError as error:
                if not self._is_typed:  # A script learns of the failure from the exit status.
                    raise
                self._terminal.error(error)
                self._terminal.note("The reply failed. /retry tries again, and /save keeps the conversation.")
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
