"""Who holds the weights and the state of sequences, and how they get there."""

from offload.store.loader import Loader
from offload.store.rows import RowStore
from offload.store.state import StateStore
from offload.store.weights import WeightStore

__all__ = ["Loader", "RowStore", "StateStore", "WeightStore"]
