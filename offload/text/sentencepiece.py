"""Reads a SentencePiece `tokenizer.model`: a protobuf, of which a handful of fields matter."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from offload.errors import ModelError
from offload.text.bpe import TokenType

# Field numbers: of the model, of a piece, of the trainer's settings, of the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _BPE = 3, 2
_CHARACTER_MAP, _PREFIX_SPACE, _SQUEEZE_SPACES = 2, 3, 4


@dataclass(frozen=True)
class Pieces:
    tokens: list[str]
    scores: list[float]
    types: list[int]
    prefix_space: bool


def parse_pieces(data: bytes) -> Pieces:
    tokens, scores, types = [], [], []
    settings: dict[int, dict[int, Any]] = {}
    for number, value in _fields(data):
        if number == _PIECE:
            piece = dict(_fields(value))
            tokens.append(piece[_TEXT].decode())
            scores.append(struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0])
            types.append(piece.get(_TYPE, TokenType.NORMAL))
        elif number in (_TRAINER, _NORMALIZER):
            settings[number] = dict(_fields(value))
    if len(settings) < 2:
        raise ValueError("tokenizer.model is not a whole SentencePiece model")
    normalizer = settings[_NORMALIZER]
    rewrites_text = normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZE_SPACES, True)
    if settings[_TRAINER].get(_ALGORITHM) != _BPE or rewrites_text:
        raise ModelError(
            "tokenizer.model is supported only as SentencePiece BPE that does not normalize its text. "
            "Add a tokenizer.json to the folder: transformers' save_pretrained writes one."
        )
    return Pieces(tokens, scores, types, bool(normalizer.get(_PREFIX_SPACE, True)))


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: an int for a varint, otherwise bytes."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for i, byte in enumerate(data[position : position + 10]):
            value |= (byte & 0x7F) << 7 * i
            if byte < 0x80:
                position += i + 1
                return value
        raise ValueError("tokenizer.model is not a whole SentencePiece model")

    while position < len(data):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        nbytes = varint() if wire_type == 2 else {1: 8, 5: 4}.get(wire_type, len(data))
        position += nbytes
        if position > len(data):
            raise ValueError("tokenizer.model is not a whole SentencePiece model")
        yield number, data[position - nbytes : position]
