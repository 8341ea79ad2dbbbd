"""How a product is cut into programs."""

from typing import Any, NamedTuple

import triton.language as tl

from offload.kernels.cuda.quants import STRIP
from offload.sizes import ceil_div
from offload.spec.parts import Linear
from offload.spec.tensors import BF16, F16, F32, FP8, Format

_FEW_TOKENS = 4  # up to here, decoding a row again for each token costs less than building a tile

_DTYPES = {F32: tl.float32, F16: tl.float16, BF16: tl.bfloat16}


class Tile(NamedTuple):
    tokens: int
    rows: int
    step: int
    num_warps: int
    num_stages: int

    def num_programs(self, num_tokens: int, linear: Linear) -> int:
        return ceil_div(num_tokens, self.tokens) * ceil_div(linear.num_outputs, self.rows)

    def constants(self, linear: Linear, precision: Format) -> dict[str, Any]:
        format = linear.weight.format
        return {
            "FORMAT": format.name,
            "QUANTIZED": is_quantized(format, linear.weight.shape[1]),
            "TRANSPOSED": linear.transposed,
            "DTYPE": tl.float32 if self.tokens == 1 else operand_dtype(format, precision),
            "TOKENS": self.tokens,
            "ROWS": self.rows,
            "STEP": self.step,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }


# By the most tokens. A small tile waits for memory at every step, so its steps are long.
_QUANTIZED_TILES = (
    Tile(1, 4, 1024, 2, 1),
    Tile(16, 16, 256, 2, 1),
    Tile(64, 64, 64, 4, 3),
    Tile(128, 64, 32, 4, 3),
)
_FLOAT_TILES = (
    Tile(1, 8, 512, 4, 1),
    Tile(16, 32, 256, 4, 2),
    Tile(64, 32, 128, 4, 2),
    Tile(128, 128, 32, 4, 3),
)
_COLUMNS = Tile(1, 64, 64, 4, 1)
PLAIN_TILE = Tile(32, 32, 32, 4, 2)


def tile_for(num_tokens: int, linear: Linear, *, tensor_cores: bool) -> Tile:
    quantized = is_quantized(linear.weight.format, linear.weight.shape[1])
    single, *tiles = _QUANTIZED_TILES if quantized else _FLOAT_TILES
    if num_tokens <= _FEW_TOKENS:
        return _COLUMNS if linear.transposed else single
    if not tensor_cores:
        return PLAIN_TILE
    return next((tile for tile in tiles if num_tokens <= tile.tokens), tiles[-1])


def is_quantized(format: Format, width: int) -> bool:
    """Whether rows are read as strips. FP8 is read as floats only where they are not whole strips."""
    return format.block_size > 1 or (format == FP8 and width % STRIP.value == 0)


def operand_dtype(stored: Format, precision: Format) -> Any:
    """What is stored in float16 stays so: bfloat16 would only lose bits."""
    return _DTYPES[F16 if stored == F16 and precision != F32 else precision]
