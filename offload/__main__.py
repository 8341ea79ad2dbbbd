"""TODO."""

from offload.entrypoints.cli.main import main

main()
