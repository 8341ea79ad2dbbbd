"""Drafting across tokenizers: tokens pass between the target model and the draft model by way of text."""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from offload.engine.sequence import Sequence
from offload.engine.speculative.draft_model import DraftText, Forward, TokenMapper, num_stable
from offload.engine.speculative.tree import DraftNode, Proposal
from offload.planner.draft import CROSS_VOCAB_HIT_RATE
from offload.tokenizer.token_reuse import common_prefix_len
from offload.tokenizer.vocabulary import ByteCodec

_CHUNK_TOKENS = 512  # translated at a time
_MARGIN_TOKENS = 2  # A boundary needs this many tokens after it, or later text might move it.
_SEARCH_TOKENS = 8  # how far to look for a boundary, and on each side of one
_NUM_TOP_TOKENS = 512  # of the draft's, remembered after each path
_NUM_CANDIDATES = 16  # of those, translated back
_RECENT_TOKENS = 256  # A target token that is several of the draft's is drafted only if it is this recent.
_PSEUDO_COUNT = 0.5  # for a plain translation, against the counts of recent tokens
_MISALIGNED_WEIGHT = 0.02  # for a text that the target's tokenizer would have split elsewhere


@dataclass
class _TranslatedPrefix:
    """The start of a sequence in both vocabularies, up to a token boundary that they share."""

    target_ids: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    draft_ids: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    num_history_tokens: int = 0  # of `draft_ids`


