"""`offload serve`."""

import os
import signal
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Annotated

from offload.entrypoints.cli import options, signals
from offload.entrypoints.cli.options import option
from offload.errors import UsageError


def serve(
    *,
    model: options.Model,
    run_flags: options.RunFlags,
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
    """Serve OpenAI's API, and a chat page."""
    signals.treat_as_success(signal.SIGTERM)
    # The web stack is imported before memory is measured for the plan.
    from offload.entrypoints.cli.terminal import Terminal
    from offload.entrypoints.reserves import SERVER_NBYTES
    from offload.entrypoints.server.access import AccessControl
    from offload.entrypoints.server.app import Server
    from offload.entrypoints.server.service import Service
    from offload.entrypoints.server.transport import is_loopback, listen, url_of
    from offload.runtime import Runtime

    if not 0 <= port <= 65535:
        raise UsageError(f"--port must be a whole number from 0 to 65535, not {port}.")
    if api_key is None:
        api_key = os.environ.get("OFFLOAD_API_KEY") or None
    access = AccessControl.checked(api_key, allow_origin or [], allow_host or [])
    access = replace(access, hosts=access.hosts | {host.lower()})
    config = replace(run_flags.to_config(), with_extras=True, reserved_nbytes=SERVER_NBYTES)

    with ExitStack() as handlers, Terminal() as terminal, listen(host, port) as listener:
        if access.api_key is None and not is_loopback(listener):
            terminal.note(f"warning: anyone who can reach {host} can use this model. Set --api-key.")
        with (
            closing(Runtime(model, config)) as runtime,
            closing(Service(runtime, options.model_name(model))) as service,
        ):
            server = Server(service, access)
            # These handlers stay while the prompt cache is saved, so only another Ctrl-C interrupts that.
            other_signals = set(signals.EXIT_SIGNALS) - {signal.SIGINT}
            handlers.enter_context(signals.handling(other_signals, server.handle_exit))
            with signals.handling([signal.SIGINT], server.handle_exit):
                terminal.note(f"Serving {service.model_name} at {url_of(listener)}")
                server.run([listener])
    if server.signal:
        signals.exit_now(server.signal)
