"""`offload batch`."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from offload.entrypoints.cli import options
from offload.errors import UsageError
from offload.outputs import Progress
from offload.sizes import format_size

if TYPE_CHECKING:
    from offload.entrypoints.batch.progress import JobProgress
    from offload.entrypoints.batch.worker import BatchJob, WorkerPool


def batch(
    *,
    model: options.Model,
    source: Annotated[
        Path, options.option("Requests as JSON Lines, or text with a prompt a line.", "FILE", "-i", "--input")
    ],
    target: Annotated[
        Path,
        options.option("Results, in OpenAI's batch format. Resumed if it exists.", "FILE", "-o", "--output"),
    ],
    running: options.RunFlags,
    ray: Annotated[
        str | None, options.option("Run on that Ray cluster, such as auto or HOST:6379.", "ADDRESS")
    ] = None,
    system: options.System = None,
    raw: Annotated[bool, options.flag("--raw", "Continue lines of text, with no chat template.")] = False,
    replying: options.SamplingFlags,
    as_json: Annotated[bool, options.flag("--json", "Print the summary as one JSON object.")] = False,
) -> None:
    """Answer a file of requests, as many at a time as is quickest. Run it again to resume."""
    from offload.config import DRAFTS
    from offload.entrypoints.batch.input import Defaults
    from offload.entrypoints.batch.run import run_job
    from offload.entrypoints.batch.worker import BatchJob
    from offload.entrypoints.cli.terminal import Terminal

    options.check_raw(raw, system)
    if ray is not None and (running.trace or running.device.startswith("cuda:")):
        raise UsageError("--trace and --device cuda:N are for one engine. Leave them out with --ray.")
    defaults, place = Defaults(replying.options(), system, raw), options.local_path(model) or model
    settings = running.settings("throughput")
    if settings.draft not in DRAFTS:  # Ray's engines start in another folder
        settings = replace(settings, draft=str(options.local_path(settings.draft) or settings.draft))
    job = BatchJob(place, options.name_of(model), settings, defaults)
    offload_dir = running.offload_dir and job.settings.spill_folder

    figures = None
    with Terminal() as terminal:
        try:
            with closing(run_job(job, source, target, lambda: _crew(job, ray, offload_dir))) as run:
                for news in run:
                    if isinstance(news, Progress):
                        terminal.progress(news)
                    else:
                        figures = news
                        terminal.show("answering", figures.num_done, figures.num_lines, _progress(figures))
        except KeyboardInterrupt:
            if figures:
                terminal.note(f"{figures.num_done} of {figures.num_lines} are done. Run it again to resume.")
            raise
        assert figures
        if as_json:
            terminal.write(json.dumps(_as_object(figures)))
        terminal.note(_summary(figures, target))


@contextmanager
def _crew(job: "BatchJob", address: str | None, offload_dir: Path | None) -> Iterator["WorkerPool"]:
    from offload.entrypoints.batch.worker import LocalPool

    if address is None:
        yield LocalPool(job)
        return
    try:
        from offload.entrypoints.batch.cluster import RayPool, connected
    except ImportError as error:
        raise UsageError(f"--ray needs Ray ({error}). Install offload with its ray extra.") from error
    with connected(address):
        yield RayPool(job, offload_dir)


def _progress(figures: "JobProgress") -> str:
    text = f"{figures.num_done} of {figures.num_lines} requests"
    if (left_s := figures.left_s) is None:
        return text
    read, generated = figures.rates
    return f"{text}, {generated:.1f} tokens/s out and {read:.1f} in, {_clock(left_s)} left"


def _summary(figures: "JobProgress", target: Path) -> str:
    text = f"{target} has {figures.num_done - figures.num_failed} results"
    if figures.num_failed:
        text += f" and {figures.num_failed} error record{'s' * (figures.num_failed > 1)}"
    if figures.num_earlier:
        text += f", {figures.num_earlier} of them from before"
    if not figures.run_s:
        return f"{text}."
    return (
        f"{text}. In {_clock(figures.run_s)}: prompts {figures.prompt_tokens} tokens "
        f"({figures.cached_tokens} cached), replies {figures.completion_tokens} tokens at "
        f"{figures.completion_tokens / figures.run_s:.1f}/s, peak RAM {format_size(_peak_nbytes(figures))}"
    )


def _as_object(figures: "JobProgress") -> dict[str, Any]:
    return {
        "requests": {
            "total": figures.num_lines,
            "failed": figures.num_failed,
            "resumed": figures.num_earlier,
        },
        "usage": {
            "prompt_tokens": figures.prompt_tokens,
            "completion_tokens": figures.completion_tokens,
            "cached_tokens": figures.cached_tokens,
        },
        "stats": {
            "load_s": figures.load_s,
            "run_s": figures.run_s,
            "sequences": sum(each.max_running for each in figures.tallies),
            "peak_ram_bytes": _peak_nbytes(figures),
        },
    }


def _peak_nbytes(figures: "JobProgress") -> int:
    return max((each.peak_ram_nbytes for each in figures.tallies), default=0)


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
