"""The runtime behind an `LLM`, which gets the memory for grammars when a request first needs one.

Most programs never ask for a form of reply, so their plan gives that memory to the weights.
"""

import contextlib
import importlib
import inspect
import logging
import os
import threading
import weakref
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from offload.config import EngineConfig
from offload.engine.sampling.grammar import GrammarCompiler
from offload.engine_args import PathArg
from offload.errors import UsageError
from offload.runtime import Runtime
from offload.sampling_params import GRAMMARS_NBYTES
from offload.sizes import MIB

logger = logging.getLogger(__name__)

_LIBRARIES_NBYTES = 32 * MIB  # a bound on llguidance, pydantic and the code that reads a request's fields
_INDEX_NBYTES_PER_WORD = 128  # a bound on llguidance's index of the vocabulary


class SharedRuntime:
    def __init__(self, model: PathArg, config: EngineConfig) -> None:
        self.runtime = Runtime(model, config)
        self._model = model
        self._config = config
        self._changed = threading.Condition()
        self._num_users = 0
        self._streams = weakref.WeakSet[Generator[Any, None, None]]()
        self._is_closed = False
        self._process_id = os.getpid()
        self.has_chat_template = self.runtime.input_processor.tokenizer.has_chat_template

    @contextlib.contextmanager
    def use(self, *, needs_grammars: bool) -> Iterator[Runtime]:
        """Yield the runtime, which is not replaced before the block ends."""
        if os.getpid() != self._process_id:
            _ = self.runtime.engine  # It refuses a forked child, in which the lock might never be free.
        with self._changed:
            while needs_grammars and not self.add_grammars():
                self._refuse_if_streaming()
                if self._num_users:
                    self._changed.wait()
                else:
                    self._reload_with_grammars()
            self._num_users += 1
        try:
            yield self.runtime
        finally:
            with self._changed:
                self._num_users -= 1
                self._changed.notify_all()

    def add_stream(self, stream: Generator[Any, None, None]) -> None:
        """Keep the runtime for a generator that outlives the block of `use` that made it."""
        with self._changed:
            self._streams.add(stream)

    def add_grammars(self) -> bool:
        """Let the runtime compile grammars if its plan has room for them. Return whether it now can."""
        with self._changed:
            runtime = self.runtime
            _ = runtime.engine  # This raises if it is closed.
            processor = runtime.input_processor
            if processor.grammars:
                return True
            index_nbytes = _INDEX_NBYTES_PER_WORD * processor.tokenizer.vocab_size
            follows_free_ram = self._config.ram_nbytes is None  # Then the weights give way by themselves.
            if follows_free_ram or runtime.take_spare(GRAMMARS_NBYTES + _LIBRARIES_NBYTES + index_nbytes):
                grammars = GrammarCompiler(processor.tokenizer, processor.end_ids)
                runtime.input_processor = replace(processor, grammars=grammars)
                return True
            return False

    def close(self) -> None:
        self._is_closed = True
        self.runtime.close()

    def _refuse_if_streaming(self) -> None:
        """A stream advances only when its caller asks, so waiting for it might never end."""
        if any(inspect.getgeneratorstate(stream) != inspect.GEN_CLOSED for stream in self._streams):
            raise UsageError(
                "The first response_format or tool_choice loads the model again, to make room within ram, "
                "but a stream is open. Finish or close that stream first."
            )

    def _reload_with_grammars(self) -> None:
        logger.info("Loading the model again, with room for grammars within the budget.")
        config = self._config
        self.runtime.close()
        del self.runtime.input_processor  # The plan would count its tokenizer beside the new one.
        importlib.import_module("offload.entrypoints.protocols.constraints")  # The plan then counts it.
        try:
            self.runtime = Runtime(self._model, config.with_grammars())
        except BaseException:
            self.runtime = Runtime(self._model, config)
            raise
        finally:
            if self._is_closed:  # Another thread closed it meanwhile.
                self.runtime.close()
