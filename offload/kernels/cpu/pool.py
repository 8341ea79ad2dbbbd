"""The threads that run kernels.

A decoded token launches hundreds of kernels of some microseconds each, beside reader threads that take a
core at any moment. numba's own pools split a loop evenly and wait for every thread, sleeping or not. Here
threads claim shrinking ranges of tasks from one counter, and the caller, who works too, waits only for
ranges that were claimed. Helpers spin briefly for the next kernel and then sleep.
"""

import functools
import platform
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, ParamSpec

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from offload.kernels.cpu.jit import cached, native
from offload.kernels.cpu.vectors import I64, Emitter, Value, emitted
from offload.sizes import KIB

P = ParamSpec("P")
Board = NDArray[np.int64]
Body = Callable[..., None]
Kernel = Any  # compiled by `kernel`, run by `Pool.run`

WORKSPACE_NBYTES = 512 * KIB  # of each thread
GRAIN_NBYTES = 32 * KIB  # less work than this is not worth handing to another thread
_CAN_PAUSE = platform.machine().lower() in ("x86_64", "amd64")
_SPINS = 30_000 if _CAN_PAUSE else 600_000  # about half a millisecond

# The fields of the board that the threads share. `_DONE` has a cache line of its own.
_LEFT, _TOTAL, _GRAIN, _FUNCTION, _ARGUMENTS, _NUM_THREADS, _WORKSPACE, _DONE = *range(7), 16
_TASK = ir.FunctionType(ir.VoidType(), [I64] * 4)


class Pool:
    """One thread at a time may call `run`."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self._memory = np.zeros(num_threads * WORKSPACE_NBYTES + 8 * KIB, np.uint8)
        aligned = self._memory[-self._memory.ctypes.data % (4 * KIB) :]
        workspaces = [aligned.ctypes.data + 4 * KIB + n * WORKSPACE_NBYTES for n in range(num_threads)]
        self._board: Board = aligned[: 4 * KIB].view(np.int64)
        self._board[_NUM_THREADS], self._board[_WORKSPACE] = num_threads, workspaces[0]
        self._alarms = [threading.Semaphore(0) for _ in workspaces[1:]]
        self._sleepers = list(self._alarms)
        self._closed = False
        self._helpers = [
            threading.Thread(target=self._help, args=pair, name="offload-compute", daemon=True)
            for pair in zip(self._alarms, workspaces[1:], strict=True)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, kernel: Kernel, num_tasks: int, grain: int, *arguments: Any) -> None:
        """Run every task, in ranges of at least `grain`. A single range stays on this thread."""
        if self._sleepers and num_tasks > grain:
            _serving()  # compiled here, not by every helper at once
            while self._sleepers:
                self._sleepers.pop().release()
        kernel(self._board, num_tasks, grain, arguments)

    def close(self) -> None:
        self._closed = True
        for alarm in self._alarms:
            alarm.release()
        for helper in self._helpers:
            if helper is not threading.current_thread():  # the garbage collector may close it from any
                helper.join()

    def _help(self, alarm: threading.Semaphore, workspace: int) -> None:
        while alarm.acquire() and not self._closed:
            _serving()(self._board, workspace, _SPINS)
            self._sleepers.append(alarm)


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
    _add(board.ctypes.data + 8 * _LEFT, num_tasks)
    while _read(board.ctypes.data + 8 * _DONE) < num_tasks:
        if not _work(board, board[_WORKSPACE]):
            _pause()


@functools.cache
def _serving() -> Any:
    serve = cached(_serve)
    serve(np.zeros(1, np.int64), 0, 0)
    return serve


def _serve(board: Board, workspace: int, spins: int) -> None:
    idle = 0
    while idle < spins:
        idle = 0 if _work(board, workspace) else idle + 1
        _pause()


@native
def _work(board: Board, workspace: int) -> bool:
    """Claim one range and run it. A kernel outlasts its claims, so the board is stable once one succeeds."""
    left = _read(board.ctypes.data + 8 * _LEFT)
    if left == 0:
        return False
    count = min(left, max(left // (2 * board[_NUM_THREADS]), board[_GRAIN]))
    if _replace(board.ctypes.data + 8 * _LEFT, left, left - count):
        start = board[_TOTAL] - left
        _call(board[_FUNCTION], board[_ARGUMENTS], start, start + count, workspace)
        _add(board.ctypes.data + 8 * _DONE, count)
    return True


@emitted()
def _call(e: Emitter, function: Value, *arguments: Value) -> None:
    e.builder.call(function.pointer(_TASK), [argument.raw for argument in arguments])


@emitted(types.int64)
def _read(e: Emitter, address: Value) -> Value:
    return address.wrap(e.builder.load_atomic(address.pointer(I64), "acquire", 8))


@emitted()
def _add(e: Emitter, address: Value, amount: Value) -> None:
    e.builder.atomic_rmw("add", address.pointer(I64), amount.raw, "seq_cst")


@emitted(types.boolean)
def _replace(e: Emitter, address: Value, old: Value, new: Value) -> Value:
    outcome = e.builder.cmpxchg(address.pointer(I64), old.raw, new.raw, "seq_cst")
    return address.wrap(e.builder.extract_value(outcome, 1))


@emitted()
def _pause(e: Emitter) -> None:
    if _CAN_PAUSE:
        pause = ir.FunctionType(ir.VoidType(), [])
        e.builder.call(cgutils.get_or_insert_function(e.builder.module, pause, "llvm.x86.sse2.pause"), [])
