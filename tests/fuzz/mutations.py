"""Random changes to parsed values and to bytes."""

import copy
import functools
import math

SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 31, 32, 33, 64, 65, 128, 256, 257, 512, 1024, 1025, 4096, 1 << 30]
NUMBERS = [0, -1, -(1 << 63), (1 << 31) - 1, 1 << 32, (1 << 63) - 1, (1 << 64) - 1, 10**400]
FLOATS = [0.0, 0.25, 0.5, 1.0, 2.5, -1.5, 5e-324, 2e-15, 9e14, 1e308, math.inf, math.nan]
STRINGS = ["", " ", "a", "a b", "0", "self", "é🦊", "\0", "\ud800", "{}", "{{", "*", "../a", "a" * 2000]
DEEP = functools.reduce(lambda inner, _: [inner], range(40), [])
OTHERS = [None, True, False, [], {}, [0, 0], [1, -1, 1 << 70], ["a"], [[]], [None], {"a": {}}, DEEP]

_PATCHES = [b"\xff" * 8, bytes(8), b"\xff\xff\xff\x7f", b"\x01", b"\x80", b"\n", b'"', b"[", b"\xef\xbb\xbf"]


def odd_value(rng):
    return copy.deepcopy(rng.choice(rng.choice([SIZES, NUMBERS, FLOATS, STRINGS, OTHERS])))


def mutated(rng, value, more_keys=()):
    """A copy with one to three changes, at any depth. An object may gain one of `more_keys`."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 2, 3])):
        parent, key = _place(rng, value)
        kind, (other, other_key) = rng.random(), _place(rng, value)
        if kind < 0.25 and more_keys and isinstance(parent, dict):
            parent[rng.choice(more_keys)] = odd_value(rng)
        elif key is None or other_key is None:
            continue
        elif kind < 0.6:
            parent[key] = odd_value(rng)
        elif kind < 0.7:
            del parent[key]
        elif kind < 0.8:
            parent[key] = copy.deepcopy(other[other_key])
        else:
            parent[key] = _near(rng, parent[key])
    return value


def damaged(rng, data):
    """Bytes that are overwritten, inserted, repeated or cut."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        start, other = (rng.randrange(len(data) + 1) for _ in range(2))
        patch = rng.choice([rng.choice(_PATCHES), rng.randbytes(1), data[other : other + 16]])
        data[start : start + rng.choice([len(patch)] * 5 + [0, 9, len(data)])] = patch
    return bytes(data)


def _place(rng, parent):
    """By levels, so that a long list does not take every change. The key is None if it is empty."""
    key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent))) if parent else None
    goes_on = key is not None and isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.8
    return _place(rng, parent[key]) if goes_on else (parent, key)


def _near(rng, value):
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([value + 1, value - 1, value * 2, value // 2])
        case str() | list():
            return rng.choice([value[1:], value[:-1], value[::-1], value * 2])
    return [value]
