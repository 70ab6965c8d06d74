"""Writing a block as it is now, with the layers that have a scheme compressed."""

from collections.abc import Callable

import torch
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor

from workers.errors import InputError
from workers.model.local import LocalModel
from workers.owner.changes import stored_name
from workers.owner.compressed import compress, scheme_to_store


def write_block(
    model: LocalModel,
    index: int,
    dtypes: dict[str, torch.dtype],
    layout: str | None,
    read: Callable[[str], Tensor],
    add: Callable[[str, Tensor], object],
) -> dict[str, QuantizationScheme]:
    """`add` each tensor named in `dtypes`. Returns the schemes that modules were stored with."""
    left = dict(dtypes)
    schemes = {}

    def take(key: str) -> Tensor:
        return read(key).to(left.pop(key))

    for name, module in model.blocks[index].named_modules(prefix=model.names[index]):
        if (scheme := scheme_to_store(name, module, layout)) is None:
            continue
        stem = stored_name(model.layout, f"{name}.weight").removesuffix(".weight")
        keys = [key for key in left if key.rpartition(".")[0] == stem]
        if f"{stem}.weight" not in keys:
            raise InputError(f"{name} is not stored as a matrix of its own, to be compressed")
        state = {key.rpartition(".")[2]: take(key) for key in keys}
        for suffix, tensor in compress(stem, state, scheme).items():
            add(f"{stem}.{suffix}", tensor)
        schemes[name] = scheme
    for key in list(left):
        add(key, take(key))
    return schemes
