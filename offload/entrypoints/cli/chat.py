"""`offload chat`."""

import re
import signal
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING

from offload.entrypoints.cli import options, signals
from offload.errors import UsageError
from offload.outputs import Finished, Progress, Reasoning, Text

if TYPE_CHECKING:
    from offload.engine.sequence import Sequence
    from offload.entrypoints.cli.terminal import Terminal
    from offload.runtime import Runtime
    from offload.sampling_params import SamplingParams

Message = dict[str, str]

_HELP = """\
/retry   Ask for the last reply again
/undo    Forget the last message and its reply
/clear   Start a new conversation
/exit    Leave, as Ctrl-D does
Alt-Enter, or \\ before Enter, starts a new line. Ctrl-C ends a reply."""


def chat(
    *,
    model: options.Model,
    running: options.RunFlags,
    system: options.System = None,
    replying: options.SamplingFlags,
) -> None:
    """Hold a conversation in the terminal."""
    from offload.entrypoints.cli.editor import user_messages
    from offload.entrypoints.cli.terminal import Terminal
    from offload.runtime import Runtime

    request, settings = replying.options(), running.settings()  # before a download of many gigabytes
    typed = user_messages()  # before the runtime, so that the budget counts the editor

    with Terminal() as terminal, closing(Runtime(model, settings)) as runtime:
        if not runtime.input_processor.tokenizer.has_chat_template:
            raise UsageError(
                f"{model} has no chat template. Choose a model that is tuned for chat, "
                "or let this one continue a text with offload generate."
            )
        conversation = _Conversation(runtime, request, terminal, system)
        terminal.note(f"Context: {runtime.context} tokens. /help lists the commands, and Ctrl-D leaves.")
        for text in typed:
            with signals.surviving_ctrl_c():  # one that comes just before or after the reply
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
                    case command if re.fullmatch(r"/\w+", command):
                        terminal.note(f"There is no command {command}. /help lists them.")
                    case _:
                        conversation.ask(text)


class _Conversation:
    """A message joins it only with a reply, since many templates insist that the roles alternate."""

    def __init__(
        self, runtime: "Runtime", request: "SamplingParams", terminal: "Terminal", system: str | None
    ) -> None:
        self._runtime, self._request, self._terminal = runtime, request, terminal
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[tuple[Message, Message]] = []
        self._unanswered: str | None = None

    def ask(self, text: str) -> None:
        self._unanswered, message = text, {"role": "user", "content": text}
        messages = [*self._opening, *(each for turn in self._turns for each in turn), message]
        try:
            (sequence,) = self._runtime.sequences(messages, self._request)
        except UsageError as error:
            self._terminal.error(error)
            advice = " After /undo or /clear, /retry sends it." if self._turns else ""
            self._terminal.note(f"The message was not sent.{advice}")
            return
        if reply := self._follow(sequence):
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

    def _follow(self, sequence: "Sequence") -> Message | None:
        """Show the reply as it comes, and return what was shown. None if it was stopped before it began."""
        content = reasoning = ""
        with self._stoppable(sequence):
            try:
                for event in self._runtime.events(sequence):
                    match event:
                        case Progress():
                            self._terminal.progress(event)
                        case Reasoning():
                            reasoning += event.text
                            self._terminal.think(event.text)
                        case Text():
                            content += event.text
                            self._terminal.write(event.text)
                        case Finished(reply):
                            self._terminal.finish(reply)
            except _Stopped:
                self._runtime.engine.step()  # it leaves now, so that the next prompt finds its state
                if not content and not reasoning:
                    self._terminal.note("Stopped before the reply began. /retry sends the message again.")
                    return None
                self._terminal.note("Stopped.")
            except UsageError as error:
                self._terminal.error(error)
                return None
        thought = {"reasoning_content": reasoning} if reasoning else {}
        return {"role": "assistant", "content": content, **thought}

    def _stoppable(self, sequence: "Sequence") -> AbstractContextManager[None]:
        """Ctrl-C cancels it. A KeyboardInterrupt could land anywhere in an engine that has to go on."""

        def stop(*_: object) -> None:
            self._runtime.engine.cancel(sequence)
            sequence.outbox.append(_Stopped())

        return signals.handled([signal.SIGINT], stop)


class _Stopped(Exception):
    """The user has heard enough."""
