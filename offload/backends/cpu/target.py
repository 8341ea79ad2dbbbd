"""The instruction set that kernels are compiled for, and the operations that differ by it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numba
import numpy as np
from llvmlite import ir
from numba.core.registry import cpu_target

from offload import system
from offload.backends.cpu.vectors import F16, F32, I8, I16, I32, IS_ARM, Emitter, Value, Variable
from offload.quant import formats
from offload.quant.formats import Format

FP8_PER_HALF = 256.0


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int  # 32-bit lanes in a vector register
    num_registers: int
    features: frozenset[str]

    @property
    def lacks_vnni(self) -> bool:
        """Whether this is x86 without VNNI, where dot products of bytes pass through 16 bits."""
        return self.name in ("avx2", "avx512")

    @property
    def is_neon(self) -> bool:
        return self.name.startswith("neon")

    def dot(self, start: Value, quant_width: int) -> "ByteDot":
        """Begin a running dot product at `start`, for unsigned weights of `quant_width` bits."""
        if self.lacks_vnni:
            return _PairDot(start, quant_width)
        return _PortableDot(start) if self.name == "portable" else _VnniDot(start)

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte of a register with that entry of a table of 16."""
        indices = indices.view(I8)
        entries = indices.like(list(table) * (self.lanes // 4))
        if self.is_neon:
            return entries.call("llvm.aarch64.neon.tbl1.v16i8", indices).view(I32)
        if self.name != "portable":
            shuffle = "avx512.pshuf.b.512" if self.lanes == 16 else "avx2.pshuf.b"
            return entries.call(f"llvm.x86.{shuffle}", indices).view(I32)
        builder = indices.builder
        found = entries.raw  # LLVM turns this loop into a shuffle, where the processor has one.
        for lane in map(I32, range(len(indices))):
            entry = builder.extract_element(entries.raw, builder.extract_element(indices.raw, lane))
            found = builder.insert_element(found, entry, lane)
        return indices.wrap(found).view(I32)

    def byte_field(self, words: Value, shift: int, width: int, to: int) -> Value:
        """Move `width` bits of every byte from bit `shift` to bit `to`, and clear the others."""
        if self.is_neon:  # It shifts bytes, so the top field needs no mask.
            codes = words.view(I8)
            moved = codes >> shift - to if shift > to else codes << to - shift
            return (moved & (1 << width) - 1 << to).view(I32)
        if shift == to or width > 2 or "gfni" not in self.features or self.name == "portable":
            moved = words >> shift - to if shift > to else words << to - shift
            return moved & 0x01010101 * ((1 << width) - 1 << to)
        # The narrowest formats are bound by these instructions, and an affine map does the work of both.
        matrix = [1 << shift + bit - to if to <= bit < to + width else 0 for bit in reversed(range(8))]
        codes = words.view(I8)
        name = f"llvm.x86.vgf2p8affineqb.{8 * len(codes)}"
        return codes.call(name, codes.like(matrix * (len(codes) // 8)), codes.wrap(I8(0))).view(I32)

    def load_floats(self, address: Value, format: Format, lanes: int) -> Value:
        if format == formats.F32:
            return address.load(F32, lanes)
        if format == formats.E8M0:
            return (address.load(I8, lanes).to(I32, signed=False) << 23).view(F32)
        if format.is_fp8:
            return self.from_half(fp8_as_half(address.load(I8, lanes).to(I16) << 8)) * FP8_PER_HALF
        bits = address.load(I16, lanes)
        return self.from_half(bits) if format == formats.F16 else (bits.to(I32, signed=False) << 16).view(F32)

    def narrow(self, value: Value, format: Format) -> Value:
        """Convert float32 to `format`'s bits, rounding to nearest even. float16 saturates."""
        if format == formats.F32:
            return value
        if format == formats.F16:
            return self._to_half(value.at_least(-65504.0).at_most(65504.0))
        bits = value.view(I32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).where(value.compare("==", value), 0x7FC0).to(I16)

    @property
    def _converts_half(self) -> bool:
        # With no instruction for float16, LLVM would call a library function, which numba does not link.
        return not self.features.isdisjoint({"f16c", "neon"})

    def from_half(self, bits: Value) -> Value:
        if self._converts_half:
            return bits.view(F16).to(F32)
        wide = bits.to(I32, signed=False)
        shifted = (wide & 0x7FFF) << 13
        magnitude = (shifted.view(F32) * 2.0**112).view(
            I32
        )  # This rebiases the exponent, even of subnormals.
        magnitude = magnitude.where(shifted.compare("<", 0x7C00 << 13), shifted | 0x7F800000)
        return (magnitude | (wide & 0x8000) << 16).view(F32)

    def _to_half(self, value: Value) -> Value:
        if self._converts_half:
            return value.to(F16).view(I16)
        bits = ((value.view(I32) & 0x7FFFFFFF).view(F32) * 2.0**-112).view(I32)
        magnitude = ((bits + 0xFFF + (bits >> 13 & 1)) >> 13).where(value.compare("==", value), 0x7E00)
        return (magnitude | value.view(I32) >> 16 & 0x8000).to(I16)


def fp8_as_half(codes: Value) -> Value:
    """Convert the FP8 in the high byte of each 16 bits to float16, over `FP8_PER_HALF`. That is exact."""
    bits = codes.signed_shift(1)  # This leaves a copy of the sign in the exponent's top bit.
    return bits ^ (bits + 0x80) & 0x4000  # The copy clears itself, unless NaN's seven ones carry into it.


def fp8_as_bfloat16(word: Value, *, odd: bool) -> Value:
    """Convert the even or the odd FP8 bytes to bfloat16, over `FP8_PER_HALF`. This needs AVX-512 VBMI."""
    halves = np.append(np.arange(127, dtype=np.uint16) << 7, np.uint16(0x7E00)).view(np.float16)
    table = halves.astype(np.float32).view(np.uint32) >> 16  # by the seven bits after the sign
    codes = word.view(I8)

    def looked_up(entries: Sequence[int]) -> Value:
        first, second = codes.like(entries[:64]), codes.like(entries[64:])
        return first.call("llvm.x86.avx512.vpermi2var.qi.512", codes, second).view(I16)

    low = looked_up((table & 0xFF).tolist())
    high = looked_up((table >> 8).tolist()) | word.view(I16) & 0x8080
    return (high & 0xFF00 | low >> 8 if odd else high << 8 | low & 0xFF).view(I32)


@functools.cache
def target() -> Target:
    """Return the target that numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can select."""
    cpu_target.target_context.refresh()  # This makes numba's lazy imports before memory is measured.
    features = frozenset(flag[1:] for flag in _llvm_flags() if flag.startswith("+"))
    if IS_ARM:
        features |= {"neon"}
        if numba.config.CPU_FEATURES is None:  # LLVM reports no feature on macOS, and few on Linux.
            features |= system.arm_features()
        if {"dotprod", "i8mm"} <= features:
            return Target("neon-i8mm", 4, 32, features)
        return Target("neon-dotprod" if "dotprod" in features else "neon", 4, 32, features)
    if {"avx512bw", "avx512vl"} <= features:
        return Target("avx512-vnni" if "avx512vnni" in features else "avx512", 16, 32, features)
    if {"avx2", "fma", "avxvnni"} <= features:
        return Target("avx2-vnni", 8, 16, features)
    if {"avx2", "fma"} <= features:
        return Target("avx2", 8, 16, features)
    return Target("portable", 4, 16, features)


def enable_feature(function: ir.Function, feature: str) -> None:
    """Let a function use the instructions of one feature that LLVM may not have detected.

    The kernel cache knows only LLVM's features, so the kernel's name must imply this one.
    """
    flags = ",".join([*_llvm_flags(), f"+{feature}"])
    set.add(function.attributes, f'"target-features"="{flags}"')  # llvmlite's `add` refuses this attribute.


def _llvm_flags() -> list[str]:
    _, _, flags = cpu_target.target_context.codegen().magic_tuple()
    return [flag for flag in flags.split(",") if flag]


def vector_loops(e: Emitter, count: Value) -> Iterator[tuple[Value, int]]:
    """Emit a vector loop over `count` floats and a scalar loop for the rest. Yield (byte offset, lanes)."""
    lanes = target().lanes
    with e.loop(count // lanes) as index:
        yield index * (4 * lanes), lanes
    with e.loop(count & lanes - 1) as index:
        yield ((count & -lanes) + index) * 4, 1


def sum_floats(e: Emitter, count: Value, term: Callable[[Value, int], Value]) -> Value:
    sums = {lanes: Variable(e.zeros(F32, lanes)) for lanes in (target().lanes, 1)}
    for offset, lanes in vector_loops(e, count):
        sums[lanes].value += term(offset, lanes)
    return sums[target().lanes].value.reduce() + sums[1].value.reduce()


class ByteDot(Protocol):
    """Sums, in each 32-bit lane, the products of four weights and four signed activations."""

    def add(self, weights: Value, activations: Value) -> None: ...

    def total(self) -> Value: ...


class _PortableDot:
    def __init__(self, start: Value) -> None:
        self._total = start

    def add(self, weights: Value, activations: Value) -> None:
        products = weights.view(I8).to(I16, signed=False).to(I32) * activations.view(I8).to(I32)
        self._total += _add_pairs(_add_pairs(products))

    def total(self) -> Value:
        return self._total


def _add_pairs(vector: Value) -> Value:
    return vector.shuffle(range(0, len(vector), 2)) + vector.shuffle(range(1, len(vector), 2))


class _VnniDot(_PortableDot):
    def add(self, weights: Value, activations: Value) -> None:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * len(self._total)}"
        self._total = self._total.call(name, weights.view(I8), activations.view(I8))


def madd_bytes(weights: Value, activations: Value) -> Value:
    """Multiply unsigned bytes by signed ones, and sum neighbouring pairs into 16 bits."""
    lanes = target().lanes
    name = "llvm.x86.avx512.pmaddubs.w.512" if lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    return weights.view(I8).call(name, activations.view(I8), result=ir.VectorType(I16, 2 * lanes))


def madd_int16(first: Value, second: Value) -> Value:
    """Multiply 16-bit integers, and sum neighbouring pairs into 32 bits."""
    lanes = target().lanes
    name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    return first.view(I16).call(name, second.view(I16), result=ir.VectorType(I32, lanes))


class SignedDot(_PortableDot):
    """Takes signed weights, and moves their signs to the activations. Only AVX2 has that instruction."""

    def add(self, weights: Value, activations: Value) -> None:
        weights = weights.view(I8)
        magnitudes = (weights * -1).where(weights.compare("<", 0), weights)
        pairs = madd_bytes(magnitudes, activations.view(I8).call("llvm.x86.avx2.psign.b", weights))
        self._total = (self._total + madd_int16(pairs, pairs.like(1))).materialized()


class Int16Dot(_PortableDot):
    """Takes two 16-bit weights and two 16-bit activations in each lane."""

    def add(self, weights: Value, activations: Value) -> None:
        self._total = (self._total + madd_int16(weights, activations)).materialized()


class _PairDot:
    """Sums pairs in 16 bits, and stays there for as many steps as the weights' width allows."""

    def __init__(self, start: Value, quant_width: int) -> None:
        self._total = start
        # Two products of 8-bit weights would saturate, so those are multiplied a nibble at a time.
        self._shifts = (0, 4) if quant_width == 8 else (0,)
        largest = 15 if quant_width == 8 else 2**quant_width - 1
        self._max_pending = 32767 // (2 * 127 * largest)
        self._pending: list[Value] = []
        self._num_pending = 0

    def add(self, weights: Value, activations: Value) -> None:
        parts = [weights]
        if len(self._shifts) > 1:
            parts = [weights.view(I32) >> shift & 0x0F0F0F0F for shift in self._shifts]
        sums = [madd_bytes(part, activations) for part in parts]
        self._pending = [(a + b).materialized() for a, b in zip(self._pending, sums, strict=False)] or sums
        self._num_pending += 1
        if self._num_pending == self._max_pending:
            self.total()

    def total(self) -> Value:
        for shift, sums in zip(self._shifts, self._pending, strict=False):
            self._total += madd_int16(sums, sums.like(1 << shift))
        self._pending = []
        self._num_pending = 0
        return self._total
