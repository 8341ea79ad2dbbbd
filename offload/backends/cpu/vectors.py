"""A small language for vector code: Python operators that emit LLVM instructions.

An `@emitted` function runs once, while a kernel compiles. Its Python loops unroll, its Python `if`s choose
code, and only `Emitter.loop` and `Emitter.when` branch at run time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I1, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

# This is the processor that Python was built for, which under emulation is not the machine's.
ARCHITECTURE: str = binding.get_process_triple().split("-")[0]
IS_ARM = ARCHITECTURE in ("aarch64", "arm64")

ROUNDER = 1.5 * 2**23  # Adding this to a float32 leaves the nearest integer in its low bits.

Element: TypeAlias = Any  # one of the types above
Index: TypeAlias = "Value | int"  # An int is known while the code is emitted.
Operand: TypeAlias = "Value | float | Sequence[float]"  # A number is broadcast to every lane.


def _width(element: Element) -> int:
    return int({F16: 16, F32: 32}.get(element) or element.width)


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def emit(self: "Value", other: Operand) -> "Value":
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self.wrap(instruction(self.raw, self.like(other).raw))

    return emit


class Value:
    """A scalar or a vector. Addresses are 64-bit integers."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder = builder
        self.raw = raw
        self.lanes: int | None = getattr(raw.type, "count", None)
        self.element: Element = raw.type.element if self.lanes else raw.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("sdiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    signed_shift = _operator("ashr")  # to the right

    def __abs__(self) -> "Value":
        return self.call(f"llvm.fabs.{self._suffix}")

    def __len__(self) -> int:
        return self.lanes or 1

    def wrap(self, raw: ir.Value) -> "Value":
        return Value(self.builder, raw)

    def like(self, other: Operand) -> "Value":
        """Return `other` as a constant of this value's type, unless it is a `Value` already."""
        if isinstance(other, Value):
            return other
        if self.lanes and not isinstance(other, Sequence):
            other = [other] * self.lanes
        return self.wrap(ir.Constant(self.raw.type, list(other) if isinstance(other, Sequence) else other))

    def compare(self, relation: str, other: Operand) -> "Value":
        instruction = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.wrap(instruction(relation, self.raw, self.like(other).raw))

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        return self.wrap(self.builder.select(condition.raw, self.raw, self.like(otherwise).raw))

    def at_least(self, other: Operand) -> "Value":
        """Return the maximum. A NaN in `self` survives, here and in `at_most`."""
        return self.like(other).where(self.compare("<", other), self)

    def at_most(self, other: Operand) -> "Value":
        return self.like(other).where(self.compare(">", other), self)

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        return self.call(f"llvm.fmuladd.{self._suffix}", self.like(factor), self.like(addend))

    def sqrt(self) -> "Value":
        return self.call(f"llvm.sqrt.{self._suffix}")

    def view(self, element: Element) -> "Value":
        """Reinterpret the bits as lanes of another type."""
        lanes = len(self) * _width(self.element) // _width(element)
        kind = ir.VectorType(element, lanes) if self.lanes or lanes > 1 else element
        return self.wrap(self.builder.bitcast(self.raw, kind))

    def to(self, element: Element, *, signed: bool = True) -> "Value":
        """Convert each lane to another type. A narrower integer keeps the low bits."""
        widens = _width(element) > _width(self.element)
        if self.is_float:
            name = "fpext" if widens else "fptrunc"
        elif element == F32:
            name = "sitofp" if signed else "uitofp"
        else:
            name = ("sext" if signed else "zext") if widens else "trunc"
        kind = ir.VectorType(element, self.lanes) if self.lanes else element
        return self.wrap(getattr(self.builder, name)(self.raw, kind))

    def shuffle(self, indices: Iterable[int], second: "Value | None" = None) -> "Value":
        """Select lanes by index. The lanes of `second` are numbered after this vector's."""
        order = list(indices)
        mask = ir.Constant(ir.VectorType(I32, len(order)), order)
        return self.wrap(self.builder.shuffle_vector(self.raw, (second or self).raw, mask))

    def split(self, lanes: int) -> list["Value"]:
        return [self.shuffle(range(first, first + lanes)) for first in range(0, len(self), lanes)]

    def splat(self, lanes: int) -> "Value":
        return self.wrap(self.builder.bitcast(self.raw, ir.VectorType(self.element, 1))).shuffle([0] * lanes)

    def reduce(self, combine: Callable[["Value", "Value"], "Value"] = __add__) -> "Value":
        """Fold the lanes, whose number is a power of two, into a scalar."""
        if len(self) == 1:
            return self.wrap(self.builder.extract_element(self.raw, I32(0)))
        return combine(*self.split(len(self) // 2)).reduce(combine)

    def call(self, name: str, *others: "Value", result: ir.Type = None) -> "Value":
        arguments = [self.raw, *(other.raw for other in others)]
        kind = ir.FunctionType(result or self.raw.type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.wrap(self.builder.call(function, arguments))

    def materialized(self) -> "Value":
        """Force the value into a register here, or LLVM would reorder a long sum until its terms spill."""
        kind = ir.FunctionType(self.raw.type, [self.raw.type])
        constraint = "=w,0" if IS_ARM else "=v,0"
        return self.wrap(self.builder.asm(kind, "", constraint, [self.raw], side_effect=True))

    def opaque(self) -> "Value":
        """Hide how an address was computed, or LLVM would keep every offset from it on the stack."""
        kind = ir.FunctionType(self.raw.type, [self.raw.type])
        return self.wrap(self.builder.asm(kind, "", "=r,0", [self.raw], side_effect=False))

    def pointer(self, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.raw, kind.as_pointer())

    def load(self, element: Element, lanes: int | None = None) -> "Value":
        kind = ir.VectorType(element, lanes) if lanes else element
        return self.wrap(self.builder.load(self.pointer(kind), align=1))

    def store(self, value: "Value") -> None:
        self.builder.store(value.raw, self.pointer(value.raw.type), align=1)

    def table(self, data: bytes) -> "Value":
        """Compile `data` into the kernel, and return its address."""
        contents = ir.Constant(ir.ArrayType(I8, len(data)), bytearray(data))
        variable = cgutils.global_constant(self.builder, "table", contents)
        variable.align = 64
        return self.wrap(self.builder.ptrtoint(variable, I64))

    def prefetch(self, level: int) -> None:
        """Prefetch the line at this address into cache `level`. Any address is safe."""
        read, locality, data = (self.wrap(I32(number)) for number in (0, 4 - level, 1))
        self.wrap(self.pointer(I8)).call("llvm.prefetch.p0", read, locality, data, result=ir.VoidType())

    @property
    def _suffix(self) -> str:
        return f"v{self.lanes}f32" if self.lanes else "f32"


def concat(parts: Sequence[Value]) -> Value:
    """Concatenate vectors of equal length. Their number must be a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = concat(parts[: len(parts) // 2]), concat(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * len(first)), second)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose each of the squares that lie side by side in four or more vectors."""
    rows = list(rows)
    size = len(rows[0])
    # Each round exchanges one bit of the row's index with that bit of the lane's.
    for bit in (1 << shift for shift in range(2, len(rows).bit_length() - 1)):
        for low in (index for index in range(len(rows)) if not index & bit):
            a, b = rows[low], rows[low + bit]
            rows[low] = a.shuffle((size + lane - bit if lane & bit else lane for lane in range(size)), b)
            rows[low + bit] = a.shuffle(
                (size + lane if lane & bit else lane + bit for lane in range(size)), b
            )
    return [row for first in range(0, len(rows), 4) for row in _transpose_fours(rows[first : first + 4])]


def _transpose_fours(rows: Sequence[Value]) -> list[Value]:
    """Transpose each 4 x 4 square of four vectors, with the shuffles that every processor has."""
    size = len(rows[0])

    def mixed(a: Value, b: Value, order: Sequence[int]) -> Value:
        return a.shuffle((first + lane for first in range(0, size, 4) for lane in order), b)

    pairs = [
        [mixed(a, b, (n, size + n, n + 1, size + n + 1)) for a, b in (rows[:2], rows[2:])] for n in (0, 2)
    ]
    return [mixed(a, b, (n, n + 1, size + n, size + n + 1)) for a, b in pairs for n in (0, 2)]


class Variable:
    """A value that changes in a run-time loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once_value(self._builder, initial.raw)

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


class Emitter:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def zeros(self, element: Element, lanes: int | None = None) -> Value:
        return Value(self.builder, ir.Constant(ir.VectorType(element, lanes) if lanes else element, None))

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        """Emit a loop that LLVM does not unroll: Python loops have already made the body long enough."""
        with cgutils.for_range(self.builder, self.zeros(I64).like(count).raw) as loop:
            yield Value(self.builder, loop.index)
            latch = self.builder.block
        module = self.builder.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = module.add_metadata([ir.MetaDataString(module, f"loop {len(module.metadata)}")])
        node.operands = (node, hint)  # LLVM wants a loop's node to name itself first.
        latch.terminator.set_metadata("llvm.loop", node)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]


def emitted(returns: types.Type = types.void) -> Callable[[Callable[..., Value | None]], Any]:
    """Make `emit(emitter, *values)` callable from a kernel. Arguments arrive as int64 or float32."""

    def decorate(emit: Callable[..., Value | None]) -> Any:
        def typer(_: Any, *given: types.Type) -> Any:
            kinds = [types.float32 if isinstance(kind, types.Float) else types.int64 for kind in given]

            def generate(context: Any, builder: ir.IRBuilder, _: Any, packed: Any) -> ir.Value:
                values = [Value(builder, raw) for raw in cgutils.unpack_tuple(builder, packed[0])]
                result = emit(Emitter(builder), *values)
                return context.get_dummy_value() if result is None else result.raw

            return returns(types.StarArgTuple.from_types(kinds)), generate

        return intrinsic(typer)

    return decorate
