"""The command line. Nothing heavy is imported until a command runs."""

import os
import sys
from typing import Any, NoReturn

import typer

from offload.cli.batch import batch
from offload.cli.cache import cache
from offload.cli.chat import chat
from offload.cli.doctor import doctor
from offload.cli.generate import generate
from offload.cli.groups import spread
from offload.cli.pack import pack
from offload.cli.plan import plan
from offload.cli.serve import serve
from offload.errors import BudgetError, ModelError, OffloadError, UsageError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, serve, batch, plan, pack, doctor):
    app.command()(spread(command))
app.add_typer(cache, name="cache")


@app.callback()
def _offload() -> None:
    """Run language models that are larger than the machine's memory."""


def main() -> None:
    # A reply is any Unicode, whatever the locale says.
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    sys.unraisablehook = _on_unraisable
    try:
        app(prog_name="offload")
    except OffloadError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError | ModelError | BudgetError) else 1)
    except KeyboardInterrupt:
        _interrupted()
    except SystemExit as exit:
        if exit.code == 130:
            _interrupted()
        raise


def _on_unraisable(unraisable: Any) -> None:
    """Python would swallow a Ctrl-C that lands in one of the compiler's callbacks."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        _interrupted()
    sys.__unraisablehook__(unraisable)


def _interrupted() -> NoReturn:
    """Without waiting for download threads, which would hold up an ordinary exit."""
    sys.stderr.flush()
    os._exit(130)
