"""Runs the command line as `python -m offload`."""

from offload.entrypoints.cli.main import main

main()
