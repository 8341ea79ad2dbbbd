"""Who is known to come after whom, and when. A vector clock here has a bit for each piece of work."""

import bisect
import collections
import math
from typing import NamedTuple


class Violation(BaseException):
    """No `Exception`, so that nothing in the pipeline can take it for an error to recover from."""


class Point(NamedTuple):
    seen: int = 0
    time: float = 0.0

    def __or__(self, other):
        return Point(self.seen | other.seen, max(self.time, other.time))


class Access(NamedTuple):
    space: object  # memory or a file
    start: int
    stop: int
    writes: bool


class Lane:
    """Work in order: the host's thread, a stream, or one group of a drive's transfers."""

    def __init__(self, name):
        self.name, self.now = name, Point()


class Timeline:
    def __init__(self):
        self.host = Lane("host")
        self.busy_s = collections.Counter()  # by resource
        self._bookings = collections.defaultdict(list)
        self._histories = collections.defaultdict(list)  # by lane, until the host has seen it end
        self._count = 0
        self.arenas = set()  # a kernel that is handed a whole one says separately which parts it uses

    def work(self, lane, accesses, resource=None, seconds=0.0):
        """Queued by the host just now, and so after all that the host has seen."""
        accesses = [each for each in accesses if each[1:3] not in self.arenas]
        now, bit = lane.now | self.host.now, 1 << self._count
        for other, history in list(self._histories.items()):
            if other.now.seen & ~self.host.now.seen == 0:
                del self._histories[other]
            for earlier_bit, earlier in reversed(history):
                if now.seen >> earlier_bit & 1:
                    break  # and so was all before it
                if any(_clash(a, b) for a in earlier for b in accesses):
                    raise Violation(f"missing wait: {lane.name} may touch bytes that {other.name} is using")
        self._histories[lane].append((self._count, accesses))
        self._count += 1
        lane.now = Point(now.seen | bit, self._book(resource, now.time, seconds))

    def _book(self, resource, ready, seconds):
        """The first gap that is long enough. Returns the end."""
        if not seconds:
            return ready
        bookings = self._bookings[resource]
        index = max(bisect.bisect(bookings, (ready, math.inf)) - 1, 0)
        while index < len(bookings) and bookings[index][0] < ready + seconds:
            ready, index = max(ready, bookings[index][1]), index + 1
        bookings.insert(index, (ready, ready + seconds))
        self.busy_s[resource] += seconds
        return ready + seconds


def _clash(a, b):
    return (a.writes or b.writes) and a.space == b.space and a.start < b.stop and b.start < a.stop
