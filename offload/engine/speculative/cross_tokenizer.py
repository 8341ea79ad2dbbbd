"""Drafting across tokenizers: the model's tokens go to the draft as text, and its guesses come back so."""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from offload.engine.sequence import Sequence
from offload.engine.speculative.draft_model import Ask, DraftText, num_stable
from offload.engine.speculative.tree import DraftNode, Proposal
from offload.planner.draft import TRANSLATED_HIT_RATE
from offload.tokenizer.token_reuse import num_shared
from offload.tokenizer.vocabulary import Speller

_PIECE_TOKENS = 512  # encoded at a time
_MARGIN_TOKENS, _MAX_TAIL_TOKENS = 2, 8
_NUM_REMEMBERED, _NUM_CANDIDATES = 512, 16  # of the draft's likeliest tokens
_RECENT_TOKENS = 256
_UNSEEN_COUNT = 0.5
_MISFIT = 0.02  # the weight of a text that the model's tokenizer would have cut elsewhere

Likeliest = dict[int, float]  # the draft's tokens, to their probabilities


@dataclass
class _Encoded:
    """The start of a sequence, up to a place where both tokenizers cut."""

    token_ids: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    draft_ids: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    num_lasting: int = 0  # of the draft's


class CrossTokenizer:
    usual_hit_rate = TRANSLATED_HIT_RATE
    rows_per_node = 2

    def __init__(self, model: Speller, draft: Speller) -> None:
        self._model, self._draft = model, draft
        shared = model.controls.keys() & draft.controls.keys()
        self._controls = {model.controls[name]: draft.controls[name] for name in shared}
        self._controls_back = {theirs: ours for ours, theirs in self._controls.items()}
        self._encoded: dict[Sequence, _Encoded] = {}
        self._after: dict[tuple[int, ...], Likeliest] = {}  # by path, in the current tree
        self._recent: dict[int | None, list[int]] = {}
        self._first = functools.lru_cache(maxsize=2048)(functools.partial(_first_token, model))
        self._start = functools.lru_cache(maxsize=2048)(functools.partial(_start, model, draft))

    def text(self, sequence: Sequence) -> DraftText | None:
        token_ids, done = sequence.transcript.token_ids, self._encoded.get(sequence)
        last = min(num_stable(sequence), len(token_ids) - _MARGIN_TOKENS)
        if not done or num_shared(done.token_ids, token_ids[:-1]) < len(done.token_ids):
            done = self._encoded[sequence] = _Encoded()
            self._extend(done, token_ids, min(sequence.num_lasting, last))
            done.num_lasting = len(done.draft_ids)
        self._extend(done, token_ids, last)
        if not (tail := self._encode(token_ids[len(done.token_ids) :].tolist())):
            return None
        return DraftText(
            np.append(done.draft_ids, np.array(tail, np.int32)), len(done.draft_ids), done.num_lasting
        )

    def guess(self, sequence: Sequence, nodes: SequenceOf[DraftNode], ask: Ask) -> list[Proposal]:
        if not nodes[0].parent:
            self._after, self._recent = {}, self._recent_tokens(sequence)
        tail = sequence.token_ids(len(self._encoded[sequence].token_ids), sequence.num_tokens)
        paths = [tuple(self._encode(tail + node.path)) for node in nodes]
        wanted = dict.fromkeys(each for path in paths for each in (path[:-1], path))
        if new := [path for path in wanted if path and path not in self._after]:
            self._after |= {
                path: _likeliest(row, len(self._draft.pieces))
                for path, row in zip(new, ask(new), strict=True)
            }
        return [self._guess(node.token_id, path) for node, path in zip(nodes, paths, strict=True)]

    def release(self, sequence: Sequence) -> None:
        self._encoded.pop(sequence, None)

    def _encode(self, token_ids: list[int]) -> list[int]:
        """Control tokens that the draft lacks are left out."""
        draft_ids: list[int] = []
        for is_control, run in itertools.groupby(token_ids, self._controls.__contains__):
            if is_control:
                draft_ids += map(self._controls.__getitem__, run)
            elif (data := self._model.spell(run)).endswith(b"\n"):  # breaks are cut as if a line followed
                draft_ids += self._draft.encode(data + b"a")[:-1]
            else:
                draft_ids += self._draft.encode(data)
        return draft_ids

    def _extend(self, done: _Encoded, token_ids: NDArray[np.int32], last: int) -> None:
        """Up to `last` at most."""
        while (start := len(done.token_ids)) < last:
            stop = min(start + _PIECE_TOKENS, last)
            cuts = range(stop, max(start, stop - _MAX_TAIL_TOKENS), -1)
            cut = next((each for each in cuts if self._both_cut(token_ids, start, each)), None)
            if cut is None and len(cuts) < _MAX_TAIL_TOKENS:
                return
            new = np.array(self._encode(token_ids[start : cut or stop].tolist()), np.int32)
            done.token_ids, done.draft_ids = token_ids[: cut or stop], np.append(done.draft_ids, new)

    def _both_cut(self, token_ids: NDArray[np.int32], start: int, cut: int) -> bool:
        before = token_ids[max(start, cut - _MAX_TAIL_TOKENS) : cut].tolist()
        after = token_ids[cut : cut + _MAX_TAIL_TOKENS].tolist()
        rest = self._encode(after)
        return len(rest) >= _MARGIN_TOKENS and self._encode(before) + rest == self._encode(before + after)

    def _guess(self, last_id: int, path: tuple[int, ...]) -> Proposal:
        """The text may go on with a new token of the draft's, or with the rest of a longer last one."""
        pieces, after, before = self._draft.pieces, self._after.get(path, {}), self._after.get(path[:-1], {})
        chances, texts = defaultdict[int, float](float), list[tuple[float, bytes, int | None]]()
        whole = before.get(path[-1], min(before.values())) if before else 1.0
        for draft_id, chance in itertools.islice(after.items(), _NUM_CANDIDATES):
            if draft_id in self._controls_back:
                chances[self._controls_back[draft_id]] += whole * chance
            texts.append((whole * chance, pieces[draft_id], draft_id))
        if before and (start := pieces[path[-1]]):
            longer = (each for each in before if pieces[each].startswith(start) and each != path[-1])
            texts += ((before[each], pieces[each][len(start) :], None) for each in longer)
        for chance, text, whole_id in heapq.nlargest(_NUM_CANDIDATES, texts, key=lambda each: each[0]):
            if first := self._first(last_id, text):
                seen = self._recent.get(whole_id, [])
                share = chance * first[1] / (len(seen) + _UNSEEN_COUNT)
                chances[first[0]] += _UNSEEN_COUNT * share
                for token_id in seen:
                    chances[token_id] += share
        logits = np.log(np.fromiter(chances.values(), float) + np.finfo(float).tiny)
        return Proposal(np.fromiter(chances, np.intp), logits.astype(np.float32))

    def _recent_tokens(self, sequence: Sequence) -> dict[int | None, list[int]]:
        """The model's, by the draft's token that each begins with. It may stand for them again."""
        recent = defaultdict[int | None, list[int]](list)
        for token_id in sequence.token_ids(max(sequence.num_tokens - _RECENT_TOKENS, 0), sequence.num_tokens):
            if (draft_id := self._start(token_id)) is not None:
                recent[draft_id].append(token_id)
        return recent


def _start(model: Speller, draft: Speller, token_id: int) -> int | None:
    return next(iter(draft.encode(model.spell([token_id]))), None)


def _first_token(model: Speller, last_id: int, text: bytes) -> tuple[int, float] | None:
    """Of the model's, if that text follows its last. With a weight for how well the two go together."""
    token_ids = model.encode(model.spell([last_id]) + text)
    if token_ids[:1] == [last_id] and len(token_ids) > 1:
        return token_ids[1], 1.0
    return next(((each, _MISFIT) for each in model.encode(text)), None)


def _likeliest(row: NDArray[np.float32] | None, vocab_size: int) -> Likeliest:
    if row is None or not np.isfinite(row := row[:vocab_size]).all():
        return {}
    ids = np.argpartition(row, -min(_NUM_REMEMBERED, len(row)))[-_NUM_REMEMBERED:]
    ids = ids[np.argsort(-row[ids])]
    weights = np.exp(row[ids] - row[ids[0]])
    return dict(zip(ids.tolist(), (weights / weights.sum()).tolist(), strict=True))
