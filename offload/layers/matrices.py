"""Finding a matrix in a checkpoint, with the scales and zero points that a quantized one keeps beside it.

The names, types and shapes of the tensors tell the format, so a checkpoint may mix formats freely.

FP8's scales, and NVFP4's one for each matrix, are few enough to stay resident. The 4-bit formats' block
scales are up to an eighth of the weights, so they are joined with the quants as both are read. No matmul
then reads a second stream, or knows that AWQ and GPTQ store their matrices transposed.
"""

import math
from collections.abc import Collection, Container, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from offload.errors import ModelError
from offload.quant import formats
from offload.quant.formats import E8M0, FORMATS, FP8, FP8_FORMATS, WHOLE, Format, Joined, Scales, TensorInfo
from offload.quant.packings import WORD_NIBBLES, Order, Packing
from offload.sizes import ceil_div

if TYPE_CHECKING:
    from offload.layers.loading import Claims

_BYTE_TYPES = "U8", "I8", "F4"  # that FP4 quants are stored as
_FP4_BY_SCALE_TYPE = {FP8.name: formats.NVFP4, E8M0.name: formats.MXFP4, "U8": formats.MXFP4}
_INT4_BY_GROUP_SIZE = {128: formats.INT4_G128, 64: formats.INT4_G64, 32: formats.INT4_G32}
_SYMMETRIC_INT4_BY_SCALE_TYPE = {formats.F16: formats.Q4_0, formats.BF16: formats.Q4_0_BF16}
_SCALE_TYPES = "F32", "BF16", "F16", E8M0.name, "U8"
INT4_GROUP_SIZES = 32, 64, 128, 256, 512, 1024


def stored_name(tensors: Container[str], name: str) -> str | None:
    """Return the name of the tensor that holds a matrix's weights or quants, if there is one."""
    if name in tensors:
        return name
    return _first_of(tensors, f"{name}_packed", f"{name.removesuffix('.weight')}.qweight", f"{name}_blocks")


def claim_matrix(
    claims: "Claims", name: str, *shape: int, count: int = 0, reserved: str = "", shared_scale: str = ""
) -> TensorInfo:
    """Claim a matrix, or a stack of `count` matrices, which is returned as their rows end to end.

    The tensor named `reserved` is not taken for its scales. `shared_scale` is, if it has none of its own.
    """
    stack = (count,) if count else ()
    stored = stored_name(claims.tensors, name) or name
    stem = name.removesuffix(".weight")
    block_scales = _first_of(claims.tensors, f"{name}_scale", f"{stem}.scale", f"{name}_scales")
    stored_type = claims.peek(stored).format.name
    if stored.endswith(".qweight"):
        weight = _claim_transposed_int4(claims, stem, *shape[-2:])
    elif stored_type == "I32" and block_scales:
        weight = _claim_int4(claims, name, stored, block_scales, (*stack, *shape))
    elif stored_type in _BYTE_TYPES and block_scales and _fp4_format(claims, block_scales):
        weight = _claim_fp4(claims, stored, block_scales, (*stack, *shape))
    else:
        weight = claims.claim(stored, *stack, *shape, formats=FORMATS)
    weight = replace(weight, shape=(max(count, 1) * math.prod(shape[:-1]), shape[-1]))
    if not weight.format.scale_block:
        return weight
    if weight.joined:
        names = [f"{name}_scale_2", f"{name}_global_scale"]
    else:
        names = [f"{name}_scale_inv", f"{name}_scale", f"{stem}.scale", f"{stem}.qscale_weight", shared_scale]
    return _with_scales(claims, weight, [each for each in names if each and each != reserved], count)


def _with_scales(claims: "Claims", weight: TensorInfo, names: list[str], count: int) -> TensorInfo:
    """Add the scales that stay resident. The shape of FP8's tells which weights share one."""
    stack = (count,) if count else ()
    shape = weight.shape[0] // max(count, 1), weight.shape[1]
    choices = FP8_FORMATS if weight.format == FP8 else (weight.format,)
    name = _first_of(claims.tensors, *names)
    if name is None and claims.quantization.optional_scales:
        return replace(weight, format=choices[-1])
    stored_shape = claims.peek(name).shape if name else (*stack, *choices[0].scales_shape(shape))
    scales = claims.claim(name or names[0], *stored_shape, formats=_SCALE_TYPES)

    sizes = stored_shape[len(stack) :]
    if len(sizes) == 4 and sizes[1::2] == (1, 1):  # ModelOpt shapes its blocks' scales for broadcasting.
        sizes = sizes[::2]
    if len(sizes) < 2:
        sizes = math.prod(sizes), 1
        choices = choices[::-1]
    format = next((each for each in choices if each.scales_shape(shape) == sizes), None)
    if format is None or stored_shape[: len(stack)] != stack:
        raise ModelError(
            f"{scales.name} in {scales.path.name} has shape {list(stored_shape)}, for {weight.format} "
            f"weights of shape {[*stack, *shape]}. That is not supported: {_describe_scales(choices)}."
        )
    scales = replace(scales, shape=(max(count, 1) * sizes[0], sizes[1]))
    if scales.format.name == "U8":
        scales = replace(scales, format=E8M0)
    return replace(
        weight, format=format, scales=Scales(scales, divides=scales.name.endswith("_global_scale"))
    )


def _describe_scales(choices: Collection[Format]) -> str:
    if len(choices) == 1:
        return "each matrix must have one scale"
    return "a scale must cover a matrix, a row, or a block of 128 by 128"


