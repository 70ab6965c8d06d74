"""An export's tensors against the model that its config describes, which is built with no weights.

Each check gives its findings, and `verify` decides which of them the source already had.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workers.errors import some
from workers.formats.checkpoint import Checkpoint
from workers.model.draft_layers import mtp_layers, split_layer
from workers.model.input_rounding import (
    EXPANDED_BY_VLLM,
    attention_stems,
    cache_sharers,
    has_latent_cache,
)
from workers.model.layout import Layout
from workers.model.skeleton import COMPUTED, unused_tensors
from workers.runtime.tensors import TensorInfo

_IN_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.*)")  # a stack, a block's number, and the rest
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Shapes(Checkpoint):
    """A checkpoint's tensors as a loader has them once decoded, with no values."""

    def __init__(self, folder: Path, config: dict[str, Any], tensors: Mapping[str, Any]) -> None:
        self.folder = folder
        self.config = config
        self.tensors = dict(tensors)

    def read(self, name: str, rows: range | None = None) -> Tensor:
        return torch.empty(self.tensors[name].shape, device="meta")


def misfits(model: Any, layout: Layout, tensors: Mapping[str, TensorInfo]) -> Iterator[str]:
    """Find weights that are missing, or of the wrong shape or kind. No working source has any."""
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in layout.origins:
            yield f"the config calls for {name}, which is missing"
    # The layout has put experts that the model stacks in place of their pieces.
    first: dict[str, str] = {}
    for key in sorted(tensors.keys() - layout.checkpoint.tensors.keys()):
        other = first.setdefault(re.sub(r"\.experts\.\d+\.", ".", key), key)
        if tensors[key].shape != tensors[other].shape or not tensors[key].dtype.is_floating_point:
            yield f"{key} and {other} differ in shape or type"
    for name, wanted in model.state_dict().items():
        if name not in layout.origins:
            continue
        keys = layout.origins[name].keys
        if (shape := _loaded_shape(layout, name)) != tuple(wanted.shape):
            stored = keys[0] if len(keys) == 1 else f"{name}, made from {keys[0]} and others,"
            found = "has parts that do not fit" if shape is None else f"has shape {shape}"
            yield f"{stored} {found}, but the config gives it {tuple(wanted.shape)}"
        for key in keys if wanted.is_floating_point() and wanted.ndim else ():
            dtype = layout.checkpoint.tensors[key].dtype
            if not re.search(COMPUTED, key) and (dtype.itemsize < 2 or not dtype.is_floating_point):
                yield f"{key} has the type {dtype}, which the config does not explain"


def _loaded_shape(layout: Layout, name: str) -> tuple[int, ...] | None:
    origin = layout.origins[name]
    tensors = layout.checkpoint.tensors
    if origin.converter is None:
        return tensors[origin.keys[0]].shape
    if (parts := origin.per_expert) is None:
        try:
            return tuple(layout.read(name).shape)
        except Exception:  # whatever transformers' converters raise about their input
            return None
    shapes = [{tensors[key].shape for key in keys} for keys in parts]
    numbers = [[int(_NUMBER.findall(key)[-1]) for key in keys] for keys in parts]
    count = len(parts[0])
    if any(len(each) != 1 for each in shapes) or any(n != [*range(count)] for n in numbers):
        return None
    pieces = [each.pop() for each in shapes]
    if len({piece[1:] for piece in pieces}) > 1 or not all(pieces):
        return None
    return (count, sum(piece[0] for piece in pieces), *pieces[0][1:])


