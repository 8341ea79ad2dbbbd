"""`offload serve`."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import typer

from offload.entrypoints.cli import options, signals
from offload.entrypoints.cli.options import option
from offload.errors import BudgetError, ModelError, UsageError

if TYPE_CHECKING:
    from offload.config import EngineConfig
    from offload.entrypoints.reply_defaults import ReplyDefaults
    from offload.entrypoints.server.models import OfferedModel
    from offload.loader.loader import LoadHistory
    from offload.runtime import Runtime

_UNIT_S = {"s": 1, "m": 60, "h": 3600}
_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([smh])"


def serve(
    *,
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL",
            help="Each as for generate. With several, the one that a request names is loaded.",
        ),
    ],
    run_flags: options.RunFlags,
    reply_flags: options.ReplyFlags,
    alias: Annotated[
        list[str] | None,
        option("The model's name in requests. With several, one for each, in order.", "NAME"),
    ] = None,
    idle_unload: Annotated[
        str | None,
        option(
            "Give the memory back after so long without a request, such as 10m. Default: never.", "DURATION"
        ),
    ] = None,
    host: Annotated[
        str, option("The address to listen on. Default: 127.0.0.1.", "HOST", "--host")
    ] = "127.0.0.1",
    port: Annotated[int, option("Default: 8000. 0 picks a free one.", "N")] = 8000,
    api_key: Annotated[
        str | None, option("What clients must send. Default: $OFFLOAD_API_KEY, or none.", "KEY")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, option("A web page's origin that may call it. Repeatable.", "ORIGIN")
    ] = None,
    allow_host: Annotated[
        list[str] | None, option("A name by which it may be reached. Repeatable.", "NAME")
    ] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page."""
    signals.treat_as_success(signal.SIGTERM)
    # The web stack is imported before memory is measured for the plan.
    from offload import system
    from offload.entrypoints.cli.terminal import Terminal
    from offload.entrypoints.reserves import SERVER_NBYTES
    from offload.entrypoints.server.access import AccessControl
    from offload.entrypoints.server.app import Server
    from offload.entrypoints.server.service import Service
    from offload.entrypoints.server.transport import is_loopback, listen, log_error, url_of

    if not 0 <= port <= 65535:
        raise UsageError(f"--port must be a whole number from 0 to 65535, not {port}.")
    if api_key is None:
        api_key = os.environ.get("OFFLOAD_API_KEY") or None
    access = AccessControl.checked(api_key, allow_origin or [], allow_host or [])
    access = replace(access, hosts=access.hosts | {host.lower()})
    named = dict(zip(model_names(models, alias or []), models, strict=True))
    idle_unload_s = parse_idle_unload(idle_unload)
    defaults = reply_flags.to_defaults()
    config = replace(run_flags.to_config(), with_extras=True, reserved_nbytes=SERVER_NBYTES)
    if config.chat_template is not None and len(models) > 1:
        raise UsageError("--chat-template would replace the template of every model. Serve that model alone.")
    if len(models) > 1 or idle_unload_s is not None:
        system.use_one_heap()  # What one thread frees is then of use to the thread that loads the next model.

    with ExitStack() as handlers, Terminal() as terminal, listen(host, port) as listener:
        if access.api_key is None and not is_loopback(listener):
            terminal.note(f"warning: anyone who can reach {host} can use this model. Set --api-key.")
        offered = offer(named, config, defaults)
        with closing(Service(offered, idle_unload_s)) as service:
            try:
                service.models.load_now(offered[0])
            except (ModelError, BudgetError) as error:
                if len(offered) == 1:
                    raise
                log_error(error, f"{offered[0].name} cannot be loaded. ")
            service.models.start()
            server = Server(service, access)
            # These handlers stay while the prompt cache is saved, so only another Ctrl-C interrupts that.
            other_signals = set(signals.EXIT_SIGNALS) - {signal.SIGINT}
            handlers.enter_context(signals.handling(other_signals, server.handle_exit))
            with signals.handling([signal.SIGINT], server.handle_exit):
                terminal.note(f"Serving {', '.join(named)} at {url_of(listener)}")
                server.run([listener])
    if server.signal:
        signals.exit_now(server.signal)


def model_names(models: list[str], aliases: list[str]) -> list[str]:
    if aliases and len(aliases) != len(models):
        raise UsageError(
            f"--alias is given {len(aliases)} time(s) for {len(models)} model(s). Give one each, in order."
        )
    for alias in aliases:
        if not (alias and alias.isprintable() and alias == alias.strip()):
            raise UsageError(f"--alias takes a name, such as coder, not {alias!r:.80}.")
    # A file's name need not be Unicode.
    names = aliases or [options.model_name(model).encode(errors="replace").decode() for model in models]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"Two models are named {name!r:.200}. Give each its own name with --alias.")
    return names


def parse_idle_unload(text: str | None) -> float | None:
    """Return the duration in seconds, or None for never."""
    if text in (None, "never"):
        return None
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise UsageError(
            f"--idle-unload takes a duration with a unit, such as 30s, 10m or 1h30m, not {text!r:.80}."
        )
    return sum(float(number) * _UNIT_S[unit] for number, unit in re.findall(_DURATION_PART, text))


def offer(named: dict[str, str], config: "EngineConfig", defaults: "ReplyDefaults") -> list["OfferedModel"]:
    """Return the models by their names. Several are made ready to load now, so that no request waits long."""
    from offload.entrypoints.server.models import OfferedModel
    from offload.loader.loader import LoadHistory, prepare_several

    is_alone = len(named) == 1
    configs = [config] if is_alone else prepare_several(list(named.values()), config)
    history = LoadHistory()
    required = defaults if is_alone else None
    return [
        OfferedModel(name, _Opener(model, own_config, history, required, may_download=is_alone), defaults)
        for (name, model), own_config in zip(named.items(), configs, strict=True)
    ]


@dataclass
class _Opener:
    model: str
    config: "EngineConfig"
    history: "LoadHistory"
    required: "ReplyDefaults | None"  # A model that cannot follow these is refused.
    may_download: bool  # only at the start

    @contextmanager
    def __call__(self) -> Iterator["Runtime"]:
        from offload.loader.devices import release_gpu_workspaces
        from offload.runtime import Runtime

        if not self.may_download:
            self._require_files()
        self.may_download = False
        with ExitStack() as resources:
            resources.callback(release_gpu_workspaces)
            runtime = resources.enter_context(closing(Runtime(self.model, self.config, history=self.history)))
            if self.required:
                self.required.check(runtime.input_processor)
            yield runtime

    def _require_files(self) -> None:
        """A download would hold up every model, and a relative path that is gone would read as a hub id."""
        from offload.checkpoint.locate import needs_download
        from offload.engine_args import DRAFTS

        names = [self.model] if self.config.draft in DRAFTS else [self.model, self.config.draft]
        for name in filter(needs_download, names):
            raise ModelError(f"{name} is no longer on this machine. Put it back, or pull it again.")
