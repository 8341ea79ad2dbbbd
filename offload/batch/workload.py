"""Fitting a policy to a job, from a sample of its lines."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, Self

from offload.batch.defaults import Defaults
from offload.batch.lines import REQUEST_NBYTES, Line
from offload.engine.conventions import Conventions
from offload.engine.prefixes import MIN_SHARED_TOKENS
from offload.plan import Policy
from offload.protocol.memory import scores_nbytes, sequence_nbytes
from offload.text.adoption import Transcript, num_shared

_USUAL_REPLY_TOKENS = 256  # most end long before a larger limit
_MOST_TOKENS = 1 << 15  # that are tokenized before there is a plan with room for that


class _Sampled(NamedTuple):
    prompt: Transcript
    reply_tokens: int  # likely
    nbytes: int


class Average(NamedTuple):
    """Of a job's lines."""

    num_sequences: float
    prompt_tokens: float  # of a sequence
    shared_tokens: int  # of those, that all start with
    reply_tokens: float
    nbytes: float  # that a sequence holds on the heap

    @classmethod
    def of(cls, sample: list[Line], defaults: Defaults, conventions: Conventions, context: int) -> Self:
        context, found, num_lines = min(context, _MOST_TOKENS), list[_Sampled](), 0
        for line in sample:
            with contextlib.suppress(Exception):  # it gets its error record in its turn
                found += list(_sequences(line, defaults, conventions, context))
                num_lines += 1
        if not found:  # most likely, all are too long
            return cls(1, context, 0, 1, 0)
        prompts = [each.prompt.token_ids for each in found]
        shared = min((num_shared(prompts[0], each) for each in prompts[1:]), default=0)
        return cls(
            len(found) / num_lines, fmean(map(len, prompts)), shared * (shared >= MIN_SHARED_TOKENS),
            fmean(each.reply_tokens for each in found), fmean(each.nbytes for each in found),
        )  # fmt: skip

    @property
    def line_tokens(self) -> float:
        return self.num_sequences * (self.prompt_tokens + self.reply_tokens)

    def fitted(self, policy: Policy, num_lines: int) -> Policy:
        """What the policy says stands."""
        count = math.ceil(num_lines * self.num_sequences)
        own_tokens = math.ceil(self.prompt_tokens - self.shared_tokens * (1 - 1 / count))
        policy = policy.with_workload(
            None, policy.prompt_tokens or own_tokens, policy.max_tokens or math.ceil(self.reply_tokens)
        )
        return replace(policy, num_requests=count, sequence_nbytes=math.ceil(self.nbytes))


def _sequences(line: Line, defaults: Defaults, conventions: Conventions, context: int) -> Iterator[_Sampled]:
    request = defaults.request(line, conventions.end_ids, conventions.tokenizer.has_chat_template)
    options, count = request.options, request.count * len(request.prompts)
    usual = context if options.get("ignore_eos") else max(_USUAL_REPLY_TOKENS, options.get("min_tokens") or 0)
    for prompt in request.prompts:
        transcript = conventions.encode(prompt, context, options, ()).transcript
        length = min(usual, options.get("max_tokens") or context, context - len(transcript.token_ids))
        nbytes = sequence_nbytes(request, len(transcript.token_ids)) + scores_nbytes(request, context)
        nbytes = min(nbytes + len(line.body) // count, REQUEST_NBYTES // count)
        yield from [_Sampled(transcript, length, nbytes)] * request.count
