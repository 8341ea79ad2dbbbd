"""Moved to `tokenizer.tokenizer`."""

from offload.tokenizer.tokenizer import Detokenizer

__all__ = ["Detokenizer"]
