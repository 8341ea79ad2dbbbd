"""Finds the files that make up a model. Their names decide, in a folder and in a hub repository alike."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from offload.checkpoint.parsing import read_json
from offload.errors import ModelError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MISTRAL_CONFIG = "params.json"  # of the layout that Mistral's and Meta's own code reads
ADAPTER_CONFIG = "adapter_config.json"  # PEFT's
EMBEDDER_MODULES = "modules.json"  # marks a model of sentence-transformers
INDEX_SUFFIX = ".index.json"
WEIGHTS = (  # best first
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

SETTINGS = (
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
)
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKENIZERS = (  # best first
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("tokenizer.model",),
    ("tiktoken.model",),
    ("tekken.json",),
)

MANIFEST = "offload-pack.json"
PACK_METADATA = "metadata.gguf"  # in place of the other settings, in a pack that was made from GGUF
PACK_TOOL_TEMPLATE = "chat_template.tool_use.jinja"  # A pack has no subfolders.
PACK_SETTINGS = (
    CONFIG,
    *SETTINGS,
    *(name for files in TOKENIZERS for name in files),
    PACK_METADATA,
    PACK_TOOL_TEMPLATE,
)

# A pack's weights are named so that no other program takes them for plain safetensors.
_PACK_WEIGHTS = re.compile(r"packed-\d{5}-of-\d{5}\.safetensors", re.ASCII)
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z0-9]{1,3})*(?![A-Z0-9])"
)
# These mark the draft heads that llama.cpp publishes beside a model.
_DRAFT_PREFIXES = ("mtp-", "dflash-")
_COMPANION_PREFIXES = (".", *_DRAFT_PREFIXES, "eagle3-", "dspark-")  # "._" files are macOS's.
# Others mark a head by its folder or its last word. Some whole models that have a head are named so too.
_DRAFT_FOLDER = re.compile(r"(?<![^/])(mtp|dflash)/", re.IGNORECASE)
_DRAFT_HINT = re.compile(rf"{_DRAFT_FOLDER.pattern}|[-_.](mtp|dflash|assistant)\.gguf$", re.IGNORECASE)
_MIN_DRAFT_BITS = 4


def best_weights(names: Collection[str]) -> str | None:
    """Return the file that holds or indexes the weights of a model in the transformers layout."""
    return next((name for name in WEIGHTS if name in names), None)


def tokenizer_files(names: Collection[str]) -> Sequence[str]:
    return next((files for files in TOKENIZERS if all(name in names for name in files)), ())


def pack_weight_names(count: int) -> list[str]:
    return [f"packed-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def is_pack_weights(name: str) -> bool:
    return _PACK_WEIGHTS.fullmatch(name) is not None


def is_pack_content(name: str) -> bool:
    """Return whether a pack's manifest may list this name."""
    return name in PACK_SETTINGS or is_pack_weights(name)


def read_index(path: Path) -> dict[str, list[str]]:
    """Return each shard's file name, with the tensors that the index says it holds."""
    weight_map = read_json(path).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map):
        raise ModelError(f"{path} has no weight_map that names the shards. Download it again.")
    shards: dict[str, list[str]] = {}
    for tensor, shard in weight_map.items():
        if not (isinstance(shard, str) and (shard in shards or is_inside_folder(shard))):
            raise ModelError(
                f"{path} puts tensor {tensor!r:.200} in {shard!r:.200}, which is not a file inside the "
                "model's folder. Get the model from a source that you trust."
            )
        shards.setdefault(shard, []).append(tensor)
    return shards


def is_inside_folder(name: str) -> bool:
    """Judge a path by its text, on every system's rules, since a hub snapshot's links do lead outside."""
    is_portable = name.isprintable() and "\\" not in name and ":" not in name
    return is_portable and all(part.strip(". ") for part in name.split("/"))


def gguf_parts(name: str) -> list[str]:
    """Return the names of all the parts of a split GGUF model, given any one."""
    if (match := _GGUF_PART.fullmatch(name)) is None:
        return [name]
    stem, total, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{total}{suffix}" for number in range(1, int(total) + 1)]


