"""The mathematics of a sweep. It owns no weights and no cache, and names no family."""

from offload.models.decoder import Decoder
from offload.models.hidden import Hidden, Roaming
from offload.models.logits import Logits
from offload.models.sweep import Sweep

__all__ = ["Decoder", "Hidden", "Logits", "Roaming", "Sweep"]
