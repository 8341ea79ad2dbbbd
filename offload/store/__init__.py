"""Who holds weights, state and activations in the three tiers, and how they get to where they are used."""

from offload.store.activations import ActivationStore
from offload.store.experts import ExpertStore
from offload.store.pages import PageTables
from offload.store.rows import RowStore, vector_views
from offload.store.state import StateStore
from offload.store.tiers import Tiers
from offload.store.weights import WeightStore

__all__ = [
    "ActivationStore",
    "ExpertStore",
    "PageTables",
    "RowStore",
    "StateStore",
    "Tiers",
    "WeightStore",
    "vector_views",
]
