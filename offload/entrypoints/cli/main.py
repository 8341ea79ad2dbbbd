"""The entry point of the `offload` command."""

from offload.entrypoints.cli import signals


def main() -> None:
    with signals.exit_on_signal():  # The imports take long enough to be interrupted.
        from offload.entrypoints.cli import commands, streams

        streams.guard_standard_streams()
        commands.run()
