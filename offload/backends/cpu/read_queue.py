"""A queue of reads in compiled code, which needs no GIL.

Reads start in order. Whoever adds one or asks about one also moves the first few into an io_uring. Threads
take the rest, so a long queue advances while its caller computes, and they take all where there is no
io_uring. A thread returns to Python only for a read that a system call cannot make or did not finish.

A queue is known by the address of a block of int64, and a read by that of its row. One mutex guards both.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from offload.backends.cpu import atomics, uring
from offload.backends.cpu.atomics import word_pointer
from offload.backends.cpu.jit import cached, native
from offload.backends.cpu.pread import pread
from offload.ops import reads
from offload.ops.reads import ADDRESS, BY_PYTHON, DESCRIPTOR, NBYTES, NEXT, OFFSET, OWNER, STATE
from offload.ops.recurrent import IntTable
from offload.sizes import MIB
from offload.system import IO_ALIGNMENT

TIMEOUT_US = 3000  # A wait returns after this long, so that its caller can see to signals and cancellation.
ROW_NBYTES = 8 * reads.NUM_COLUMNS
# This holds the experts of a layer or two. What is in the ring cannot be withdrawn, or overtaken.
_RING_NBYTES = 32 * MIB
_MAX_SLEEPERS = 16
_FOREVER = -1
_MAX_ADDRESS = (1 << 63) - 1
ANY_READ = 0

# The fields of a queue's block. `_NBYTES_IN_RING` and `_NUM_IN_RING` count until a result is collected.
RING, NBYTES_READ, _MUTEX, _CLOSED, _FIRST, _LAST = range(6)
_NUM_IN_THREADS, _NUM_IN_RING, _NBYTES_IN_RING = range(6, 9)
# These are two condition variables. Each is a list of the locks on which threads sleep.
_IDLE = 9  # The drive's threads wait here for work.
_WAITING = _IDLE + _MAX_SLEEPERS  # Others wait here for those threads.
_BLOCK_WORDS = _WAITING + _MAX_SLEEPERS


class QueueCalls(NamedTuple):
    """What Python calls. Several reads are given as the address of the first, and their number."""

    open: Callable[[int], None]
    close: Callable[[int], None]
    add: Callable[[int, int, int], None]
    withdraw: Callable[[int, int, int], bool]
    wait: Callable[[int, int, int, bool], bool]
    drain: Callable[[int], bool]
    serve: Callable[[int, int, int, bool], int]


def new_queue() -> IntTable:
    block = np.zeros(_BLOCK_WORDS, np.int64)
    queue_calls().open(block.ctypes.data)
    return block


def owner_of(read: int) -> int:
    return ctypes.c_int64.from_address(read + 8 * OWNER).value


@functools.cache
def queue_calls() -> QueueCalls:
    calls = QueueCalls(
        open=cached(_open_queue),
        close=cached(_close_queue),
        add=cached(_add_reads),
        withdraw=cached(_withdraw_reads),
        wait=cached(_wait_for_reads),
        drain=cached(_drain_queue),
        serve=cached(_serve_reads),
    )
    block = np.zeros(_BLOCK_WORDS, np.int64)  # Each compiles on its first call.
    queue = block.ctypes.data
    calls.open(queue)
    calls.add(queue, 0, 0)
    calls.withdraw(queue, 0, 0)
    calls.wait(queue, 0, 0, False)
    calls.drain(queue)
    calls.close(queue)
    calls.serve(queue, 0, 0, False)
    return calls


@native
def lock(queue: int) -> None:
    """Take the mutex, which every function from here to `wait_for` needs."""
    atomics.acquire(word_pointer(queue)[_MUTEX])


@native
def unlock(queue: int) -> None:
    atomics.release(word_pointer(queue)[_MUTEX])


@native
def append(queue: int, first: int, count: int) -> None:
    """Queue some reads, which start with the next `advance`."""
    block = word_pointer(queue)
    for read in range(first, first + count * ROW_NBYTES, ROW_NBYTES):
        word_pointer(read)[STATE] = reads.QUEUED
        word_pointer(read)[NEXT] = 0
        if block[_FIRST]:
            word_pointer(block[_LAST])[NEXT] = read
        else:
            block[_FIRST] = read
        block[_LAST] = read


@native
def withdraw(queue: int, first: int, count: int) -> bool:
    """Drop those of the reads that are queued, unless one is in flight. Return whether any was dropped."""
    stop = first + count * ROW_NBYTES
    for read in range(first, stop, ROW_NBYTES):
        if word_pointer(read)[STATE] in (reads.IN_THREAD, reads.IN_RING):
            return False
    return bool(_drop_between(queue, first, stop))


@native
def has_ended(read: int) -> bool:
    return word_pointer(read)[STATE] in (reads.DONE, reads.FAILED, reads.DROPPED)


@native
def is_idle(queue: int) -> bool:
    block = word_pointer(queue)
    return not (block[_FIRST] or block[_NUM_IN_THREADS] or block[_NUM_IN_RING])


@native
def advance(queue: int) -> None:
    """Collect the ring's results, refill it, and wake a thread for what it cannot take."""
    block = word_pointer(queue)
    ring = block[RING]
    while block[_NUM_IN_RING]:
        read, count = uring.take_result(ring)
        if not read:
            break
        _leave_ring(queue, read, count)
    num_added = 0
    while ring and not block[_CLOSED] and block[_FIRST] and block[_NUM_IN_RING] < uring.NUM_ENTRIES:
        read = block[_FIRST]
        row = word_pointer(read)
        if row[DESCRIPTOR] == BY_PYTHON or block[_NBYTES_IN_RING] + row[NBYTES] > _RING_NBYTES:
            break
        if not (
            uring.is_resident(ring, row[ADDRESS]) and uring.is_resident(ring, row[ADDRESS] + row[NBYTES] - 1)
        ):
            break  # The threads fault new pages in side by side, and hold up no kernel.
        block[_FIRST] = row[NEXT]
        row[STATE] = reads.IN_RING
        block[_NUM_IN_RING] += 1
        block[_NBYTES_IN_RING] += row[NBYTES]
        uring.add_read(ring, row[DESCRIPTOR], row[OFFSET], row[ADDRESS], _whole_blocks(row[NBYTES]), read)
        num_added += 1
    if num_added:
        uring.submit(ring, num_added)
        for _ in range(num_added):
            read = uring.take_refused(ring)
            if not read:
                break
            _leave_ring(queue, read, -1)
    if block[_FIRST]:
        _notify(queue, _IDLE, 1)  # A thread that leaves reads in the queue wakes another.