class CrossTokenizer(TokenMapper):
    usual_hit_rate = CROSS_VOCAB_HIT_RATE
    rows_per_node = 2  # before and after the node's last draft token

    def __init__(self, target: ByteCodec, draft: ByteCodec) -> None:
        self._target = target
        self._draft = draft
        shared = target.control_ids.keys() & draft.control_ids.keys()
        self._controls_to_draft = {target.control_ids[name]: draft.control_ids[name] for name in shared}
        self._controls_to_target = {draft_id: i for i, draft_id in self._controls_to_draft.items()}
        self._prefixes: dict[Sequence, _TranslatedPrefix] = {}
        self._probs_after: dict[tuple[int, ...], dict[int, float]] = {}  # by path, in the current tree
        self._recent: dict[int | None, list[int]] = {}
        self._next_target_id = functools.lru_cache(2048)(functools.partial(_next_target_id, target))
        self._first_draft_id = functools.lru_cache(2048)(functools.partial(_first_draft_id, target, draft))

    def text(self, sequence: Sequence) -> DraftText | None:
        token_ids = sequence.transcript.token_ids
        limit = min(num_stable(sequence), len(token_ids) - _MARGIN_TOKENS)
        prefix = self._prefixes.get(sequence)
        if not prefix or common_prefix_len(prefix.target_ids, token_ids[:-1]) < len(prefix.target_ids):
            prefix = self._prefixes[sequence] = _TranslatedPrefix()
            self._extend(prefix, token_ids, min(sequence.num_history_tokens, limit))
            prefix.num_history_tokens = len(prefix.draft_ids)
        self._extend(prefix, token_ids, limit)
        if not (tail := self._to_draft(token_ids[len(prefix.target_ids) :].tolist())):
            return None
        draft_ids = np.append(prefix.draft_ids, np.array(tail, np.int32))
        return DraftText(draft_ids, len(prefix.draft_ids), prefix.num_history_tokens)

    def propose(self, sequence: Sequence, nodes: SequenceOf[DraftNode], forward: Forward) -> list[Proposal]:
        if not nodes[0].parent:
            self._probs_after = {}
            self._recent = self._recent_by_draft_id(sequence)
        tail = sequence.token_ids(len(self._prefixes[sequence].target_ids), sequence.num_tokens)
        paths = [tuple(self._to_draft(tail + node.path)) for node in nodes]
        needed = dict.fromkeys(start for path in paths for start in (path[:-1], path))
        if missing := [path for path in needed if path and path not in self._probs_after]:
            for path, logits in zip(missing, forward(missing), strict=True):
                self._probs_after[path] = _top_probs(logits, len(self._draft.pieces))
        return [self._to_proposal(node.token_id, path) for node, path in zip(nodes, paths, strict=True)]

    def release(self, sequence: Sequence) -> None:
        self._prefixes.pop(sequence, None)

    def _to_draft(self, token_ids: list[int]) -> list[int]:
        """Translate the target's tokens, leaving out the control tokens that the draft lacks."""
        draft_ids: list[int] = []
        for is_control, run in itertools.groupby(token_ids, self._controls_to_draft.__contains__):
            if is_control:
                draft_ids += map(self._controls_to_draft.__getitem__, run)
            elif (data := self._target.decode(run)).endswith(b"\n"):
                draft_ids += self._draft.encode(data + b"a")[:-1]  # Split newlines as if a line followed.
            else:
                draft_ids += self._draft.encode(data)
        return draft_ids

    def _extend(self, prefix: _TranslatedPrefix, token_ids: NDArray[np.int32], limit: int) -> None:
        """Extend the prefix to the last shared boundary within `limit` of the target's tokens."""
        while (start := len(prefix.target_ids)) < limit:
            stop = min(start + _CHUNK_TOKENS, limit)
            cuts = range(stop, max(start, stop - _SEARCH_TOKENS), -1)
            boundary = next((cut for cut in cuts if self._is_boundary(token_ids, start, cut)), None)
            if boundary is None and len(cuts) < _SEARCH_TOKENS:
                return
            prefix.target_ids = token_ids[: boundary or stop]  # A long run without a boundary is cut anyway.
            draft_ids = self._to_draft(prefix.target_ids[start:].tolist())
            prefix.draft_ids = np.append(prefix.draft_ids, np.array(draft_ids, np.int32))

    def _is_boundary(self, token_ids: NDArray[np.int32], start: int, cut: int) -> bool:
        before = token_ids[max(start, cut - _SEARCH_TOKENS) : cut].tolist()
        after = token_ids[cut : cut + _SEARCH_TOKENS].tolist()
        rest = self._to_draft(after)
        return len(rest) >= _MARGIN_TOKENS and self._to_draft(before) + rest == self._to_draft(before + after)

    def _to_proposal(self, last_id: int, path: tuple[int, ...]) -> Proposal:
        """Translate what the draft predicts after `path` into target tokens that may follow `last_id`."""
        pieces = self._draft.pieces
        before, after = self._probs_after.get(path[:-1], {}), self._probs_after.get(path, {})
        probs = defaultdict[int, float](float)
        continuations: list[tuple[float, bytes, int | None]] = []  # probability, text, and draft id if whole
        # Either the path's last token is complete, and a new draft token follows it...
        complete_prob = before.get(path[-1], min(before.values())) if before else 1.0
        for draft_id, prob in itertools.islice(after.items(), _NUM_CANDIDATES):
            if draft_id in self._controls_to_target:
                probs[self._controls_to_target[draft_id]] += complete_prob * prob
            continuations.append((complete_prob * prob, pieces[draft_id], draft_id))
        # ...or it is only the start of a longer draft token, whose rest follows.
        if before and (start := pieces[path[-1]]):
            longer_ids = (i for i in before if pieces[i].startswith(start) and i != path[-1])
            continuations += ((before[i], pieces[i][len(start) :], None) for i in longer_ids)
        for prob, text, whole_id in heapq.nlargest(_NUM_CANDIDATES, continuations, key=lambda item: item[0]):
            if translation := self._next_target_id(last_id, text):
                target_id, weight = translation
                recent_ids = self._recent.get(whole_id, [])
                share = prob * weight / (len(recent_ids) + _PSEUDO_COUNT)
                probs[target_id] += _PSEUDO_COUNT * share
                for token_id in recent_ids:
                    probs[token_id] += share
        logits = np.log(np.fromiter(probs.values(), float) + np.finfo(float).tiny)
        return Proposal(np.fromiter(probs, np.intp), logits.astype(np.float32))

    def _recent_by_draft_id(self, sequence: Sequence) -> dict[int | None, list[int]]:
        """Group the target's recent tokens by their first draft token, which may stand for them again."""
        recent = defaultdict[int | None, list[int]](list)
        for token_id in sequence.token_ids(max(sequence.num_tokens - _RECENT_TOKENS, 0), sequence.num_tokens):
            if (draft_id := self._first_draft_id(token_id)) is not None:
                recent[draft_id].append(token_id)
        return recent


def _first_draft_id(target: ByteCodec, draft: ByteCodec, token_id: int) -> int | None:
    return next(iter(draft.encode(target.decode([token_id]))), None)


def _next_target_id(target: ByteCodec, last_id: int, text: bytes) -> tuple[int, float] | None:
    """Return the target token that starts `text` after `last_id`, and a weight for how well the two fit."""
    token_ids = target.encode(target.decode([last_id]) + text)
    if token_ids[:1] == [last_id] and len(token_ids) > 1:
        return token_ids[1], 1.0
    token_ids = target.encode(text)
    return (token_ids[0], _MISALIGNED_WEIGHT) if token_ids else None


def _top_probs(logits: NDArray[np.float32] | None, vocab_size: int) -> dict[int, float]:
    """Return the probabilities of the likeliest tokens, the best first."""
    if logits is None or not np.isfinite(logits[:vocab_size]).all():
        return {}
    logits = logits[:vocab_size]
    ids = np.argpartition(logits, -min(_NUM_TOP_TOKENS, len(logits)))[-_NUM_TOP_TOKENS:]
    ids = ids[np.argsort(-logits[ids])]
    weights = np.exp(logits[ids] - logits[ids[0]])
    return dict(zip(ids.tolist(), (weights / weights.sum()).tolist(), strict=True))
