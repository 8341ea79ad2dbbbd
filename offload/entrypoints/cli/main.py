"""The command line."""

from offload.entrypoints.cli import signals


def main() -> None:
    with signals.ending():  # before the imports, which take long enough to be interrupted
        from offload.entrypoints.cli import commands, streams

        streams.guard()
        commands.run()
