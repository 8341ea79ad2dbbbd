"""Moved to `checkpoint.reader`."""

from offload.checkpoint.reader import FileStamp, RawReader

__all__ = ["FileStamp", "RawReader"]
