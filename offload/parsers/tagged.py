"""The reply format of every family but gpt-oss: optional reasoning, then content with tool calls in it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from offload.parsers.calls import CallSyntax, Tool
from offload.parsers.grammar import Lark, Schema, any_of
from offload.parsers.parser import Malformed, Reading, ReplyOutput, TextCursor

_ROLES = ("assistant", "model", "<｜Assistant｜>")  # what may come between a control token and a turn


class ReasoningTags(NamedTuple):
    opener: str
    closer: str

    def is_open(self, turn: str) -> bool:
        """Return whether `turn` ends inside reasoning. Mentioning the opener in mid-message opens nothing."""
        before, found, after = turn.rpartition(self.opener)
        starts_turn = not before.strip() or before.rstrip().endswith((*_ROLES, self.closer))
        return bool(found) and self.closer not in after and (starts_turn or not after.strip())


@dataclass(frozen=True)
class TaggedFormat:
    reasoning_tags: ReasoningTags | None = None
    syntaxes: tuple[CallSyntax, ...] = ()  # all of them are read, and a grammar forces the first
    turn_marker = ""

    @property
    def literals(self) -> Iterable[str]:
        return *(self.reasoning_tags or ()), *(text for syntax in self.syntaxes for text in syntax.literals)

    def read(
        self, turn: str, tools: Mapping[str, Schema], cursor: TextCursor, output: ReplyOutput
    ) -> Reading[None]:
        syntaxes = self.syntaxes if tools else ()
        markers = tuple(syntax.marker for syntax in syntaxes if syntax.marker)
        output.content.awaits_marker = bool(markers)
        if self.reasoning_tags:
            yield from self._read_reasoning(self.reasoning_tags, turn, cursor, output)
        marker: str | None = ""  # the empty marker begins a bare call
        while marker is not None:
            for syntax in (syntax for syntax in syntaxes if syntax.marker == marker):
                try:
                    yield from syntax.read(cursor, output, tools)
                    break
                except Malformed:
                    if cursor.taken.strip() != marker:  # too much was read to try another syntax
                        break
            output.content.write(cursor.commit())
            marker = yield from cursor.stream(markers, output.content.write)

    def rule(self, lark: Lark, turn: str, content: str | None, tools: Sequence[Tool], parallel: bool) -> str:
        answers = [content] if content else []
        if tools:
            answers.append(self.syntaxes[0].rule(lark, tools, parallel))
        answer = f"{lark.SPACE} {lark.rule(any_of(answers))}"
        if not self.reasoning_tags:
            return answer
        opener, closer = self.reasoning_tags
        if self.reasoning_tags.is_open(turn):
            return f"{lark.text(closer)} {answer}"
        if turn.rstrip().endswith(closer):  # reasoning was turned off
            return answer
        return f"({lark.SPACE} {lark.literal(opener)} {lark.text(closer)})? {answer}"

    @staticmethod
    def _read_reasoning(
        tags: ReasoningTags, turn: str, cursor: TextCursor, output: ReplyOutput
    ) -> Reading[None]:
        if turn.rstrip().endswith(tags.closer):
            output.content.note_marker()
        if turn.rstrip().endswith(tags.opener):
            output.reasoning.note_marker()
        if not tags.is_open(turn):
            yield from cursor.space()
            if not (yield from cursor.accept(tags.opener)):
                output.content.write(cursor.commit())
                return
            cursor.commit()
            output.reasoning.note_marker()
        if (yield from cursor.stream((tags.closer,), output.reasoning.write)):
            cursor.commit()
            output.reasoning.note_marker()
            output.content.note_marker()
