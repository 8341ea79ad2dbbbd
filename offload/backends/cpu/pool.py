"""The threads that run kernels.

A decoded token launches hundreds of kernels of some microseconds each, beside reader threads that take a
core at any moment. numba's own pools split a loop evenly and wait for every thread, sleeping or not. Here
threads claim shrinking ranges of tasks from one counter, and the caller, who works too, waits only for
ranges that were claimed. Helpers spin briefly for the next kernel and then sleep, still in compiled code:
between a GPU's launches, they would otherwise all queue for the GIL.
"""

import functools
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, ParamSpec

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from offload.backends.cpu import atomics
from offload.backends.cpu.jit import cached, native
from offload.backends.cpu.vectors import I64, Emitter, Value, emitted
from offload.sizes import KIB, round_up

P = ParamSpec("P")
Board = NDArray[np.int64]
Body = Callable[..., None]
Kernel = Any  # compiled by `kernel`, run by `ThreadPool.run`

WORKSPACE_NBYTES = 512 * KIB  # of each thread
GRAIN_NBYTES = 32 * KIB  # less work than this is not worth handing to another thread
_SPINS = 30_000 if atomics.CAN_PAUSE else 600_000  # about half a millisecond
_FAN_OUT = 2  # the sleepers that a thread wakes. Each costs a system call, so they wake the others

# The fields of the board that the threads share. `_DONE` has a cache line of its own. From `_SLEEPERS` on,
# each helper posts the lock that it sleeps on.
_LEFT, _TOTAL, _GRAIN, _FUNCTION, _ARGUMENTS, _NUM_THREADS, _WORKSPACE, _CLOSED = range(8)
_DONE, _SLEEPERS = 16, 32
_TASK = ir.FunctionType(ir.VoidType(), [I64] * 4)


class ThreadPool:
    """One thread at a time may call `run`."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        board_nbytes = round_up(8 * (_SLEEPERS + num_threads), 4 * KIB)
        self._memory = np.zeros(4 * KIB + board_nbytes + num_threads * WORKSPACE_NBYTES, np.uint8)
        aligned = self._memory[-self._memory.ctypes.data % (4 * KIB) :]
        self._board: Board = aligned[:board_nbytes].view(np.int64)
        self._board[_NUM_THREADS], self._board[_WORKSPACE] = num_threads, aligned.ctypes.data + board_nbytes
        self._called, self._is_served = threading.Event(), False
        self._helpers = [
            threading.Thread(target=self._help, args=(index,), name="offload-compute", daemon=True)
            for index in range(1, num_threads)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, kernel: Kernel, num_tasks: int, grain: int, *arguments: Any) -> None:
        """Run every task, in ranges of at least `grain`. A single range stays on this thread."""
        if not self._is_served and self._helpers:
            _service()  # compiled here, not by every helper at once
            self._is_served = True
            self._called.set()
        kernel(self._board, num_tasks, grain, arguments)

    def close(self) -> None:
        if self._is_served:
            _service().dismiss(self._board)
        self._called.set()
        for helper in self._helpers:
            if helper is not threading.current_thread():  # the garbage collector may close it from any
                helper.join()

    def _help(self, index: int) -> None:
        if self._called.wait() and self._is_served:
            _service().serve(self._board, index, _SPINS)


def kernel(factory: Callable[P, Body]) -> Callable[P, Kernel]:
    """Decorate a function from a variant, such as a format, to `body(start, stop, workspace, *arguments)`.

    The body runs tasks `start` to `stop`, with the address of `WORKSPACE_NBYTES` of its thread's own.
    """

    def build(*variant: P.args, **_: P.kwargs) -> Kernel:
        name = "_".join(map(str, (factory.__name__, *variant)))
        body = factory(*variant, **_)
        body.__qualname__ = f"{name}_body"  # symbols from the cache share one namespace
        # Bound as a global: numba's key for a closure would differ in every process.
        entry = FunctionType(_launch.__code__, {**globals(), "_bind": _binder(native(body))})
        entry.__qualname__ = name
        return cached(entry)

    return functools.cache(build)  # type: ignore[return-value]


def _binder(body: Any) -> Any:
    """An intrinsic from a kernel's arguments to the addresses of a `_TASK` function and of their copy."""

    @intrinsic
    def bind(_: Any, argument_types: Any) -> Any:
        signature = types.none(types.int64, types.int64, types.int64, *argument_types)
        compiled = body.get_compile_result(signature)

        def generate(context: Any, builder: ir.IRBuilder, own: Any, values: Any) -> ir.Value:
            context.add_linking_libs([compiled.library])
            saved = cgutils.alloca_once_value(builder, values[0])
            task = ir.Function(builder.module, _TASK, f"{compiled.fndesc.mangled_name}.task")
            task.linkage = "internal"
            inner = ir.IRBuilder(task.append_basic_block())
            arguments = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(task.args[0], saved.type)))
            context.call_internal_no_propagate(
                inner, compiled.fndesc, signature, [*task.args[1:], *arguments]
            )
            inner.ret_void()
            return context.make_tuple(
                builder, own.return_type, [builder.ptrtoint(p, I64) for p in (task, saved)]
            )

        return types.UniTuple(types.int64, 2)(argument_types), generate

    return bind


