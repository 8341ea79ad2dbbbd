"""Where tensors live and in what order work on them happens. No policy."""

from offload.device.interface import Array, Device, Event, FileSpan, Gpu, Queue, Storage

__all__ = ["Array", "Device", "Event", "FileSpan", "Gpu", "Queue", "Storage"]
