"""The answer on stdout; reasoning, notices, progress and figures on stderr."""

import logging
import sys
import time
from typing import Self

from rich import progress
from rich.console import Console

from offload.entrypoints.cli.streams import defused
from offload.errors import OffloadError
from offload.outputs import Progress, Reply
from offload.sizes import format_size

_LOG_INTERVAL_S = 5  # between lines of progress, where there is no terminal to draw a bar on
_COLUMNS = (
    progress.TextColumn("{task.description}"),
    progress.BarColumn(),
    progress.TextColumn("{task.fields[count]}"),
)


class Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
        self._bar = progress.Progress(
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._logged_at = time.monotonic()
        self._line_open = self._thinking = False

    def __enter__(self) -> Self:
        logging.getLogger("offload").addHandler(self)
        logging.getLogger("offload").setLevel(logging.INFO)
        logging.getLogger("offload.progress").setLevel(logging.DEBUG)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("offload").removeHandler(self)
        self._end_line()

    def emit(self, record: logging.LogRecord) -> None:
        if event := getattr(record, "progress", None):
            self.progress(event)
        else:
            self._console.print(defused(record.getMessage()))

    def note(self, text: str) -> None:
        self._end_line()
        self._console.print(text, style="dim")

    def error(self, error: OffloadError) -> None:
        self._end_line()
        self._console.print(defused(f"error: {error}"))

    def progress(self, event: Progress) -> None:
        if event.stage == "decode":
            return
        count = f"{event.done} of {event.total} tokens"
        if event.stage == "load":
            count = f"{format_size(event.done)} of {format_size(event.total)}"
        self.show(event.message, event.done, event.total, count, timed=True)

    def show(self, title: str, done: int, total: int, count: str, *, timed: bool = False) -> None:
        """A bar, or where none can be drawn, a line now and then. If `timed`, the bar gives the time left."""
        if self._console.is_interactive:
            if title not in self._tasks:
                self._hide_bar()
                self._bar.columns = (*_COLUMNS, progress.TimeRemainingColumn()) if timed else _COLUMNS
                self._tasks[title] = self._bar.add_task(title.capitalize(), count=count)
                self._bar.start()
            self._bar.update(self._tasks[title], completed=done, total=total, count=count)
        elif time.monotonic() - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            self._console.print(f"{title.capitalize()}: {count}")

    def think(self, text: str) -> None:
        self._hide_bar()
        self._console.out(defused(text), style="dim", end="")
        self._thinking = True

    def write(self, text: str) -> None:
        self._make_way()
        self._line_open = not text.endswith("\n")
        sys.stdout.write(defused(text) if sys.stdout.isatty() else text)
        sys.stdout.flush()

    def finish(self, reply: Reply) -> None:
        usage, stats = reply.usage, reply.stats
        speed = f" at {(usage.completion_tokens - 1) / stats.decode_s:.3g}/s" if stats.decode_s else ""
        if stats.accepted_tokens:
            speed += f", {(usage.completion_tokens - 1) / stats.decode_sweeps:.1f} a sweep"
        cached = f" ({usage.cached_tokens} cached)" if usage.cached_tokens else ""
        self.note(
            f"prompt {usage.prompt_tokens} tokens{cached} in {stats.prefill_s:.1f} s, "
            f"reply {usage.completion_tokens} tokens{speed} ({reply.finish_reason}), "
            f"read {format_size(stats.disk_bytes)}, peak RAM {format_size(stats.peak_ram_bytes)}"
        )

    def _end_line(self) -> None:
        self._make_way()
        if self._line_open:
            self.write("\n")

    def _make_way(self) -> None:
        """End whatever is under way on stderr."""
        self._hide_bar()
        if self._thinking:
            self._thinking = False
            self._console.line()

    def _hide_bar(self) -> None:
        if self._tasks:
            self._bar.stop()
            self._bar.remove_task(self._tasks.popitem()[1])