_bind: Any = None  # each kernel's copy of `_launch` has its own


def _launch(board: Board, num_tasks: int, grain: int, arguments: tuple[Any, ...]) -> None:
    function, saved = _bind(arguments)
    _share(board, function, saved, num_tasks, grain)


@native
def _share(board: Board, function: int, arguments: int, num_tasks: int, grain: int) -> None:
    if num_tasks <= grain or board[_NUM_THREADS] == 1:
        _call(function, arguments, 0, num_tasks, board[_WORKSPACE])
        return
    board[_TOTAL], board[_GRAIN], board[_FUNCTION], board[_ARGUMENTS] = num_tasks, grain, function, arguments
    board[_DONE] = 0
    atomics.add(_field(board, _LEFT), num_tasks)
    _wake(board, _FAN_OUT)
    while atomics.read(_field(board, _DONE)) < num_tasks:
        if not _work(board, board[_WORKSPACE]):
            atomics.pause()


class _Service(NamedTuple):
    serve: Callable[[Board, int, int], None]
    dismiss: Callable[[Board], None]


@functools.cache
def _service() -> _Service:
    service, board = _Service(cached(_serve), cached(_dismiss)), np.zeros(_SLEEPERS, np.int64)
    service.dismiss(board)
    service.serve(board, 0, 0)
    return service


def _serve(board: Board, index: int, spins: int) -> None:
    lock, post = atomics.new_lock(), _field(board, _SLEEPERS + index)
    atomics.acquire(lock)
    while not atomics.read(_field(board, _CLOSED)):
        if atomics.read(_field(board, _LEFT)):
            _wake(board, _FAN_OUT)
        idle, workspace = 0, board[_WORKSPACE] + index * WORKSPACE_NBYTES
        while idle < spins:
            idle = 0 if _work(board, workspace) else idle + 1
            atomics.pause()
        atomics.add(post, lock)
        # Whoever came just before that found no lock to release.
        missed = atomics.read(_field(board, _LEFT)) or atomics.read(_field(board, _CLOSED))
        if not (missed and atomics.replace(post, lock, 0)):
            atomics.acquire(lock)
    atomics.release(lock)
    atomics.free_lock(lock)


def _dismiss(board: Board) -> None:
    atomics.add(_field(board, _CLOSED), 1)
    _wake(board, board[_NUM_THREADS])


@native
def _wake(board: Board, most: int) -> None:
    for index in range(1, board[_NUM_THREADS]):
        post = _field(board, _SLEEPERS + index)
        lock = atomics.read(post)
        if most and lock and atomics.replace(post, lock, 0):
            atomics.release(lock)
            most -= 1


@native
def _work(board: Board, workspace: int) -> bool:
    """Claim one range and run it. A kernel outlasts its claims, so the board is stable once one succeeds."""
    left = atomics.read(_field(board, _LEFT))
    if left == 0:
        return False
    count = min(left, max(left // (2 * board[_NUM_THREADS]), board[_GRAIN]))
    if atomics.replace(_field(board, _LEFT), left, left - count):
        start = board[_TOTAL] - left
        _call(board[_FUNCTION], board[_ARGUMENTS], start, start + count, workspace)
        atomics.add(_field(board, _DONE), count)
    return True


@native
def _field(board: Board, index: int) -> int:
    return board.ctypes.data + 8 * index


@emitted()
def _call(e: Emitter, function: Value, *arguments: Value) -> None:
    e.builder.call(function.pointer(_TASK), [argument.raw for argument in arguments])
