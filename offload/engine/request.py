"""From a caller's options to a sequence."""

from offload.engine.chooser import Chooser
from offload.engine.conventions import Conventions, Encoded
from offload.engine.gate import Gate, Stopping
from offload.engine.options import Extras, Options
from offload.engine.sampling import choose_sampling
from offload.engine.sequence import Sequence


def new_sequence(
    conventions: Conventions, prompt: Encoded, context: int, options: Options, extras: Extras
) -> Sequence:
    """`options` have been `checked`."""
    prompt_ids, tools = prompt.transcript.token_ids.tolist(), options.get("tools") or ()
    strings = tuple(options.get("stop") or ())
    stop_ids = set(conventions.token_ids("stop_token_ids", options.get("stop_token_ids") or ()))
    # A control token has no text, so a stop string that spells one could never match otherwise.
    stop_ids.update(each for each in map(conventions.tokenizer.control_id, strings) if each is not None)
    if not options.get("ignore_eos"):
        stop_ids |= conventions.end_ids

    room = context - len(prompt_ids)
    max_tokens = min(options.get("max_tokens") or room, room)
    stopping = Stopping(max_tokens, frozenset(stop_ids), strings, options.get("stop_when"))
    gate = Gate(stopping, prompt.dialect.detokenizer(prompt_ids), prompt.dialect.parser(prompt_ids, tools))
    grammar = None
    if extras.constraint:
        assert conventions.grammars
        grammar = conventions.grammars.compile(prompt.dialect.grammar(extras.constraint, prompt_ids, tools))
    chooser = Chooser(choose_sampling(conventions.sampling_defaults, options), prompt_ids, grammar)
    return Sequence(
        prompt.transcript, prompt.num_lasting, chooser, gate, extras, options.get("cache_prompt", True)
    )
