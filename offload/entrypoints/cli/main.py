"""The entry point of the `offload` command."""

from offload.entrypoints.cli import signals


def main() -> None:
    with signals.ending():  # The imports take long enough to be interrupted.
        from offload.entrypoints.cli import commands, streams

        streams.guard()
        commands.run()