@native
def wait_for(queue: int, read: int) -> bool:
    """Wait until something ends that brings this read nearer. Return False after a time-out or a signal."""
    block = word_pointer(queue)
    is_in_ring = block[_NUM_IN_RING] > 0 if read == ANY_READ else word_pointer(read)[STATE] == reads.IN_RING
    if is_in_ring:
        unlock(queue)
        has_progressed = uring.wait(block[RING])
        lock(queue)
    else:
        has_progressed = _sleep(queue, _WAITING, TIMEOUT_US)
    advance(queue)
    return bool(has_progressed)


def _open_queue(queue: int) -> None:
    word_pointer(queue)[_MUTEX] = (
        atomics.new_lock()
    )  # It is never freed: a daemon thread may outlast the queue.


def _close_queue(queue: int) -> None:
    """Start no more reads, and have the threads end."""
    lock(queue)
    word_pointer(queue)[_CLOSED] = 1
    _notify(queue, _IDLE, _MAX_SLEEPERS)
    unlock(queue)


def _add_reads(queue: int, first: int, count: int) -> None:
    lock(queue)
    append(queue, first, count)
    advance(queue)
    unlock(queue)


def _withdraw_reads(queue: int, first: int, count: int) -> bool:
    lock(queue)
    has_dropped = withdraw(queue, first, count)
    unlock(queue)
    return bool(has_dropped)


def _wait_for_reads(queue: int, first: int, count: int, blocks: bool) -> bool:
    """Return whether the reads have ended. If it `blocks`, it gives up only after a time-out or a signal."""
    lock(queue)
    advance(queue)
    read = first
    stop = first + count * ROW_NBYTES
    while read < stop:
        if has_ended(read):
            read += ROW_NBYTES
        elif not (blocks and wait_for(queue, read)):
            break
    unlock(queue)
    return read == stop


def _drain_queue(queue: int) -> bool:
    """Drop the queued reads, and wait for the others. Return False after a time-out or a signal."""
    lock(queue)
    while True:
        _drop_between(queue, 0, _MAX_ADDRESS)
        is_drained = is_idle(queue)
        if is_drained or not wait_for(queue, ANY_READ):
            break
    unlock(queue)
    return bool(is_drained)


