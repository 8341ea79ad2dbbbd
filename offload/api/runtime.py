"""The runtime behind an `LLM`, which finds the memory for grammars when a request first needs one.

Most programs never ask for a form of reply, so their plan gives that memory to the weights and the KV cache.
If it leaves none to spare, the engine is built again from a smaller plan. The tokenizer, the context and the
open files stay the same, so a sequence that was made for one engine can run on the next.
"""

import logging
import os
import threading
from dataclasses import replace

from offload.config import EngineConfig
from offload.engine.input_processor import Prompt
from offload.engine.sampling.grammar import GrammarCompiler
from offload.engine.sequence import Sequence
from offload.engine_args import PathArg
from offload.errors import BudgetError
from offload.loader.loader import Blueprint, BuiltEngine, rebuild
from offload.runtime import Runtime
from offload.sampling_params import GRAMMARS_NBYTES, InternalParams, SamplingParams
from offload.sizes import MIB, format_size

logger = logging.getLogger(__name__)

_LIBRARIES_NBYTES = 32 * MIB  # a bound on llguidance, pydantic and the code that reads a request's fields
_INDEX_NBYTES_PER_WORD = 128  # a bound on llguidance's index of the vocabulary


class ApiRuntime(Runtime):
    _blueprint: Blueprint | None  # It holds the model's description, so closing drops it.

    def __init__(self, model: PathArg, config: EngineConfig) -> None:
        super().__init__(model, config)
        self._intake_lock = threading.RLock()  # It keeps new requests out while the engine is replaced.
        self._has_budget = config.ram_nbytes is not None
        vocab_size = self.input_processor.tokenizer.vocab_size
        self._grammars_nbytes = GRAMMARS_NBYTES + _LIBRARIES_NBYTES + _INDEX_NBYTES_PER_WORD * vocab_size

    @property
    def has_room_for_grammars(self) -> bool:
        if self.input_processor.grammars or not self._has_budget:
            return True  # With no budget, the weights give way by themselves.
        return self._spare_nbytes >= self._grammars_nbytes

    def enable_grammars(self) -> None:
        """Let sequences have a constraint. If there is no room, this first finishes the open requests."""
        with self._intake():
            processor = self.input_processor
            if processor.grammars:
                return
            if self.has_room_for_grammars:
                self._spare_nbytes = max(self._spare_nbytes - self._grammars_nbytes, 0)
            else:
                self._make_room()
            grammars = GrammarCompiler(processor.tokenizer, processor.end_ids)
            self.input_processor = replace(processor, grammars=grammars)

    def new_sequences(
        self, prompt: Prompt, params: SamplingParams, extras: InternalParams | None = None, count: int = 1
    ) -> list[Sequence]:
        with self._intake():
            return super().new_sequences(prompt, params, extras, count)

    def submit(self, sequence: Sequence) -> None:
        with self._intake():
            super().submit(sequence)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._blueprint = None

    def _intake(self) -> "threading.RLock":
        if os.getpid() != self._process_id:
            _ = self.engine  # It refuses a forked child, in which the lock might never be free.
        return self._intake_lock

    def _adopt(self, built: BuiltEngine) -> None:
        super()._adopt(built)
        self._blueprint = built.blueprint

    def _make_room(self) -> None:
        blueprint = self._blueprint
        _ = self.engine  # It refuses a closed runtime, which has no blueprint.
        assert blueprint
        try:
            smaller = blueprint.leaving(self._grammars_nbytes)
        except BudgetError as error:
            need = f"response_format, tool_choice and strict tools take {format_size(self._grammars_nbytes)}."
            error.args = (f"{need} {error}",)
            raise
        while not self.engine.idle:  # A stream that nobody is reading finds its events waiting later.
            with self.step_lock:
                self.engine.step()
        with self.step_lock:
            _ = self.engine  # Another thread may have closed it.
            logger.info("Loading the weights again, with room for grammars within the budget.")
            self._engine = None
            try:
                self._adopt(rebuild(smaller))
            except BaseException:
                self._adopt(rebuild(blueprint))
                raise
