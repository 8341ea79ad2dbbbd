"""Which slots a token sees: its past and its ancestors, inside its window, in the groups that it chose."""

import math

from offload.device import Array
from offload.kernels.cpu.jit import native
from offload.kernels.cpu.memory import float_pointer
from offload.kernels.cpu.target import along
from offload.kernels.cpu.vectors import F32, Emitter, Value, emitted
from offload.spec.batch import Indices
from offload.spec.pages import PAGE_TOKENS

Sight = tuple[Array, int, Indices]  # what `select` chose, the tokens in a group, and the batch's pasts


@native
def _is_chosen(slot: int, token: int, first: int, sight: Sight, positions: Indices, slots: Indices) -> bool:
    chosen, group_tokens, pasts = sight
    position = slot if slot < pasts[token] else positions[token - slots[token] + slot]
    return chosen[token - first, min(position // group_tokens, chosen.shape[1] - 1)] > 0  # type: ignore[no-any-return]


@native
def first_unchosen(
    low: int, high: int, tokens: tuple[int, int], first: int, sight: Sight, positions: Indices, slots: Indices
) -> int:
    """Among those pages, the first in which none of that range of tokens has chosen a slot."""
    for page in range(low, high):
        wanted = False
        for token in range(*tokens):
            for slot in range(page * PAGE_TOKENS, min((page + 1) * PAGE_TOKENS, slots[token] + 1)):
                wanted = wanted or _is_chosen(slot, token, first, sight, positions, slots)
        if not wanted:
            return page
    return high


@native
def penalize(
    row: int, low: int, high: int, token: int, first: int, sight: Sight, positions: Indices, slots: Indices
) -> None:
    """What to add to a token's scores in those pages, so that it sees only what it chose."""
    for slot in range(low * PAGE_TOKENS, high * PAGE_TOKENS):
        seen = slot <= slots[token] and _is_chosen(slot, token, first, sight, positions, slots)
        float_pointer(row)[slot - low * PAGE_TOKENS] = 0 if seen else -math.inf


@emitted()
def add_penalties(e: Emitter, row: Value, terms: Value, size: Value) -> None:
    for offset, lanes in along(e, size):
        (row + offset).store((row + offset).load(F32, lanes) + (terms + offset).load(F32, lanes))


@native
def mask(
    row: int,
    low: int,
    size: int,
    token: int,
    window: int,
    parents: Indices,
    positions: Indices,
    slots: Indices,
) -> None:
    """Hide what `token` does not see among `size` scores, which are those of the slots from `low` on."""
    oldest = positions[token] - window + 1
    node, seen = token, slots[token] + 0
    _hide(row, size, seen + 1 - low, size)
    # Up the tree until a node that follows every slot before it. On a chain that is the token itself.
    while node >= 0 and positions[node] != slots[node]:
        seen = slots[parents[node]] if parents[node] >= 0 else positions[node] - 1
        _hide(row, size, seen + 1 - low, slots[node] + (positions[node] < oldest) - low)
        node = parents[node]
    _hide(row, size, 0, min(oldest, seen + 1) - low)


@emitted()
def _hide(e: Emitter, row: Value, size: Value, start: Value, stop: Value) -> None:
    start = start.at_least(0)
    with e.loop(stop.at_most(size) - start) as index:
        (row + (start + index) * 4).store(e.zeros(F32).like(-math.inf))
