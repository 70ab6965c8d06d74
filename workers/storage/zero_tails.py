"""Finding a shard whose download did not finish, although the file has its full length.

Some downloaders make the whole file first, and leave zeros where they stopped. safetensors reads
such a file, and its matrices would pass for sparse ones. A sound shard costs one small read here.
Zeros at the end are accepted where a model could have them: in biases, in padded rows, in a sparse
matrix, and in a layer or two that were initialized to zero.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from workers.errors import InputError
from workers.storage.headers import REQUESTS, StoredTensor

_FIRST_READ = 4 << 10
_LARGEST_READ = 16 << 20
_CONTEXT = 64 << 10  # bytes before the zeros, which show how sparse the tensor is
_FEW_VALUES = 16  # so many zeros at the very end mean nothing
_FEW_ROWS = 4  # and nor do so many dead rows
_MOST_ZERO_LAYERS = 2
_COMPARED = 8  # tensors of the same kind elsewhere in the model
_MATRIX = re.compile(r"(.*\.experts\.\d+)\.\w+\.weight\w*|(.*)\.weight\w*|(.*experts\.\w+)")
_MAY_BE_ZERO = re.compile(r"(bias|zero_point)$")
_NORM = re.compile(r"(norm|\bln_)\w*\.weight$", re.IGNORECASE)
_VOCABULARY = re.compile(r"embed|head\b|\bwte\b|^output\.|decoder\.weight")


def refuse_zero_tails(stored: Collection[StoredTensor]) -> None:
    """Raise `InputError` if a shard of these tensors ends in zeros that no model would have."""
    shards: dict[Path, list[StoredTensor]] = defaultdict(list)
    for tensor in stored:
        if tensor.offset is not None and tensor.nbytes:
            shards[tensor.file].append(tensor)
    with ThreadPoolExecutor(REQUESTS) as pool:
        found = list(pool.map(partial(_lost_tensor, stored), shards.values()))
    for tensor in filter(None, found):
        raise InputError(
            f"{tensor.file} is damaged: it ends in zeros that reach back into {tensor.name}. A "
            "download that did not finish leaves such a file; download it again"
        )


def _lost_tensor(
    everything: Collection[StoredTensor], shard: list[StoredTensor]
) -> StoredTensor | None:
    """Walk back through the zeros at a shard's end, until a tensor shows that they are damage."""
    zero_layers = set()
    for tensor in sorted(shard, key=lambda each: -(each.offset or 0)):
        zeros = _trailing_zeros(tensor)
        layer = _layer_of(tensor)
        is_norm = len(tensor.shape) == 1 and _NORM.search(tensor.name) is not None
        if zeros < tensor.nbytes:
            is_cut = zeros and (layer or is_norm) and _is_cut(tensor, zeros, everything)
            return tensor if is_cut else None
        if layer:
            zero_layers.add(layer)
            if len(zero_layers) > _MOST_ZERO_LAYERS or _VOCABULARY.search(tensor.name):
                return tensor
        elif is_norm:  # some families store a norm's difference from one, which starts at zero
            others = [each for each in everything if _NORM.search(each.name)]
            if _is_alone_in_ending_with(zeros, tensor, others):
                return tensor
    return tensor if len(zero_layers) > 1 else None


def _is_cut(tensor: StoredTensor, zeros: int, everything: Collection[StoredTensor]) -> bool:
    """Say whether the `zeros` bytes at a tensor's end are neither padding nor sparsity."""
    row_bytes = tensor.shape[-1] * tensor.dtype.itemsize
    rows, in_row = divmod(zeros, row_bytes)
    stop = tensor.nbytes - zeros
    before = _read(tensor, max(0, stop - max(_CONTEXT, 2 * row_bytes)), stop)
    few = (1 if rows else _FEW_VALUES) * tensor.dtype.itemsize
    if in_row > few and bytes(in_row // 2) not in before:  # padding would start with a row
        return True
    if _VOCABULARY.search(tensor.name):
        return rows * row_bytes > tensor.nbytes * 3 / 4
    if rows <= _FEW_ROWS or bytes(row_bytes) in before:
        return False
    role = _without_numbers(tensor.name)  # all blocks are padded alike
    others = [each for each in everything if _without_numbers(each.name) == role]
    return _is_alone_in_ending_with(row_bytes, tensor, others)


def _is_alone_in_ending_with(zeros: int, tensor: StoredTensor, kin: list[StoredTensor]) -> bool:
    """Say whether there are like tensors outside this run of zeros, and none ends in as many."""
    others = [
        each
        for each in kin
        if each.shape == tensor.shape and each.offset is not None
        if each.file != tensor.file or each.offset < (tensor.offset or 0)
    ][:_COMPARED]
    return bool(others) and all(any(_read(t, max(0, t.nbytes - zeros), t.nbytes)) for t in others)


def _layer_of(tensor: StoredTensor) -> str | None:
    """Name the layer or the expert that a matrix belongs to. Other tensors have none."""
    if len(tensor.shape) < 2 or _MAY_BE_ZERO.search(tensor.name):
        return None
    found = _MATRIX.fullmatch(tensor.name)
    return next(filter(None, found.groups()), None) if found else None


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _trailing_zeros(tensor: StoredTensor) -> int:
    stop = tensor.nbytes
    step = _FIRST_READ
    while stop:
        start = max(0, stop - step)
        if kept := len(_read(tensor, start, stop).rstrip(b"\0")):
            return tensor.nbytes - start - kept
        stop = start
        step = min(16 * step, _LARGEST_READ)
    return tensor.nbytes


def _read(tensor: StoredTensor, start: int, stop: int) -> bytes:
    assert tensor.offset is not None
    return tensor.store.read(tensor.file, tensor.offset + start, stop - start)
