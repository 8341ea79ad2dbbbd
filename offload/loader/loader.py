"""Loads a model: from its name and a config to an engine that is ready to run."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from offload.config import EngineConfig
from offload.engine.engine import Engine
from offload.engine.input_processor import InputProcessor
from offload.engine.prompt_cache.cache import WORKING_NBYTES, PromptCache
from offload.engine.prompt_cache.files import PromptFiles
from offload.layers.model import ModelSpec
from offload.loader.drafts import DraftSetup, check_draft, open_draft_setup
from offload.loader.identity import state_identity
from offload.loader.launch import launch
from offload.loader.packing import open_compressed
from offload.planner.plan import Plan
from offload.planner.policy import Policy
from offload.tokenizer.loading import load_tokenizer
from offload.trace import Trace

# Fits a policy to the coming requests, once they can be tokenized. The integer is the maximum context.
PolicyTuner = Callable[[Policy, InputProcessor, int], Policy]


class LoadedModel(NamedTuple):
    engine: Engine
    input_processor: InputProcessor
    plan: Plan
    resources: contextlib.ExitStack  # Closing it releases the devices, threads and files.


def load(
    model: str | os.PathLike[str], settings: EngineConfig, tune: PolicyTuner | None = None
) -> LoadedModel:
    start = time.perf_counter()
    drafting, input_processor, prompt_caches = _open_model(model, settings)
    if tune:
        context = settings.context or drafting.bundle.spec.max_context
        settings = replace(settings, policy=tune(settings.policy, input_processor, context))
    if prompt_caches:
        settings = replace(settings, reserved_nbytes=settings.reserved_nbytes + WORKING_NBYTES)
    with contextlib.ExitStack() as resources:
        trace = resources.enter_context(contextlib.closing(Trace(settings.trace)))
        runner, draft_runner = launch(drafting.bundle, settings, trace, resources)
        speculator = drafting.speculator(runner, draft_runner)
        prompt_cache = prompt_caches.get(runner.plan.spec)
        load_s = time.perf_counter() - start
        engine = Engine(runner, input_processor.tokenizer.vocab_size, load_s, prompt_cache, speculator)
        return LoadedModel(engine, input_processor, runner.plan, resources.pop_all())


def check_before_download(model: str | os.PathLike[str], settings: EngineConfig) -> PromptFiles | None:
    """Reject bad settings before anything is downloaded, and return the prompt cache's files, if any."""
    files = PromptFiles(settings.prompt_folder) if settings.prompt_folder else None
    check_draft(model, settings)
    return files


def _open_model(
    model: str | os.PathLike[str], settings: EngineConfig
) -> tuple[DraftSetup, InputProcessor, dict[ModelSpec, PromptCache]]:
    """Read what is needed from the checkpoint and drop it, as GGUF metadata holds the whole vocabulary."""
    files = check_before_download(model, settings)
    checkpoint = open_compressed(model, settings)
    spec = checkpoint.spec()
    tokenizer = load_tokenizer(checkpoint.path, checkpoint.config if checkpoint.is_gguf else None)
    input_processor = InputProcessor.of(
        checkpoint, tokenizer, spec.vocab_size, with_grammars=settings.with_extras
    )
    drafting = open_draft_setup(model, checkpoint, spec, tokenizer, settings)
    prompt_caches = {}
    if files:
        max_nbytes = settings.prompt_folder_nbytes
        for candidate in drafting.bundle.candidates:  # A draft head's state is part of the identity.
            identity = state_identity(checkpoint, candidate, settings)
            prompt_caches[candidate] = PromptCache(files, identity, spec.vocab_size, max_nbytes)
    return drafting, input_processor, prompt_caches