def gguf_models(names: Iterable[str]) -> list[str]:
    """Return one file for each GGUF model. A model that is there both whole and split counts once.

    If `may_be_draft` holds for a name, only its header can tell whether it is a model.
    """
    return _first_parts(names, _is_gguf_model)


def gguf_named(names: Collection[str], quant: str) -> list[str]:
    """Return the GGUF models whose quantization is exactly `quant`, or any file that has this name."""
    models = gguf_models(names)
    files = [name for name in (*models, *gguf_drafts(names)) if name.upper() == quant.upper()]
    return files or [model for model in models if quant_of(model).upper() == quant.upper()]


def gguf_mentioning(names: Collection[str], quant: str) -> list[str]:
    """Return the GGUF models that have `quant` as a word of their name, as UD-Q4_K_M has Q4_K_M."""
    word = re.compile(rf"(?<![^-./]){re.escape(quant)}(_MOE)?[-./]", re.IGNORECASE)
    return list(filter(word.search, gguf_models(names)))


def gguf_drafts(names: Iterable[str]) -> list[str]:
    """Return one file for each MTP head or DFlash draft whose name leaves no doubt."""
    return _first_parts(names, is_draft_file)


def is_draft_file(name: str) -> bool:
    base = name.rpartition("/")[2].lower()
    return base.startswith(_DRAFT_PREFIXES) and base.endswith(".gguf")


def may_be_draft(name: str) -> bool:
    """Return whether a GGUF file's path suggests a draft head, as MTP/x-Q8_0-MTP.gguf does."""
    return is_draft_file(name) or (_is_gguf_model(name) and _DRAFT_HINT.search(name) is not None)


def drafts_for(model: str, names: Iterable[str]) -> list[str]:
    """Return what may be drafts in a GGUF model's folder or above, the nearest to its quantization first."""
    folder = model.rpartition("/")[0] + "/"
    wanted_bits = max(nominal_bits(model), _MIN_DRAFT_BITS)

    def rank(name: str) -> tuple[object, ...]:
        is_dflash = "dflash" in name.lower()  # An MTP head is preferred.
        bits = nominal_bits(name)
        return is_dflash, bits < _MIN_DRAFT_BITS, abs(bits - wanted_bits), quant_of(name) != quant_of(model)

    def is_near(name: str) -> bool:
        return folder.startswith(_DRAFT_FOLDER.sub("", name[: name.rfind("/") + 1]))

    # If the model's own name has the hint, then the others that have it are its other quantizations.
    drafts = _first_parts(names, is_draft_file if may_be_draft(model) else may_be_draft)
    return sorted(filter(is_near, drafts), key=rank)


def nominal_bits(name: str) -> int:
    """Return about how many bits a weight has in a GGUF file, going by its name."""
    quants = _QUANT.findall(name.upper())
    return int(re.findall(r"\d+", quants[-1])[0]) if quants else 16


def _first_parts(names: Iterable[str], is_wanted: Callable[[str], bool]) -> list[str]:
    models: dict[str, str] = {}
    for name in sorted(names):
        if is_wanted(name):
            if part := _GGUF_PART.fullmatch(name):
                models.setdefault(part[1] + part[3], name)
            else:
                models[name] = name
    return list(models.values())


def _is_gguf_model(name: str) -> bool:
    """Exclude vision projectors and importance matrices, but not a quantization named after its imatrix."""
    base = name.rpartition("/")[2].lower()
    if "mmproj" in base or ("imatrix" in base and not _QUANT.search(name.upper())):
        return False
    return base.endswith(".gguf") and not base.startswith(_COMPANION_PREFIXES)


def without_quants(name: str) -> str:
    """Return the name in upper case, without the words that give a quantization."""
    return _QUANT.sub("", name.upper())


def quant_of(name: str) -> str:
    """Return the QUANT that selects a GGUF file: the last one in its path, or else the path itself."""
    quants: list[str] = _QUANT.findall(name.upper())
    return quants[-1] if quants else name
