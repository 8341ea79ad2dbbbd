"""How a model is prompted, sampled and ended."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from offload.checkpoint import Checkpoint
from offload.engine.grammar import Grammars
from offload.engine.options import Options, as_list
from offload.engine.sampling import model_defaults
from offload.errors import TooLong, UsageError
from offload.inputs import is_integer
from offload.text import Tokenizer, check_length
from offload.text.adoption import Transcript, adopt
from offload.text.replies import Dialect

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Encoded(NamedTuple):
    transcript: Transcript
    dialect: Dialect  # of the reply
    num_lasting: int  # of its tokens, that the next prompt of the conversation will also start with


@dataclass(frozen=True)
class Conventions:
    tokenizer: Tokenizer
    dialect: Dialect  # of replies to a chat
    grammars: Grammars | None
    num_embeddings: int
    end_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    suppressed_ids: frozenset[int]

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, tokenizer: Tokenizer, num_embeddings: int, *, with_grammars: bool
    ) -> Self:
        stated = (config.get("eos_token_id") for config in (checkpoint.config, checkpoint.generation_config))
        listed = (each for ids in stated for each in (ids if isinstance(ids, list) else [ids]))
        end_ids = tokenizer.end_ids.union(
            each for each in listed if type(each) is int and 0 <= each < num_embeddings
        )
        defaults = model_defaults(checkpoint.generation_config, checkpoint.config)
        grammars = Grammars(tokenizer, end_ids) if with_grammars else None
        suppressed_ids = _suppressed_ids(checkpoint, num_embeddings)
        return cls(
            tokenizer, Dialect.of(tokenizer), grammars, num_embeddings, end_ids, defaults, suppressed_ids
        )

    def encode(self, prompt: Prompt, context: int, options: Options, known: Iterable[Transcript]) -> Encoded:
        """Text that was generated in one of the `known` transcripts keeps the ids that it had there."""
        if isinstance(prompt, Mapping | bytes):
            raise UsageError("A prompt is a string, a list of token ids or a list of messages.")
        dialect, num_suffix, meaning = Dialect.raw(self.tokenizer), 0, None
        items: list[Any] = [] if isinstance(prompt, str) else as_list("The prompt", prompt)
        if items and isinstance(items[0], Mapping):
            tools, variables = options.get("tools") or (), options.get("chat_template_kwargs") or {}
            items, num_suffix = self.tokenizer.encode_chat(
                items, max_tokens=context, tools=tools, variables=variables
            )
            dialect, meaning = self.dialect, functools.partial(self.dialect.meaning, tools=tools)
        elif any(options.get(name) for name in ("tools", "chat_template_kwargs")):
            raise UsageError("tools and chat_template_kwargs need a prompt that is a list of messages.")
        elif isinstance(prompt, str):
            items = self.tokenizer.encode(prompt, max_tokens=context)
        else:
            known = ()
        _check_room(len(items), context)
        token_ids = self.token_ids("The prompt", items)
        transcript = adopt(token_ids, known, self.tokenizer, self.end_ids, meaning)
        if len(transcript.token_ids) >= context:
            transcript = Transcript.of(token_ids)
        return Encoded(transcript, dialect, max(len(transcript.token_ids) - num_suffix, 0))

    def token_ids(self, what: str, items: Iterable[Any]) -> list[int]:
        for item in (items := list(items)):
            if not is_integer(item) or not 0 <= item < self.num_embeddings:
                raise UsageError(
                    f"{what} holds {item!r:.60}, but token ids run from 0 to {self.num_embeddings - 1}."
                )
        return [int(item) for item in items]


def _suppressed_ids(checkpoint: Checkpoint, num_embeddings: int) -> frozenset[int]:
    """Those that the model's makers keep out of replies, such as the marks around an image."""
    in_gguf = checkpoint.config.get("tokenizer.ggml.suppress_tokens")
    stated = checkpoint.generation_config.get("suppress_tokens", in_gguf)
    listed = stated if isinstance(stated, list | np.ndarray) else ()
    return frozenset(int(each) for each in listed if is_integer(each) and 0 <= each < num_embeddings)


def _check_room(num_tokens: int, context: int) -> None:
    if not num_tokens:
        raise UsageError("The prompt is empty. Give the model at least one token to continue.")
    check_length(num_tokens, context)
    if num_tokens == context:
        raise TooLong(
            f"The prompt's {num_tokens} tokens fill the context of {context} and leave no room for a "
            "reply. Shorten it, or raise --context."
        )
