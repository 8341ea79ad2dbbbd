"""Finds the best draft on this machine for `--draft auto`, or names one that is worth downloading.

Each step costs more than the one before, and sees fewer models: file sizes, the starts of headers, whole
headers with a prediction, and at last a tokenizer. The choice goes by estimates of the process and by the
rates that the model itself needed, so `offload plan` and a run make the same one.
"""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from offload.checkpoint.locate import undownloaded_draft
from offload.checkpoint.nearby import LocalModel, glance_at, name_words, nearby_models, own_words
from offload.errors import OffloadError
from offload.layers.model import ModelSpec
from offload.loader.bundle import MAX_VOCAB_PADDING, ModelBundle, OpenModel, with_draft
from offload.models.siblings import SIBLINGS, Sibling
from offload.ops.device import Tier
from offload.ops.linear import WeightKind, num_weights
from offload.planner.cost import CostModel, forecast
from offload.planner.draft import SAME_VOCAB_HIT_RATE, best_chain, forecast_draft, verify_times
from offload.planner.hardware import with_estimated_kinds
from offload.planner.search import untuned_plan
from offload.quant.formats import Q8_0

if TYPE_CHECKING:
    from offload.loader.planning import FittedModel, Host, PlannedModel
    from offload.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_MIN_SPEEDUP = 1.3  # N-grams alone gain some of this, and the acceptance rate is only assumed.
_MIN_DRAFT_WEIGHTS = 50_000_000  # in a model's layers. Smaller ones are test fixtures with a real tokenizer.
_MIN_DRAFT_WIDTH = 512
_MAX_DRAFT_SHARE = 0.5  # of the model's bytes
# These limit the models, and likewise the heads. Reading a GGUF header takes a few tenths of a second.
_MAX_OPENED = 24
_MAX_COMPARED = 6
_SEARCH_NBYTES_PER_WORD = 1500  # for a candidate's header and tokenizer, before the arena exists
_GATE_TOKENS = 8
# Drafts of about equal speed are ranked by what hints at their acceptance rate.
_SHARED_WORD_BONUS = 1.1  # for each word of the name, such as "Qwen3" or "Instruct"
_LOW_BITS_PENALTY = 0.8  # for under 4 bits a weight
_OTHER_TASK = re.compile("embed|rerank|guard|reward")


class Target(NamedTuple):
    """The model to draft for."""

    name: str | os.PathLike[str]
    bundle: ModelBundle  # with n-grams alone
    tokenizer: Callable[[], "Tokenizer | None"]  # None if it cannot be read, as before a download
    control_token: Callable[[int], bytes | None]  # its spelling, which may need no whole tokenizer


class Suggestion(NamedTuple):
    """A draft model that is not on this machine."""

    name: str
    speedup: float  # predicted


class _Candidate(NamedTuple):
    location: str | os.PathLike[str]
    fitted: "FittedModel"
    score: float


def with_best_draft(
    planned: "PlannedModel", target: Target, host_for: Callable[[ModelBundle], "Host"]
) -> "PlannedModel":
    """Plan again with a draft that is predicted to be faster, or else add a suggestion, if there is one.

    `host_for` prepares the machine for the draft. If that or the plan fails, the model goes without.
    """
    if planned.planner.config.draft != "auto" or not _may_gain(planned):
        return planned
    search = _Search(planned, target)
    if not (fitted := search.best()):
        return planned._replace(suggestion=search.suggestion())
    try:
        return replace(planned.planner, bundle=fitted.bundle, host=host_for(fitted.bundle)).plan(fitted)
    except OffloadError as error:
        logger.debug("%s cannot draft after all: %s", fitted.bundle.draft_title, error)
        return planned.planner.plan()  # The draft's kernels have taken some of the first plan's memory.


def describe_suggestion(name: str, speedup: float) -> str:
    return f"--draft {name} (a download) is predicted to make decoding {speedup:.1f} times as fast"


