"""gpt-oss's reply format: a series of messages, whose headers name a channel and perhaps a recipient."""

import re
from collections.abc import Mapping, Sequence

from offload.parsers.arguments import JsonArguments
from offload.parsers.calls import NAME_CHARS, CallSyntax, PartialCall, Tool, ToolName, read_run
from offload.parsers.grammar import Lark, Schema, any_of
from offload.parsers.parser import Channel, Malformed, Reading, ReplyOutput, TextCursor

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_MARKERS = (_START, _CHANNEL, _MESSAGE, _END, "<|constrain|>")
_HEADER_WORDS = (*_MARKERS, "assistant", "analysis", "commentary", "final", "json", "to=")
_MARKERS_OR_NOTHING = re.compile(r"\s*<|\Z")
_FUNCTIONS = "functions."
_NEXT_MESSAGE = f"{_END}{_START}assistant"
_CALL = CallSyntax(
    f"{_CHANNEL}commentary to={_FUNCTIONS}",
    (ToolName(), f" <|constrain|>json{_MESSAGE}", JsonArguments()),
    separator=None,
)


class HarmonyFormat:
    literals = _MARKERS
    turn_marker = _START  # it is a marker, yet nothing before it in the prompt matters

    def read(
        self, turn: str, tools: Mapping[str, Schema], cursor: TextCursor, output: ReplyOutput
    ) -> Reading[None]:
        header, is_open, _ = turn.rpartition(_START)[2].partition(_MESSAGE)
        channel = None
        if is_open:
            channel = output.reasoning if "analysis" in header else output.content
        while channel or not (yield from cursor.at_end()):
            # The marker that ends a message is read as the start of the next header.
            if channel and (yield from cursor.stream((_END, _START, _CHANNEL), channel.write)):
                channel.note_marker()
            try:
                channel = yield from _read_header(tools, cursor, output)
            except Malformed:
                channel = output.content
                channel.write(cursor.commit().removeprefix(_END))

    def rule(self, lark: Lark, turn: str, content: str | None, tools: Sequence[Tool], parallel: bool) -> str:
        header, is_open, _ = turn.rpartition(_START)[2].partition(_MESSAGE)
        calls = [_CALL.rule(lark, tools, parallel)] if tools else []
        if is_open and "analysis" not in header:
            return content or f"{lark.literal(_NEXT_MESSAGE)} {calls[0]}"
        final = f"{lark.literal(f'{_CHANNEL}final')} ({lark.literal(' <|constrain|>json')})?"
        answer = any_of([*calls, *([f"{final} {lark.literal(_MESSAGE)} {content}"] if content else [])])
        if is_open:
            return f"{lark.text(_NEXT_MESSAGE)} {answer}"
        return f"({lark.literal(f'{_CHANNEL}analysis{_MESSAGE}')} {lark.text(_NEXT_MESSAGE)})? {answer}"


def _read_header(
    tools: Mapping[str, Schema], cursor: TextCursor, output: ReplyOutput
) -> Reading[Channel | None]:
    """Read a header, and return the channel for its message. A tool call is read whole, and has none."""
    channel = output.content
    recipient = word = ""
    while word != _MESSAGE:
        yield from cursor.space()
        if (yield from cursor.at_end()) and not recipient and _MARKERS_OR_NOTHING.match(cursor.taken):
            cursor.commit()  # the reply ended between two messages
            return None
        word = yield from cursor.expect(*_HEADER_WORDS)
        if word == "analysis":
            channel = output.reasoning
        elif word == "to=":
            recipient = yield from read_run(cursor, NAME_CHARS)
    if not recipient:
        cursor.commit()
        channel.note_marker()
        return channel
    if not tools or not recipient.startswith(_FUNCTIONS):
        raise Malformed
    call = PartialCall(tools, recipient.removeprefix(_FUNCTIONS))
    yield from JsonArguments().read(cursor, call)
    call.emit(cursor, output)
    return None
