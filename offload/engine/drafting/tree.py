"""Guesses at a reply's next tokens."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from offload.spec.batch import Segment


class Offer(NamedTuple):
    """A token that may come next."""

    kind: Hashable  # offers of a kind are right about equally often
    stated: float  # the chance that its source gives it
    chance: float  # by experience


@dataclass(eq=False)
class Node:
    """The root is the reply's last token. Every other is an offer of its parent's."""

    token_id: int
    parent: "Node | None" = None
    depth: int = 0
    chance: float = 1.0  # that the model will take the whole path to it
    offers: dict[int, Offer] | None = None  # until someone is asked
    drafted: bool = False  # a drafter has been asked
    _children: dict[int, "Node"] = field(default_factory=dict)

    def child(self, token_id: int) -> "Node":
        """With its chance by the present offers."""
        assert self.offers
        if token_id not in self._children:
            self._children[token_id] = Node(token_id, self, self.depth + 1)
        self._children[token_id].chance = self.chance * self.offers[token_id].chance
        return self._children[token_id]

    def among(self, nodes: set["Node"]) -> Iterator["Node"]:
        """Itself and those of its descendants, depth first and the likeliest first."""
        yield self
        children = nodes.intersection(self._children.values())
        for child in sorted(children, key=lambda each: (-each.chance, each.token_id)):
            yield from child.among(nodes)

    @property
    def path(self) -> list[int]:
        """The tokens after the root, up to its own."""
        return [*self.parent.path, self.token_id] if self.parent else []


class Tree:
    """Nodes in the order of a segment. The first is the root, and each follows its parent."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.outcomes: list[tuple[Node, int]] = []  # what the model chose after each node on its path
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
