"""Registers the commands, and turns their errors into exit statuses.

Each command imports what is heavy only when it runs, so that `--help` stays quick.
"""

import sys

import typer

from offload.entrypoints.cli.batch import batch
from offload.entrypoints.cli.cache import cache
from offload.entrypoints.cli.chat import chat
from offload.entrypoints.cli.doctor import doctor
from offload.entrypoints.cli.generate import generate
from offload.entrypoints.cli.options import expand_groups
from offload.entrypoints.cli.pack import pack
from offload.entrypoints.cli.plan import plan
from offload.entrypoints.cli.serve import serve
from offload.entrypoints.cli.streams import escape_controls
from offload.errors import BudgetError, ModelError, OffloadError, UsageError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, serve, batch, plan, pack, doctor):
    app.command()(expand_groups(command))
app.add_typer(cache, name="cache")


@app.callback()
def _offload() -> None:
    """Run language models that are larger than the machine's memory."""


def run() -> None:
    try:
        # On Windows, `*`, `~` and `%NAME%` would be expanded in every argument, prompts included.
        app(prog_name="offload", windows_expand_args=False)
    except OffloadError as error:
        print(escape_controls(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError | ModelError | BudgetError) else 1)
    except MemoryError:
        sys.exit("error: The system has no more memory to give. Close other programs, or lower --ram.")
