"""Products with the rows of a page. `PageLayout` describes them."""

from typing import Any

from offload.device import Array
from offload.kernels.cpu.jit import native
from offload.kernels.cpu.memory import LINE_NBYTES, address_of
from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import F32, I16, I32, Emitter, Value, Variable, emitted, transpose
from offload.spec.pages import PAGE_TOKENS, row_nbytes_of
from offload.spec.tensors import Format

BLOCK_PAGES = 8  # pages between two steps of the running softmax
BLOCK_NBYTES = 4 * BLOCK_PAGES * PAGE_TOKENS  # of a query's scores

Pages = tuple[Array, int, int]  # a layer's bytes, its KV heads, and the bytes of a head's part of a page


@native
def home_of(pages: Pages, page: int, head: int) -> int:
    data, _, head_nbytes = pages
    return address_of(data) + page * data.strides[0] + head * head_nbytes  # type: ignore[no-any-return]


def panel_product(format: Format, bits: int | None = None, *, mixing: bool) -> Any:
    """scores = vectors @ panel or, if mixing, vectors += scores @ panel, while fetching `ahead`.

    A panel is `depth` rows of a page: its keys, or some channels of its values. With `bits`, what lies
    ahead is still compressed.
    """
    lanes, row_nbytes = target().lanes, format.nbytes(PAGE_TOKENS)
    ahead_nbytes = row_nbytes_of(format, bits)
    num_sums = 16 if target().num_registers == 32 else 12

    def emit_rows(
        e: Emitter, outs: list[Value], lefts: list[Value], panel: Value, depth: Value, ahead: Value
    ) -> None:
        num_vectors = min(PAGE_TOKENS // lanes, 4 if 4 * len(outs) <= 8 else 2)
        with e.loop(PAGE_TOKENS // (lanes * num_vectors)) as strip:
            columns = [(strip * num_vectors + vector) * lanes for vector in range(num_vectors)]
            homes = [[out + column * 4 for column in columns] for out in outs]
            sums = [
                [Variable(h.load(F32, lanes) if mixing else e.zeros(F32, lanes)) for h in row]
                for row in homes
            ]
            with e.loop(depth) as k:
                for offset in range(0, ahead_nbytes, LINE_NBYTES):
                    (ahead + k * ahead_nbytes + offset).prefetch(level=2)
                line = panel + k * row_nbytes
                vectors = [
                    target().load_floats(line + column * format.nbytes(1), format, lanes)
                    for column in columns
                ]
                for left, row in zip(lefts, sums, strict=True):
                    factor = (left + k * 4).load(F32).splat(lanes)
                    for vector, total in zip(vectors, row, strict=True):
                        total.value = vector.fma(factor, total.value)
            for home_row, row in zip(homes, sums, strict=True):
                for home, total in zip(home_row, row, strict=True):
                    home.store(total.value)

    @emitted()
    def product(e: Emitter, vectors: Value, stride: Value, scores: Value, count: Value, *rest: Value) -> None:
        done = Variable(count.like(0))
        for height in (num_sums // 2, 4, 2, 1):
            with e.loop((count - done.value) // height):
                rows = [done.value + n for n in range(height)]
                sides = [scores + r * BLOCK_NBYTES for r in rows], [vectors + r * stride for r in rows]
                outs, lefts = reversed(sides) if mixing else sides
                emit_rows(e, outs, lefts, *rest)
                done.value += height

    return product


def panel_turner(format: Format) -> Any:
    """From `PAGE_TOKENS` rows of keys to a panel of values. Narrow channels travel in pairs, as words."""
    lanes, row_nbytes, paired = target().lanes, format.nbytes(PAGE_TOKENS), format.nbytes(1) == 2

    def words(address: Value) -> Value:
        if not paired:
            return address.load(I32, lanes)
        low, high = ((address + at).load(I16, lanes).to(I32, signed=False) for at in (0, row_nbytes))
        return low | high << 16

    @emitted()
    def turn(e: Emitter, keys: Value, panel: Value) -> None:
        with e.loop(row_nbytes // (4 * lanes)) as down, e.loop(PAGE_TOKENS // lanes) as across:
            stride = row_nbytes * (1 + paired)
            corner = keys + down * (lanes * stride) + across * format.nbytes(lanes)
            for token, row in enumerate(transpose([words(corner + n * stride) for n in range(lanes)])):
                (panel + (across * lanes + token) * row_nbytes + down * (4 * lanes)).store(row)

    return turn
