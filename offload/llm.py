"""The public Python API."""

import functools
import logging
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import aclosing, closing
from inspect import Parameter, Signature
from typing import Self, Unpack

from offload.api.async_driver import AsyncDriver
from offload.api.options import CallOptions, Options, ReplyEvents
from offload.api.runtime import ApiRuntime
from offload.config import EngineConfig
from offload.engine.input_processor import Prompt, plain_sequence_nbytes
from offload.engine.sequence import Sequence
from offload.engine_args import ENGINE_OPTIONS, EngineArgs, PathArg
from offload.errors import ModelError, UsageError, unshared
from offload.outputs import Event, Finished, Reply
from offload.runtime import QueuedRequest, RequestQueue, Runtime, options_nbytes

logger = logging.getLogger(__name__)

# Type checkers read the keywords of `LLM` from `EngineArgs`. This spells them out for `help` and notebooks.
_SIGNATURE = Signature(
    [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "model")]
    + [Parameter(name, Parameter.KEYWORD_ONLY, default=own.default) for name, own in ENGINE_OPTIONS.items()]
)


class LLM:
    """A model, ready to generate within a memory budget.

    Threads and tasks may share one. Requests that overlap share its sweeps, as far as the KV cache has room.
    `model` is a Hugging Face id, `id:QUANT` for a GGUF repository, a folder or a `.gguf` file.
    The keywords are the command line's flags, and `EngineArgs` describes each.
    """

    def __init__(self, model: PathArg, **keywords: Unpack[EngineArgs]) -> None:
        _SIGNATURE.bind(self, model, **keywords)  # An unknown keyword raises the usual TypeError.
        self._runtime = ApiRuntime(model, EngineConfig.from_keywords(**keywords))
        self._driver = AsyncDriver(self._runtime)
        self._has_noted_raw_prompt = False

    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
    __init__.__doc__ = "\n".join(f"{name}: {option.help}" for name, option in ENGINE_OPTIONS.items())

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._runtime.context

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be a list of messages."""
        return self._runtime.input_processor.tokenizer.has_chat_template

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """Return the whole reply to a raw string, a list of token ids or a list of messages."""
        with closing(self.stream(prompt, **options)) as events:
            return next(event.reply for event in events if isinstance(event, Finished))

    def generate_many(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Reply]:
        """Return a reply to each prompt, in order. The policy decides how many share a sweep.

        An exception, even KeyboardInterrupt, carries them as `replies`, with None for each that is missing.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise UsageError("generate_many takes a list of prompts. For one, use generate.")
        prompts = list(prompts)
        call = CallOptions(options)
        replies: dict[int, Reply] = {}
        try:
            self._answer_all(prompts, call, replies)
        except BaseException as error:
            vars(error)["replies"] = [replies.get(index) for index in range(len(prompts))]
            if replies:
                error.add_note(f"{len(replies)} of the {len(prompts)} replies are in this error's `replies`.")
            raise
        return [replies[index] for index in range(len(prompts))]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Event, None, None]:
        """Yield the reply as it is generated, then one `Finished`. Leaving the loop cancels it."""
        call = CallOptions(options)
        return _events(self._runtime, self._new_sequence(call, prompt), call)

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """Do as `generate`, without blocking the event loop. Cancelling the task cancels the request."""
        async with aclosing(self._async_events(prompt, options, stream=False)) as events:
            finished = await anext(events)
        assert isinstance(finished, Finished)
        return finished.reply

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Event, None]:
        """Do as `stream`, for `async for`. Leaving the loop or cancelling the task cancels the request."""
        return self._async_events(prompt, options, stream=True)

    def close(self) -> None:
        """Give back memory, threads and files. A request still under way raises `UsageError`."""
        self._runtime.close()
        self._driver.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _async_events(self, prompt: Prompt, options: Options, *, stream: bool) -> AsyncGenerator[Event, None]:
        call = CallOptions(options)
        return self._driver.events(call, functools.partial(self._new_sequence, call, prompt), stream=stream)

    def _answer_all(self, prompts: list[Prompt], call: CallOptions, replies: dict[int, Reply]) -> None:
        for index, prompt in enumerate(prompts):  # Validate them all first, so that a bad one wastes no work.
            self._bulk_sequence(call, index, prompt)
        pending = enumerate(prompts)
        with closing(RequestQueue[int](self._runtime)) as queue:
            while len(replies) < len(prompts):
                while queue.has_room and (item := next(pending, None)):
                    index, prompt = item
                    sequence = self._bulk_sequence(call, index, prompt)
                    nbytes = plain_sequence_nbytes(len(sequence.prompt_ids)) + options_nbytes(call.params)
                    queue.add(QueuedRequest(index, [sequence], nbytes))
                done = queue.step()
                for request in done:
                    reply_events = ReplyEvents(call, self._runtime)
                    for _, event in request.events:
                        if isinstance(finished := reply_events.public(event), Finished):
                            replies[request.tag] = finished.reply
                if error := next((request.error for request in done if request.error), None):
                    raise unshared(error)

    def _new_sequence(self, call: CallOptions, prompt: Prompt, *, in_bulk: bool = False) -> Sequence:
        sequence = call.new_sequence(self._runtime, prompt, in_bulk=in_bulk)
        self._note_raw_prompt(prompt, sequence)
        return sequence

    def _note_raw_prompt(self, prompt: Prompt, sequence: Sequence) -> None:
        """Say once that a string is no chat, unless its control tokens show that the caller knows."""
        if self._has_noted_raw_prompt or not isinstance(prompt, str) or not self.has_chat_template:
            return
        after_bos = sequence.prompt_ids[1:]
        if self._runtime.input_processor.tokenizer.control_ids.isdisjoint(after_bos):
            self._has_noted_raw_prompt = True
            logger.warning(
                "A string is a raw prompt, which this chat model continues and may not answer. "
                'To ask it something, pass [{"role": "user", "content": "..."}].'
            )

    def _bulk_sequence(self, call: CallOptions, index: int, prompt: Prompt) -> Sequence:
        try:
            return self._new_sequence(call, prompt, in_bulk=True)
        except (UsageError, ModelError) as error:
            error.args = (f"Prompt {index}: {error}",)
            raise


def _events(runtime: Runtime, sequence: Sequence, call: CallOptions) -> Generator[Event, None, None]:
    reply_events = ReplyEvents(call, runtime)
    with closing(runtime.events(sequence)) as events:
        yield from filter(None, map(reply_events.public, events))
