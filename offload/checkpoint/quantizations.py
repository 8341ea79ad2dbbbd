"""Reads the header of every quantization in a GGUF repository on the hub."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from offload.checkpoint import layout
from offload.checkpoint.hub import HubRepo, find_cached
from offload.checkpoint.locate import Checkpoint, open_gguf
from offload.checkpoint.parsing import NoRangesError, SharedArrays
from offload.checkpoint.remote import HubError
from offload.errors import ModelError
from offload.models.heads import is_draft_head

_NUM_THREADS = 8


class Quantization(NamedTuple):
    quant: str  # what selects it after the colon
    file: str
    header: Checkpoint | ModelError
    is_downloaded: bool


def read_quantizations(repo: str) -> list[Quantization]:
    """Return a repository's GGUF models. The vocabulary is nearly all of a header, and is read only once."""
    remote = HubRepo(repo)
    shared: SharedArrays = {}

    def read(file: str) -> Checkpoint | ModelError:
        try:
            opener = remote.opener(remote.snapshot, layout.gguf_parts(file), shared)
            return open_gguf(remote.snapshot / file, opener)
        except (HubError, NoRangesError):
            raise
        except ModelError as error:
            return error

    files = layout.gguf_models(remote.names)
    headers = [read(file) for file in files[:1]]
    with ThreadPoolExecutor(_NUM_THREADS) as pool:
        headers += pool.map(read, files[1:])
    models = {
        file: header
        for file, header in zip(files, headers, strict=True)
        if isinstance(header, ModelError) or not is_draft_head(header.config, header.tensors)
    }
    quants = list(map(layout.quant_of, models))
    found = []
    for (file, header), quant in zip(models.items(), quants, strict=True):
        selector = quant if quants.count(quant) == 1 else file
        found.append(Quantization(selector, file, header, find_cached(repo, selector) is not None))
    return found
