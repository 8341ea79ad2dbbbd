"""Telling a client how far its prompt has been read, in the fields that web UIs show."""

import time
from typing import Any

from offload.events import Event, Progress, Scores

STATUS_INTERVAL_S = 10  # Open WebUI stores every status with the chat, so a short prefill gets none


class PrefillReport:
    """Gives the extra fields that are due in a chunk: llama.cpp's `prompt_progress`, Open WebUI's `event`."""

    def __init__(self, *, every_step: bool) -> None:
        self._every_step = every_step
        self._latest: Progress | None = None  # while the prompt is being read
        self._num_cached = 0
        self._started_at = self._status_at = 0.0
        self._status_open = False

    def after(self, event: Event) -> dict[str, Any]:
        match event:
            case Progress(stage="prefill"):
                return self._advance(event)
            case Progress() | Scores(of_prompt=True):
                return {}
        was_open, self._status_open, self._latest = self._status_open, False, None
        return _status("Read the prompt", done=True) if was_open else {}

    def status(self) -> dict[str, Any]:
        if not self._latest or time.monotonic() - self._status_at < STATUS_INTERVAL_S:
            return {}
        self._status_at, self._status_open = time.monotonic(), True
        return _status(f"Reading the prompt: {self._latest.done} of {self._latest.total} tokens", done=False)

    def _advance(self, progress: Progress) -> dict[str, Any]:
        if not self._latest:
            self._num_cached = progress.done
            self._started_at = self._status_at = time.monotonic()
        self._latest = progress
        figures = {
            "total": progress.total,
            "cache": self._num_cached,
            "processed": progress.done,
            "time_ms": round(1000 * (time.monotonic() - self._started_at)),
        }
        return self.status() | ({"prompt_progress": figures} if self._every_step else {})


def _status(description: str, *, done: bool) -> dict[str, Any]:
    return {"event": {"type": "status", "data": {"description": description, "done": done}}}
