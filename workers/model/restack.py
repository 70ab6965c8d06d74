"""Experts that an export stores one matrix at a time, seen as the stacks that the model has.

transformers has no such reader for the families whose own checkpoints are stacked.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from workers.model.experts import ExpertsSpec
from workers.storage.decode import DecodedTensor, encoded
from workers.storage.encoded import Encoded
from workers.storage.headers import StoredTensor

Tensors = dict[str, StoredTensor | DecodedTensor]
PIECES = {
    "gate_up_proj": ["gate_proj", "up_proj"],
    "up_proj": ["up_proj"],
    "down_proj": ["down_proj"],
}
_FIRST_PIECE = re.compile(r"(.*\.experts)\.0\.down_proj\.weight")


def restack(
    tensors: Tensors, specs: Iterable[ExpertsSpec], model_name: Callable[[str], str]
) -> dict[str, str]:
    """Replace the pieces of these experts in `tensors`. Returns the new keys by model name."""
    by_name = {spec.name: spec for spec in specs}
    made = {}
    for parent in [found[1] for key in tensors if (found := _FIRST_PIECE.fullmatch(key))]:
        # The family's own name for the stack may lack the `experts` that an export adds.
        keys = (f"{parent}.down_proj", f"{parent.removesuffix('.experts')}.down_proj.weight")
        names = (model_name(key).rpartition(".")[0] for key in keys)
        spec = next((by_name[name] for name in names if name in by_name), None)
        if spec is None:
            continue
        for leaf in spec.leaves:
            for kind, ending in (("weight", ""), ("bias", "_bias")):
                if (stack := _take(tensors, spec, parent, leaf, kind)) is not None:
                    tensors[f"{parent}.{leaf}{ending}"] = stack
                    made[f"{spec.name}.{leaf}{ending}"] = f"{parent}.{leaf}{ending}"
    return made


def _take(
    tensors: Tensors, spec: ExpertsSpec, parent: str, leaf: str, kind: str
) -> DecodedTensor | None:
    keys = [[f"{parent}.{at}.{name}.{kind}" for name in PIECES[leaf]] for at in range(spec.count)]
    if not all(key in tensors for each in keys for key in each):
        return None
    experts = [[tensors.pop(key) for key in each] for each in keys]
    first = experts[0][0]
    shape = (first.shape[0] * len(experts[0]), *first.shape[1:])
    shape = shape[::-1] if spec.transposed else shape
    return DecodedTensor((spec.count, *shape), first.dtype, (), partial(_stack, experts, spec))


def _stack(
    experts: list[list[StoredTensor | DecodedTensor]], spec: ExpertsSpec, rows: range | None
) -> Encoded:
    def join(pieces: list[Tensor]) -> Tensor:
        joined = torch.stack(pieces, int(spec.interleaved))
        return joined.flatten(0, 1).t() if spec.transposed else joined.flatten(0, 1)

    chosen = experts if rows is None else experts[rows.start : rows.stop]
    matrices = [Encoded.joined([encoded(piece) for piece in each], join) for each in chosen]
    return Encoded.joined(matrices, torch.stack)
