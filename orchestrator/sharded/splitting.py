"""Cutting a forward's rows into micro-batches, where joining their outputs gives the same."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from workers.model.replay import without_cache
from workers.model.twin import probe_input, running

Inputs = dict[str, Any]
_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "labels")
_IGNORED = -100  # a label that no loss counts


class Splitter:
    """The twin shows, for each kind of call, whether rows are independent and come first."""

    def __init__(self, twin: Any) -> None:
        self._twin = twin
        self._shifts: dict[object, int | None] = {}

    def joiner(self, inputs: Inputs) -> Callable[[Sequence[Inputs], Sequence[Any]], Any] | None:
        """What joins the outputs for parts of these inputs; None if they must run whole."""
        tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
        flags = {name: each for name, each in inputs.items() if name not in tensors}
        if not all(isinstance(each, int) for each in flags.values()):
            return None
        shapes = {t.shape[:-1] if n == "inputs_embeds" else t.shape for n, t in tensors.items()}
        if tensors.keys() - _BY_TOKEN or len(shapes) != 1 or len(shapes.pop()) != 2:
            return None
        kind = (frozenset(tensors), frozenset(flags.items()))
        if kind not in self._shifts:
            self._shifts[kind] = self._shift(_probe(self._twin, tensors) | flags)
        shift = self._shifts[kind]
        return None if shift is None else partial(_joined, shift)

    def _shift(self, probe: Inputs) -> int | None:
        """How many of a row's first labels the loss leaves out, if rows can be joined at all."""
        parts = split(probe, 2)
        try:
            with running(self._twin), torch.random.fork_rng(devices=[]):
                fixed = without_cache(self._twin)
                whole, *outputs = (self._twin(**fixed | each) for each in (probe, *parts))
            tried = (0, 1) if "labels" in probe else (0,)
            right = [each for each in tried if _close(_joined(each, parts, outputs), whole)]
        except Exception:  # whatever the model's own code raises; the real forward will say so
            return None
        return right[0] if len(right) == 1 else None


def shape_of(inputs: Inputs) -> tuple[int, int]:
    """Rows and tokens in a row; none if the inputs are not a batch of text."""
    main = inputs.get("input_ids", inputs.get("inputs_embeds"))
    return (main.shape[0], main.shape[1]) if isinstance(main, Tensor) and main.ndim > 1 else (0, 0)


def split(inputs: Inputs, count: int) -> list[Inputs]:
    cut = {n: each.tensor_split(count) for n, each in inputs.items() if isinstance(each, Tensor)}
    return [inputs | {name: parts[at] for name, parts in cut.items()} for at in range(count)]


def _joined(shift: int, parts: Sequence[Inputs], outputs: Sequence[Any]) -> Any:
    """A scalar is a loss, and so a mean over the labels that count."""
    counts = torch.tensor(
        [int((p["labels"][:, shift:] != _IGNORED).sum()) if "labels" in p else 1 for p in parts]
    )

    def join(*values: Any) -> Any:
        if not isinstance(values[0], Tensor):
            return values[0]
        if values[0].ndim:
            return torch.cat(values)
        losses = torch.stack(values).where(counts > 0, 0)
        return ((losses * counts).sum() / counts.sum()).to(values[0].dtype)

    return tree_map(join, *outputs)


def _probe(twin: Any, given: dict[str, Tensor]) -> Inputs:
    """Two rows with the same arguments. They have very unlike numbers of labels."""
    probe = probe_input(twin)
    ids = probe["input_ids"]
    probe["token_type_ids"] = torch.zeros_like(ids)
    probe["labels"] = ids % 2
    probe["labels"][1, 2:] = _IGNORED
    if "inputs_embeds" in given:
        shape = (*ids.shape, given["inputs_embeds"].shape[-1])
        probe["inputs_embeds"] = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return {name: probe[name] for name in given}


def _close(joined: Any, whole: Any) -> bool:
    return all(
        a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-4 if a.ndim else 0)
        for a, b in zip(tree_leaves(joined), tree_leaves(whole), strict=True)
        if isinstance(b, Tensor)
    )
