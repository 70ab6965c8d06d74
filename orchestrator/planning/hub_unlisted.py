"""Fetching a model file by file, from a mirror of the Hub that will not list its files."""

import json
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath

from orchestrator.planning.file_kinds import CARD, CONFIGS, OTHER_SETTINGS, TOKENIZER_FILES
from orchestrator.planning.references import code_named_by, named_by_code
from workers.errors import InputError, some
from workers.storage.headers import INDEX, read_json
from workers.storage.hub import HubRepo

_REQUESTS = 8  # files asked for at once
_DOCUMENTS = ("recipe.yaml", CARD, "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
# A processor with two tokenizers keeps the second in a folder.
_TOKENIZER_FOLDERS = ("qformer_tokenizer", "protein_tokenizer")
_POOLING = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_TEMPLATE_FOLDER = "additional_chat_templates"


def fetch_side_files(repo: HubRepo, folder: Path) -> None:
    """Download into `folder`, the revision's place in the cache, all but the weights."""
    known = [*CONFIGS, *TOKENIZER_FILES, *OTHER_SETTINGS, *_POOLING, *_DOCUMENTS, INDEX]
    _fetch(repo, [*known, *_extra_templates(repo)])
    for inner in _TOKENIZER_FOLDERS:
        if repo.download_if_present(f"{inner}/tokenizer_config.json"):
            _fetch(repo, [f"{inner}/{name}" for name in TOKENIZER_FILES])
    configs = [read_json(folder / name) for name in CONFIGS if (folder / name).exists()]
    wanted = {name for config in configs for name in config.get("fast_tokenizer_files") or ()}
    with suppress(OSError, ValueError, TypeError, KeyError):  # only sentence-transformers has it
        modules = json.loads((folder / "modules.json").read_bytes())
        paths = [each["path"] for each in modules if each["path"]]
        wanted |= {f"{path}/{name}" for path in paths for name in _MODULE_FILES}
        configs += modules
    wanted |= {name for config in configs for name in code_named_by(config)}
    asked = set(known)
    while wanted := wanted - asked:
        asked |= wanted
        code = {name: path for name, path in _fetch(repo, wanted).items() if path.suffix == ".py"}
        wanted = {each for name in code for each in named_by_code(code[name].read_bytes(), name)}


def fetch_weights(repo: HubRepo, skipped: Collection[str]) -> None:
    """Download the weights that transformers would choose, except the `skipped` files."""
    wanted = _weight_files(repo) - set(skipped)
    if missing := wanted - _fetch(repo, wanted).keys():
        raise InputError(f"{repo.name} lacks shards that its index lists: {some(sorted(missing))}")


def _weight_files(repo: HubRepo) -> set[str]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if index := repo.download_if_present(f"{single}.index.json"):
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict):
                raise InputError(f"{index} has no weight_map from tensor names to files")
            return set(map(str, shards.values()))
        if repo.size(single) is not None:
            return {single}
    raise InputError(
        f"{repo.name} holds no weights: no model.safetensors, pytorch_model.bin or index"
    )


def _fetch(repo: HubRepo, names: Iterable[str]) -> dict[str, Path]:
    """Those of the files that the revision has."""
    unique = sorted(set(names))
    for name in unique:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InputError(f"{repo.name} names a file outside its own folder: {name}")
    with ThreadPoolExecutor(_REQUESTS) as pool:
        paths = list(pool.map(repo.download_if_present, unique))
    return {name: path for name, path in zip(unique, paths, strict=True) if path}


def _extra_templates(repo: HubRepo) -> list[str]:
    """These have no fixed names, so transformers too finds them only if their folder is listed."""
    from huggingface_hub import HfApi, errors

    api = HfApi(repo.endpoint, repo.token)
    with suppress(errors.HfHubHTTPError):
        entries = api.list_repo_tree(repo.name, _TEMPLATE_FOLDER, revision=repo.revision)
        return [entry.path for entry in entries if entry.path.endswith(".jinja")]
    return []
