"""Which cached prefixes are worth most."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from offload.engine.sequence import Sequence
from offload.store.table import PageTable
from offload.text.adoption import Transcript, num_shared

_LIFETIME = 4  # a prefix outranks newer ones until this many times its worth has been computed
_FOREGROUND_WORTH = 16  # of a token that someone waited for


@dataclass(eq=False)
class Prefix:
    transcript: Transcript  # which may go on past the tokens of its table
    num_prompt: int  # of its request's tokens
    num_lasting: int  # of those, that a later turn of the conversation starts with
    expires: int  # on the ranking's clock
    num_hits: int = 0
    outgrown: bool = False  # its conversation has gone on without it

    @property
    def rank(self) -> tuple[bool, int]:
        return not self.outgrown, self.expires


class Ranking:
    """A prefix lasts in proportion to its length, so short requests pass without displacing a chat.

    A conversation that goes on rises to the top, however long the others are. So does the latest one that
    somebody watched, once requests in the background follow it.
    """

    def __init__(self) -> None:
        self._clock = 0  # the worth of the prompt tokens that were computed
        self._watched: list[Prefix] = []

    def start(self, sequence: Sequence, num_cached: int, kept: Iterable[Prefix]) -> None:
        self._clock += _worth(sequence, sequence.num_tokens - num_cached)
        if sequence.extras.background and self._watched:
            lift = _top(kept) + 1 - min(prefix.expires for prefix in self._watched)
            for prefix in self._watched:
                prefix.expires += lift
            self._watched = []

    def new(self, sequence: Sequence, num_tokens: int) -> Prefix:
        expires = self._clock + _LIFETIME * _worth(sequence, num_tokens)
        return Prefix(sequence.transcript, len(sequence.prompt_ids), sequence.num_reusable, expires)

    def place(self, new: Prefix, sequence: Sequence, kept: Mapping[Prefix, PageTable]) -> list[Prefix]:
        """Rank a new prefix and its relatives. Returns those that it makes needless."""
        table, top, needless, ancestors = kept[new], _top(kept), list[Prefix](), list[Prefix]()
        for old, own in kept.items():
            if old is new:
                continue
            shared = num_shared(old.transcript.token_ids, new.transcript.token_ids)
            related = shared >= max(old.num_lasting, 1)
            goes_on = related and new.num_prompt > old.num_prompt
            if related:
                new.expires = max(new.expires, top + 2 if goes_on else old.expires)
            if own.num_tokens <= min(shared, table.num_tokens):
                (needless if table.resumable(own.num_tokens) else ancestors).append(old)
            elif goes_on:
                old.outgrown = True
        ancestors.sort(key=lambda old: -kept[old].num_tokens)
        for age, old in enumerate(ancestors):
            old.outgrown = age > 0 and old.num_hits < 2
            if not old.outgrown:  # templates drop reasoning, which leaves the earlier snapshot the useful one
                old.expires = new.expires + (1 if age == 0 and sequence.gate.reasoning else -1)
        if not sequence.extras.background:
            self._watched = [new, *ancestors[:1]]
        return needless


def _worth(sequence: Sequence, num_tokens: int) -> int:
    return num_tokens * (1 if sequence.extras.background else _FOREGROUND_WORTH)


def _top(prefixes: Iterable[Prefix]) -> int:
    return max((prefix.expires for prefix in prefixes), default=0)
