"""Compiles a program for the CPU, so that a run of its launches is one native call without the GIL.

Each launch becomes a kernel's address and a packed copy of its arguments. Every other operation stays as it
is, and ends the run before it.
"""

from collections.abc import Callable

from offload.backends.cpu.pool import Recording, ThreadPool
from offload.ops.program import Call, Launch, Op, Poll, Program, RunExperts

# Python handles signals and cancellation only between native calls. So a call ends at the first unit after
# this many multiplications, which take about as long as one layer of a 32B model.
_WORK_BETWEEN_POLLS = 1 << 29


def compile_program(
    program: Program, pool: ThreadPool, launch: Callable[[Launch | RunExperts], None]
) -> Program:
    """`launch` makes the calls of `pool.run` that carry out an operation."""
    compiled: list[Op] = []
    recording = Recording(pool)
    work = 0
    for op in program:
        if isinstance(op, Launch) or (isinstance(op, RunExperts) and op.resident):
            try:  # Ctrl-C could land as an `__exit__` begins, and the pool would then never run a kernel.
                pool.recording = recording
                launch(op)
            finally:
                pool.recording = None
        elif isinstance(op, Poll) and recording and work < _WORK_BETWEEN_POLLS:
            work += op.work
        else:
            if recording:
                compiled.append(Call(recording.finish()))
                recording = Recording(pool)
            compiled.append(op)
            if isinstance(op, Poll):
                work = op.work
            elif isinstance(op, RunExperts):  # It may have waited for the disk.
                compiled.append(Poll(0))
    if recording:
        compiled.append(Call(recording.finish()))
    return compiled
