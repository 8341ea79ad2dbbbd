"""From a caller's arguments to a sequence."""

from collections.abc import Mapping
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass
from typing import Any

from offload.checkpoint import Checkpoint
from offload.engine.gate import Gate, Stopping
from offload.engine.options import Options, as_list, checked
from offload.engine.sampling import choose_sampling, model_defaults
from offload.engine.sequence import Sequence
from offload.errors import UsageError
from offload.inputs import is_integer
from offload.text import Tokenizer, check_length

Prompt = str | SequenceOf[int] | SequenceOf[Mapping[str, Any]]


@dataclass(frozen=True)
class Conventions:
    """How a model is prompted, sampled and ended."""

    tokenizer: Tokenizer
    num_embeddings: int
    end_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Tokenizer, num_embeddings: int) -> "Conventions":
        end_ids = set(tokenizer.end_ids)
        for config in (checkpoint.config, checkpoint.generation_config):
            stated = config.get("eos_token_id")
            end_ids.update(
                each for each in (stated if isinstance(stated, list) else [stated]) if type(each) is int
            )
        defaults = model_defaults(checkpoint.generation_config, checkpoint.config)
        return cls(tokenizer, num_embeddings, frozenset(end_ids), defaults)

    def new_sequence(self, prompt: Prompt, context: int, options: Options) -> Sequence:
        options = checked(options)
        strings = tuple(options.get("stop") or ())
        stop_ids = set(self._token_ids("stop_token_ids", list(options.get("stop_token_ids") or ())))
        # A control token has no text, so a stop string that spells one could never match otherwise.
        stop_ids.update(each for each in map(self.tokenizer.control_id, strings) if each is not None)
        if not options.get("ignore_eos"):
            stop_ids |= self.end_ids

        prompt_ids = self._encode(prompt, context)
        room = context - len(prompt_ids)
        max_tokens = min(options.get("max_tokens") or room, room)
        stopping = Stopping(max_tokens, frozenset(stop_ids), strings, options.get("stop_when"))
        gate = Gate(stopping, self.tokenizer.detokenizer(prompt_ids))
        return Sequence(prompt_ids, choose_sampling(self.sampling_defaults, options), gate)

    def _encode(self, prompt: Prompt, context: int) -> list[int]:
        if isinstance(prompt, str):
            items: list[Any] = self.tokenizer.encode(prompt, max_tokens=context)
        elif isinstance(prompt, Mapping | bytes):
            raise UsageError("A prompt is a string, a list of token ids or a list of messages.")
        elif (items := as_list("The prompt", prompt)) and isinstance(items[0], Mapping):
            items = self.tokenizer.encode_chat(items, max_tokens=context)
        if not items:
            raise UsageError("The prompt is empty. Give the model at least one token to continue.")
        check_length(len(items), context)
        if len(items) == context:
            raise UsageError(
                f"The prompt's {len(items)} tokens fill the context of {context} and leave no room for a "
                "reply. Shorten it, or raise --context."
            )
        return self._token_ids("The prompt", items)

    def _token_ids(self, what: str, items: list[Any]) -> list[int]:
        for item in items:
            if not is_integer(item) or not 0 <= item < self.num_embeddings:
                raise UsageError(
                    f"{what} holds {item!r:.60}, but token ids run from 0 to {self.num_embeddings - 1}."
                )
        return [int(item) for item in items]
