"""From a caller's options to a sequence."""

from collections.abc import Iterable

from offload.engine.chooser import Chooser
from offload.engine.conventions import Conventions, Encoded
from offload.engine.gate import Gate, Stopping
from offload.engine.grammar import Grammar
from offload.engine.options import Extras, Options
from offload.engine.penalties import BAN, Ids, Penalties
from offload.engine.sampling import choose_sampling
from offload.engine.sequence import Sequence
from offload.text import Tokenizer


def new_sequence(
    conventions: Conventions, prompt: Encoded, context: int, options: Options, extras: Extras
) -> Sequence:
    """`options` have been `checked`."""
    prompt_ids, tools = prompt.transcript.token_ids.tolist(), options.get("tools") or ()
    strings = tuple(options.get("stop") or ())
    stop_ids = set(conventions.token_ids("stop_token_ids", options.get("stop_token_ids") or ()))
    stop_ids.update(_control_ids(conventions.tokenizer, strings))
    if extras.constraint or not options.get("ignore_eos"):  # nothing can follow a grammar's end
        stop_ids |= conventions.end_ids

    room = context - len(prompt_ids)
    max_tokens = min(options.get("max_tokens") or room, room)
    stopping = Stopping(
        max_tokens, frozenset(stop_ids), strings, options.get("stop_when"), options.get("min_tokens") or 0
    )
    detokenizer, parser = prompt.dialect.detokenizer(prompt_ids), prompt.dialect.parser(prompt_ids, tools)
    gate = Gate(stopping, detokenizer, parser, tuple(options.get("banned_strings") or ()))
    grammar = None
    if extras.constraint:
        assert conventions.grammars
        grammar = conventions.grammars.compile(prompt.dialect.grammar(extras.constraint, prompt_ids, tools))
    chooser = _new_chooser(conventions, prompt.transcript.token_ids, options, grammar)
    return Sequence(
        prompt.transcript, prompt.num_lasting, chooser, gate, extras, options.get("cache_prompt", True)
    )


def _new_chooser(
    conventions: Conventions, prompt_ids: Ids, options: Options, grammar: Grammar | None
) -> Chooser:
    defaults, tokenizer = conventions.sampling_defaults, conventions.tokenizer
    bias = options.get("logit_bias") or {}
    conventions.token_ids("logit_bias", bias)
    banned_ids = [token_id for token_id, amount in bias.items() if amount <= BAN]
    banned_ids += conventions.suppressed_ids
    banned_ids += _control_ids(tokenizer, options.get("banned_strings") or ())
    penalties = Penalties({**defaults, **options}, prompt_ids, conventions.num_embeddings, tokenizer.spelling)
    return Chooser(choose_sampling(defaults, options), len(prompt_ids), penalties, banned_ids, grammar)


def _control_ids(tokenizer: Tokenizer, strings: Iterable[str]) -> list[int]:
    """A control token has no text, so a string that spells one could never match otherwise."""
    return [each for each in map(tokenizer.control_id, strings) if each is not None]
