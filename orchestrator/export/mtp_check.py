"""An export's quantized multi-token-prediction layers, against the blocks that they are like."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from workers.model.mtp import mtp_layers, split_layer
from workers.runtime.tensor_info import TensorInfo


def outside_mtp(names: Iterable[str], tensors: Iterable[str]) -> set[str]:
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
