"""Finding a model and reading its headers. Files are used in place and never altered."""

from offload.checkpoint.json_file import read_json
from offload.checkpoint.local import Checkpoint
from offload.checkpoint.locate import describe_checkpoint, open_checkpoint
from offload.checkpoint.raw_reader import RawReader
from offload.checkpoint.reader import Reader

__all__ = ["Checkpoint", "RawReader", "Reader", "describe_checkpoint", "open_checkpoint", "read_json"]
