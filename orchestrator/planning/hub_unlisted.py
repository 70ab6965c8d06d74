"""Fetching a model file by file, from a mirror of the Hub that will not list its files."""

import ast
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.planning.file_kinds import CARD, CONFIGS, OTHER_SETTINGS, TOKENIZER_FILES
from workers.errors import InputError, some
from workers.storage.headers import INDEX, read_json
from workers.storage.hub import HubRepo

_REQUESTS = 8  # files asked for at once
_DOCUMENTS = ("recipe.yaml", CARD, "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
# A processor with two tokenizers keeps the second in a folder.
_TOKENIZER_FOLDERS = ("qformer_tokenizer", "protein_tokenizer")
_TEMPLATE_FOLDER = "additional_chat_templates"


def fetch_side_files(repo: HubRepo, folder: Path) -> None:
    """Download into `folder`, the revision's place in the cache, all but the weights."""
    known = [*CONFIGS, *TOKENIZER_FILES, *OTHER_SETTINGS, *_DOCUMENTS, INDEX]
    _fetch(repo, [*known, *_extra_templates(repo)])
    for inner in _TOKENIZER_FOLDERS:
        if repo.download_if_present(f"{inner}/tokenizer_config.json"):
            _fetch(repo, [f"{inner}/{name}" for name in TOKENIZER_FILES])
    configs = [read_json(folder / name) for name in CONFIGS if (folder / name).exists()]
    wanted = {name for config in configs for name in _named_by_config(config)}
    asked = set(known)
    while wanted := wanted - asked:
        asked |= wanted
        modules = [path for path in _fetch(repo, wanted).values() if path.suffix == ".py"]
        wanted = {name for module in modules for name in _named_by_code(module)}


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


def _named_by_config(config: dict[str, Any]) -> Iterator[str]:
    yield from config.get("fast_tokenizer_files") or ()
    auto_map = config.get("auto_map") or {}
    # A tokenizer's entry is a slow and a fast class, and in old configs that pair is the whole map.
    for entry in auto_map.values() if isinstance(auto_map, dict) else auto_map:
        for reference in entry if isinstance(entry, list) else [entry]:
            # transformers itself fetches `repository--module.Class` from that other repository.
            if isinstance(reference, str) and "--" not in reference:
                yield reference.rpartition(".")[0] + ".py"


def _named_by_code(module: Path) -> Iterator[str]:
    """A module's relative imports and its tokenizer's vocabulary files. It is read, never run."""
    try:
        tree = ast.parse(module.read_bytes())
    except (SyntaxError, ValueError):
        return  # transformers reports it if the module is ever needed
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            imported = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.replace(".", "/") + ".py" for name in imported)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target).lower() == "vocab_files_names":
                for value in node.value.values:
                    if isinstance(value, ast.Constant) and isinstance(value.value, str):
                        yield value.value.removeprefix("./")
