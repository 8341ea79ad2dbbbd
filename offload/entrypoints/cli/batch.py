"""`offload batch`."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offload.engine_args import DRAFTS
from offload.entrypoints.cli import options
from offload.errors import UsageError
from offload.outputs import Progress
from offload.sizes import format_size

if TYPE_CHECKING:
    from offload.entrypoints.batch.run import JobProgress
    from offload.entrypoints.batch.worker import BatchJob, WorkerPool

_EXIT_WITH_ERROR_RECORDS = 3


def batch(
    *,
    model: options.Model,
    source: Annotated[
        Path,
        options.option(
            "JSON Lines, CSV with a prompt column, or text with a prompt a line.", "FILE", "-i", "--input"
        ),
    ],
    target: Annotated[
        Path,
        options.option("Results, in OpenAI's batch format. Resumed if it exists.", "FILE", "-o", "--output"),
    ],
    run_flags: options.RunFlags,
    ray: Annotated[
        str | None, options.option("Run on that Ray cluster, such as auto or HOST:6379.", "ADDRESS")
    ] = None,
    system: options.System = None,
    raw: Annotated[
        bool, options.flag("--raw", "Continue text and CSV prompts, with no chat template.")
    ] = False,
    sampling_flags: options.SamplingFlags,
    reply_flags: options.ReplyFlags,
    as_json: Annotated[bool, options.flag("--json", "Print the summary as one JSON object.")] = False,
) -> None:
    """Answer a file of requests, as many at a time as is quickest. Run it again to resume."""
    from offload.entrypoints.batch.input import RequestDefaults
    from offload.entrypoints.batch.run import run_job
    from offload.entrypoints.batch.worker import BatchJob
    from offload.entrypoints.cli.terminal import Terminal

    options.check_raw(raw, system, reply_flags, run_flags)
    if ray is not None and (run_flags["trace"] or run_flags["device"].startswith("cuda:")):
        raise UsageError("--trace and --device cuda:N are for one engine. Leave them out with --ray.")
    defaults = RequestDefaults(sampling_flags.to_params(), system, raw, reply_flags.to_defaults())
    config = run_flags.to_config("throughput")
    if config.draft not in DRAFTS:  # Ray's engines start in another folder.
        config = replace(config, draft=str(options.local_path(config.draft) or config.draft))
    job = BatchJob(options.local_path(model) or model, options.model_name(model), config, defaults)
    offload_dir = config.spill_folder if run_flags["offload_dir"] else None

    progress = None
    with Terminal() as terminal:
        try:
            with closing(run_job(job, source, target, lambda: _open_pool(job, ray, offload_dir))) as run:
                for update in run:
                    if isinstance(update, Progress):
                        terminal.progress(update)
                    else:
                        progress = update
                        text = _progress_text(progress)
                        terminal.show_bar("answering", progress.num_done, progress.num_lines, text)
        except KeyboardInterrupt:
            if progress:
                done = f"{progress.num_done} of {progress.num_lines}"
                terminal.note(f"{done} are done. Run it again to resume.")
            raise
        assert progress
        if as_json:
            terminal.write(json.dumps(_json_report(progress)))
        if progress.counts.num_cut:
            terminal.note(
                f"The context cut {progress.counts.num_cut} of the results short. "
                "With a larger --context, the same command runs those again."
            )
        terminal.note(_summary(progress, target))
    if progress.num_failed:
        raise typer.Exit(_EXIT_WITH_ERROR_RECORDS)


@contextmanager
def _open_pool(job: "BatchJob", address: str | None, offload_dir: Path | None) -> Iterator["WorkerPool"]:
    from offload.entrypoints.batch.worker import LocalPool

    if address is None:
        yield LocalPool(job)
        return
    try:
        from offload.entrypoints.batch.cluster import RayPool, connect
    except ImportError as error:
        raise UsageError(f"--ray needs Ray ({error}). Install offload with its ray extra.") from error
    with connect(address):
        yield RayPool(job, offload_dir)


def _progress_text(progress: "JobProgress") -> str:
    text = f"{progress.num_done} of {progress.num_lines} requests"
    if progress.remaining_s is None:
        return text
    prompt_rate, reply_rate = progress.tokens_per_s
    remaining = _format_duration(progress.remaining_s)
    return f"{text}, {reply_rate:.1f} tokens/s out and {prompt_rate:.1f} in, {remaining} left"


def _summary(progress: "JobProgress", target: Path) -> str:
    text = f"{target} has {progress.num_done - progress.num_failed} results"
    if progress.num_failed:
        text += f" and {progress.num_failed} error record{'s' if progress.num_failed > 1 else ''}"
    if progress.num_resumed:
        text += f", {progress.num_resumed} of them from before"
    if not progress.run_s:
        return f"{text}."
    return (
        f"{text}. In {_format_duration(progress.run_s)}: prompts {progress.prompt_tokens} tokens "
        f"({progress.cached_tokens} cached), replies {progress.completion_tokens} tokens at "
        f"{progress.completion_tokens / progress.run_s:.1f}/s, "
        f"peak RAM {format_size(progress.peak_ram_nbytes)}"
    )


def _json_report(progress: "JobProgress") -> dict[str, Any]:
    return {
        "requests": {
            "total": progress.num_lines,
            "failed": progress.num_failed,
            "resumed": progress.num_resumed,
        },
        "usage": {
            "prompt_tokens": progress.prompt_tokens,
            "completion_tokens": progress.completion_tokens,
            "cached_tokens": progress.cached_tokens,
        },
        "stats": {
            "load_s": progress.load_s,
            "run_s": progress.run_s,
            "sequences": sum(stats.max_running for stats in progress.worker_stats),
            "peak_ram_bytes": progress.peak_ram_nbytes,
        },
    }


def _format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
