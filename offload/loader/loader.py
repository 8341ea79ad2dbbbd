"""Loads a model: from its name and a config to an engine that is ready to run."""

import contextlib
import functools
import gc
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from offload import system
from offload.checkpoint.locate import Checkpoint, open_checkpoint
from offload.checkpoint.reader import Reader
from offload.config import EngineConfig
from offload.engine.engine import Engine
from offload.engine.input_processor import InputProcessor
from offload.engine.prompt_cache.cache import PromptCache
from offload.engine.prompt_cache.files import PromptFiles
from offload.engine.speculative.cross_tokenizer import CrossTokenizer
from offload.engine.speculative.draft_head import BlockDrafter, HeadDrafter
from offload.engine.speculative.draft_model import ModelDrafter, SameVocabulary, TokenMapper
from offload.engine.speculative.speculator import Speculator
from offload.engine.speculative.tree import Drafter
from offload.errors import BudgetError, ModelError, OffloadError, UsageError
from offload.executor.machine import Machine
from offload.executor.runner import Runner
from offload.layers.model import ModelSpec
from offload.loader.bundle import ModelBundle, OpenModel, check_download, check_draft, open_bundle
from offload.loader.devices import Devices
from offload.loader.draft_search import Target, describe_suggestion, with_best_draft
from offload.loader.identity import state_identity
from offload.loader.planning import COMPILER_NBYTES, Host, PlannedModel, Planner, local_host, ram_disk_nbytes
from offload.memory.disk import SpillFile
from offload.memory.kv_layout import KVLayout
from offload.memory.pressure import RamBesideArena, RamWatcher
from offload.ops.device import Tier
from offload.ops.kernels import Kernels
from offload.planner.cost import describe_zstd_speedup, zstd_speedup
from offload.planner.draft import DraftPlan
from offload.planner.hardware import Hardware
from offload.planner.ledger import Budget, outside_nbytes
from offload.planner.plan import Plan, draft_nbytes
from offload.planner.policy import Policy
from offload.planner.search import make_plan
from offload.sizes import format_size
from offload.tokenizer.vocabulary import ByteCodec
from offload.trace import Trace

logger = logging.getLogger(__name__)

_DRAFT_LOAD_INTERVAL_S = 0.05

# Fits a policy to the coming requests, once they can be tokenized. The integer is the maximum context.
PolicyTuner = Callable[[Policy, InputProcessor, int], Policy]


class Blueprint(NamedTuple):
    """A planned model and its open files, from which an engine is built."""

    config: EngineConfig
    bundle: ModelBundle
    plan: Plan
    draft: DraftPlan | None
    hardware: Hardware
    vocab_size: int  # the tokenizer's
    token_mapper: TokenMapper | None
    prompt_cache: PromptCache | None
    reader: Reader
    trace: Trace
    engine_resources: contextlib.ExitStack  # the devices, threads and spill file of the last engine

    def leaving(self, nbytes: int) -> "Blueprint":
        """Plan for the same context with that much less RAM, or raise `BudgetError`."""
        request = self.plan.request
        ram = request.budgets[Tier.CPU]
        estimate = ram.without_noise().process_nbytes
        budgets = {
            **request.budgets,
            Tier.CPU: Budget(ram.nbytes, ram.process_nbytes + nbytes, estimate + nbytes),
        }
        request = replace(request, budgets=budgets, context=self.plan.context)
        return self._replace(plan=make_plan(request, self.hardware, self.draft))


class BuiltEngine(NamedTuple):
    engine: Engine
    blueprint: Blueprint
    spare_nbytes: int  # the part of the budget of RAM that the plan has no use for
    ram_watcher: RamWatcher | None  # for the caller to start, if the budget follows the free memory


class LoadedModel(NamedTuple):
    built: BuiltEngine
    input_processor: InputProcessor
    resources: contextlib.ExitStack  # Closing it releases the devices, threads and files.