def _may_gain(planned: "PlannedModel") -> bool:
    """Return whether the smallest draft worth having would gain, and there is memory to look for one."""
    plan, hardware = planned.plan.reproducible, planned.hardware
    vocab_size = plan.spec.vocab_size
    free_nbytes = plan.request.budgets[Tier.CPU].free_nbytes - planned.planner.compiling_nbytes()
    if plan.request.policy.goal == "throughput" or free_nbytes < _SEARCH_NBYTES_PER_WORD * vocab_size:
        return False  # Many sequences in a sweep already use the time that a tree would.
    estimated = with_estimated_kinds(hardware, [WeightKind(Q8_0)])
    (curve,) = (estimated.gpu or estimated.cpu).matmuls.values()
    step_s = (_MIN_DRAFT_WEIGHTS + _MIN_DRAFT_WIDTH * vocab_size) * curve.at(1)
    costs = CostModel(plan, hardware, plan.place(0))
    verify_s = verify_times(costs, 1, plan.workload.prompt_tokens, _GATE_TOKENS - 1)
    best = best_chain(SAME_VOCAB_HIT_RATE, verify_s, step_s, step_s)
    return best.tokens_per_s * verify_s[0] >= _MIN_SPEEDUP


class _Search:
    def __init__(self, planned: "PlannedModel", target: Target) -> None:
        self._planner = replace(planned.planner, kernels=None)
        self._hardware = planned.hardware
        self._context = planned.plan.context
        self._target = target
        self._config = replace(planned.planner.config, compression=None)
        self._has_files = all(path.is_file() for path in target.bundle.spec.paths)  # A plan may lack them.
        self._words = own_words(target.name)
        self._present = self._planner.fit()  # with the model's own head, or with n-grams alone
        self._present_tokens_per_s = self._tokens_per_s(self._present)

    def best(self) -> "FittedModel | None":
        candidates: list[_Candidate] = []
        for group in self._heads_and_models():
            usable = filter(None, itertools.starmap(self._try, group[:_MAX_OPENED]))
            candidates += (each for each in itertools.islice(usable, _MAX_COMPARED) if each.score)
        candidates.sort(key=lambda each: -each.score)
        return next((each.fitted for each in candidates if self._has_same_tokenizer(each)), None)

    def suggestion(self) -> Suggestion | None:
        spec = self._target.bundle.spec
        if self._present.bundle.spec.draft_head:
            return None
        siblings = [each for each in SIBLINGS if abs(each.vocab_size - spec.vocab_size) <= MAX_VOCAB_PADDING]
        if not (sibling := next(filter(self._is_sibling, siblings), None)):
            return None
        with contextlib.suppress(OffloadError):
            _, speedup = self._fit(replace(self._target.bundle, method="model", draft=sibling.stand_in()))
            if speedup >= _MIN_SPEEDUP:
                return Suggestion(sibling.name, speedup)
        return None

    def _is_sibling(self, sibling: Sibling) -> bool:
        token_id, expected = sibling.landmark
        if (piece := self._target.control_token(token_id)) is not None:
            return piece == expected
        return bool((name_words(sibling.name) & self._words) - {"instruct"})

    def _heads_and_models(self) -> Iterator[list[tuple[str | os.PathLike[str], str]]]:
        """Yield the locations and titles of the heads, and then of the models, whose sizes suit the model."""
        spec = self._target.bundle.spec
        model_nbytes = sum(unit.weight_nbytes for unit in spec.units) + spec.slots.nbytes(len(spec.slots))
        room = sum(budget.free_nbytes for budget in self._present.request.budgets.values())
        heads: list[LocalModel] = []
        models: list[LocalModel] = []
        for model in sorted(nearby_models(self._target.name), key=lambda model: model.nbytes):
            if model.nbytes > min(model_nbytes, room):
                break
            with _passing_over(model.path):
                vocab_size, hidden_size, is_head = glance_at(model.path)
                if is_head and (vocab_size, hidden_size) == (spec.vocab_size, spec.hidden_size):
                    heads.append(model)
                elif not is_head and abs(vocab_size - spec.vocab_size) <= MAX_VOCAB_PADDING:
                    models.append(model)
        coming = None if self._has_files else undownloaded_draft(self._target.name)  # A run would fetch it.
        yield [(coming, coming)] if coming else [(head.path, head.title) for head in heads]
        small = ((m.path, m.title) for m in models if m.nbytes <= _MAX_DRAFT_SHARE * model_nbytes)
        yield [(path, title) for path, title in small if not any(map(_OTHER_TASK.search, name_words(title)))]

    def _try(self, location: str | os.PathLike[str], title: str) -> _Candidate | None:
        """Return None if it cannot draft at all. One that would not gain has a score of 0."""
        with _passing_over(location):
            bundle = with_draft(self._target.bundle, OpenModel(location, self._config, dry_run=True), title)
            if not bundle.draft or _num_layer_weights(bundle.draft) >= _MIN_DRAFT_WEIGHTS:
                fitted, speedup = self._fit(replace(bundle, is_found=True))
                score = speedup * self._preference(bundle) if speedup >= _MIN_SPEEDUP else 0
                return _Candidate(location, fitted, score)
        return None

    def _preference(self, bundle: ModelBundle) -> float:
        factor = _SHARED_WORD_BONUS ** len(name_words(bundle.draft_name) & self._words)
        units = bundle.draft.units if bundle.draft else set(bundle.spec.draft_units) - set(bundle.spec.units)
        if 2 * sum(unit.weight_nbytes for unit in units) < sum(num_weights(unit.linears) for unit in units):
            factor *= _LOW_BITS_PENALTY
        return factor

    def _fit(self, bundle: ModelBundle) -> tuple["FittedModel", float]:
        """Return the model with this draft, and its predicted speedup, which is 0 if it does not fit."""
        bundle = replace(bundle, fallback=self._present.bundle)
        fitted = replace(self._planner, bundle=bundle).fit()
        if fitted.bundle is not bundle:
            return fitted, 0
        # No prompt may be refused as too long because some other model happens to be on the machine.
        fitted = fitted._replace(request=replace(fitted.request, context=self._context))
        return fitted, self._tokens_per_s(fitted) / self._present_tokens_per_s

    def _tokens_per_s(self, fitted: "FittedModel") -> float:
        kinds, measured = fitted.bundle.weight_kinds, self._hardware
        hardware = with_estimated_kinds(measured, kinds)
        plan = untuned_plan(fitted.request)
        plain = forecast(plan, hardware, plan.workload)
        drafted = forecast_draft(plan, hardware, plain, fitted.draft)
        return drafted.tokens_per_s if drafted else plain.decode_tokens_per_s

    def _has_same_tokenizer(self, candidate: _Candidate) -> bool:
        from offload.tokenizer.vocabulary import same_vocabulary

        if not candidate.fitted.draft:
            return True  # A head is given the model's tokens, and may have no tokenizer.
        ours = self._target.tokenizer()
        with _passing_over(candidate.location):
            theirs = OpenModel(candidate.location, self._config, dry_run=True).tokenizer
            # Until the model is downloaded, its plan can go only by the vocabularies' sizes.
            return same_vocabulary(ours, theirs) if ours else not self._has_files
        return False


@contextlib.contextmanager
def _passing_over(location: str | os.PathLike[str]) -> Iterator[None]:
    """Ignore any error, since a file that nobody asked for must not stop a start."""
    try:
        yield
    except Exception as error:
        logger.debug("%s cannot draft: %s", location, error)


def _num_layer_weights(spec: ModelSpec) -> int:
    return sum(unit.num_active_weights for layer in spec.layers for unit in layer)
