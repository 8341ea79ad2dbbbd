"""Turns a prompt and its sampling parameters into a `Sequence`, by the model's own conventions."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple, Self

import numpy as np

from offload.checkpoint.locate import Checkpoint
from offload.engine.sampling.defaults import model_sampling_defaults
from offload.engine.sampling.grammar import Grammar, GrammarCompiler
from offload.engine.sampling.penalties import BAN_BIAS, Ids, Penalties
from offload.engine.sampling.sampler import Sampler, make_sampler_chain
from offload.engine.sampling.stopping import StopChecker, StopConditions
from offload.engine.sampling.think_budget import ThinkBudget
from offload.engine.sequence import Sequence
from offload.errors import PromptTooLongError, UsageError
from offload.inputs import is_integer
from offload.parsers.dialect import Dialect
from offload.sampling_params import DEFAULTS, InternalParams, SamplingParams, as_list
from offload.sizes import KIB
from offload.tokenizer.token_reuse import Transcript, common_prefix_len, reuse_generated_ids
from offload.tokenizer.tokenizer import Tokenizer, check_length

Prompt = str | SequenceOf[int] | SequenceOf[Mapping[str, Any]]

# These estimate the heap that a sequence holds, in CPython's objects.
TOKEN_NBYTES = 64
_SEQUENCE_NBYTES = 16 * KIB

_OTHER_QUESTION = {"role": "user", "content": "~"}  # Few real ones start like this.


class EncodedPrompt(NamedTuple):
    transcript: Transcript
    dialect: Dialect  # how to parse the reply
    num_history_tokens: int  # leading tokens that the conversation's next prompt will repeat
    anchors: tuple[int, ...] = ()  # as in `Sequence`


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    dialect: Dialect  # how to parse replies to a chat
    grammars: GrammarCompiler | None
    num_embeddings: int
    end_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    suppressed_ids: frozenset[int]
    end_strings: tuple[str, ...]  # These end a reply as `end_ids` do.
    chat_end_strings: tuple[str, ...]  # These end only replies to a chat, since raw text may hold any markup.

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, tokenizer: Tokenizer, num_embeddings: int, *, with_grammars: bool
    ) -> Self:
        end_ids = tokenizer.end_ids.union(_eos_ids(checkpoint, num_embeddings))
        dialect = Dialect.detect(tokenizer)
        end_strings = _stop_strings(checkpoint)
        marker = tokenizer.end_of_turn(end_ids)  # A fine-tune often keeps its base model's configs.
        # Some templates of gpt-oss end a turn with the marker that also ends its reasoning.
        turn_ends = [marker] if marker and marker not in dialect.marker_ids else []
        # An added token may have no text to match, so it is matched by its id.
        tokens = {text: i for text in end_strings + turn_ends if (i := tokenizer.token_id(text)) is not None}
        end_ids = end_ids.union(_valid_ids(tokens.values(), num_embeddings))
        return cls(
            tokenizer=tokenizer,
            sampling_defaults=model_sampling_defaults(
                checkpoint.generation_config, checkpoint.config, tokenizer.own_template
            ),
            grammars=GrammarCompiler(tokenizer, end_ids) if with_grammars else None,
            dialect=dialect,
            num_embeddings=num_embeddings,
            end_ids=end_ids,
            suppressed_ids=_suppressed_ids(checkpoint, num_embeddings, end_ids),
            end_strings=tuple(text for text in end_strings if text not in tokens),
            chat_end_strings=tuple(text for text in turn_ends if text not in tokens),
        )

    def encode(
        self,
        prompt: Prompt,
        context: int,
        params: SamplingParams,
        known: Iterable[Transcript],
        add_bos: bool = True,
    ) -> EncodedPrompt:
        """Tokenize a prompt. Text that the model generated in a `known` transcript keeps its token ids."""
        if isinstance(prompt, Mapping | bytes):
            raise UsageError("A prompt is a string, a list of token ids or a list of messages.")
        dialect = Dialect.raw(self.tokenizer)
        num_suffix = 0  # tokens that the chat template adds to open the reply
        meaning = None
        chat: list[Any] = []
        items: list[Any] = [] if isinstance(prompt, str) else as_list("The prompt", prompt)
        if items and isinstance(items[0], Mapping):
            chat = items
            params = self.with_think_as_variables(params)
            tools = params.get("tools") or ()
            items, num_suffix = self.tokenizer.encode_chat(
                items, max_tokens=context, tools=tools, variables=params.get("chat_template_kwargs") or {}
            )
            dialect = self.dialect
            meaning = functools.partial(self.dialect.canonical_message, tools=tools)
        elif params.get("tools") or params.get("chat_template_kwargs"):
            raise UsageError("tools and chat_template_kwargs need a prompt that is a list of messages.")
        elif names := [name for name in ("think", "think_budget") if params.get(name) is not None]:
            raise UsageError(
                f"{names[0]} needs a prompt that is a list of messages. Raw text has no reasoning."
            )
        elif isinstance(prompt, str):
            items = self.tokenizer.encode(prompt, max_tokens=context, add_bos=add_bos)
        else:
            known = ()  # The caller's own token ids are never replaced.
        _check_prompt_length(len(items), context)
        token_ids = self.token_ids("The prompt", items)
        transcript = reuse_generated_ids(token_ids, known, self.tokenizer, self.end_ids, meaning)
        if len(transcript.token_ids) >= context:  # The generated ids can be more than the usual ones.
            transcript = Transcript.from_ids(token_ids)
        num_history = max(len(transcript.token_ids) - num_suffix, 0)
        last = len(transcript.token_ids) - 1  # A prompt's last token always runs.
        anchors = tuple(min(each, last) for each in self._anchors(chat, params, transcript, num_history))
        return EncodedPrompt(transcript, dialect, num_history, anchors)

    def with_think_as_variables(self, params: SamplingParams) -> SamplingParams:
        think = params.get("think")
        template = self.tokenizer.chat_template
        if think is None or not template:
            return params
        from offload.engine.reasoning import with_think  # A model with no template does not import Jinja.

        variables = with_think(params.get("chat_template_kwargs") or {}, think, template, self.dialect)
        return params | SamplingParams(chat_template_kwargs=variables)

    def _anchors(
        self, chat: list[Any], params: SamplingParams, transcript: Transcript, num_history: int
    ) -> Iterator[int]:
        """Yield the end of the system prompt, which subagents share, and that of a task for an agent.

        Once the user speaks again, many templates drop the reasoning of all the steps since the task.
        """
        tools = params.get("tools") or ()
        variables = params.get("chat_template_kwargs") or {}
        token_ids = transcript.token_ids

        def num_shared(other: list[Any]) -> int:
            try:
                ids, num_suffix = self.tokenizer.encode_chat(
                    other, max_tokens=2 * len(token_ids), tools=tools, variables=variables
                )
            except UsageError:  # It is too long, or ends with something that only a history may hold.
                return 0
            return common_prefix_len(token_ids, Transcript.from_ids(ids[: len(ids) - num_suffix]).token_ids)

        opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), chat))
        if tools or opening:
            yield num_shared([*opening, _OTHER_QUESTION])
        questions = [i for i, message in enumerate(chat) if message["role"] == "user"]
        if tools and questions:
            steps = chat[questions[-1] + 1 :]
            if all(message["role"] != "assistant" for message in steps):
                yield num_history
            elif not transcript.replies:  # Otherwise the request that brought the task has cached it.
                yield num_shared(chat[: questions[-1] + 1])

    def token_ids(self, what: str, items: Iterable[Any]) -> list[int]:
        items = list(items)
        for item in items:
            if not is_integer(item) or not 0 <= item < self.num_embeddings:
                raise UsageError(
                    f"{what} holds {item!r:.60}, but token ids run from 0 to {self.num_embeddings - 1}."
                )
        return [int(item) for item in items]

    def new_sequence(
        self, prompt: EncodedPrompt, context: int, given: SamplingParams, extras: InternalParams
    ) -> Sequence:
        """Build a sequence from parameters that have already been validated."""
        params: dict[str, Any] = {**DEFAULTS, **self.sampling_defaults, **given}
        params["tools"] = (*params["tools"], *extras.unlisted_tools)
        params["stop"] = tuple(given.get("stop") or ())
        if not (extras.constraint or params["ignore_eos"]):  # A Modelfile's stop strings act as end tokens.
            params["stop"] += tuple(self.sampling_defaults.get("stop", ()))
        prompt_ids = prompt.transcript.token_ids.tolist()
        stop_ids = set(self.token_ids("stop_token_ids", params["stop_token_ids"]))
        # The dialect's own markers also occur in reasoning and in calls, which a stop string never cuts.
        stop_ids.update(set(self._control_ids(params["stop"])) - set(prompt.dialect.marker_ids.values()))
        if extras.constraint or not params["ignore_eos"]:  # Nothing can follow a grammar's end.
            stop_ids |= self.end_ids
        if not (extras.constraint or params["ignore_eos"]):
            params["stop"] = (*params["stop"], *self.end_strings)
            if prompt.dialect is self.dialect:
                params["stop"] += self.chat_end_strings

        room = context - len(prompt_ids)
        max_tokens = min(params["max_tokens"] or room, room)
        stopping = StopConditions(
            max_tokens, frozenset(stop_ids), tuple(params["stop"]), params["stop_when"], params["min_tokens"]
        )
        grammar = None
        if extras.constraint:
            assert self.grammars
            grammar = self.grammars.compile_constraint(
                prompt.dialect, extras.constraint, prompt_ids, params["tools"]
            )
            stopping = replace(stopping, is_cut_short=grammar.is_cut_short)
            if not extras.constraint.callable_tools:  # The prompt still lists them, so it stays cached.
                params["tools"] = ()
        detokenizer = prompt.dialect.detokenizer(prompt_ids, skip_special_tokens=extras.skip_special_tokens)
        parser = prompt.dialect.parser(prompt_ids, params["tools"], stream_calls=extras.stream_calls)
        stop_checker = StopChecker(stopping, detokenizer, parser, tuple(params["banned_strings"]))
        sampler = self._new_sampler(prompt.transcript.token_ids, given, extras, grammar)
        if params["think_budget"] is not None and prompt.dialect.has_reasoning:
            budget = ThinkBudget(
                params["think_budget"], prompt.dialect, prompt.transcript.token_ids, params["tools"]
            )
            sampler = replace(sampler, think_budget=budget)
        cache_prompt = params["cache_prompt"]
        return Sequence(
            prompt.transcript,
            prompt.num_history_tokens,
            sampler,
            stop_checker,
            extras,
            cache_prompt,
            anchors=prompt.anchors,
        )

    def _new_sampler(
        self, prompt_ids: Ids, given: SamplingParams, extras: InternalParams, grammar: Grammar | None
    ) -> Sampler:
        params: dict[str, Any] = {**DEFAULTS, **self.sampling_defaults, **given}
        self.token_ids("logit_bias", params["logit_bias"])
        banned_ids = [token_id for token_id, bias in params["logit_bias"].items() if bias <= BAN_BIAS]
        banned_ids += self.suppressed_ids
        banned_ids += self._control_ids(params["banned_strings"])
        penalties = Penalties(params, prompt_ids, self.num_embeddings, self.tokenizer.token_to_piece)
        chain = make_sampler_chain(self.sampling_defaults, given, extras.filter_order)
        return Sampler(chain, len(prompt_ids), penalties, banned_ids, grammar)

    def _control_ids(self, strings: Iterable[str]) -> list[int]:
        """Return the control tokens that these strings spell. They have no text, so only ids can match."""
        return [token_id for token_id in map(self.tokenizer.control_id, strings) if token_id is not None]


def plain_sequence_nbytes(num_tokens: int) -> int:
    """Return the size of a sequence that has no grammar, stop strings or logprobs."""
    return _SEQUENCE_NBYTES + TOKEN_NBYTES * num_tokens


def _eos_ids(checkpoint: Checkpoint, num_embeddings: int) -> Iterator[int]:
    for config in (checkpoint.config, checkpoint.generation_config):
        stated = config.get("eos_token_id")
        yield from _valid_ids(stated if isinstance(stated, list) else [stated], num_embeddings)


def _stop_strings(checkpoint: Checkpoint) -> list[str]:
    stated = checkpoint.generation_config.get("stop_strings")
    return [
        text for text in (stated if isinstance(stated, list) else [stated]) if text and isinstance(text, str)
    ]


def _suppressed_ids(checkpoint: Checkpoint, num_embeddings: int, end_ids: frozenset[int]) -> frozenset[int]:
    """Return the tokens that the model's makers keep out of replies, such as the marks around an image."""
    in_gguf = checkpoint.config.get("tokenizer.ggml.suppress_tokens")
    stated = checkpoint.generation_config.get("suppress_tokens", in_gguf)
    items = list(stated) if isinstance(stated, list | np.ndarray) else []
    if isinstance(words := checkpoint.generation_config.get("bad_words_ids"), list):
        singles = (word[0] for word in words if isinstance(word, list) and len(word) == 1)
        items += set(_valid_ids(singles, num_embeddings)) - end_ids  # as in transformers
    return frozenset(_valid_ids(items, num_embeddings))


def _valid_ids(items: Iterable[Any], num_embeddings: int) -> list[int]:
    return [int(item) for item in items if is_integer(item) and 0 <= item < num_embeddings]


def _check_prompt_length(num_tokens: int, context: int) -> None:
    if not num_tokens:
        raise UsageError("The prompt is empty. Give the model at least one token to continue.")
    check_length(num_tokens, context)
    if num_tokens == context:
        raise PromptTooLongError(
            f"The prompt's {num_tokens} tokens fill the context of {context} and leave no room for a "
            "reply. Shorten it, or raise --context.",
            num_tokens=num_tokens,
            context=context,
        )
