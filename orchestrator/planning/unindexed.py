"""Weights beside a checkpoint that its index does not list: more of the model, or an adapter."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.planning import file_kinds as kinds
from orchestrator.planning.file_kinds import is_kind
from workers.errors import InputError, some
from workers.storage.headers import StoredTensor, read_header
from workers.storage.store import ReadOnlyStore

Tensors = dict[str, StoredTensor]
LORA_WEIGHT = re.compile(r"[._]lora_(embedding_)?(A|B|up|down)\b")
_WRAPPERS = re.compile(r"^((module|_orig_mod|base_model|model)\.)+")
_WHOLE_SHARE = 0.9  # of the model's weights, which a copy under other names has the shapes of


def refuse_adapter(folder: Path, names: Iterable[str]) -> None:
    if found := sorted(name for name in names if is_kind(name, kinds.ADAPTER)):
        raise _adapter_error(folder, found)


def _adapter_error(folder: Path, names: list[str]) -> InputError:
    return InputError(
        f"{folder} holds an adapter ({some(names)}), which would be lost. Merge it first, with "
        "PEFT's merge_and_unload() and save_pretrained() into a new folder; or, for the model "
        "without it, move those files away"
    )


def unindexed_tensors(
    folder: Path, names: Collection[str], indexed: Tensors, store: ReadOnlyStore
) -> Tensors:
    """What the other safetensors files among `names` add, such as multi-token prediction."""
    shards = {tensor.file.name for tensor in indexed.values()}
    checkpoints: dict[str, Tensors] = defaultdict(dict)  # shards differ only in their numbers
    for name in sorted(set(names) - shards):
        unwanted = (*kinds.OTHER_WEIGHTS, *kinds.TRAINING_STATE, *kinds.HIDDEN)
        if not name.endswith(".safetensors") or is_kind(name, unwanted):
            continue
        tensors = {}
        with suppress(InputError, OSError):  # it is then left out with the side files' notice
            tensors = read_header(folder / name, store)
        if any(map(LORA_WEIGHT.search, tensors)):
            raise _adapter_error(folder, [name])
        checkpoints[re.sub(r"\d+", "", name)] |= tensors
    if not checkpoints:
        return {}
    # A head that the model ties to its embedding is not stored, and a stray one would replace it.
    known = {"lm_head", *map(_module_of, indexed)}
    found: Tensors = {}
    for tensors in checkpoints.values():
        is_of_modules = any("." in key for key in tensors)
        if is_of_modules and not _is_whole_model(tensors, indexed):
            found |= {key: each for key, each in tensors.items() if _module_of(key) not in known}
    return found


def _module_of(key: str) -> str:
    """Return a tensor's module, whether or not it was saved through a wrapper or quantized."""
    name = _WRAPPERS.sub("", key)
    return name.rpartition(".")[0] or name


def _is_whole_model(tensors: Tensors, indexed: Tensors) -> bool:
    theirs, ours = (Counter(t.numel for t in each.values()) for each in (tensors, indexed))
    shared = sum(numel * count for numel, count in (theirs & ours).items())
    return shared >= _WHOLE_SHARE * sum(tensor.numel for tensor in indexed.values())