def _serve_reads(queue: int, thread: int, finished: int, has_failed: bool) -> int:
    """Make reads until one needs Python, and return that, or 0 once the queue is closed.

    `thread` comes from `pread.thread_block`. `finished` is the read that the last call returned, if any.
    """
    block = word_pointer(queue)
    lock(queue)
    if finished:
        word_pointer(finished)[STATE] = reads.FAILED if has_failed else reads.DONE
        block[_NUM_IN_THREADS] -= 1
        _notify(queue, _WAITING, _MAX_SLEEPERS)
    while not block[_CLOSED]:
        read = block[_FIRST]
        if not read:
            _sleep(queue, _IDLE, _FOREVER)
            continue
        row = word_pointer(read)
        block[_FIRST] = row[NEXT]
        row[STATE] = reads.IN_THREAD
        block[_NUM_IN_THREADS] += 1
        if block[_FIRST]:
            _notify(queue, _IDLE, 1)
        unlock(queue)
        if row[DESCRIPTOR] == BY_PYTHON:
            return int(read)
        count = pread(thread, row[DESCRIPTOR], row[ADDRESS], _whole_blocks(row[NBYTES]), row[OFFSET])
        if count < row[NBYTES]:
            return int(read)
        lock(queue)
        _complete(queue, read)
        block[_NUM_IN_THREADS] -= 1
        _notify(queue, _WAITING, _MAX_SLEEPERS)
    unlock(queue)
    return 0


@native
def _drop_between(queue: int, first: int, stop: int) -> bool:
    """Drop the queued reads whose rows lie between two addresses, and return whether there were any."""
    block = word_pointer(queue)
    has_dropped = False
    link = queue + 8 * _FIRST
    while word_pointer(link)[0]:
        read = word_pointer(link)[0]
        if first <= read < stop:
            word_pointer(link)[0] = word_pointer(read)[NEXT]
            word_pointer(read)[STATE] = reads.DROPPED
            has_dropped = True
        else:
            block[_LAST] = read
            link = read + 8 * NEXT
    return has_dropped


@native
def _leave_ring(queue: int, read: int, count: int) -> None:
    """End a read for which the ring gave `count` bytes. If those are too few, queue it first, for Python."""
    block = word_pointer(queue)
    row = word_pointer(read)
    block[_NUM_IN_RING] -= 1
    block[_NBYTES_IN_RING] -= row[NBYTES]
    if count >= row[NBYTES]:
        _complete(queue, read)
        return
    row[DESCRIPTOR] = BY_PYTHON
    row[STATE] = reads.QUEUED
    row[NEXT] = block[_FIRST]
    if not block[_FIRST]:
        block[_LAST] = read
    block[_FIRST] = read


@native
def _complete(queue: int, read: int) -> None:
    row = word_pointer(read)
    word_pointer(queue)[NBYTES_READ] += row[NBYTES]
    word_pointer(row[OWNER])[0] += row[NBYTES]
    row[STATE] = reads.DONE


@native
def _sleep(queue: int, condition: int, timeout_us: int) -> bool:
    """Give up the mutex until `_notify` or the time-out, and return whether it was the first."""
    sleepers = word_pointer(queue + 8 * condition)
    own = atomics.new_lock()
    atomics.acquire(own)
    place = 0
    while place < _MAX_SLEEPERS and sleepers[place]:
        place += 1
    if place < _MAX_SLEEPERS:  # Otherwise this sleeps until the time-out. There is room for all the idle.
        sleepers[place] = own
    unlock(queue)
    atomics.acquire_within(own, timeout_us)
    lock(queue)
    was_notified = place < _MAX_SLEEPERS and sleepers[place] != own
    if place < _MAX_SLEEPERS and not was_notified:
        sleepers[place] = 0
    atomics.free_lock(own)
    return bool(was_notified)


@native
def _notify(queue: int, condition: int, limit: int) -> None:
    sleepers = word_pointer(queue + 8 * condition)
    for place in range(_MAX_SLEEPERS):
        if limit and sleepers[place]:
            atomics.release(sleepers[place])
            sleepers[place] = 0
            limit -= 1


@native
def _whole_blocks(nbytes: int) -> int:
    return (nbytes + IO_ALIGNMENT - 1) // IO_ALIGNMENT * IO_ALIGNMENT
