"""The units that come before the first layer, in the models and draft heads that have one.

A draft head reads the model's aux hidden states. At the end of each of the model's sweeps, it turns those
into its own keys and values for every token, so that drafting can start from any of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from offload.layers.attention import PagedAttention
from offload.layers.base import Mixer, Unit
from offload.layers.builder import HiddenState, ProgramBuilder, UnitBuilder
from offload.ops.batch import micro_batches
from offload.ops.device import Array
from offload.ops.linear import Linear, Norm, Vector
from offload.quant.formats import TensorInfo


@dataclass(frozen=True, eq=False)
class InputUnit(Unit):
    def initialize(self, program: ProgramBuilder, first: int, x: Array) -> bool:
        """Fill rows of the hidden state in RAM, or return False to have the token embeddings put there."""
        return False

    def write_draft_kv(self, program: ProgramBuilder, mixers: Sequence[Mixer]) -> None:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class InputProjection(InputUnit):
    """Widens embeddings that are narrower than the hidden state."""

    linear: Linear
    embedding: TensorInfo

    def initialize(self, program: ProgramBuilder, first: int, x: Array) -> bool:
        program.cpu.kernels.copy(x, 0.0)
        return True

    def forward(self, build: UnitBuilder, hidden: HiddenState) -> None:
        for first, x in hidden.visit(build.device.tier):
            build.linear(_embed(build, self.embedding, first, len(x)), (self.linear,), x, add=True)


@dataclass(frozen=True, eq=False)
class MTPInput(InputUnit):
    """Makes the input of a multi-token prediction head from a token and the final state of the one before."""

    embedding: TensorInfo
    embedding_norm: Norm
    norm: Norm  # over one stream; `weight` follows it
    weight: Vector
    matrices: tuple[Linear, ...]  # one for the embedding and a stream side by side, or one for each

    def initialize(self, program: ProgramBuilder, first: int, x: Array) -> bool:
        first_token = program.num_done + first
        program.call(lambda sweep: sweep.preceding_states(first_token, x))
        return True

    def forward(self, build: UnitBuilder, hidden: HiddenState) -> None:
        for first, x in hidden.visit(build.device.tier):
            self._fuse(build, first, x)

    def write_draft_kv(self, program: ProgramBuilder, mixers: Sequence[Mixer]) -> None:
        """The head has one layer, so its keys and values need nothing but its input."""
        (mixer,) = mixers
        assert isinstance(mixer, PagedAttention)
        fusing = _resident(program, self)
        attending = _resident(program, mixer)

        def inputs() -> Iterator[tuple[int, Array]]:
            for rows in micro_batches(program.num_tokens, program.micro_batch_tokens):
                x = program.cpu.scratch("hidden", len(rows), program.aux_hidden_states.shape[-1])
                self.initialize(program, rows.start, x)
                x = fusing.receive(x, program.cpu, "hidden")
                self._fuse(fusing, rows.start, x)
                yield rows.start, mixer.residual.pre_norm(attending, rows.start, x)

        mixer.write_kv(attending, inputs())

    def _fuse(self, build: UnitBuilder, first: int, x: Array) -> None:
        embedded = _embed(build, self.embedding, first, len(x))
        count, size = embedded.shape
        build.normalize(embedded, self.embedding_norm, embedded)
        build.normalize(x, self.norm, x, size)
        build.kernels.multiply(x, build.vectors[self.weight])
        inputs = build.scratch("inner", count, 2 * size).reshape(len(self.matrices), count, -1)
        result = build.scratch("mixed", count, size)
        build.kernels.copy(inputs[0, :, :size], embedded)
        for start in range(0, x.shape[1], size):
            stream = x[:, start : start + size]
            build.kernels.copy(inputs[-1, :, -size:], stream)
            for index, matrix in enumerate(self.matrices):
                build.linear(inputs[index], (matrix,), result, add=index > 0)
            build.kernels.copy(stream, result)


@dataclass(frozen=True, eq=False)
class DFlashInput(InputUnit):
    """DFlash drafts a block of positions in one pass. The block is the last token followed by masks.

    It attends over a summary of each earlier token's aux hidden states, which this unit makes.
    """

    block_tokens: int
    mask_id: int
    linear: Linear  # takes the aux hidden states side by side
    norm: Norm

    def forward(self, build: UnitBuilder, hidden: HiddenState) -> None:
        """The block's own tokens are plain embeddings."""

    def write_draft_kv(self, program: ProgramBuilder, mixers: Sequence[Mixer]) -> None:
        """Every layer takes the same summaries. With several micro-batches, they wait in RAM meanwhile."""
        build = _resident(program, self)
        cpu = program.cpu
        states = program.aux_hidden_states
        parts = micro_batches(program.num_tokens, program.micro_batch_tokens)
        for part in parts:
            rows = states[:, part.start : part.stop]
            joined = cpu.scratch("inner", len(part), self.linear.num_inputs)
            cpu.kernels.copy(joined.reshape(len(part), len(states), -1), rows.swapaxes(0, 1))
            summary = build.linear(build.receive(joined, cpu, "inner"), (self.linear,), "normed")
            build.normalize(summary, self.norm, summary)
            if len(parts) > 1:
                cpu.kernels.copy(rows[0], build.send(summary, cpu, "normed"))

        def waiting() -> Iterator[tuple[int, Array]]:
            for part in parts:
                yield part.start, build.receive(states[0, part.start : part.stop], cpu, "normed")

        for mixer in mixers:
            assert isinstance(mixer, PagedAttention)
            mixer.write_kv(_resident(program, mixer), waiting() if len(parts) > 1 else [(0, summary)])


def _embed(build: UnitBuilder, table: TensorInfo, first: int, count: int) -> Array:
    return build.receive(build.program.embed(table, first, count), build.program.cpu, "normed")


def _resident(program: ProgramBuilder, unit: Unit) -> UnitBuilder:
    weights = program.resident(unit)
    assert weights, "a draft head stays resident"
    return UnitBuilder(program, weights)