def _fp4_format(claims: "Claims", scales: str) -> Format | None:
    return _FP4_BY_SCALE_TYPE.get(claims.peek(scales).format.name)


def _claim_fp4(claims: "Claims", quants_name: str, scales_name: str, shape: tuple[int, ...]) -> TensorInfo:
    format = _fp4_format(claims, scales_name)
    assert format
    packing = Packing(format)
    *rows, width = shape
    stored = claims.peek(quants_name)
    num_blocks = _count_blocks(stored, width, format)
    row_shape: tuple[int, ...] = (width // 2 * stored.format.block_size,)
    if quants_name.endswith("_blocks"):
        row_shape = num_blocks, format.block_size // 2
    quants = claims.claim(quants_name, *rows, *row_shape, formats=_BYTE_TYPES)
    scales = claims.claim(scales_name, *rows, num_blocks * packing.header_nbytes, formats=_FP4_BY_SCALE_TYPE)
    return _joined(packing, replace(quants, shape=(*rows, math.prod(row_shape))), scales)


def _claim_int4(
    claims: "Claims", name: str, quants_name: str, scales_name: str, shape: tuple[int, ...]
) -> TensorInfo:
    """Claim a matrix in compressed-tensors' `pack-quantized` format."""
    *rows, width = shape
    num_groups = math.prod(claims.peek(scales_name).shape[-1:])
    quants = _claim_nibbles(claims, quants_name, *rows, ceil_div(width, WORD_NIBBLES))
    scales = claims.claim(scales_name, *rows, num_groups, formats=["F16", "BF16"])
    zeros = None
    zeros_name = f"{name}_zero_point"
    if zeros_name in claims.tensors and not claims.quantization.symmetric:
        zeros = claims.claim(zeros_name, ceil_div(math.prod(rows), WORD_NIBBLES), num_groups, formats=["I32"])
    packing = _int4_packing(scales, width, num_groups, Order.ROWS, has_zeros=zeros is not None)
    return _joined(packing, quants, scales, zeros)


def _claim_transposed_int4(claims: "Claims", stem: str, height: int, width: int) -> TensorInfo:
    """Claim a matrix in AWQ's or GPTQ's format."""
    name = f"{stem}.qweight"
    order = claims.quantization.order
    if order is None:
        raise ModelError(
            f"{name} is quantized, but config.json has no quantization_config that names AWQ or GPTQ. "
            "If the model has a quantize_config.json, copy its settings there."
        )
    num_words = ceil_div(height, WORD_NIBBLES)
    num_groups = math.prod(claims.peek(f"{stem}.scales").shape[:1])
    shape = (width, num_words) if order is Order.AWQ else (ceil_div(width, WORD_NIBBLES), height)
    quants = _claim_nibbles(claims, name, *shape)
    scales = claims.claim(f"{stem}.scales", num_groups, height, formats=["F16", "BF16"])
    zeros = None
    if not claims.quantization.symmetric:
        zeros = claims.claim(f"{stem}.qzeros", num_groups, num_words, formats=["I32"])
    packing = _int4_packing(scales, width, num_groups, order, has_zeros=zeros is not None)
    return _joined(replace(packing, zeros_less_one=claims.quantization.zeros_less_one), quants, scales, zeros)


def _claim_nibbles(claims: "Claims", name: str, *shape: int) -> TensorInfo:
    stored = claims.peek(name)
    if stored.nbytes == 8 * math.prod(shape):
        raise ModelError(f"{name} in {stored.path.name} holds 8-bit integers. Only 4 bits are supported.")
    return claims.claim(name, *shape, formats=["I32"])


def _int4_packing(
    scales: TensorInfo, width: int, num_groups: int, order: Order, *, has_zeros: bool
) -> Packing:
    """A group that is larger than any block, or that a row ends inside, becomes several blocks."""
    sizes: Iterable[int] = [WHOLE] if num_groups == 1 else INT4_GROUP_SIZES
    group_size = next((size for size in sizes if ceil_div(width, size) == num_groups), 1)
    format = _INT4_BY_GROUP_SIZE.get(math.gcd(group_size, width, max(_INT4_BY_GROUP_SIZE)))
    if format is None:
        raise ModelError(
            f"{scales.name} in {scales.path.name} has {num_groups} scales for a row of {width} weights, "
            "which is not supported. Rows and groups must be multiples of 32."
        )
    per_scale = group_size // format.block_size
    if format.block_size == 32 and not has_zeros:  # These blocks can do without room for a zero point.
        return Packing(_SYMMETRIC_INT4_BY_SCALE_TYPE[scales.format], order, blocks_per_scale=per_scale)
    return Packing(format, order, scales.format, has_zeros, blocks_per_scale=per_scale)


def _count_blocks(stored: TensorInfo, width: int, format: Format) -> int:
    if width % format.block_size:
        raise ModelError(
            f"{stored.name} in {stored.path.name} has rows of {width} weights, and {format} is supported "
            f"only for multiples of {format.block_size}."
        )
    return width // format.block_size


def _joined(
    packing: Packing, quants: TensorInfo, scales: TensorInfo, zeros: TensorInfo | None = None
) -> TensorInfo:
    """The caller gives the result its shape."""
    return replace(quants, offset=0, format=packing.format, joined=Joined(packing, quants, scales, zeros))


def _first_of(tensors: Container[str], *names: str) -> str | None:
    return next((name for name in names if name in tensors), None)
