"""The `offload pull` command."""

import shlex

from offload.entrypoints.cli import options
from offload.errors import ModelError, UsageError
from offload.sizes import format_size


def pull(model: options.Model) -> None:
    """Download a model from Hugging Face, or resume or update the download."""
    from offload.checkpoint import hub
    from offload.checkpoint.locate import hub_id, mentioning_ollama, open_path
    from offload.entrypoints.cli.terminal import Terminal

    if options.local_path(model):
        raise UsageError(
            f"{model} is on this machine already, and runs as it is. Give pull a Hugging Face id or address."
        )
    repo, quant = hub_id(model)
    name = repo if quant is None else f"{repo}:{quant}"
    with Terminal() as terminal:
        _check_supported(name)
        with mentioning_ollama(repo):
            path, nbytes, earlier_path = hub.pull(repo, quant)
        try:
            open_path(path)  # A file that was cached already may have been damaged since.
        except ModelError as error:
            raise ModelError(f"{error} Before another pull, run `offload rm {shlex.quote(name)}`.") from error
        if earlier_path is None:
            terminal.note(f"{name} is ready.")
        elif nbytes:
            terminal.note(f"{name} is updated, with {format_size(nbytes)} of new files.")
        else:
            terminal.note(f"{name} is up to date.")
        if nbytes and earlier_path not in (None, path):
            terminal.note("The earlier revision is still in the cache. `hf cache ls --revisions` lists it.")
        terminal.write(str(path))


def _check_supported(name: str) -> None:
    """Refuse a model that could not run, before its weights are downloaded."""
    from offload.checkpoint.locate import describe_checkpoint
    from offload.checkpoint.remote import HubError
    from offload.config import EngineConfig
    from offload.loader.bundle import check_download
    from offload.models.heads import is_draft_head

    try:
        check_download(name, EngineConfig.from_keywords())
    except HubError:
        raise
    except (ModelError, UsageError):
        checkpoint = describe_checkpoint(name)
        if not is_draft_head(checkpoint.config, checkpoint.tensors):  # A head runs only with its model.
            raise
