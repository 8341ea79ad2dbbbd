"""gpt-oss's replies: a row of messages, each with a header that names its channel and any recipient."""

import re
from collections.abc import Mapping, Sequence

from offload.parsers.arguments import JsonArguments
from offload.parsers.calls import NAME, Call, Name, Syntax, Tool, read_run
from offload.parsers.grammar import Lark, Schema, one_of
from offload.parsers.parser import Channel, Malformed, Output, Reading, TextCursor

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_MARKERS = (_START, _CHANNEL, _MESSAGE, _END, "<|constrain|>")
_HEADER_WORDS = (*_MARKERS, "assistant", "analysis", "commentary", "final", "json", "to=")
_MARKERS_OR_NOTHING = re.compile(r"\s*<|\Z")
_FUNCTIONS = "functions."
_NEXT = f"{_END}{_START}assistant"
_CALL = Syntax(
    f"{_CHANNEL}commentary to={_FUNCTIONS}",
    (Name(), f" <|constrain|>json{_MESSAGE}", JsonArguments()),
    separator=None,
)


class Harmony:
    literals = _MARKERS
    turn_marker = _START  # a marker, yet nothing before it in the prompt matters

    def read(
        self, turn: str, tools: Mapping[str, Schema], cursor: TextCursor, output: Output
    ) -> Reading[None]:
        header, is_open, _ = turn.rpartition(_START)[2].partition(_MESSAGE)
        channel = (output.reasoning if "analysis" in header else output.content) if is_open else None
        while channel or not (yield from cursor.at_end()):
            # The marker that ends a message is read as the start of the next header.
            if channel and (yield from cursor.stream((_END, _START, _CHANNEL), channel.write)):
                channel.frame()
            try:
                channel = yield from _read_header(tools, cursor, output)
            except Malformed:
                channel = output.content
                channel.write(cursor.settle().removeprefix(_END))

    def rule(self, lark: Lark, turn: str, content: str | None, tools: Sequence[Tool], parallel: bool) -> str:
        header, is_open, _ = turn.rpartition(_START)[2].partition(_MESSAGE)
        calls = [_CALL.rule(lark, tools, parallel)] if tools else []
        if is_open and "analysis" not in header:
            return content or f"{lark.literal(_NEXT)} {calls[0]}"
        final = f"{lark.literal(f'{_CHANNEL}final')} ({lark.literal(' <|constrain|>json')})?"
        answer = one_of([*calls, *([f"{final} {lark.literal(_MESSAGE)} {content}"] if content else [])])
        if is_open:
            return f"{lark.text(_NEXT)} {answer}"
        return f"({lark.literal(f'{_CHANNEL}analysis{_MESSAGE}')} {lark.text(_NEXT)})? {answer}"


def _read_header(tools: Mapping[str, Schema], cursor: TextCursor, output: Output) -> Reading[Channel | None]:
    """Returns where the message's text goes. A call is read whole, and has none."""
    channel, recipient, word = output.content, "", ""
    while word != _MESSAGE:
        yield from cursor.space()
        if (yield from cursor.at_end()) and not recipient and _MARKERS_OR_NOTHING.match(cursor.taken):
            cursor.settle()  # the reply ended between two messages
            return None
        word = yield from cursor.expect(*_HEADER_WORDS)
        if word == "analysis":
            channel = output.reasoning
        elif word == "to=":
            recipient = yield from read_run(cursor, NAME)
    if not recipient:
        cursor.settle()
        channel.frame()
        return channel
    if not tools or not recipient.startswith(_FUNCTIONS):
        raise Malformed
    call = Call(tools, recipient.removeprefix(_FUNCTIONS))
    yield from JsonArguments().read(cursor, call)
    call.emit(cursor, output)
    return None
