"""Replies that are optional reasoning, then content with calls in it. That is every family but gpt-oss."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from offload.parsers.calls import Syntax, Tool
from offload.parsers.grammar import Lark, Schema, one_of
from offload.parsers.parser import Malformed, Output, Reading, TextCursor

_ROLES = ("assistant", "model", "<｜Assistant｜>")  # what may stand between a control token and a turn


class Thought(NamedTuple):
    opener: str
    closer: str

    def is_open(self, turn: str) -> bool:
        """A mere mention of the opener, in the middle of a message, opens nothing."""
        before, found, after = turn.rpartition(self.opener)
        starts_turn = not before.strip() or before.rstrip().endswith((*_ROLES, self.closer))
        return bool(found) and self.closer not in after and (starts_turn or not after.strip())


@dataclass(frozen=True)
class Markup:
    thought: Thought | None = None
    syntaxes: tuple[Syntax, ...] = ()  # all are read, and the first is forced
    turn_marker = ""

    @property
    def literals(self) -> Iterable[str]:
        return *(self.thought or ()), *(text for syntax in self.syntaxes for text in syntax.literals)

    def read(
        self, turn: str, tools: Mapping[str, Schema], cursor: TextCursor, output: Output
    ) -> Reading[None]:
        syntaxes = self.syntaxes if tools else ()
        markers = tuple(syntax.marker for syntax in syntaxes if syntax.marker)
        output.content.awaits_marker = bool(markers)
        if self.thought:
            yield from self._read_reasoning(self.thought, turn, cursor, output)
        marker: str | None = ""  # which begins a bare call
        while marker is not None:
            for syntax in (syntax for syntax in syntaxes if syntax.marker == marker):
                try:
                    yield from syntax.read(cursor, output, tools)
                    break
                except Malformed:
                    if cursor.taken.strip() != marker:  # too far in for another syntax to start
                        break
            output.content.write(cursor.settle())
            marker = yield from cursor.stream(markers, output.content.write)

    def rule(self, lark: Lark, turn: str, content: str | None, tools: Sequence[Tool], parallel: bool) -> str:
        answers = [content] if content else []
        if tools:
            answers.append(self.syntaxes[0].rule(lark, tools, parallel))
        answer = f"{lark.SPACE} {lark.rule(one_of(answers))}"
        if not self.thought:
            return answer
        opener, closer = self.thought
        if self.thought.is_open(turn):
            return f"{lark.text(closer)} {answer}"
        if turn.rstrip().endswith(closer):  # reasoning was turned off
            return answer
        return f"({lark.SPACE} {lark.literal(opener)} {lark.text(closer)})? {answer}"

    @staticmethod
    def _read_reasoning(thought: Thought, turn: str, cursor: TextCursor, output: Output) -> Reading[None]:
        if turn.rstrip().endswith(thought.closer):
            output.content.frame()
        if turn.rstrip().endswith(thought.opener):
            output.reasoning.frame()
        if not thought.is_open(turn):
            yield from cursor.space()
            if not (yield from cursor.accept(thought.opener)):
                output.content.write(cursor.settle())
                return
            cursor.settle()
            output.reasoning.frame()
        if (yield from cursor.stream((thought.closer,), output.reasoning.write)):
            cursor.settle()
            output.reasoning.frame()
            output.content.frame()