class LoadHistory:
    """Keeps a process's earlier loads from costing a model its context or its drafter.

    Those are chosen with an allowance for compiling kernels, of which a later load finds some in memory.
    """

    def __init__(self) -> None:
        self._kernels_nbytes = 0  # what planning has added to the process
        self._base_nbytes: dict[str, int] = {}  # the process as each model's first plan took it to be

    def plan(self, model: str | os.PathLike[str], planner: Planner) -> PlannedModel:
        gc.collect()
        system.trim_heap()
        before = system.resident_nbytes()
        shared_nbytes = min(self._kernels_nbytes, COMPILER_NBYTES)  # The model may need kernels of its own.
        base = self._base_nbytes.setdefault(os.fspath(model), before - shared_nbytes)
        planned = replace(planner, config=replace(planner.config, grown_nbytes=before - base)).plan()
        self._kernels_nbytes += max(system.resident_nbytes() - before, 0)
        return planned


def load(
    model: str | os.PathLike[str],
    config: EngineConfig,
    tune: PolicyTuner | None = None,
    history: LoadHistory | None = None,
) -> LoadedModel:
    start = time.perf_counter()
    if files_nbytes := ram_disk_nbytes(config):
        message = "The prompt cache's folder is in RAM, so its %s (--prompt-cache-size) count against --ram."
        logger.warning(message, format_size(files_nbytes))
        config = replace(config, prompt_folder_nbytes=files_nbytes)
    bundle, input_processor, token_mapper, open_prompt_cache = _open_model(model, config)
    if tune:
        context = config.context or bundle.spec.max_context
        config = replace(config, policy=tune(config.policy, input_processor, context))
    with contextlib.ExitStack() as resources:
        files = resources.enter_context(contextlib.ExitStack())
        engine_resources = resources.enter_context(contextlib.ExitStack())
        trace = files.enter_context(contextlib.closing(Trace(config.trace)))
        reader = _open_reader(bundle, files)
        devices = Devices(config, trace, engine_resources)
        host = local_host(bundle, devices, dry_run=False)
        planner = Planner(bundle, config, host, devices.cpu_kernels)
        planned = history.plan(model, planner) if history else planner.plan()

        def prepare_found(found: ModelBundle) -> Host:
            nonlocal reader
            reader = _open_reader(found, files)  # It has the model's files too.
            return local_host(found, devices, dry_run=False)

        tokenizer = input_processor.tokenizer
        target = Target(model, bundle.fallback or bundle, lambda: tokenizer, tokenizer.token_to_piece)
        planned = with_best_draft(planned, target, prepare_found)
        prompt_cache = open_prompt_cache(planned.plan.spec) if open_prompt_cache else None
        _log_plan(planned, config, devices.gpu.device.name if devices.gpu else None)

        blueprint = Blueprint(
            config=config,
            bundle=planned.bundle,
            plan=planned.plan,
            draft=planned.draft,
            hardware=planned.hardware,
            vocab_size=tokenizer.vocab_size,
            token_mapper=token_mapper,
            prompt_cache=prompt_cache,
            reader=reader,
            trace=trace,
            engine_resources=engine_resources,
        )
        return LoadedModel(_build(blueprint, devices, start), input_processor, resources.pop_all())


def rebuild(blueprint: Blueprint) -> BuiltEngine:
    """Build an engine in place of the model's last one, to which nothing may refer any more."""
    start = time.perf_counter()
    gc.collect()
    blueprint.engine_resources.close()
    system.trim_heap()
    devices = Devices(blueprint.config, blueprint.trace, blueprint.engine_resources)
    local_host(blueprint.bundle, devices, dry_run=False)  # This loads the GPU's kernels.
    return _build(blueprint, devices, start)


