"""The time and memory that one rendering of a chat template may use.

Sizes are in characters. A list or dict counts its items in full, shared or not, since that is what
printing or comparing it costs.
"""

import sys
import time
from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any, TypeVar

from offload.errors import ModelError

MAX_RENDER_SECONDS = 5.0  # of this thread's processor time, so a busy machine does not count
# One value, the prompt included, may have BASE_VALUE_CHARS + INPUT_GROWTH x the input's size.
BASE_VALUE_CHARS = 1 << 18
INPUT_GROWTH = 4
MAX_LIVE_VALUES = 8  # all values alive at once, and all text written, in units of that limit
MAX_INT_BITS = 1024
ITEM_CHARS = 32  # an item's cost beside its text
OBJECT_CHARS = 1024  # what a namespace or a lazy filter costs; these can form endless chains
_TRACKED_CHARS = 128  # smaller values cannot add up to much outside a container
_CONTAINERS = (dict, list, tuple, set, ItemsView, KeysView, ValuesView)

T = TypeVar("T")


class Overrun(ModelError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The chat template {what}, so it was stopped. Correct or replace it, or give a raw prompt."
        )


class Meter:
    def __init__(self, inputs: object) -> None:
        # By id: the value, its size, and the part of that which no other entry accounts for.
        self._tracked: dict[int, tuple[Any, int, int]] = {}
        self._live_chars = self._written_chars = 0
        self._max_chars = BASE_VALUE_CHARS + INPUT_GROWTH * self.size(inputs)
        self._deadline = time.thread_time() + MAX_RENDER_SECONDS
        self._next_check = 0.0

    def tick(self) -> None:
        # The thread's clock costs a system call, and cannot run faster than the wall's.
        if (now := time.monotonic()) >= self._next_check:
            if (seconds_left := self._deadline - time.thread_time()) < 0:
                raise Overrun(f"ran for over {MAX_RENDER_SECONDS:g} s")
            self._next_check = now + seconds_left

    def allow(self, num_chars: float) -> None:
        """Call before making a value that may be much larger than its operands."""
        if num_chars > self._max_chars:
            raise Overrun(f"builds a value of over {self._max_chars} characters")

    def keep(self, value: T) -> T:
        """Call on every value made."""
        self.tick()
        self.allow(self.size(value))
        while self._live_chars > MAX_LIVE_VALUES * self._max_chars:
            if not self._forget_dead():
                raise Overrun(f"holds over {MAX_LIVE_VALUES * self._max_chars} characters at once")
        return value

    def keep_joined(self, left: list[Any], right: list[Any]) -> list[Any]:
        """Templates build lists by repeated appending, so the sum is not measured anew."""
        joined, total = left + right, self.size(left) + self.size(right)
        if total >= _TRACKED_CHARS:
            entries = (self._tracked.get(id(part)) or (part, 0, self.size(part)) for part in (left, right))
            self._track(joined, total, sum(own for *_, own in entries))
        return self.keep(joined)

    def write(self, value: T) -> T:
        """Call on all output: macros and blocks collect theirs out of sight."""
        self._written_chars += self.size(self.keep(value))
        if self._written_chars > MAX_LIVE_VALUES * self._max_chars:
            raise Overrun(f"writes over {MAX_LIVE_VALUES * self._max_chars} characters")
        return value

    def size(self, value: object) -> int:
        if entry := self._tracked.get(id(value)):
            return entry[1]
        if isinstance(value, str):
            total = own = len(value)
        elif isinstance(value, int):
            if value.bit_length() > MAX_INT_BITS:
                raise Overrun(f"uses a number of over {MAX_INT_BITS} bits")
            return value.bit_length() // 3
        elif isinstance(value, _CONTAINERS):
            sizes = list(map(self.size, (*value, *value.values()) if isinstance(value, dict) else value))
            total = ITEM_CHARS * len(sizes) + sum(sizes)
            own = total - sum(size for size in sizes if size >= _TRACKED_CHARS)
        elif value is None or isinstance(value, float):
            return 0
        else:
            total, own = _TRACKED_CHARS, OBJECT_CHARS
        if total >= _TRACKED_CHARS:
            self._track(value, total, own)
        return total

    def _track(self, value: object, total: int, own: int) -> None:
        self._tracked[id(value)] = value, total, own
        self._live_chars += own

    def _forget_dead(self) -> bool:
        """Templates build prompts by repeated appending, so only what they still hold may count."""
        unshared, before = (object(),), len(self._tracked)
        for key in reversed(list(self._tracked)):  # a container before its items
            if sys.getrefcount(self._tracked[key][0]) <= sys.getrefcount(unshared[0]):
                self._live_chars -= self._tracked.pop(key)[2]
        return len(self._tracked) < before
