"""Atomic operations on int64, locks and calls of C, for compiled code. None of them takes the GIL."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from offload.backends.cpu.vectors import ARCHITECTURE, I8, I32, I64, IS_ARM, Emitter, Value, emitted

CAN_PAUSE = IS_ARM or ARCHITECTURE == "x86_64"


@emitted(types.CPointer(types.int64))
def word_pointer(e: Emitter, address: Value) -> Value:
    return address.wrap(address.pointer(I64))


@emitted(types.int64)
def call_c(e: Emitter, function: Value, *words: Value) -> Value:
    """Call the C function at an address, which takes integers or pointers and returns an int."""
    kind = ir.FunctionType(I32, [I64] * len(words))
    result = e.builder.call(function.pointer(kind), [word.raw for word in words])
    return function.wrap(e.builder.sext(result, I64))


@emitted(types.int64)
def read(e: Emitter, address: Value) -> Value:
    return address.wrap(e.builder.load_atomic(address.pointer(I64), "seq_cst", 8))


@emitted()
def add(e: Emitter, address: Value, amount: Value) -> None:
    e.builder.atomic_rmw("add", address.pointer(I64), amount.raw, "seq_cst")


@emitted(types.boolean)
def compare_and_swap(e: Emitter, address: Value, old: Value, new: Value) -> Value:
    outcome = e.builder.cmpxchg(address.pointer(I64), old.raw, new.raw, "seq_cst")
    return address.wrap(e.builder.extract_value(outcome, 1))


@emitted()
def pause(e: Emitter) -> None:
    if IS_ARM:  # Most cores take `yield` for no instruction, while `isb` waits about as long as `pause`.
        _external(e, "llvm.aarch64.isb", ir.VoidType(), I32(15))
    elif CAN_PAUSE:
        _external(e, "llvm.x86.sse2.pause", ir.VoidType())


@emitted(types.int64)
def new_lock(e: Emitter) -> Value:
    """Allocate one of CPython's locks, which exist on every system and which any thread may release."""
    return Value(e.builder, e.builder.ptrtoint(_external(e, "PyThread_allocate_lock", I8.as_pointer()), I64))


@emitted()
def acquire(e: Emitter, lock: Value) -> None:
    _external(e, "PyThread_acquire_lock", I32, lock.pointer(I8), I32(1))


@emitted()
def acquire_within(e: Emitter, lock: Value, timeout_us: Value) -> None:
    """Acquire the lock, or give up after the time-out. A negative one is none."""
    _external(e, "PyThread_acquire_lock_timed", I32, lock.pointer(I8), timeout_us.raw, I32(0))


@emitted()
def release(e: Emitter, lock: Value) -> None:
    _external(e, "PyThread_release_lock", ir.VoidType(), lock.pointer(I8))


@emitted()
def free_lock(e: Emitter, lock: Value) -> None:
    _external(e, "PyThread_free_lock", ir.VoidType(), lock.pointer(I8))


def _external(e: Emitter, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return e.builder.call(cgutils.get_or_insert_function(e.builder.module, kind, name), arguments)
