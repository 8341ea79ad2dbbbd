"""Turns an address that was copied from the Hugging Face hub into a repository and its QUANT.

A revision other than `main` becomes part of the repository's name, as in `owner/model@v2`.
"""

import re
from urllib.parse import parse_qs, unquote

from offload.checkpoint import layout
from offload.errors import ModelError

DEFAULT_REVISION = "main"

_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co(?:/|$)", re.IGNORECASE)
_REPO = r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*?)"
_REVISION = r"(?P<revision>\w[\w.+-]*(?:/\w[\w.+-]*)*)"
_WITH_REVISION = re.compile(rf"{_REPO}@{_REVISION}(?::(?P<quant>\w[^\\:]*))?", re.ASCII)
_FILE_PAGE = re.compile(
    rf"{_REPO}/(?P<view>tree|blob|resolve|raw|commit)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<file>.+))?",
    re.ASCII,
)
_REPO_PAGE = re.compile(
    rf"{_REPO}(?:\.git)?(?::(?P<quant>\w[^\\:]*)|/(?:tree|commits|discussions)(?:/.*)?)?", re.ASCII
)
_OTHER_SECTIONS = {"api", "blog", "collections", "datasets", "docs", "models", "papers", "spaces"}


def parse_hub_url(text: str) -> tuple[str, str | None] | None:
    """Return the repository and QUANT of a hub address or of `id@REVISION`, or None for any other text."""
    text = text.strip()
    if named := _WITH_REVISION.fullmatch(text):
        return _at_revision(named["repo"], named["revision"]), named["quant"]
    if not (host := _HOST.match(text)):
        return None
    path, _, query = text[host.end() :].partition("#")[0].partition("?")
    path = path.rstrip("/")
    if path.partition("/")[0] not in _OTHER_SECTIONS:
        if page := _FILE_PAGE.fullmatch(path):
            revision = unquote(page["revision"])
            if re.fullmatch(_REVISION, revision, re.ASCII):
                file = unquote(page["file"] or "") or _file_in_viewer(query)
                is_folder = page["view"] == "tree"
                return _at_revision(page["repo"], revision), _quant_for(file, text, is_folder=is_folder)
        elif page := _REPO_PAGE.fullmatch(unquote(path)):
            quant = page["quant"] or _quant_for(_file_in_viewer(query), text, is_folder=False)
            return page["repo"], None if quant == "latest" else quant  # That is ollama's word for no tag.
    raise ModelError(
        f"{text} is not the address of a model. Give that of a model's page or of a .gguf file, such as "
        "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def split_revision(repo: str) -> tuple[str, str]:
    """Split `id@REVISION`, or a plain id, into the id and the revision."""
    repo_id, _, revision = repo.partition("@")
    return repo_id, revision or DEFAULT_REVISION


def _at_revision(repo_id: str, revision: str) -> str:
    return repo_id if revision == DEFAULT_REVISION else f"{repo_id}@{revision}"


def _file_in_viewer(query: str) -> str:
    """Return the file whose details a page shows in its side panel, or an empty string."""
    return parse_qs(query).get("show_file_info", [""])[0]


def _quant_for(file: str, url: str, *, is_folder: bool) -> str | None:
    """Return the QUANT that selects a file or a folder, or None if it stands for the whole repository."""
    if file.lower().endswith(".gguf") and file != layout.PACK_METADATA:
        return layout.gguf_parts(file)[0]
    if is_folder and not file.endswith((".safetensors", ".json")):
        return file or None
    if "/" in file:
        raise ModelError(
            f"{url} is a file in a subfolder, where only GGUF models can be run. "
            "Give the repository's address, or download that folder and give its path."
        )
    return None
