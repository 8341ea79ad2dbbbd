"""Moved to `checkpoint.locate`."""

from offload.checkpoint.locate import Checkpoint

__all__ = ["Checkpoint"]
