"""Guesses at a reply's next tokens."""

from collections.abc import Hashable, Iterator
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from offload.engine.sequence import Sequence
from offload.ops.batch import Segment


class Candidate(NamedTuple):
    """A token that may come next."""

    kind: Hashable  # offers of a kind are right about equally often
    stated: float  # the chance that its source gives it
    chance: float  # by experience


@dataclass(eq=False)
class DraftNode:
    """The root is the reply's last token. Every other is an offer of its parent's."""

    token_id: int
    parent: "DraftNode | None" = None
    depth: int = 0
    chance: float = 1.0  # that the model will take the whole path to it
    offers: dict[int, Candidate] | None = None  # until someone is asked
    drafted: bool = False  # a drafter has been asked
    _children: dict[int, "DraftNode"] = field(default_factory=dict)

    def child(self, token_id: int) -> "DraftNode":
        """With its chance by the present offers."""
        assert self.offers
        if token_id not in self._children:
            self._children[token_id] = DraftNode(token_id, self, self.depth + 1)
        self._children[token_id].chance = self.chance * self.offers[token_id].chance
        return self._children[token_id]

    def among(self, nodes: set["DraftNode"]) -> Iterator["DraftNode"]:
        """Itself and those of its descendants, depth first and the likeliest first."""
        yield self
        children = nodes.intersection(self._children.values())
        for child in sorted(children, key=lambda each: (-each.chance, each.token_id)):
            yield from child.among(nodes)

    @property
    def path(self) -> list[int]:
        """The tokens after the root, up to its own."""
        return [*self.parent.path, self.token_id] if self.parent else []


class DraftTree:
    """Nodes in the order of a segment. The first is the root, and each follows its parent."""

    def __init__(self, nodes: SequenceOf[DraftNode]) -> None:
        self.nodes = nodes
        self.outcomes: list[tuple[DraftNode, int]] = []  # what the model chose after each node on its path
        self._indices = {(node.parent, node.token_id): index for index, node in enumerate(nodes)}

    def follow(self, index: int, token_id: int) -> int | None:
        """The model chose that token after that node. Returns the child that has it, if there is one."""
        self.outcomes.append((self.nodes[index], token_id))
        return self._indices.get((self.nodes[index], token_id))

    def segment(self, trunk: Segment) -> Segment:
        """`trunk` is the uncommitted tokens, which end with the root. Every node is an output."""
        root = len(trunk.token_ids) - 1
        places = {node: root + index for index, node in enumerate(self.nodes)}
        parents = [*range(-1, root), *(places[node.parent] for node in self.nodes if node.parent)]
        token_ids = [*trunk.token_ids[:-1], *(node.token_id for node in self.nodes)]
        return Segment(trunk.sequence, trunk.num_past, token_ids, range(root, len(token_ids)), parents)


# What the engine asks of a drafter. One can change the speed of a reply, and never the reply.


_NUM_LIKELIEST = 64


class Proposal(NamedTuple):
    """The likeliest next tokens, as ids of the model's tokenizer. There may be none."""

    token_ids: NDArray[np.intp]
    logits: NDArray[np.float32]

    @classmethod
    def of(cls, logits: NDArray[np.float32]) -> "Proposal":
        count = min(_NUM_LIKELIEST, len(logits))
        token_ids = np.argpartition(logits, -count)[-count:]
        token_ids = token_ids[np.isfinite(logits[token_ids])]
        return cls(token_ids, logits[token_ids])


NO_GUESS = Proposal(np.empty(0, np.intp), np.empty(0, np.float32))


class Drafter(Protocol):
    """It is asked about one tree at a time: first the root alone, then nodes whose parents it has seen.

    Between two trees, a sequence may have grown by any number of tokens, or have been cut back.
    """

    usual_hit_rate: float  # how often its first choice is right, for all that is known before it is tried

    def most_nodes(self, sequence: Sequence) -> int:
        """That it can be asked about in the next tree, the root included. With 0 it is not asked."""

    def start_s(self, sequence: Sequence) -> float:
        """The predicted time of `guess` for the root, with all that it must catch up on."""

    def usual_start_s(self, sequence: Sequence) -> float:
        """The same, if it was asked in the sweep before."""

    def step_s(self, sequence: Sequence, num_nodes: int) -> float:
        """And for so many other nodes. Infinite if that is too many at once."""

    def guess(self, sequence: Sequence, nodes: SequenceOf[DraftNode]) -> list[Proposal]:
        """At what follows each."""

    def release(self, sequence: Sequence) -> None:
        """It has left the engine, whether it was ever asked about or not."""