def absent_buffers(model: Any, layout: Layout) -> list[str]:
    """List the model's buffers that the checkpoint lacks."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return [name for name in layout.shapes if name not in layout.origins and name not in parameters]


def stored_twice(layout: Layout) -> dict[str, str]:
    """Map each stored key that the config ties to another to that other key."""
    found: dict[str, str] = {}
    for names in layout.ties:
        leader, *others = dict.fromkeys(map(layout.key_of, names))
        found |= {key: leader for key in others if key and leader}
    return found


def unmatched_tensors(model: Any, layout: Layout) -> list[str]:
    """List where a checkpoint and its config disagree in a way that loaders put up with."""
    return [*unused_tensors(layout), *absent_buffers(model, layout), *stored_twice(layout)]


def count_types(tensors: Mapping[str, TensorInfo]) -> dict[str, int]:
    """Count the tensors of each type, for the report."""
    return dict(Counter(str(each.dtype).removeprefix("torch.") for each in tensors.values()))


def unexpected(model: Any, layout: Layout) -> list[str]:
    """List the unused tensors that the model's own class does not expect."""
    patterns = [COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
    expected = re.compile("|".join(f"({each})" for each in patterns))
    return [key for key in sorted(unused_tensors(layout)) if not expected.search(key)]


def in_text_blocks(keys: Collection[str], layout: Layout) -> list[str]:
    """Pick the unused `keys` that lie in one of the model's blocks, or make one more.

    A layer for multi-token prediction is told from a block by the further tensors that it has.
    """
    used = (_IN_BLOCK.fullmatch(key) for each in layout.origins.values() for key in each.keys)
    blocks = set()
    roles = set()
    for stack, number, rest in (found.groups() for found in used if found):
        blocks.add((stack, number))
        roles.add((stack, rest))
    by_block = defaultdict(list)
    for found in filter(None, map(_IN_BLOCK.fullmatch, keys)):
        by_block[found[1], found[2]].append(found)
    return [
        found[0]
        for block, members in by_block.items()
        if block in blocks or all((each[1], each[3]) in roles for each in members)
        for found in members
    ]


def block_of(name: str) -> str | None:
    found = _IN_BLOCK.fullmatch(name)
    return f"{found[1]}.{found[2]}" if found else None


def odd_types(stored: Mapping[str, TensorInfo]) -> Iterator[str]:
    """Find floats whose type is not that of the same tensor in the other blocks."""
    floats = {
        name: each.dtype
        for name, each in stored.items()
        if each.dtype.is_floating_point and each.dtype.itemsize > 1
    }
    roles = {name: _NUMBER.sub("", name) for name in floats}
    first: dict[str, str] = {}
    mostly = Counter(floats.values()).most_common(1)
    for name, dtype in floats.items():
        other = first.setdefault(roles[name], name)
        if dtype != floats[other]:
            yield f"{name} has the type {dtype}, and {other} has {floats[other]}"
        elif dtype == torch.float64 != mostly[0][0]:
            yield f"{name} has the type {dtype}, and most tensors have {mostly[0][0]}"


def caches_without_scales(model: Any, layout: Layout, scaled: Collection[str]) -> Iterator[str]:
    """Find attention that lacks cache scales, though its class has them at the stems `scaled`."""
    stems = attention_stems(model, "", layout)
    sharers = [stem for each in cache_sharers(model, layout).values() for stem in each]
    for stem in sorted(set(scaled) - {*stems.values(), *sharers}):
        yield f"{stem} has cache scales, but the config's model has no such attention"
    classes = {type(model.get_submodule(name)) for name, stem in stems.items() if stem in scaled}
    stacks = {_NUMBER.sub("", stem) for stem in scaled}
    for name, stem in stems.items():
        is_alike = type(model.get_submodule(name)) in classes and _NUMBER.sub("", stem) in stacks
        if is_alike and stem not in scaled:
            yield f"the config calls for {stem}.k_scale, which is missing"


def cache_warnings(model: Any, layout: Layout, scales: Mapping[str, Any]) -> Iterator[str]:
    """Find cache scales that suit transformers and not vLLM. `scales` has them by stem."""
    sharers = [stem for each in cache_sharers(model, layout).values() for stem in each]
    if unscaled := [stem for stem in sharers if stem not in scales]:
        yield f"vLLM misreads shared caches, as {some(unscaled)} have no scales; quantize again"
    clipped = [
        stem
        for name, stem in attention_stems(model, "", layout).items()
        if stem in scales and has_latent_cache(model.get_submodule(name))
        if model.config.model_type not in EXPANDED_BY_VLLM
        if (scales[stem]["k_scale"].read() < scales[stem]["v_scale"].read()).any()
    ]
    if clipped:
        yield f"vLLM clips the rotary key, which k_scale omits in {some(clipped)}; quantize again"


def misfits_by_config(
    config: dict[str, Any], tensors: Mapping[str, TensorInfo], quantized: Collection[str]
) -> Iterator[str]:
    """Check the depth and the embedding by the config alone, where its code must not be run."""
    text = config.get("text_config") or config
    stacks: dict[str, set[int]] = defaultdict(set)
    sizes: Counter[str] = Counter()
    for found in filter(None, map(_IN_BLOCK.fullmatch, tensors)):
        stacks[found[1]].add(int(found[2]))
        sizes[found[1]] += tensors[found[0]].numel
    if isinstance(depth := text.get("num_hidden_layers"), int) and sizes:
        stack = max(sizes, key=sizes.__getitem__)
        for number in sorted(set(range(depth)) - stacks[stack]):
            yield f"the config calls for {stack}.{number}, which is missing"
        for found in filter(None, map(_IN_BLOCK.fullmatch, quantized)):
            if found[1] == stack and int(found[2]) >= depth:
                yield f"{found[0]} lies past the config's {depth} blocks"
    shape = (text.get("vocab_size"), text.get("hidden_size"))
    for key, tensor in tensors.items():
        if key.endswith("model.embed_tokens.weight") and all(shape) and tensor.shape != shape:
            yield f"{key} has shape {tensor.shape}, but the config gives it {shape}"


def outside_mtp(names: Iterable[str], tensors: Iterable[str]) -> set[str]:
    """Return the `names` that lie in none of the multi-token-prediction layers of `tensors`."""
    layers = mtp_layers(tensors)
    return {name for name in names if split_layer(name)[0] not in layers}


def mtp_misfits(tensors: Mapping[str, TensorInfo], quantized: Collection[str]) -> Iterator[str]:
    """Compare MTP matrices' shapes with the blocks', since no model is built for them."""
    of_blocks = outside_mtp(quantized, tensors)
    shapes = defaultdict(set)
    for stem in of_blocks:
        shapes[split_layer(stem)[1]].add(tensors[f"{stem}.weight"].shape)
    experts = set()
    for stem in sorted(set(quantized) - of_blocks):
        layer, rest = split_layer(stem)
        if (shape := tensors[f"{stem}.weight"].shape) not in shapes.get(rest, ()):
            yield f"{stem} has shape {shape}, and no block has such a quantized matrix"
        if ".experts." in rest:
            experts.add((layer, rest.rsplit(".", 2)[0]))
    for layer, parent in sorted(experts):
        for rest in sorted(shapes):
            if rest.startswith(f"{parent}.") and f"{layer}.{rest}" not in quantized:
                yield f"{layer}.{rest} is missing from its layer's quantized experts"
