"""Turns a prompt and its sampling options into a `Sequence`, by the model's own conventions."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from offload.checkpoint.local import Checkpoint
from offload.engine.sampling.grammar import Grammar, GrammarCompiler
from offload.engine.sampling.penalties import BAN_BIAS, Ids, Penalties
from offload.engine.sampling.sampler import Sampler, make_sampler_chain, model_sampling_defaults
from offload.engine.sampling.stopping import StopChecker, StopConditions
from offload.engine.sequence import Sequence
from offload.errors import PromptTooLongError, UsageError
from offload.inputs import is_integer
from offload.parsers.dialect import Dialect
from offload.sampling_params import InternalParams, SamplingParams, as_list
from offload.tokenizer.token_reuse import Transcript, reuse_generated_ids
from offload.tokenizer.tokenizer import Tokenizer, check_length

Prompt = str | SequenceOf[int] | SequenceOf[Mapping[str, Any]]


class EncodedPrompt(NamedTuple):
    transcript: Transcript
    dialect: Dialect  # how to parse the reply
    num_history_tokens: int  # leading tokens that the conversation's next prompt will repeat


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    dialect: Dialect  # how to parse replies to a chat
    grammars: GrammarCompiler | None
    num_embeddings: int
    end_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    suppressed_ids: frozenset[int]

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, tokenizer: Tokenizer, num_embeddings: int, *, with_grammars: bool
    ) -> Self:
        end_ids = tokenizer.end_ids.union(_eos_ids(checkpoint, num_embeddings))
        return cls(
            tokenizer=tokenizer,
            sampling_defaults=model_sampling_defaults(checkpoint.generation_config, checkpoint.config),
            grammars=GrammarCompiler(tokenizer, end_ids) if with_grammars else None,
            dialect=Dialect.detect(tokenizer),
            num_embeddings=num_embeddings,
            end_ids=end_ids,
            suppressed_ids=_suppressed_ids(checkpoint, num_embeddings),
        )

    def encode(
        self, prompt: Prompt, context: int, options: SamplingParams, known: Iterable[Transcript]
    ) -> EncodedPrompt:
        """Tokenize a prompt. Text that the model generated in a `known` transcript keeps its token ids."""
        if isinstance(prompt, Mapping | bytes):
            raise UsageError("A prompt is a string, a list of token ids or a list of messages.")
        dialect = Dialect.raw(self.tokenizer)
        num_suffix = 0  # tokens that the chat template adds to open the reply
        meaning = None
        items: list[Any] = [] if isinstance(prompt, str) else as_list("The prompt", prompt)
        if items and isinstance(items[0], Mapping):
            tools = options.get("tools") or ()
            items, num_suffix = self.tokenizer.encode_chat(
                items, max_tokens=context, tools=tools, variables=options.get("chat_template_kwargs") or {}
            )
            dialect = self.dialect
            meaning = functools.partial(self.dialect.canonical_message, tools=tools)
        elif options.get("tools") or options.get("chat_template_kwargs"):
            raise UsageError("tools and chat_template_kwargs need a prompt that is a list of messages.")
        elif isinstance(prompt, str):
            items = self.tokenizer.encode(prompt, max_tokens=context)
        else:
            known = ()  # The caller's own token ids are never replaced.
        _check_prompt_length(len(items), context)
        token_ids = self.token_ids("The prompt", items)
        transcript = reuse_generated_ids(token_ids, known, self.tokenizer, self.end_ids, meaning)
        if len(transcript.token_ids) >= context:  # The generated ids can be more than the usual ones.
            transcript = Transcript.from_ids(token_ids)
        return EncodedPrompt(transcript, dialect, max(len(transcript.token_ids) - num_suffix, 0))

    def token_ids(self, what: str, items: Iterable[Any]) -> list[int]:
        items = list(items)
        for item in items:
            if not is_integer(item) or not 0 <= item < self.num_embeddings:
                raise UsageError(
                    f"{what} holds {item!r:.60}, but token ids run from 0 to {self.num_embeddings - 1}."
                )
        return [int(item) for item in items]


def new_sequence(
    input_processor: InputProcessor,
    prompt: EncodedPrompt,
    context: int,
    options: SamplingParams,
    extras: InternalParams,
) -> Sequence:
    """Build a sequence from options that have already been validated."""
    prompt_ids = prompt.transcript.token_ids.tolist()
    tools = options.get("tools") or ()
    stop_strings = tuple(options.get("stop") or ())
    stop_ids = set(input_processor.token_ids("stop_token_ids", options.get("stop_token_ids") or ()))
    stop_ids.update(_control_ids(input_processor.tokenizer, stop_strings))
    if extras.constraint or not options.get("ignore_eos"):  # Nothing can follow a grammar's end.
        stop_ids |= input_processor.end_ids

    room = context - len(prompt_ids)
    max_tokens = min(options.get("max_tokens") or room, room)
    stopping = StopConditions(
        max_tokens,
        frozenset(stop_ids),
        stop_strings,
        options.get("stop_when"),
        options.get("min_tokens") or 0,
    )
    detokenizer = prompt.dialect.detokenizer(prompt_ids)
    parser = prompt.dialect.parser(prompt_ids, tools)
    stop_checker = StopChecker(stopping, detokenizer, parser, tuple(options.get("banned_strings") or ()))
    grammar = None
    if extras.constraint:
        assert input_processor.grammars
        source = prompt.dialect.grammar(extras.constraint, prompt_ids, tools)
        grammar = input_processor.grammars.compile(source)
    sampler = _new_sampler(input_processor, prompt.transcript.token_ids, options, grammar)
    cache_prompt = options.get("cache_prompt", True)
    return Sequence(prompt.transcript, prompt.num_history_tokens, sampler, stop_checker, extras, cache_prompt)


def _new_sampler(
    input_processor: InputProcessor, prompt_ids: Ids, options: SamplingParams, grammar: Grammar | None
) -> Sampler:
    defaults = input_processor.sampling_defaults
    tokenizer = input_processor.tokenizer
    bias = options.get("logit_bias") or {}
    input_processor.token_ids("logit_bias", bias)
    banned_ids = [token_id for token_id, amount in bias.items() if amount <= BAN_BIAS]
    banned_ids += input_processor.suppressed_ids
    banned_ids += _control_ids(tokenizer, options.get("banned_strings") or ())
    penalties = Penalties(
        {**defaults, **options}, prompt_ids, input_processor.num_embeddings, tokenizer.token_to_piece
    )
    return Sampler(make_sampler_chain(defaults, options), len(prompt_ids), penalties, banned_ids, grammar)


def _control_ids(tokenizer: Tokenizer, strings: Iterable[str]) -> list[int]:
    """Return the control tokens that these strings spell. They have no text, so only their ids can match."""
    return [token_id for token_id in map(tokenizer.control_id, strings) if token_id is not None]


def _eos_ids(checkpoint: Checkpoint, num_embeddings: int) -> Iterator[int]:
    for config in (checkpoint.config, checkpoint.generation_config):
        stated = config.get("eos_token_id")
        listed = stated if isinstance(stated, list) else [stated]
        yield from (t for t in listed if type(t) is int and 0 <= t < num_embeddings)


def _suppressed_ids(checkpoint: Checkpoint, num_embeddings: int) -> frozenset[int]:
    """Return the tokens that the model's makers keep out of replies, such as the marks around an image."""
    in_gguf = checkpoint.config.get("tokenizer.ggml.suppress_tokens")
    stated = checkpoint.generation_config.get("suppress_tokens", in_gguf)
    listed = stated if isinstance(stated, list | np.ndarray) else ()
    return frozenset(int(t) for t in listed if is_integer(t) and 0 <= t < num_embeddings)


def _check_prompt_length(num_tokens: int, context: int) -> None:
    if not num_tokens:
        raise UsageError("The prompt is empty. Give the model at least one token to continue.")
    check_length(num_tokens, context)
    if num_tokens == context:
        raise PromptTooLongError(
            f"The prompt's {num_tokens} tokens fill the context of {context} and leave no room for a "
            "reply. Shorten it, or raise --context."
        )