def _build(blueprint: Blueprint, devices: Devices, start: float) -> BuiltEngine:
    config = blueprint.config
    bundle = blueprint.bundle
    plan = blueprint.plan
    draft = blueprint.draft
    hardware = blueprint.hardware
    vocab_size = blueprint.vocab_size
    reader = blueprint.reader
    trace = blueprint.trace
    resources = blueprint.engine_resources
    spill_file = resources.enter_context(contextlib.closing(SpillFile(config.spill_folder)))
    native = None
    if devices.gpu and Tier.GPU in plan.ledgers:
        resources.callback(devices.gpu.executor.close)
        native = devices.gpu.executor.native_loop(devices.cpu_kernels)

    def machine(plan: Plan, prefix: str = "") -> Machine:
        queues = (devices.cpu.open_drive(prefix + name) for name in ("read", "spill", "fetch"))
        reads, spills, fetches = (resources.enter_context(contextlib.closing(queue)) for queue in queues)
        kernels: dict[Tier, Kernels] = {Tier.CPU: devices.cpu_kernels}
        on_cpu = Machine(devices.cpu, None, kernels, reader, spill_file, reads, spills, fetches, trace)
        if not devices.gpu or Tier.GPU not in plan.ledgers:
            return on_cpu
        kernels = kernels | {Tier.GPU: devices.gpu.kernels}
        return replace(on_cpu, gpu=devices.gpu.device, kernels=kernels, native=native)

    outside = outside_nbytes(plan.request, plan.tuning, Tier.CPU, plan.context)
    beside = None
    if devices.ram_margin:  # Files in RAM never count as resident, so they are like another program's.
        beside = RamBesideArena(
            process_nbytes=outside - ram_disk_nbytes(config), margin_nbytes=devices.ram_margin
        )
    runner = Runner(plan, hardware, machine(plan), beside_arena=beside)
    drafter: Drafter | None = None
    if draft:
        token_mapper = blueprint.token_mapper or SameVocabulary(
            min(vocab_size, plan.spec.vocab_size), draft.plan.spec.vocab_size
        )
        try:
            draft_runner = Runner(draft.plan, hardware, machine(draft.plan, "draft "), host=runner)
            _load_draft(draft_runner, runner)
            drafter = ModelDrafter(draft_runner, token_mapper)
        except OffloadError as error:
            if not bundle.is_found:
                raise
            logger.warning("The draft cannot be loaded, so n-grams draft alone. %s", str(error))
    elif bundle.method == "dflash":
        drafter = BlockDrafter(runner, vocab_size)
    elif plan.spec.draft_head:
        drafter = HeadDrafter(runner, vocab_size)
    speculator = None if bundle.method == "none" else Speculator(runner, drafter)
    load_s = time.perf_counter() - start
    engine = Engine(runner, vocab_size, load_s, blueprint.prompt_cache, speculator)
    spare = devices.ram_nbytes - outside - plan.arena_nbytes(Tier.CPU)
    if runner.ram_watcher:
        resources.callback(runner.ram_watcher.close)
    return BuiltEngine(engine, blueprint, spare, runner.ram_watcher)


def check_before_download(model: str | os.PathLike[str], config: EngineConfig) -> PromptFiles | None:
    """Refuse a bad config or model before weights are downloaded. Return the prompt cache's files, if any."""
    files = PromptFiles(config.prompt_folder) if config.prompt_folder else None
    check_draft(model, config)
    check_download(model, config)
    return files


def prepare_several(models: Sequence[str], config: EngineConfig) -> list[EngineConfig]:
    """Check, download and pack models that will be loaded in turn. Return a config for each.

    Each model's context is lowered to its own limit. Every name is checked before any download begins.
    """
    for model in models:
        with _naming_in_errors(model):
            check_before_download(model, replace(config, context=None))
    configs = []
    for model in models:
        with _naming_in_errors(model):
            limit = open_checkpoint(model).spec().for_context(config.context).max_context
            own_config = config
            if config.context and config.context > limit:
                logger.info("The context of %s is its own limit, %d tokens.", model, limit)
                own_config = replace(config, context=limit)
            open_bundle(OpenModel(model, own_config, dry_run=False), own_config)
            configs.append(own_config)
    return configs


@contextlib.contextmanager
def _naming_in_errors(model: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, ModelError, BudgetError) as error:
        if model in str(error):
            raise
        raise UsageError(f"{model} cannot be served. {error}") from error


