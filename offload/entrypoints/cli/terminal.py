"""Writes the answer to stdout, and reasoning, notices, progress and statistics to stderr."""

import logging
import sys
import time
from typing import Self

from rich import progress
from rich.console import Console

from offload.entrypoints.cli.markdown import MarkdownStream
from offload.entrypoints.cli.streams import escape_controls
from offload.errors import OffloadError
from offload.outputs import Event, Finished, Progress, Reasoning, Reply, Text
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
            console=self._console, transient=True, refresh_per_second=2, redirect_stdout=False
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._logged_at = time.monotonic()
        self._line_open = False  # stdout does not end with a newline
        self._reasoning_open = False  # nor does stderr
        self.renders_markdown = False  # in replies, where stdout is a terminal that can
        self._markdown: MarkdownStream | None = None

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
            if self._markdown:
                self._markdown.hide()
            self._console.print(escape_controls(record.getMessage()))

    def note(self, text: str) -> None:
        self._end_line()
        self._console.print(escape_controls(text), style="dim")

    def error(self, error: OffloadError) -> None:
        self._end_line()
        self._console.print(escape_controls(f"error: {error}"))

    def show(self, event: Event) -> None:
        match event:
            case Progress():
                self.progress(event)
            case Reasoning(text):
                self._hide_bar()
                self._close_markdown()
                self._console.out(escape_controls(text), style="dim", end="")
                self._reasoning_open = True
            case Text(text):
                self._write_answer(text)
            case Finished(reply):
                self._write_summary(reply)

    def progress(self, event: Progress) -> None:
        if event.stage == "decode":
            return
        count = f"{event.done} of {event.total} tokens"
        if event.stage == "load":
            count = f"{format_size(event.done)} of {format_size(event.total)}"
        self.show_bar(event.message, event.done, event.total, count, with_eta=True)

    def show_bar(self, title: str, done: int, total: int, count: str, *, with_eta: bool = False) -> None:
        """Draw a progress bar. Where none can be drawn, print a line now and then."""
        if self._console.is_interactive:
            if title not in self._tasks:
                self._hide_bar()
                self._bar.columns = (*_COLUMNS, progress.TimeRemainingColumn()) if with_eta else _COLUMNS
                self._tasks[title] = self._bar.add_task(title.capitalize(), count=count)
                self._bar.start()
            self._bar.update(self._tasks[title], completed=done, total=total, count=count)
        elif time.monotonic() - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            self._console.print(f"{title.capitalize()}: {count}")

    def write(self, text: str) -> None:
        self._end_stderr_output()
        self._line_open = not text.endswith("\n")
        sys.stdout.write(escape_controls(text) if sys.stdout.isatty() else text)
        sys.stdout.flush()

    def _write_answer(self, text: str) -> None:
        if self.renders_markdown and not self._markdown and sys.stdout.isatty():
            console = Console()
            if not (console.is_dumb_terminal or console.legacy_windows):
                self._markdown = MarkdownStream(console)
        if self._markdown:
            self._end_stderr_output()
            self._markdown.write(text)
        else:
            self.write(text)

    def _close_markdown(self) -> None:
        markdown, self._markdown = self._markdown, None
        if markdown:
            markdown.close()

    def _write_summary(self, reply: Reply) -> None:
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
        self._end_stderr_output()
        self._close_markdown()
        if self._line_open:
            self.write("\n")

    def _end_stderr_output(self) -> None:
        self._hide_bar()
        if self._reasoning_open:
            self._reasoning_open = False
            self._console.line()

    def _hide_bar(self) -> None:
        if self._tasks:
            self._bar.stop()
            self._bar.remove_task(self._tasks.popitem()[1])