def _open_model(
    name: str | os.PathLike[str], config: EngineConfig
) -> tuple[ModelBundle, InputProcessor, TokenMapper | None, Callable[[ModelSpec], PromptCache] | None]:
    """Make everything that needs the checkpoints, so that they can be dropped before memory is measured."""
    files = check_before_download(name, config)
    model = OpenModel(name, config, dry_run=False)
    checkpoint, vocab_size = model.checkpoint, model.spec.vocab_size
    processor = InputProcessor.of(checkpoint, model.tokenizer, vocab_size, with_grammars=config.with_extras)
    bundle, draft = open_bundle(model, config)
    token_mapper: TokenMapper | None = None
    if draft and bundle.cross_tokenizer:
        codecs = ByteCodec(model.tokenizer, vocab_size), ByteCodec(draft.tokenizer, draft.spec.vocab_size)
        token_mapper = CrossTokenizer(*codecs)
    if not files:
        return bundle, processor, token_mapper, None
    settings = {key: value for key, value in checkpoint.config.items() if not key.startswith("tokenizer.")}
    opener = functools.partial(_open_prompt_cache, files, replace(checkpoint, config=settings), config)
    return bundle, processor, token_mapper, opener


def _open_prompt_cache(
    files: PromptFiles, checkpoint: Checkpoint, config: EngineConfig, spec: ModelSpec
) -> PromptCache:
    """A draft head's state is part of the cache's identity, so this waits until the drafter is chosen."""
    layout = KVLayout.of(spec, config.cache_format, bits=config.cache_bits)
    identity = state_identity(checkpoint, layout, config, has_long_rope=spec.has_long_rope)
    prompt_cache = PromptCache(files, identity.whole, spec.vocab_size, config.prompt_folder_nbytes)
    if identity.sampled:
        prompt_cache.adopt(identity.sampled, layout)
    return prompt_cache


def _open_reader(bundle: ModelBundle, resources: contextlib.ExitStack) -> Reader:
    paths = (path for spec in bundle.specs for path in spec.paths)
    reader = Reader(paths, *bundle.manifests, stamps=bundle.stamps)
    resources.callback(reader.close)
    return reader


def _load_draft(draft_runner: Runner, runner: Runner) -> None:
    while draft_runner.prepare(_DRAFT_LOAD_INTERVAL_S):
        if runner.ram_watcher:  # Its thread has yet to start, and the model is loading too.
            runner.ram_watcher.poll()
            runner.adopt_ram_limit()
            runner.arrange()


def _log_plan(planned: PlannedModel, config: EngineConfig, gpu_name: str | None) -> None:
    _, bundle, plan, draft, hardware, suggestion = planned
    if config.context is None and plan.context < plan.spec.max_context:
        message = "The context is %d tokens, lowered from %d to fit in memory."
        logger.warning(message, plan.context, plan.spec.max_context)
    elif config.context is None and (longer := plan.spec.long_context):
        message = "The context is %d tokens. With --context, the model's RoPE for long texts reaches %d."
        logger.info(message, plan.context, longer.max_context)
    placement = plan.place(0)
    nbytes = placement.weight_nbytes(plan.spec)
    places = {Tier.GPU: f"on the {gpu_name}", Tier.CPU: "in RAM"}
    held = [(format_size(nbytes[tier]), place) for tier, place in places.items() if nbytes[tier]]
    (size, place), *others = held or [("None", "in memory")]
    staying = " and ".join([f"{size} of the weights stay {place}", *map(" ".join, others)])
    if nbytes[Tier.DISK]:
        only_experts = len(placement.weights.homes) == len(plan.spec.all_units)
        how = "are read from disk when chosen" if only_experts else "stream from disk"
        logger.info("%s; %s %s.", staying, format_size(nbytes[Tier.DISK]), how)
    else:
        logger.info("%s.", staying if others else f"All {size} of weights stay {place}")

    places = {Tier.GPU: "on the GPU", Tier.CPU: "in RAM"}
    nbytes = draft_nbytes(plan)
    parts = [f"{format_size(nbytes[tier])} {place}" for tier, place in places.items() if nbytes[tier]]
    if parts:
        context = f", with a context of {draft.plan.context} tokens" if draft else ""
        found = " It was found on this machine; --draft ngram does without." if bundle.is_found else ""
        logger.info("Drafting with %s: %s%s.%s", bundle.draft_title, " and ".join(parts), context, found)
    if suggestion:
        logger.info("%s.", describe_suggestion(*suggestion))
    if speedup := zstd_speedup(plan, hardware):
        logger.info("%s.", describe_zstd_speedup(speedup))
